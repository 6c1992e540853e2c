"""Operators as loops over dimensions that may still be split, and views of their results."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

from tp_plan._tracing.calls import Call
from tp_plan._tracing.dims import (
    Axis,
    ConflictError,
    Ref,
    Slot,
    leaves,
    new_axis,
    regroup,
    size_of,
    unite,
)

Letters = Sequence[Hashable]


@dataclass(eq=False)
class Node:
    kind: str
    call: Call
    loops: dict[Hashable, Axis]
    output: Letters
    operands: list[tuple[Value, Letters]] = field(default_factory=list)  # a loop for each axis
    groups: dict[str, Letters] = field(default_factory=dict)  # loops with a role, in order
    keys: dict[str, Any] = field(default_factory=dict)

    def value(self) -> Value:
        return Value(self, [self.loops[letter] for letter in self.output])


@dataclass(eq=False)
class Value:
    """A tensor of PyTorch. A reshape or a transposition only changes its axes."""

    node: Node
    axes: list[Axis]

    @property
    def shape(self) -> list[int]:
        return [size_of(axis) for axis in self.axes]

    @property
    def rank(self) -> int:
        return len(self.axes)

    def permuted(self, order: Sequence[int]) -> Value:
        return Value(self.node, [self.axes[axis] for axis in order])

    def moved(self, axis: int, place: int) -> Value:
        order = list(range(self.rank))
        order.insert(place % self.rank, order.pop(axis))
        return self.permuted(order)

    def expanded(self, shape: Sequence[int]) -> Value:
        axes: list[Axis] = [[]] * (len(shape) - self.rank) + self.axes
        return Value(self.node, [a or new_axis(size) for a, size in zip(axes, shape, strict=True)])

    def refs(self) -> Axis:
        return leaves(ref for axis in self.axes for ref in axis)


def leaf_strides(parameter: Node) -> dict[Slot | None, int]:
    """Where each dimension of a parameter moves in its stored tensor."""
    strides = {}
    for letter, stride in parameter.keys["strides"].items():
        for ref in reversed(leaves(parameter.loops[letter])):
            strides[ref.slot] = stride
            stride *= ref.dim.size
    return strides


def _piece(concat: Node, slot: Slot, start: int, count: int) -> Any:
    (along,) = concat.groups["along"]
    if [ref.slot for ref in leaves(concat.loops[along])] != [slot]:
        return None
    axis = concat.output.index(along)
    for piece, _ in concat.operands:
        if (start, count) == (0, piece.shape[axis]):
            pairs = zip(concat.value().axes, piece.axes, strict=True)
            moved = {
                ref.slot: [own]
                for joined, refs in pairs
                for ref, own in zip(leaves(joined), leaves(refs), strict=False)
            }
            return piece.node, moved | {slot: piece.axes[axis]}
        start -= piece.shape[axis]
    return None


class Builder:
    def __init__(self, batch: int, uncut: set[str]) -> None:
        self.batch = batch
        self.call: Call  # the one that is being translated
        self._uncut = uncut  # stored tensors that must stay one parameter
        self._pieces: dict[Any, Node] = {}

    def add(
        self,
        kind: str,
        operands: Sequence[tuple[Value, Letters]],
        output: Letters,
        groups: dict[str, Letters] | None = None,
        made: dict[Hashable, Axis] | None = None,
        **keys: Any,
    ) -> Value:
        """A letter names a loop. `made` has those that no operand has."""
        loops = dict(made or {})
        united = []
        for value, letters in operands:
            for axis, letter in enumerate(letters):
                if not loops.get(letter):
                    loops[letter] = value.axes[axis]
                elif value.axes[axis]:
                    value = self._united(value, axis, loops[letter])
            united.append((value, letters))
        numbered = {
            letter: [Ref((loop, i), ref.dim) for i, ref in enumerate(axis)]
            for loop, (letter, axis) in enumerate(loops.items())
        }
        return Node(kind, self.call, numbered, output, united, groups or {}, keys).value()

    def mixing(self) -> Exception:
        return self.call.error(
            f"{self.call.name} mixes the samples of a batch, so micro-batches would change it",
            "trace the module without that: for a loss, have it return what the loss reads",
        )

    def _united(self, value: Value, axis: int, loop: Axis) -> Value:
        try:
            unite(loop, value.axes[axis])
        except ConflictError:
            value = self.relabelled(value, axis)
            unite(loop, value.axes[axis])
        return value

    def relabelled(self, value: Value, axis: int) -> Value:
        """Copies an axis into one new dimension, which can then be factored in another way."""
        own = leaves(value.axes[axis])
        outer = own[:1] if own[0].dim.size == self.batch else []
        axes = [*value.axes[:axis], outer, own[len(outer) :], *value.axes[axis + 1 :]]
        copy = self.window("slice", Value(value.node, axes), [axis + 1], [size_of(axes[axis + 1])])
        copy.axes[axis : axis + 2] = [copy.axes[axis] + copy.axes[axis + 1]]
        return copy

    def reshaped(self, value: Value, shape: Sequence[int]) -> Value:
        refs = value.refs()
        ends = list(accumulate((ref.dim.size for ref in refs), lambda a, b: a * b))
        axes: list[Axis] = []
        first, sizes = 0, []
        # Each run of axes that ends where a dimension ends is regrouped by itself.
        for size, end in zip(shape, accumulate(shape, lambda a, b: a * b), strict=True):
            sizes.append(size)
            if end > 1 and end not in ends:
                continue
            last = ends.index(end) + 1 if end > 1 else 0
            try:
                axes += regroup(refs[first:last], sizes)
            except ConflictError:
                runs = Value(value.node, [refs[:first], refs[first:last], refs[last:]])
                return self.reshaped(self.relabelled(runs, 1), shape)
            first, sizes = last, []
        return Value(value.node, axes)

    def window(
        self,
        kind: str,
        value: Value,
        axes: Sequence[int],
        sizes: Sequence[int],
        taps: int = 0,
        **keys: Any,
    ) -> Value:
        """Replaces axes by new ones. With `taps` it adds a last axis, or with `fold` takes one."""
        if any(value.shape[axis] % self.batch == 0 for axis in axes):
            raise self.mixing()
        letters = list(range(value.rank))
        made: dict[Hashable, Axis] = {
            ("to", axis): new_axis(size) for axis, size in zip(axes, sizes, strict=True)
        }
        output: list[Hashable] = [("to", axis) if axis in axes else axis for axis in letters]
        groups: dict[str, Letters] = {"from": list(axes), "to": list(made)}
        if kind == "fold":
            groups["window"] = [output.pop()]
        elif taps:
            made["taps"], groups["window"] = new_axis(taps), ["taps"]
            output.append("taps")
        return self.add(kind, [(value, letters)], output, groups, made, **keys)

    def sliced(self, value: Value, axis: int, start: int, count: int, step: int = 1) -> Value:
        size = value.shape[axis]
        if (start, count, step) == (0, size, 1):
            return value
        is_inside = step == 1 and start >= 0 and start + count <= size
        piece = self.cut(value, axis, start, count) if is_inside else None
        return piece or self.window("slice", value, [axis], [count], start=start, step=step)

    def parameter(self, call: Call) -> Value:
        loops: dict[Hashable, Axis] = {0: new_axis(math.prod(call.shape), (0,))}
        node = Node("parameter", call, loops, [0], keys={"offset": 0, "strides": {0: 1}})
        return node.value()

    def cut(self, value: Value, axis: int, start: int, count: int) -> Value | None:
        """A slice of a parameter or its product as one of its own, or a piece that was joined."""
        outer, *inner = leaves(value.axes[axis])
        unit = size_of(inner)
        if start % unit or count % unit or outer.slot is None:
            return None
        cutter = {"parameter": self._cut_parameter, "product": self._cut_product, "concat": _piece}
        if value.node.kind not in cutter:
            return None
        found = cutter[value.node.kind](value.node, outer.slot, start // unit, count // unit)
        if found is None:
            return None
        node, moved = found
        axes = [[n for ref in leaves(a) for n in moved.get(ref.slot, [ref])] for a in value.axes]
        return Value(node, axes)

    def _cut_parameter(self, node: Node, slot: Slot, start: int, count: int) -> Any:
        if node.call.target in self._uncut:
            return None
        old, strides = node.value().refs(), leaf_strides(node)
        key = (node, len(old), slot, start, count)
        if key not in self._pieces:
            loops: dict[Hashable, Axis] = {
                i: new_axis(count, (i,)) if ref.slot == slot else [Ref((i,), ref.dim)]
                for i, ref in enumerate(old)
            }
            keys = {
                "offset": node.keys["offset"] + start * strides[slot],
                "strides": {i: strides[ref.slot] for i, ref in enumerate(old)},
            }
            self._pieces[key] = Node("parameter", node.call, loops, list(loops), keys=keys)
        piece = self._pieces[key]
        return piece, {ref.slot: piece.loops[i] for i, ref in enumerate(old)}

    def _cut_product(self, node: Node, slot: Slot, start: int, count: int) -> Any:
        operands = []
        for value, letters in node.operands:
            pairs = [
                pair
                for axis, letter in zip(value.axes, letters, strict=True)
                for pair in zip(leaves(axis), leaves(node.loops[letter]), strict=False)
            ]
            spread: Value | None = Value(value.node, [[own] for own, _ in pairs])
            slots = [loop.slot for _, loop in pairs]
            if spread and slot in slots:
                is_weight = value.node.kind == "parameter"
                spread = self.cut(spread, slots.index(slot), start, count) if is_weight else None
            if spread is None:
                return None
            operands.append((spread, slots))
        output = [ref.slot for ref in node.value().refs()]
        piece = self.add("product", operands, output, **node.keys)
        piece.node.call = node.call
        return piece.node, dict(zip(output, piece.axes, strict=True))
