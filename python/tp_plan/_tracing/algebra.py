"""Arithmetic on values, in the terms of the graph's general operators."""

from __future__ import annotations

import math
import operator
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from tp_plan._tracing.dims import new_axis
from tp_plan._tracing.nodes import Builder, Letters, Node, Value

Term: TypeAlias = Value | float

_LARGEST = 3e38
_FOLDED = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
}
_NEUTRAL = {"add": 0, "subtract": 0, "multiply": 1, "divide": 1, "power": 1}


class UnknownError(Exception):
    """The graph has no operator for this use of a call."""


@dataclass
class Loss:
    """A sum of means over the batch. A term of a power of 1 was summed over it."""

    terms: list[tuple[Node, float, int]]  # each with its weight, and the power of the batch size


def finite(number: float) -> float:
    return min(max(float(number), -_LARGEST), _LARGEST)


def from_right(value: Value) -> tuple[Value, Letters]:
    return value, range(-value.rank, 0)


class Algebra(Builder):
    def apply(self, function: str, *arguments: Term | Loss) -> Any:
        """An elementwise function, with PyTorch's broadcasting."""
        if any(isinstance(each, Loss) for each in arguments):
            return self._of_losses(function, *arguments)
        values = [each for each in arguments if isinstance(each, Value)]
        first, last = arguments[0], arguments[-1]
        if function == "where" and not isinstance(first, Value):
            return arguments[1 if first else 2]
        if not values and function in _FOLDED:
            return _FOLDED[function](*arguments)
        if not isinstance(last, Value) and _NEUTRAL.get(function) == last:
            return first
        if function in ("add", "multiply") and not isinstance(first, Value):
            return self.apply(function, last, first)
        named = zip("abc", arguments, strict=False)
        numbers = {key: finite(each) for key, each in named if isinstance(each, int | float)}
        rank = max(each.rank for each in values)
        operands = [from_right(each) for each in values]
        keys: dict[str, Any] = {"function": function, **numbers}
        return self.add("elementwise", operands, range(-rank, 0), **keys)

    def _of_losses(self, function: str, one: Any, other: Any = None, *_: Any) -> Loss:
        if function == "subtract":
            return self._of_losses("add", one, self.apply("multiply", other, -1))
        if function in ("add", "multiply") and not isinstance(one, Loss):
            one, other = other, one
        if function == "add" and (isinstance(other, Loss) or other == 0):
            return Loss(one.terms + (other.terms if other else []))
        if function in ("multiply", "divide") and isinstance(other, int | float):
            sign = 1 if function == "multiply" else -1
            power = int(other % self.batch == 0 and other != 0)
            factor = (other / self.batch**power) ** sign
            return Loss([(node, w * factor, p + sign * power) for node, w, p in one.terms])
        raise self.mixing()

    def activation(self, function: str, x: Value) -> Value:
        return self.add("activation", [from_right(x)], range(-x.rank, 0), function=function)

    def reduced(self, function: str, x: Value, axes: Any, keeps: bool = False) -> Any:
        """Over all axes if none is named."""
        axes = [axes] if isinstance(axes, int) else axes or range(x.rank)
        over = {axis % x.rank for axis in axes}
        kept = [axis for axis in range(x.rank) if axis not in over]
        count = math.prod(x.shape[axis] for axis in over)
        operands = [(x, range(x.rank))]
        if count % self.batch == 0:
            if function == "max" or count != math.prod(x.shape):
                raise self.mixing()
            node = self.add("mean", operands, [], {"over": sorted(over)}).node
            return Loss([(node, count / self.batch, 1) if function == "sum" else (node, 1, 0)])
        result = Value(x.node, [x.axes[axis] for axis in kept])
        if count > 1:
            result = self.add("reduce", operands, kept, {"over": sorted(over)}, function=function)
        rest = iter(result.axes)
        axes = [[] if axis in over else next(rest) for axis in range(x.rank)]
        return Value(result.node, axes) if keeps else result

    def rows(self, kind: str, x: Value, over: Sequence[int], **keys: Any) -> Value:
        letters = range(x.rank)
        return self.add(kind, [(x, letters)], letters, {"over": [letters[i] for i in over]}, **keys)

    def product(self, output: Letters, *operands: tuple[Value | None, Letters]) -> Value:
        """An einsum of two tensors. A third is a bias."""
        return self.add("product", [(x, letters) for x, letters in operands if x], output)

    def matmul(self, a: Value, b: Value) -> Value:
        left: list[Hashable] = [*range(2 - a.rank, 0), "m", "k"][-a.rank :]
        right: list[Hashable] = [*range(2 - b.rank, 0), "k", "n"] if b.rank > 1 else ["k"]
        outer = [*range(2 - max(a.rank, b.rank), 0), *"m"[: a.rank - 1], *"n"[: b.rank - 1]]
        return self.product(outer, (a, left), (b, right))

    def linear(self, x: Value, weight: Value, bias: Value | None = None) -> Value:
        rows = list(range(x.rank - 1))
        return self.product([*rows, "o"], (x, [*rows, "i"]), (weight, "oi"), (bias, "o"))

    def concat(self, pieces: Sequence[Value], axis: int) -> Value:
        if len(pieces) == 1:
            return pieces[0]
        letters = list(range(pieces[0].rank))
        axis %= len(letters)
        operands = [
            (piece, [("piece", i) if each == axis else each for each in letters])
            for i, piece in enumerate(pieces)
        ]
        groups: dict[str, Letters] = {f"piece{i}": [("piece", i)] for i in range(len(pieces))}
        made: Any = {axis: new_axis(sum(piece.shape[axis] for piece in pieces))}
        return self.add("concat", operands, letters, groups | {"along": [axis]}, made)
