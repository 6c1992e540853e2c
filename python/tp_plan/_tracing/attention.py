"""Recognises attention: a product, scaled and masked, its softmax, and a second product."""

from __future__ import annotations

from dataclasses import dataclass, field
from itertools import permutations
from typing import Any

import torch

from tp_plan._tracing.aten.layers import causal_mask
from tp_plan._tracing.calls import Derived, Evaluator
from tp_plan._tracing.ops import Factor, Op, Use, broadcast, live_ops, reader_counts, unit
from tp_plan._tracing.patterns import arguments

# A score at or below this has no weight in fp32, and it is still finite in fp16.
_MASKED = -1e4


@dataclass
class _Scores:
    operands: list[Use]
    scale: float = 1
    biases: list[Use] = field(default_factory=list)


def _additive(mask: torch.Tensor, keeps: bool) -> torch.Tensor:
    return torch.where(mask.bool() == keeps, 0.0, 3 * _MASKED)


class AttentionFinder:
    def __init__(self, batch: int, evaluate: Evaluator, derived: Derived) -> None:
        self._batch, self._evaluate, self._derived = batch, evaluate, derived
        self._masks: dict[Any, dict[str, Any] | None] = {}

    def rewrite(self, losses: list[Op]) -> None:
        ops = live_ops(losses)
        self._readers = reader_counts(ops)
        for op in ops:
            if op.kind == "product" and len(op.inputs) == 2:
                any(self._match(op, weights, values) for weights, values in permutations(op.inputs))

    def _scores(self, use: Any, depth: int = 0) -> _Scores | None:
        if not isinstance(use, Use) or self._readers[use.op] > 1 or depth > 6:
            return None
        if use.op.kind == "product":
            return _Scores(use.inputs()) if len(use.op.inputs) == 2 else None
        for function, power in (("multiply", 1), ("divide", -1)):
            inner, number = arguments(use, function)
            found = self._scores(inner, depth + 1) if isinstance(number, float) else None
            if found and not found.biases and number > 0:
                found.scale *= number**power
                return found
        terms = list(permutations(arguments(use, "add")))
        mask, kept, hidden = arguments(use, "where", 3)
        for keeps, (inner, fill) in ((True, (kept, hidden)), (False, (hidden, kept))):
            if isinstance(fill, float) and fill <= _MASKED and mask.op.kind == "input":
                terms = [(inner, self._as_bias(mask, keeps))]
        for inner, bias in terms:
            if isinstance(bias, Use) and (found := self._scores(inner, depth + 1)):
                found.biases.append(bias)
                return found
        return None

    def _as_bias(self, mask: Use, keeps: bool) -> Use:
        own = mask.op
        call = self._derived(_additive, own.call, keeps)
        return Use(Op("input", call, own.output, keys=own.keys, sizes=own.sizes), mask.factors)

    def _match(self, op: Op, weights: Use, v: Use) -> bool:
        keys: dict[str, Any] = {"causal": False}
        if weights.op.kind == "dropout" and self._readers[weights.op] == 1:
            keys["dropout"] = weights.op.keys["dropout"]
            weights = weights.inputs()[0]
        softmax = weights.op
        if softmax.kind != "softmax" or softmax.keys["log"] or self._readers[softmax] > 1:
            return False
        scores, over = self._scores(weights.inputs()[0]), weights.outer(softmax.groups["over"])
        if scores is None or len(over) != 1:
            return False
        q, k = sorted(scores.operands, key=lambda use: over[0] in use.factors)
        groups = self._roles(op, q, k, v, over[0])
        if groups is None:
            return False
        biases = scores.biases
        if len(biases) == 1 and (rules := self._rules(biases[0], groups)):
            keys, biases = keys | rules, []
        if any(set(each.factors) - set(q.factors) - set(k.factors) for each in biases):
            return False
        while len(biases) > 1:
            biases = [_sum(biases[0], biases[1], op), *biases[2:]]
        q, scores.scale = _unscaled(q, scores.scale)
        if not abs(scores.scale**2 * groups["size"][0].size - 1) < 1e-6:
            keys["scale"] = scores.scale
        if not softmax.keys.get("is_fused"):
            keys["written_out"] = True
        op.inputs = [*(broadcast(x, groups["batch"], op.call) for x in (q, k, v)), *biases]
        op.kind, op.groups, op.keys = "attention", groups, keys
        return True

    def _roles(self, op: Op, q: Use, k: Use, v: Use, key: Factor) -> Any:
        """None unless each role has one factor at most."""
        batch = [each for each in op.output if each.size == self._batch]
        of_q, of_k, of_v = ([f for f in x.factors if f not in batch] for x in (q, k, v))
        kept = [each for each in op.output if each not in batch]
        queries = [each for each in kept if each in of_q and each not in of_k]
        # Which of two counts as the group is the same to the result, but not to a mask or to tp.
        queries.sort(key=lambda each: each.dim is key.dim)
        groups = {
            "batch": batch,
            "heads": [each for each in kept if each in of_q and each in of_k and each in of_v],
            "group": queries[:-1],
            "queries": queries[-1:],
            "keys": [key],
            "size": [each for each in of_q if each not in kept],
            "values": [each for each in kept if each not in of_q],
        }
        shared = [*groups["heads"], key]
        if (
            any(len(group) > 1 for group in groups.values())
            or not (batch and groups["size"] and groups["values"])
            or set(of_k) != {*shared, *groups["size"]}
            or set(of_v) != {*shared, *groups["values"]}
            or set(of_q) != {*groups["heads"], *queries, *groups["size"]}
        ):
            return None
        return groups | {role: groups[role] or [unit()] for role in ("heads", "queries")}

    def _rules(self, bias: Use, groups: dict[str, list[Factor]]) -> dict[str, Any] | None:
        """The keys that stand for a mask, if it is causal."""
        (query,), (key,), call = groups["queries"], groups["keys"], bias.op.call
        is_square = query.size == key.size and bias.factors == [query, key]
        if bias.op.kind != "input" or not call.is_known or not is_square:
            return None
        if any(source.target is causal_mask for source in call.sources()):
            return {"causal": True}
        if call not in self._masks:
            data = self._evaluate(call)
            data = data[(0,) * (data.ndim - 2)]
            window = int((data[-1] == 0).sum())
            seen = causal_mask(key.size, key.size).triu(1 - window)
            rules = {"causal": True} | ({"window": window} if window < key.size else {})
            is_causal = window > 0 and data.shape == seen.shape and torch.equal(data == 0, seen)
            self._masks[call] = rules if is_causal and data[~seen].max() <= _MASKED else None
        return self._masks[call]


def _unscaled(q: Use, scale: float) -> tuple[Use, float]:
    inner, number = arguments(q, "multiply")
    return (inner, scale * number) if isinstance(number, float) and number > 0 else (q, scale)


def _sum(one: Use, other: Use, reader: Op) -> Use:
    factors = list(dict.fromkeys(one.factors + other.factors))
    op = Op("elementwise", reader.call, list(factors), [one, other], keys={"function": "add"})
    return Use(op, factors)
