"""The losses of torch.nn."""

from __future__ import annotations

from typing import Any

import torch

from tp_plan._tracing.algebra import Loss
from tp_plan._tracing.calls import Call, substituted
from tp_plan._tracing.nodes import Value
from tp_plan._tracing.translation import Translator, translates

_NONE, _MEAN = 0, 1  # of PyTorch's reductions; the third is the sum


def _total(t: Translator, terms: Value, reduction: int) -> Any:
    if reduction == _NONE:
        return terms
    return t.reduced("mean" if reduction == _MEAN else "sum", terms, None)


@translates("broadcast_tensors")
def broadcast(t: Translator, tensors: list[Value]) -> list[Value]:
    return [each.expanded(t.call.example[0].shape) for each in tensors]


@translates("mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss")
def distance(t: Translator, x: Value, goal: Value, reduction: int, bend: float = 0) -> Any:
    f = t.apply
    error = f("subtract", x, goal)
    terms = f("power", error, 2) if t.call.name == "mse_loss" else f("abs", error)
    if bend > 0:
        near = f("clamp", terms, 0, bend)
        terms = f("multiply", near, f("subtract", terms, f("multiply", near, 0.5)))
        terms = f("divide", terms, 1 if t.call.name == "huber_loss" else bend)
    return _total(t, terms, reduction)


@translates("binary_cross_entropy_with_logits", takes_calls=True)
def logistic(t: Translator, *args: Any) -> Any:
    x, goal, weight, positive, reduction = substituted(args, t.term)
    f = t.apply
    missed = f("softplus", f("multiply", x, -1))
    if positive is not None:
        missed = f("multiply", missed, f("add", f("multiply", f("subtract", positive, 1), goal), 1))
    terms = f("add", f("multiply", f("subtract", 1, goal), x), missed)
    return _total(t, f("multiply", terms, 1 if weight is None else weight), reduction)


@translates("binary_cross_entropy", takes_calls=True)
def binary(t: Translator, *args: Any) -> Any:
    x, goal, weight, reduction = substituted(args, t.term)
    f = t.apply
    yes = f("multiply", goal, f("log", x))
    no = f("multiply", f("subtract", 1, goal), f("log", f("subtract", 1, x)))
    return _total(t, f("multiply", f("add", yes, no), f("multiply", -1, weight or 1)), reduction)


def _labels(labels: torch.Tensor, ignored: int) -> torch.Tensor:
    return torch.where(labels == ignored, -1, labels)


def _shares(
    labels: torch.Tensor, weights: Any, classes: int, ignored: int, smoothing: float, averages: bool
) -> torch.Tensor:
    """What each log-probability counts for in the loss of its row, with the classes last."""
    weights = torch.ones(classes) if weights is None else weights
    is_own = (labels[..., None] == torch.arange(classes)) & (labels != ignored)[..., None]
    shares: torch.Tensor = (
        is_own * (1 - smoothing) + is_own.any(-1, True) * smoothing / classes
    ) * weights
    return torch.div(shares * labels.numel(), (is_own * weights).sum()) if averages else shares


@translates("cross_entropy_loss", "nll_loss", "nll_loss_nd", takes_calls=True)
def cross_entropy(
    t: Translator,
    x: Call,
    goal: Call,
    weights: Any,
    reduction: int,
    ignored: int,
    smoothing: float = 0,
) -> Any:
    logits = t.value(x).moved(1, -1)
    is_soft = goal.example.is_floating_point()
    normalises = t.call.name == "cross_entropy_loss"
    if (goal.is_learned and not is_soft) or (is_soft and (weights or smoothing)):
        raise t.mixing()
    if normalises and reduction == _MEAN and not (is_soft or weights or smoothing):
        return classification(t, logits, t.input(t.derived(_labels, goal, ignored)))
    if is_soft:
        shares = t.value(goal).moved(1, -1)
    else:
        keys = (x.shape[1], ignored, smoothing, reduction == _MEAN)
        shares = t.input(t.derived(_shares, goal, weights, *keys))
    logs = t.rows("softmax", logits, [-1], log=True) if normalises else logits
    terms = t.reduced("sum", t.apply("multiply", logs, shares), -1)
    return _total(t, t.apply("multiply", terms, -1), reduction)


def classification(t: Translator, logits: Value, labels: Value) -> Loss:
    rows = list(range(labels.rank))
    operands: Any = [(logits, [*rows, "classes"]), (labels, rows)]
    groups: Any = {"over": rows, "classes": ["classes"]}
    return Loss([(t.add("cross_entropy", operands, [], groups).node, 1, 0)])
