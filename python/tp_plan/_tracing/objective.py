"""The loss of a traced module: its own, or else one that reaches all of its parameters."""

from __future__ import annotations

import math

import torch

from tp_plan._core import InputError
from tp_plan._tracing.algebra import Loss
from tp_plan._tracing.aten.losses import classification
from tp_plan._tracing.calls import Call, ancestry
from tp_plan._tracing.nodes import Node, Value
from tp_plan._tracing.rotary import without_casts
from tp_plan._tracing.translation import Translator


def scored_outputs(outputs: list[Call]) -> list[Call]:
    """A scalar, if there is one. Otherwise the first output, and each that adds parameters."""
    learned = [each for each in outputs if each.is_learned and each.example.is_floating_point()]
    if not learned:
        raise InputError(
            "the module cannot be traced: no tensor that it returns depends on its parameters\n"
            "  return tensors, alone or in a tuple, a list or a dict"
        )
    if scalars := [each for each in learned if not each.shape]:
        return scalars[:1]
    scored: list[Call] = []
    reached: set[Call] = set()
    for output in learned:
        parameters = {each for each in ancestry([output]) if each.name == "parameter"}
        if parameters - reached:
            scored.append(output)
            reached |= parameters
    return scored


def _successors(tokens: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.pad(tokens[:, 1:], (0, 1), value=-1)


def _predicted_tokens(output: Call) -> Call | None:
    """The last argument of tokens, if the output has a score for each row of their table."""
    found = [
        each
        for call in ancestry([output])
        if call.name == "embedding"
        for each in ancestry([call.args[1]])
        if each.name == "argument" and output.shape == (*each.shape, call.args[0].shape[0])
    ]
    return max(found, key=lambda each: each.target) if found and len(output.shape) == 3 else None


def _mean(t: Translator, x: Value, weight: float) -> Node:
    loss: Loss = t.reduced("mean", t.apply("multiply", x, weight), None)
    return loss.terms[0][0]


def _own_losses(t: Translator, loss: Loss, notes: list[str]) -> list[Node]:
    if any(power for _, _, power in loss.terms):
        notes.append(
            "the module's loss grows with the batch, and the graph's is its mean over that"
        )
    if all(node.kind == "mean" for node, _, _ in loss.terms):
        return [_mean(t, node.operands[0][0], weight) for node, weight, _ in loss.terms]
    if len(loss.terms) > 1 or not math.isclose(loss.terms[0][1], 1):
        raise t.call.error(
            "its loss scales a cross-entropy, or adds to one",
            "have it return the cross-entropy alone, or what the loss reads",
        )
    return [loss.terms[0][0]]


def losses_of(t: Translator, outputs: list[Call], notes: list[str]) -> list[Node]:
    """The main loss is the last."""
    results = t.translate(outputs)
    t.call = Call("loss", None, None, line=outputs[0].line)
    if isinstance(results[0], Loss):
        return _own_losses(t, results[0], notes)
    for output in outputs:
        if math.prod(output.shape) % t.batch:
            raise output.error("it returns a tensor without a batch", "give the inputs batch first")
    tokens = _predicted_tokens(without_casts(outputs[0])) if len(outputs) == 1 else None
    if tokens:
        notes.append("the module returns no loss, so it learns to predict each next token")
        labels = t.input(t.derived(_successors, tokens))
        labels.node.keys["predicts"] = True
        return [classification(t, results[0], labels).terms[0][0]]
    notes.append("the module returns no loss, so it is taken to be the mean square of its output")
    return [_mean(t, t.apply("power", each, 2), 1) for each in results[::-1]]
