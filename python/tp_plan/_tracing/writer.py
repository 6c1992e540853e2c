"""Writes each operator in the graph's terms."""

from __future__ import annotations

import math
from itertools import accumulate
from typing import Any

import torch

from tp_plan._tracing.calls import Evaluator
from tp_plan._tracing.naming import DimNames, is_prefix_of_table
from tp_plan._tracing.ops import Factor, Op, Use, live_ops, unit
from tp_plan._tracing.records import (
    Arrangement,
    Placed,
    Placer,
    Record,
    TooManyDimsError,
    equation,
    labels,
)
from tp_plan._tracing.rotary import rotation_of


def _without(order: list[Factor], *groups: list[Factor]) -> list[Factor]:
    return [factor for factor in order if not any(factor in group for group in groups)]


def _shared_by_name(x: list[str], weight: list[str]) -> int:
    """How many dimensions `linear` would sum over."""
    return max(n for n in range(min(len(x), len(weight) - 1) + 1) if not n or x[-n:] == weight[-n:])


def _broadcasts_by_name(small: Placed, large: Placed) -> bool:
    """Whether `add` would match the dimensions as they are meant."""
    at = len(large.order)
    for factor, name in zip(small.order[::-1], small.record.dims[::-1], strict=True):
        at = max((i for i in range(at) if large.record.dims[i] == name), default=-1)
        if at < 0 or large.order[at] is not factor:
            return False
    return True


class Writer(Placer):
    def __init__(self, names: DimNames, batch: int, evaluate: Evaluator) -> None:
        super().__init__(names, batch)
        self._evaluate = evaluate
        self._rotations: dict[Any, Any] = {}

    def write(self, losses: list[Op]) -> list[Record]:
        kinds = {
            **dict.fromkeys(("layer_norm", "rms_norm"), self._norm),
            **dict.fromkeys(("softmax", "normalise"), self._rows),
            **dict.fromkeys(("slice", "unfold", "fold"), self._window),
            **dict.fromkeys(("mean", "mean_square", "cross_entropy"), self._loss),
        }
        for op in live_ops(losses):
            if op.inputs:
                self.placed[op] = (kinds.get(op.kind) or getattr(self, f"_{op.kind}"))(op)
                self.placed[op].record.keys |= {"dropout": op.keys.get("dropout")}
        return [self.placed[op].record for op in losses]

    def _as_it_is(self, use: Use, op: Op) -> Placed:
        return self.arranged(use, self.order_of(use, op), op)

    def _with_last(self, use: Use, last: list[Factor], op: Op) -> Placed:
        return self.arranged(use, _without(self.order_of(use, op), last) + last, op)

    def _single(self, op: Op, group: str) -> list[Factor]:
        if len(op.groups[group]) > 1:
            raise TooManyDimsError(op.call, f"has several dimensions of {group}")
        return op.groups[group] or [unit()]

    def _broadcast(self, op: Op) -> tuple[list[Placed], list[Factor]]:
        """The result lies as the largest operand does that is no leaf."""
        lead = max(op.inputs, key=lambda use: (len(use.factors), bool(use.op.inputs)))
        order = [factor for factor in self.order_of(lead, op) if factor in op.output]
        if missing := _without(op.output, order):
            order = self.names.tokens_first(order + missing)
        inputs = []
        for use in op.inputs:
            own = [factor for factor in order if factor in use.factors] or use.factors
            is_free = op.kind != "elementwise" or use.op not in self.placed
            inputs.append(self.arranged(use, own, op) if is_free else self._as_it_is(use, op))
        return inputs, order

    def _elementwise(self, op: Op) -> Placed:
        return self._function(op, *self._broadcast(op), op.keys)

    def _function(self, op: Op, inputs: list[Placed], order: list[Factor], keys: Any) -> Placed:
        if keys["function"] == "add" and len(inputs) == 2:
            large, small = sorted(inputs, key=lambda each: -len(each.order))
            if large.order == order and _broadcasts_by_name(small, large):
                return self.make("add", op.call, inputs, order, is_term=keys.get("is_term"))
        if (
            keys["function"] == "multiply"
            and inputs[0].record.kind == "normalise"
            and inputs[-1].record.kind == "parameter"
        ):
            inputs[-1].record.keys["init"] = "ones"
        return self.einsum("elementwise", op.call, inputs, order, **keys)

    def _activation(self, op: Op) -> Placed:
        return self.make("activation", op.call, *self._broadcast(op), **op.keys)

    def _product(self, op: Op) -> Placed:
        a, b, *bias = op.inputs
        for x, weight in ((a, b), (b, a)):
            if weight.op.kind == "parameter" and (found := self._linear(op, x, weight, bias)):
                return found
        inputs = [self._as_it_is(use, op) for use in (a, b)]
        own = [each.order for each in inputs]
        order = self.names.tokens_first(f for f in op.output if f in own[0] or f in own[1])
        summed = [set(each) - set(order) for each in own]
        is_gemm = summed[0] and summed[0] == summed[1]
        product = self.einsum("matmul" if is_gemm else "multiply", op.call, inputs, order)
        if not bias:
            return product
        addend = self._as_it_is(bias[0], op)
        order = order + _without(op.output, order)
        return self._function(op, [product, addend], order, {"function": "add"})

    def _linear(self, op: Op, x: Use, weight: Use, bias: list[Use]) -> Placed | None:
        order = self.order_of(x, op)
        inner = [factor for factor in order if factor in weight.factors]
        outer = [factor for factor in op.output if factor in weight.factors]
        rows = _without(order, inner)
        wanted = [(weight, outer + inner), *((each, outer) for each in bias)]
        if (
            not inner
            or not outer
            or set(inner) & set(outer)
            or set(rows + outer) != set(op.output)
            or any(
                use.op.kind != "parameter" or set(use.factors) != set(own) for use, own in wanted
            )
            or not all(self.is_free(use, own) for use, own in wanted)
            or _shared_by_name(self.names(rows + inner), self.names(outer + inner)) != len(inner)
        ):
            return None
        inputs = [self.arranged(use, own, op) for use, own in [(x, rows + inner), *wanted]]
        for each in inputs[2:]:
            each.record.keys["init"] = "zeros"
        return self.make("linear", op.call, inputs, rows + outer, **op.keys)

    def _embedding(self, op: Op) -> Placed:
        ids, table = op.inputs
        rows = self._single(op, "rows")
        features = _without(table.factors, rows) or [unit()]
        order = self.order_of(ids, op)
        placed = self.arranged(ids, order, op, "labels")
        if placed.record.dims == ["seq"] and ids.op.call.is_known:
            data = self._evaluate(ids.op.call)
            if bool((data == torch.arange(data.shape[-1])).all()):
                placed = Placed(self.positions(ids.op.call), order)
        inputs = [placed, self.arranged(table, rows + features, op)]
        return self.make("embedding", op.call, inputs, order + features, **op.keys)

    def _norm(self, op: Op) -> Placed:
        inputs = [self._with_last(use, op.groups["over"], op) for use in op.inputs]
        initials = ("zeros" if "weight_offset" in op.keys else "ones", "zeros")
        for each, initial in zip(inputs[1:], initials, strict=False):
            each.record.keys["init"] = initial
        return self.make(op.kind, op.call, inputs, inputs[0].order, **op.keys)

    def _labels(self, placed: Placed, factors: list[Factor]) -> list[str]:
        return [labels(placed.record.dims)[placed.order.index(each)] for each in factors]

    def _rows(self, op: Op) -> Placed:
        x = self._as_it_is(op.inputs[0], op)
        keys = {key: op.keys[key] for key in ("log", "centred", "epsilon") if key in op.keys}
        over = self._labels(x, op.groups["over"])
        return self.make(op.kind, op.call, [x], x.order, over=over, **keys)

    def _reduce(self, op: Op) -> Placed:
        x = self._as_it_is(op.inputs[0], op)
        return self.einsum("reduce", op.call, [x], _without(x.order, op.groups["over"]), **op.keys)

    def _window(self, op: Op) -> Placed:
        (use,), old, new = op.inputs, op.groups["from"] or [unit()], op.groups["to"]
        taps = self._single(op, "window") if "window" in op.groups else []
        order = _without(self.order_of(use, op), taps)
        rest = _without(order, old)
        if is_prefix_of_table(op) and self.names(new) == ["seq"]:
            inputs = [Placed(self.positions(op.call), new), self.arranged(use, old + rest, op)]
            return self.make("embedding", op.call, inputs, new + rest, written_out=True)
        # A convolution's GEMM sums over the channels and the taps, so those come last.
        first = min((order.index(each) for each in old if each in order), default=len(rest))
        if op.kind != "slice":
            first = 1 + max((i for i, f in enumerate(rest) if f.size == self.batch), default=-1)
        folds = op.kind == "fold"
        x = self.arranged(use, rest[:first] + old + rest[first:] + (taps if folds else []), op)
        keys = {"from": self._labels(x, old), "to": self.names(new)} | op.keys
        if op.kind == "unfold":
            keys["window"] = self.names(taps)
        result = rest[:first] + new + rest[first:] + ([] if folds else taps)
        return self.make(op.kind, op.call, [x], result, **keys)

    def _concat(self, op: Op) -> Placed:
        along = op.groups["along"]
        pieces = [(use, op.groups[f"piece{i}"]) for i, use in enumerate(op.inputs)]
        orders = [(self.order_of(use, op), own) for use, own in pieces if own and use.op.inputs]
        order, own = orders[0] if orders else (self.names.tokens_first(op.output), along)
        first, rest = min(order.index(each) for each in own), _without(order, own)
        inputs = [self.arranged(use, rest[:first] + own + rest[first:], op) for use, own in pieces]
        result = self.make("concat", op.call, inputs, rest[:first] + along + rest[first:])
        result.record.keys = {"dims": result.record.dims, "along": self._labels(result, along)}
        lengths = (math.prod(factor.size for factor in own) for _, own in pieces[:-1])
        result.record.keys["starts"] = list(accumulate(lengths, initial=0))
        return result

    def _attention(self, op: Op) -> Placed:
        roles = op.groups
        tokens = self.names.tokens_first(roles["batch"] + roles["queries"])
        keys = [roles["keys"][0] if each in roles["queries"] else each for each in tokens]
        queries = tokens + roles["heads"] + roles["group"]
        orders = [
            queries + roles["size"],
            *(keys + roles["heads"] + roles[x] for x in ("size", "values")),
        ]
        inputs = [
            self.arranged(use, order, op) for use, order in zip(op.inputs, orders, strict=False)
        ]
        letters = {
            f: role[0]
            for role in ("batch", "heads", "group", "queries", "keys")
            for f in roles[role]
        }
        own = dict(op.keys)
        for bias in op.inputs[3:]:
            inputs.append(self._as_it_is(bias, op))
            own["bias"] = "".join(letters[factor] for factor in inputs[-1].order)
        return self.make("attention", op.call, inputs, queries + roles["values"], **own)

    def _rotary(self, op: Op) -> Placed:
        use, cos, sin = op.inputs
        features = self._single(op, "features")
        x = self._with_last(use, features, op)
        if (keys := self._rotation(op, x)) is not None:
            positions = Placed(self.positions(op.call), [])
            return self.make("rotary", op.call, [x, positions], x.order, **keys)
        tables = [self._with_last(each, features, op) for each in (cos, sin)]
        return self.einsum("table_rotary", op.call, [x, *tables], x.order, **op.keys)

    def _rotation(self, op: Op, x: Placed) -> Any:
        tables = op.inputs[1:]
        if x.record.dims[:2] != ["seq", "batch"] or not 3 <= len(x.order) <= 5:
            return None
        if any(
            use.factors != [x.order[0], x.order[-1]] or not use.op.call.is_known for use in tables
        ):
            return None
        key = (*(use.op.call for use in tables), op.keys["interleaved"])
        if key not in self._rotations:
            shape = (-1, x.order[0].size, x.order[-1].size)
            cos, sin = (self._evaluate(use.op.call).reshape(shape)[0] for use in tables)
            self._rotations[key] = rotation_of(cos, sin, op.keys["interleaved"])
        return self._rotations[key]

    def _experts(self, op: Op) -> Placed:
        h, e, i = (self._single(op, group) for group in ("hidden", "experts", "inner"))
        x = self._with_last(op.inputs[0], h, op)
        orders = (x.order[:-1] + e, e + i + h, e + i + h, e + h + i)
        others = [
            self.arranged(use, own, op) for use, own in zip(op.inputs[1:], orders, strict=True)
        ]
        return self.make("experts", op.call, [x, *others], x.order, **op.keys)

    def _custom(self, op: Op) -> Placed:
        inputs = [self._as_it_is(use, op) for use in op.inputs]
        order = self.names.tokens_first(op.output)
        factors = list(dict.fromkeys([*(f for each in inputs for f in each.order), *order]))
        letters = equation([], factors).removeprefix("->")
        whole = "".join(c for c, f in zip(letters, factors, strict=True) if f.size != self.batch)
        return self.einsum("custom", op.call, inputs, order, whole=whole or None, **op.keys)

    def _loss(self, op: Op) -> Placed:
        classes = self._single(op, "classes") if op.kind == "cross_entropy" else []
        inputs = [self._with_last(op.inputs[0], classes, op)]
        inputs += [self.arranged(use, inputs[0].order[:-1], op, "labels") for use in op.inputs[1:]]
        loss = self.make(op.kind, op.call, inputs, [])
        loss.record.arrangement = Arrangement.of(op, inputs[0].order, self.batch)
        return loss
