"""Linears, embeddings, norms, dropout, attention and experts."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch

from tp_plan._tracing.algebra import UnknownError, from_right
from tp_plan._tracing.aten.views import lookup
from tp_plan._tracing.calls import Call
from tp_plan._tracing.dims import leaves, new_axis
from tp_plan._tracing.nodes import Value
from tp_plan._tracing.translation import Translator, translates


@translates("linear", takes_calls=True)
def linear(t: Translator, x: Call, weight: Call, bias: Call | None) -> Value:
    value, matrix = t.value(x), t.value(weight)
    addend = t.value(bias) if bias else None
    if matrix.rank != 2:
        raise UnknownError
    joins_features = value.node.groups.get("along") == [value.rank - 1] and x.name == "cat"
    if joins_features and t.users[x] == t.users[weight] == 1 and matrix.node.kind == "parameter":
        pieces = [piece for piece, _ in value.node.operands]
        if all(piece.node.kind != "input" for piece in pieces) and (
            result := _sum_of_terms(t, pieces, matrix, addend)
        ):
            return result
    return t.linear(value, matrix, addend)


def _sum_of_terms(
    t: Translator, pieces: list[Value], matrix: Value, bias: Value | None
) -> Value | None:
    """Features that are joined only to be multiplied can stay apart, and so can stay split."""
    unit = min(piece.shape[-1] for piece in pieces)
    start = 0
    total: Value | None = None
    for piece in pieces:
        size, features = piece.shape[-1], leaves(piece.axes[-1])
        columns = t.cut(matrix, 1, start, size)
        if columns is None:
            return None
        # In periods of one length, the pieces of the matrix can be one DTensor.
        if len(features) == 1 and 1 < unit < size and size % unit == 0:
            features[0].dim.split(size // unit)
            features[0].dim.parts[0].stays_apart = True
        term = t.linear(piece, columns, None if total else bias)
        if total:
            total.node.keys["is_term"] = term.node.keys["is_term"] = True
        total = t.apply("add", total, term) if total else term
        start += size
    return total


@translates("embedding", takes_calls=True)
def embedding(
    t: Translator, table: Call, ids: Call, padding: int, by_count: bool, _: bool
) -> Value:
    if ids.is_learned or by_count or t.value(table).node.kind != "parameter":
        raise UnknownError
    keys = {"padding_id": padding} if padding >= 0 else {}
    return lookup(t, t.value(table), t.input(ids), **keys)


def _affine(t: Translator, x: Value, weight: Any, bias: Any, trailing: int = 0) -> Any:
    for function, each in (("multiply", weight), ("add", bias)):
        if each is not None:
            x = t.apply(function, x, Value(each.node, each.axes + [[]] * trailing))
    return x


def _normalised(t: Translator, x: Value, last: int, epsilon: float, centred: bool = True) -> Value:
    if math.prod(x.shape[-last:]) == 1:
        raise UnknownError
    return t.rows("normalise", x, range(-last, 0), centred=centred, epsilon=epsilon)


@translates("layer_norm")
def layer_norm(
    t: Translator, x: Value, shape: Sequence[int], weight: Any, bias: Any, epsilon: float, _: bool
) -> Any:
    return _affine(t, _normalised(t, x, len(shape), epsilon), weight, bias)


@translates("rms_norm")
def rms_norm(t: Translator, x: Value, shape: Sequence[int], weight: Any, epsilon: Any) -> Any:
    epsilon = torch.finfo(torch.float32).eps if epsilon is None else epsilon
    return _affine(t, _normalised(t, x, len(shape), epsilon, centred=False), weight, None)


@translates("group_norm")
def group_norm(
    t: Translator, x: Value, groups: int, weight: Any, bias: Any, epsilon: float, _: bool
) -> Any:
    grouped = t.reshaped(x, [x.shape[0], groups, x.shape[1] // groups, *x.shape[2:]])
    result = t.reshaped(_normalised(t, grouped, x.rank - 1, epsilon), t.shape)
    return _affine(t, result, weight, bias, x.rank - 2)


@translates("_weight_norm")
def weight_norm(t: Translator, direction: Value, length: Value, kept: int) -> Any:
    axes = [axis for axis in range(direction.rank) if axis != kept]
    squares = t.reduced("sum", t.apply("power", direction, 2), axes, keeps=True)
    return t.apply("multiply", direction, t.apply("divide", length, t.apply("power", squares, 0.5)))


def _inverse_deviation(variance: torch.Tensor, epsilon: float) -> torch.Tensor:
    return torch.rsqrt(variance + epsilon)


@translates("batch_norm", "instance_norm", "_native_batch_norm_legit_no_training", takes_calls=True)
@translates("_native_batch_norm_legit_functional", "_native_batch_norm_legit", takes_calls=True)
def channel_norm(t: Translator, x: Call, *args: Any) -> Any:
    weight, bias = (each and t.value(each) for each in args[:2])
    value, trailing = t.value(x), len(x.shape) - 2
    is_frozen = t.call.name.endswith("no_training") or args[4] is False
    if is_frozen:
        epsilon = args[5] if t.call.name.endswith("no_training") else args[6]
        gain = t.input(t.derived(_inverse_deviation, args[3], epsilon))
        shift = t.input(t.derived(torch.neg, args[2]))
        value = _affine(t, _affine(t, value, None, shift, trailing), gain, None, trailing)
    elif t.call.name == "instance_norm":
        value = _normalised(t, value, trailing, args[6])
    else:
        raise t.call.error(
            "batch norm mixes the samples of a batch, so micro-batches would change it",
            "freeze its statistics with .eval(), or use GroupNorm",
        )
    result = _affine(t, value, weight, bias, trailing)
    return [result] if t.call.name.startswith("_native") else result


@translates("dropout", "native_dropout", "feature_dropout")
def dropout(t: Translator, x: Value, share: float, is_training: bool) -> Any:
    if is_training and share > 0:
        if t.call.name == "feature_dropout":
            raise UnknownError
        x = t.add("dropout", [from_right(x)], range(-x.rank, 0), dropout=share)
    return [x] if t.call.name == "native_dropout" else x


def causal_mask(queries: int, keys: int) -> torch.Tensor:
    return torch.ones(queries, keys, dtype=torch.bool).tril()


@translates("scaled_dot_product_attention", takes_calls=True)
def attention(
    t: Translator,
    query: Call,
    key: Call,
    value: Call,
    mask: Call | None,
    share: float,
    is_causal: bool,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Value:
    """It is written out, and recognised again just as one that the module wrote out."""
    q, k, v = t.value(query), t.value(key), t.value(value)
    if enable_gqa:
        group = new_axis(q.shape[-3] // k.shape[-3])
        k, v = (Value(x.node, [*x.axes[:-3], x.axes[-3] + group, *x.axes[-2:]]) for x in (k, v))
    if k.shape[-2] == 1:
        raise UnknownError
    scores = t.matmul(q, k.moved(-1, -2))
    scores = t.apply("multiply", scores, q.shape[-1] ** -0.5 if scale is None else scale)
    if is_causal:
        scores = t.apply(
            "where", t.input(t.derived(causal_mask, *scores.shape[-2:])), scores, -math.inf
        )
    elif mask and mask.example.dtype == torch.bool:
        scores = t.apply("where", t.term(mask), scores, -math.inf)
    elif mask:
        scores = t.apply("add", scores, t.term(mask))
    weights = t.rows("softmax", scores, [-1], log=False, is_fused=True)
    return t.matmul(dropout(t, weights, share, True), v)


@translates("rotary")
def rotary(t: Translator, x: Value, cos: Value, sin: Value, is_interleaved: bool) -> Value:
    operands = [from_right(each) for each in (x, cos, sin)]
    groups: Any = {"features": [-1]}
    return t.add("rotary", operands, range(-x.rank, 0), groups, interleaved=is_interleaved)


@translates("experts")
def experts(
    t: Translator,
    x: Value,
    logits: Value,
    gate_up: Value,
    down: Value,
    function: str,
    top_k: int,
    normalised: bool,
) -> Value:
    inner = down.shape[2]
    gate, up = (t.sliced(gate_up, 1, start, inner) for start in (0, inner))
    operands = [(x, "th"), (logits, "te"), (gate, "eih"), (up, "eih"), (down, "ehi")]
    groups: Any = {"hidden": "h", "experts": "e", "inner": "i"}
    keys = {"function": function, "top_k": top_k, "scoring": "softmax", "normalised": normalised}
    return t.add("experts", operands, "th", groups, None, **keys)
