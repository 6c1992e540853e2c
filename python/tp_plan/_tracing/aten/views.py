"""Operators that only move elements."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

from tp_plan._tracing.algebra import UnknownError, finite
from tp_plan._tracing.calls import Call
from tp_plan._tracing.dims import new_axis
from tp_plan._tracing.nodes import Value
from tp_plan._tracing.rotary import CASTS
from tp_plan._tracing.translation import Translator, translates


@translates(*CASTS, "lift_fresh_copy", "resolve_conj", takes_calls=True)
def cast(t: Translator, x: Call, *_: Any, **__: Any) -> Any:
    is_exact = t.call.example.is_floating_point() or t.call.example.dtype == x.example.dtype
    if not is_exact or x.example.is_complex():
        raise UnknownError
    return t.value(x)


@translates("copy")
def copy(t: Translator, _: Value, source: Value, *__: Any) -> Value:
    return source.expanded(t.shape)


@translates("view", "_unsafe_view", "reshape", "view_as", "reshape_as", takes_calls=True)
@translates("flatten", "unflatten", "squeeze", "unsqueeze", takes_calls=True)
def reshape(t: Translator, x: Call, *_: Any) -> Value:
    if x.example.dtype != t.call.example.dtype:
        raise UnknownError
    return t.reshaped(t.value(x), t.shape)


@translates("expand", "expand_as", "broadcast_to", takes_calls=True)
def expand(t: Translator, x: Call, *_: Any, **__: Any) -> Any:
    return t.value(x).expanded(t.shape)


@translates("permute")
def permute(_: Translator, x: Value, order: Sequence[int]) -> Value:
    return x.permuted(order)


@translates("transpose", "swapaxes", "swapdims", "t", "mT")
def transpose(_: Translator, x: Value, one: int = -1, other: int = -2) -> Value:
    order = list(range(x.rank))
    if x.rank > 1:
        order[one], order[other] = order[other], order[one]
    return x.permuted(order)


@translates("numpy_T")
def reverse(_: Translator, x: Value) -> Value:
    return x.permuted(range(x.rank)[::-1])


@translates("movedim", "moveaxis")
def move(_: Translator, x: Value, axis: Any, place: Any) -> Value:
    if not isinstance(axis, int):
        raise UnknownError
    return x.moved(axis, place)


@translates("repeat", "tile")
def repeat(t: Translator, x: Value, _: Any) -> Value:
    axes = [*([] for _ in range(len(t.shape) - x.rank)), *x.axes]
    sizes = zip(t.shape, Value(x.node, axes).shape, axes, strict=True)
    return Value(x.node, [new_axis(size // own) + axis for size, own, axis in sizes])


@translates("repeat_interleave")
def interleave(_: Translator, x: Value, times: Any, axis: int | None, **__: Any) -> Value:
    if not isinstance(times, int) or axis is None:
        raise UnknownError
    axes = list(x.axes)
    axes[axis] = axes[axis] + new_axis(times)
    return Value(x.node, axes)


@translates("slice")
def take_slice(t: Translator, x: Value, axis: int, start: Any, end: Any, step: int) -> Value:
    taken = range(x.shape[axis])[start:end:step]
    return t.sliced(x, axis % x.rank, taken.start, len(taken), step)


@translates("narrow")
def narrow(t: Translator, x: Value, axis: int, start: int, count: int) -> Value:
    return t.sliced(x, axis % x.rank, start % x.shape[axis], count)


@translates("select")
def select(t: Translator, x: Value, axis: int, index: int) -> Value:
    result = narrow(t, x, axis, index, 1)
    return Value(result.node, [a for i, a in enumerate(result.axes) if i != axis % x.rank])


@translates("unbind")
def unbind(t: Translator, x: Value, axis: int) -> list[Value]:
    return [select(t, x, axis, index) for index in range(x.shape[axis])]


@translates("split", "split_with_sizes", "chunk", "tensor_split", "unsafe_chunk", "unsafe_split")
def split(t: Translator, x: Value, _: Any, axis: int) -> list[Value | None]:
    counts = [each.shape[axis] for each in t.call.example]
    pieces = zip(accumulate(counts, initial=0), counts, strict=False)
    return [t.sliced(x, axis % x.rank, start, count) if count else None for start, count in pieces]


@translates("flip")
def flip(t: Translator, x: Value, axes: Sequence[int]) -> Value:
    for axis in axes:
        x = t.sliced(x, axis % x.rank, x.shape[axis] - 1, x.shape[axis], -1)
    return x


@translates("roll")
def roll(t: Translator, x: Value, shifts: Sequence[int], axes: Sequence[int]) -> Value:
    if not axes:
        raise UnknownError
    for shift, axis in zip(shifts, axes, strict=True):
        size = x.shape[axis]
        if last := shift % size:
            x = t.concat(
                [narrow(t, x, axis, -last, last), narrow(t, x, axis, 0, size - last)], axis
            )
    return x


@translates("cat", "concat", "concatenate", takes_calls=True)
def cat(t: Translator, pieces: Sequence[Call], axis: int) -> Value:
    return t.concat([t.value(each) for each in pieces if 0 not in each.shape], axis)


@translates("stack")
def stack(t: Translator, pieces: Sequence[Value], axis: int) -> Value:
    axis %= len(t.shape)
    return t.concat([Value(x.node, [*x.axes[:axis], [], *x.axes[axis:]]) for x in pieces], axis)


@translates("slice_scatter")
def write_slice(
    t: Translator, x: Value, piece: Value, axis: int, start: Any, end: Any, step: int
) -> Value:
    size = x.shape[axis]
    taken = range(size)[start:end]
    if step != 1:
        if size % step or len(taken[::step]) != size // step:
            raise UnknownError
        axis %= x.rank
        spread = t.reshaped(x, [*x.shape[:axis], size // step, step, *x.shape[axis + 1 :]])
        return t.reshaped(write_index(t, spread, piece, axis + 1, taken.start), t.shape)
    before = [narrow(t, x, axis, 0, taken.start)] if taken.start else []
    after = [narrow(t, x, axis, taken.stop, size - taken.stop)] if taken.stop < size else []
    return t.concat([*before, piece, *after], axis)


@translates("select_scatter")
def write_index(t: Translator, x: Value, piece: Value, axis: int, index: int) -> Value:
    axis, index = axis % x.rank, index % x.shape[axis]
    piece = Value(piece.node, [*piece.axes[:axis], [], *piece.axes[axis:]])
    return write_slice(t, x, piece, axis, index, index + 1, 1)


@translates("constant_pad_nd")
def pad_with(t: Translator, x: Value, widths: Sequence[int], fill: float | None) -> Value:
    for back, before in enumerate(widths[::2]):
        axis = x.rank - 1 - back
        if before or widths[2 * back + 1]:
            x = t.window("slice", x, [axis], [t.shape[axis]], start=-before, fill=finite(fill or 0))
    return x


@translates("pad")
def pad(t: Translator, x: Value, widths: Sequence[int], mode: str, fill: float | None) -> Value:
    if mode != "constant":
        raise UnknownError
    return pad_with(t, x, widths, fill)


@translates("pixel_shuffle")
def pixel_shuffle(t: Translator, x: Value, scale: int) -> Value:
    *_, channels, height, width = x.shape
    x = t.reshaped(x, [math.prod(x.shape[:-3]), channels // scale**2, scale, scale, height, width])
    return t.reshaped(x.permuted([0, 1, 4, 2, 5, 3]), t.shape)


@translates("index_select", takes_calls=True)
def index_select(t: Translator, x: Call, axis: int, indices: Call) -> Any:
    value = t.value(x)
    if indices.is_learned or indices.example.dtype.itemsize == 1:
        raise UnknownError
    axis %= value.rank
    if value.node.kind == "parameter" and axis == 0 and value.rank > 1:
        return lookup(t, value, t.input(indices), written_out=True)
    if not indices.is_known or len(indices.shape) != 1:
        raise UnknownError
    places = (t.evaluate(indices) % value.shape[axis]).tolist()
    step = places[1] - places[0] if len(places) > 1 else 1
    if step == 0 or places != [places[0] + i * step for i in range(indices.shape[0])]:
        raise UnknownError
    return t.sliced(value, axis, places[0], len(places), step)


@translates("index", takes_calls=True)
def index(t: Translator, x: Call, indices: Sequence[Call | None]) -> Any:
    given = [(axis, each) for axis, each in enumerate(indices) if each is not None]
    if len(given) != 1:
        raise UnknownError
    return index_select(t, x, *given[0])


def lookup(t: Translator, table: Value, ids: Value, **keys: Any) -> Value:
    places, features = range(ids.rank), range(1 - table.rank, 0)
    operands: Any = [(ids, places), (table, ["rows", *features])]
    return t.add("embedding", operands, [*places, *features], {"rows": ["rows"]}, **keys)
