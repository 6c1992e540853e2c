"""Recognises norms and activations that are written out, as one kernel would compute them."""

from __future__ import annotations

import operator
from collections.abc import Callable
from itertools import permutations
from typing import Any

import torch

from tp_plan._tracing.activations import ACTIVATIONS, PROBE, activation_through
from tp_plan._tracing.ops import Op, Use, live_ops, reader_counts

_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "power": operator.pow,
    "exp": torch.exp,
    "erf": torch.erf,
}
_TAKE_DROPOUT = {"product", "elementwise", "activation", "embedding", "layer_norm", "rms_norm"}


def itself(op: Op) -> Use:
    return Use(op, op.output)


def arguments(use: Any, function: str, count: int = 2) -> list[Any]:
    """Those of an elementwise function, each a use or a number; all None if it is no such."""
    if not isinstance(use, Use) or (use.op.kind, use.op.keys.get("function")) != (
        "elementwise",
        function,
    ):
        return [None] * count
    inputs = iter(use.inputs())
    return [use.op.keys[key] if key in use.op.keys else next(inputs) for key in "abc"[:count]]


def _averaged(use: Any) -> Use | None:
    is_mean = isinstance(use, Use) and (use.op.kind, use.op.keys.get("function")) == (
        "reduce",
        "mean",
    )
    return use.inputs()[0] if is_mean else None


def _places_apart(x: Use, read: Use | None, mean: Use) -> list[int] | None:
    """The places of x that a mean runs over, if it reads x and is broadcast back over those."""
    if read is None or read.op is not x.op:
        return None
    pairs = list(enumerate(zip(x.factors, read.factors, strict=True)))
    places = [place for place, (own, other) in pairs if own is not other]
    return None if any(read.factors[place] in mean.factors for place in places) else places


def _uncentred(use: Use) -> tuple[Use, list[int] | None]:
    x, mean = arguments(use, "subtract")
    places = _places_apart(x, _averaged(mean), mean) if isinstance(x, Use) else None
    return (x, places) if places else (use, None)


def _squared(use: Any) -> Use | None:
    (x, power), (one, other) = arguments(use, "power"), arguments(use, "multiply")
    found: Use | None = x if power == 2 else one if one == other else None
    return found


def _find_norm(op: Op) -> None:
    products = [(x, root, -0.5) for x, root in permutations(arguments(itself(op), "multiply"))]
    for x, root, wanted in [*products, (*arguments(itself(op), "divide"), 0.5)]:
        total, power = arguments(root, "power")
        mean, epsilon = arguments(total, "add")
        if mean is None:
            mean, epsilon = total, 0.0
        squared = _squared(_averaged(mean))
        if not (isinstance(x, Use) and squared and isinstance(epsilon, float) and power == wanted):
            continue
        (source, centre), (read, read_centre) = _uncentred(x), _uncentred(squared)
        places = _places_apart(source, read, mean)
        if places and centre == read_centre and centre in (None, places) and 0 <= epsilon <= 1:
            op.kind, op.inputs = "normalise", [source]
            op.groups = {"over": [source.factors[place] for place in places]}
            op.keys = {"centred": centre is not None, "epsilon": epsilon, "written_out": True}
            return


def _find_weights(op: Op) -> None:
    """Of a norm over one dimension."""
    for norm, weight in permutations(arguments(itself(op), "multiply")):
        shifted, offset = arguments(weight, "add")
        weight, offset = (shifted, offset) if isinstance(offset, float) else (weight, 0)
        if _is_vector_of(norm, "normalise", weight):
            keys = dict(norm.op.keys) | ({"weight_offset": offset} if offset else {})
            op.kind = "layer_norm" if keys.pop("centred") else "rms_norm"
            op.inputs, op.groups = [*norm.inputs(), weight], {"over": list(weight.factors)}
            op.keys = ({"written_out": False} if op.kind == "rms_norm" else {}) | keys
            return
    for norm, bias in permutations(arguments(itself(op), "add")):
        if _is_vector_of(norm, "layer_norm", bias) and len(norm.op.inputs) == 2:
            op.kind, op.keys = "layer_norm", dict(norm.op.keys)
            op.inputs, op.groups = [*norm.inputs(), bias], {"over": list(bias.factors)}
            return


def _is_vector_of(norm: Any, kind: str, vector: Any) -> bool:
    return (
        isinstance(norm, Use)
        and isinstance(vector, Use)
        and (norm.op.kind, vector.op.kind) == (kind, "parameter")
        and len(vector.factors) == 1
        and norm.outer(norm.op.groups["over"]) == vector.factors
    )


def _curve(use: Use, depth: int = 0) -> tuple[Use, Any]:
    """The one tensor that a chain of elementwise functions starts from, and the chain at PROBE."""
    name = use.op.keys.get("function", "")
    function = {"elementwise": _FUNCTIONS, "activation": ACTIVATIONS}.get(use.op.kind, {}).get(name)
    if function is None or depth > 10 or (use.op.kind == "activation" and len(use.op.inputs) > 1):
        return use, PROBE
    is_unary = name in ACTIVATIONS or name in ("exp", "erf")
    given = use.inputs() if is_unary else arguments(use, name)
    curves = [_curve(each, depth + 1) if isinstance(each, Use) else (None, each) for each in given]
    sources = [source for source, _ in curves if source]
    if any(source != sources[0] for source in sources):
        return use, PROBE
    return sources[0], function(*(values for _, values in curves))


def _find_activation(op: Op) -> None:
    if op.kind == "activation" and op.keys["function"] == "gelu_tanh":
        op.keys["written_out"] = False
    if op.kind != "elementwise":
        return
    source, values = _curve(itself(op))
    if source.op is not op and (function := activation_through(values)):
        op.kind, op.inputs, op.keys = "activation", [source], {"function": function}


def _find_gate(op: Op) -> None:
    for gate, up in permutations(arguments(itself(op), "multiply")):
        if not (isinstance(gate, Use) and isinstance(up, Use) and gate.op.kind == "activation"):
            continue
        is_learned = up.op.kind not in ("input", "parameter")
        if len(gate.op.inputs) == 1 and set(gate.factors) == set(up.factors) and is_learned:
            op.kind, op.inputs = "activation", [*gate.inputs(), up]
            op.keys = {"function": gate.op.keys["function"]}
            return


def find_patterns(losses: list[Op]) -> None:
    for op in live_ops(losses):
        _find_norm(op)
        _find_weights(op)
        _find_activation(op)
        if op.kind == "mean" and (squared := _squared(op.inputs[0])):
            op.kind, op.inputs = "mean_square", [squared]
    # A gate would hide the curve that it is a part of.
    for op in live_ops(losses):
        _find_gate(op)


def fold_dropout(losses: list[Op]) -> None:
    """In the graph, dropout is a key of the operator before it."""
    ops = live_ops(losses)
    readers = reader_counts(ops)
    for op in ops:
        if op.kind != "dropout":
            continue
        use = op.inputs[0]
        if readers[use.op] > 1 or use.op.kind not in _TAKE_DROPOUT or "dropout" in use.op.keys:
            op.kind, op.keys = "elementwise", op.keys | {"function": "copy"}
            continue
        op.groups = {name: use.outer(group) for name, group in use.op.groups.items()}
        op.kind, op.call, op.inputs = use.op.kind, use.op.call, use.inputs()
        op.keys = use.op.keys | op.keys
