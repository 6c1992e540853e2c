"""Convolution, pooling and upsampling."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from tp_plan._tracing.algebra import UnknownError, finite
from tp_plan._tracing.dims import new_axis
from tp_plan._tracing.nodes import Value
from tp_plan._tracing.translation import Translator, translates


def _each(numbers: Any, count: int) -> list[int]:
    listed = [numbers] if isinstance(numbers, int) else list(numbers)
    return listed * count if len(listed) == 1 else listed


def _slide(
    t: Translator, kind: str, x: Value, kernel: Sequence[int], *rest: Any, **keys: Any
) -> Value:
    """`rest` is the stride, the padding and the dilation. The taps are the last axis."""
    count = len(kernel)
    folds = kind == "fold"
    axes = range(x.rank - folds - count, x.rank - folds)
    own, made = [x.shape[axis] for axis in axes], t.shape[-count:]
    sizes, counts = (made, own) if folds else (own, made)
    steps, pads, dilations = (_each(each, count) for each in rest)
    if math.prod(kernel) == 1 and list(made) == own and not any(pads):
        return Value(x.node, x.axes[:-1] if folds else [*x.axes, []])
    names = ("size", "count", "taps", "start", "step", "dilation")
    columns = zip(sizes, counts, kernel, [-pad for pad in pads], steps, dilations, strict=True)
    grid = [dict(zip(names, column, strict=True)) for column in columns]
    return t.window(kind, x, axes, made, math.prod(kernel), grid=grid, **keys)


@translates("conv1d", "conv2d", "conv3d")
def convolution(
    t: Translator,
    x: Value,
    weight: Value,
    bias: Any,
    step: Any,
    pad: Any,
    dilation: Any,
    groups: int,
) -> Value:
    outputs, inputs, *kernel = weight.shape
    if x.rank != weight.rank:
        raise UnknownError
    if isinstance(pad, str):
        spans = zip(kernel, _each(dilation, len(kernel)), strict=True)
        pad = [(taps - 1) * gap // 2 if pad == "same" else 0 for taps, gap in spans]
    windows = _slide(t, "unfold", x, kernel, step, pad, dilation)
    windows = t.reshaped(windows, [x.shape[0], groups, inputs, *windows.shape[2:]])
    weight = t.reshaped(weight, [groups, outputs // groups, inputs, math.prod(kernel)])
    bias = bias and t.reshaped(bias, [groups, outputs // groups])
    places = list(range(len(kernel)))
    operands: Any = [(windows, ["b", "g", "i", *places, "t"]), (weight, "goit"), (bias, "go")]
    return t.reshaped(t.product(["b", "g", "o", *places], *operands), t.shape)


@translates("conv_transpose1d", "conv_transpose2d", "conv_transpose3d")
def transposed_convolution(t: Translator, x: Value, weight: Value, bias: Any, *rest: Any) -> Any:
    step, pad, _, groups, dilation = rest
    inputs, outputs, *kernel = weight.shape
    if groups != 1 or x.rank != weight.rank:
        raise UnknownError
    places = list(range(len(kernel)))
    weight = t.reshaped(weight, [inputs, outputs, math.prod(kernel)])
    windows = t.product(["b", "o", *places, "t"], (x, ["b", "i", *places]), (weight, "iot"))
    result = _slide(t, "fold", windows, kernel, step, pad, dilation)
    return (
        t.apply("add", result, Value(bias.node, bias.axes + [[]] * len(kernel))) if bias else result
    )


def _spatial_rank(t: Translator) -> int:
    return next(int(letter) for letter in t.call.name if letter.isdigit())


@translates("max_pool1d", "max_pool2d", "max_pool3d")
def max_pool(
    t: Translator, x: Value, kernel: Any, step: Any, pad: Any, dilation: Any, _: bool
) -> Any:
    kernel = _each(kernel, _spatial_rank(t))
    windows = _slide(t, "unfold", x, kernel, step or kernel, pad, dilation, fill=finite(-math.inf))
    return t.reduced("max", windows, -1)


@translates("avg_pool1d", "avg_pool2d", "avg_pool3d")
def mean_pool(t: Translator, x: Value, kernel: Any, step: Any, pad: Any, *rest: Any) -> Any:
    rounds_up, counts_padding, *divisor = rest
    kernel = _each(kernel, _spatial_rank(t))
    if rounds_up or any(divisor) or (any(_each(pad, 1)) and not counts_padding):
        raise UnknownError
    return t.reduced("mean", _slide(t, "unfold", x, kernel, step or kernel, pad, 1), -1)


def _ratios(larger: Sequence[int], smaller: Sequence[int], count: int) -> list[int]:
    pairs = list(zip(larger[-count:], smaller[-count:], strict=True))
    if any(large % small for large, small in pairs):
        raise UnknownError
    return [large // small for large, small in pairs]


@translates(*(f"adaptive_{kind}_pool{rank}d" for kind in ("avg", "max") for rank in (1, 2, 3)))
def adaptive_pool(t: Translator, x: Value, sizes: Sequence[int]) -> Any:
    is_max, count = "max" in t.call.name, _spatial_rank(t)
    sizes, function = _each(sizes, count), "max" if is_max else "mean"
    if math.prod(sizes) == 1:
        result = t.reduced(function, x, range(-count, 0), keeps=True)
        return [result] if is_max else result
    if is_max:
        raise UnknownError
    kernel = _ratios(x.shape, sizes, count)
    return t.reduced(function, _slide(t, "unfold", x, kernel, kernel, 0, 1), -1)


@translates("upsample_nearest1d", "upsample_nearest2d", "upsample_nearest3d")
def upsample(t: Translator, x: Value, *_: Any) -> Value:
    kernel = _ratios(t.shape, x.shape, _spatial_rank(t))
    return _slide(
        t, "fold", Value(x.node, [*x.axes, new_axis(math.prod(kernel))]), kernel, kernel, 0, 1
    )
