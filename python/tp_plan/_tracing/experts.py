"""The experts of transformers, whose loop over the chosen ones cannot be exported."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from tp_plan._tracing.activations import PROBE, activation_through
from tp_plan._tracing.calls import Call
from tp_plan._tracing.rotary import without_casts


@torch.library.custom_op("tp_plan::experts", mutates_args=())
def _experts(
    x: Tensor, chosen: Tensor, weights: Tensor, gate_up: Tensor, down: Tensor, function: str
) -> Tensor:
    raise RuntimeError("this operator is only traced")


_experts.register_fake(lambda x, *_: torch.empty_like(x))


def _forward(module: Any, function: str, x: Tensor, chosen: Tensor, weights: Tensor) -> Any:
    return _experts(x, chosen, weights, module.gate_up_proj, module.down_proj, function)


def _activation_of(module: Any) -> str | None:
    """None unless the module is gated experts without biases, in the usual layout."""
    shapes = {name: tuple(each.shape) for name, each in module.named_parameters()}
    if set(shapes) != {"gate_up_proj", "down_proj"} or not hasattr(module, "act_fn"):
        return None
    count, hidden, inner = shapes["down_proj"]
    has_own_gate = hasattr(module, "_apply_gate")
    if shapes["gate_up_proj"] != (count, 2 * inner, hidden):
        return None
    gate, up = PROBE, PROBE.flip(0)
    gated = module._apply_gate(torch.cat([gate, up])) / up if has_own_gate else module.act_fn(gate)
    return activation_through(gated)


@contextlib.contextmanager
def as_one_operator(root: nn.Module) -> Iterator[None]:
    holders = [each for each in root.modules() if hasattr(each, "gate_up_proj")]
    found = {each: function for each in holders if (function := _activation_of(each))}
    for module, function in found.items():
        module.forward = partial(_forward, module, function)
    try:
        yield
    finally:
        for module in found:
            del module.forward


def _last(call: Call, dim: Any) -> bool:
    return dim in (-1, (-1,), len(call.shape) - 1)


def read_router(call: Call) -> None:
    """Gives a call of the experts the router's logits, in place of the choices and weights."""
    x, chosen, weights, *rest = call.args
    weights, is_normalised = without_casts(weights), False
    if weights.name == "div" and getattr(weights.args[1], "name", "") == "sum":
        is_normalised = weights.args[1].args[0] is weights.args[0]
        weights = weights.args[0] if is_normalised else weights
    top = chosen.args[0] if chosen.name == "getitem" else chosen
    scores = without_casts(top.args[0])
    if (
        (top.name, scores.name, weights.name) != ("topk", "softmax", "getitem")
        or weights.args != (top, 0)
        or not _last(scores, scores.args[1])
    ):
        raise call.error(
            "its experts are not chosen by the top k of a softmax",
            "plan a decoder from its config, from which other routers are read",
        )
    call.args = (x, scores.args[0], *rest, top.args[1], is_normalised)
