"""The tensors of a graph file, each with its dimensions in their final order."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from string import ascii_letters
from typing import Any, NamedTuple

import torch

from tp_plan._tracing.calls import Call
from tp_plan._tracing.naming import DimNames
from tp_plan._tracing.ops import Factor, Op, Use, unit

_MOST_DIMS = 8


class TooManyDimsError(Exception):
    """Its reshapes have left a call with more dimensions than its operator takes."""

    def __init__(self, call: Call, problem: str) -> None:
        super().__init__(problem)
        self.call = call


@dataclass(eq=False)
class Record:
    kind: str  # an operator of the graph, "parameter" or "input"
    call: Call
    dims: list[str]
    inputs: list[Record] = field(default_factory=list)
    keys: dict[str, Any] = field(default_factory=dict)
    arrangement: Arrangement | None = None  # of an input, and of what a loss reads


class Placed(NamedTuple):
    record: Record
    order: list[Factor]


@dataclass(frozen=True)
class Arrangement:
    """How a tensor of the module lies in a file of the backend, which has the batch first."""

    sizes: tuple[int, ...]  # the factors of its axes; the batch is -1
    places: tuple[tuple[int, ...], ...]  # among those, for each dimension; none if broadcast
    shape: tuple[int, ...]

    @staticmethod
    def of(op: Op, order: list[Factor], batch: int) -> Arrangement:
        order = sorted(order, key=lambda factor: factor.size != batch)
        return Arrangement(
            tuple(-1 if size == batch else size for size in op.sizes),
            tuple(tuple(factor.places) for factor in order),
            tuple(-1 if factor.size == batch else factor.size for factor in order),
        )

    def to_file(self, tensor: torch.Tensor, batch: int) -> torch.Tensor:
        moved = tensor.reshape(self.sizes).permute([i for own in self.places for i in own])
        shape = [batch if size < 0 else size for size in self.shape]
        own = [size if places else 1 for size, places in zip(shape, self.places, strict=True)]
        return moved.reshape(own).expand(shape).contiguous()

    def from_file(self, tensor: torch.Tensor) -> torch.Tensor:
        order = [i for own in self.places for i in own]
        spread = tensor.reshape([self.sizes[i] for i in order])
        return spread.permute([order.index(i) for i in range(len(order))])


def equation(inputs: list[list[Factor]], output: list[Factor]) -> str:
    factors = list(dict.fromkeys(factor for each in [*inputs, output] for factor in each))
    terms = ["".join(ascii_letters[factors.index(f)] for f in each) for each in [*inputs, output]]
    return ",".join(terms[:-1]) + "->" + terms[-1]


def labels(dims: list[str]) -> list[str]:
    """As the graph tells apart a dimension that stands twice."""
    counts = [dims[: i + 1].count(name) for i, name in enumerate(dims)]
    return [name if n == 1 else f"{name}.{n}" for name, n in zip(dims, counts, strict=True)]


class Placer:
    """Keeps the order in which each operator's result lies. A parameter takes the order that its
    first reader wants, and an input is given to each reader in its own."""

    def __init__(self, names: DimNames, batch: int) -> None:
        self.names, self.batch = names, batch
        self.placed: dict[Op, Placed] = {}
        self._inputs: dict[Any, Record] = {}

    def make(
        self, kind: str, call: Call, inputs: list[Placed], order: list[Factor], **keys: Any
    ) -> Placed:
        factors = {factor for each in inputs for factor in each.order} | set(order)
        if len(factors) > _MOST_DIMS and kind != "concat":
            raise TooManyDimsError(call, f"spans more than {_MOST_DIMS} dimensions")
        return Placed(
            Record(kind, call, self.names(order), [x.record for x in inputs], keys), order
        )

    def einsum(
        self, kind: str, call: Call, inputs: list[Placed], order: list[Factor], **keys: Any
    ) -> Placed:
        keys["equation"] = equation([each.order for each in inputs], order)
        if set(order) - {factor for each in inputs for factor in each.order}:
            keys["dims"] = self.names(order)
        return self.make(kind, call, inputs, order, **keys)

    def order_of(self, use: Use, reader: Op) -> list[Factor]:
        """The order that needs no copy, without dimensions of size 1 that the reader drops."""
        placed = self.placed.get(use.op)
        order = use.outer(placed.order) if placed else self.names.tokens_first(use.factors)
        return [f for f in order if f.size > 1 or f in reader.output] or use.factors

    def is_free(self, use: Use, order: list[Factor]) -> bool:
        return use.op not in self.placed or use.outer(self.placed[use.op].order) == order

    def arranged(self, use: Use, order: list[Factor], reader: Op, kind: str = "features") -> Placed:
        own = dict(zip(use.factors, use.op.output, strict=True))
        if use.op.kind == "input":
            return Placed(self._input(use.op, [own.get(f) or unit() for f in order], kind), order)
        if use.op not in self.placed:
            self.placed[use.op] = self._parameter(use.op, [own.get(f) or unit() for f in order])
        placed = self.placed[use.op]
        seen = Placed(placed.record, use.outer(placed.order))
        if [f if f.size > 1 else None for f in seen.order] == [
            f if f.size > 1 else None for f in order
        ]:
            return Placed(seen.record, order)
        return self.einsum("elementwise", reader.call, [seen], order, function="copy")

    def _input(self, op: Op, order: list[Factor], kind: str) -> Record:
        dims, arrangement = self.names(order), Arrangement.of(op, order, self.batch)
        record = Record("input", op.call, dims, [], {"kind": kind} | op.keys, arrangement)
        return self._inputs.setdefault((op.call, tuple(dims), arrangement, kind), record)

    def positions(self, call: Call) -> Record:
        return self._inputs.setdefault(
            "seq", Record("input", call, ["seq"], [], {"kind": "positions"})
        )

    def _parameter(self, op: Op, order: list[Factor]) -> Placed:
        sizes, shape = [each.size for each in order], list(op.call.shape)
        strides = [each.stride for each in order]
        view: Any = {"name": op.call.target, "shape": shape, "offset": op.keys["offset"]}
        is_plain = sizes == shape and strides == [
            math.prod(shape[i + 1 :]) for i in range(len(shape))
        ]
        keys = {"checkpoint": op.call.target if is_plain else view | {"strides": strides}}
        if not op.call.example.requires_grad:
            keys["frozen"] = True
        return Placed(Record("parameter", op.call, self.names(order), [], keys), order)
