"""Recognises rotary embeddings: x · cos + x' · sin, where x' is x with each pair turned."""

from __future__ import annotations

import math
from itertools import permutations
from typing import Any

import torch

from tp_plan._tracing.calls import Call, Evaluator, ancestry, substituted

CASTS = {"to", "_to_copy", "type_as", "alias", "contiguous", "clone"}
_MOVES = CASTS | {
    *("slice", "select", "chunk", "split", "split_with_sizes", "unbind", "getitem", "neg", "cat"),
    *("stack", "view", "_unsafe_view", "reshape", "flatten", "unflatten", "unsqueeze"),
}


def without_casts(call: Call) -> Call:
    while call.name in CASTS and call.example.dtype.is_floating_point:
        call = call.args[0]
    return call


def _with_table(product: Any) -> tuple[Call, Call] | None:
    if isinstance(product, Call) and (product := without_casts(product)).name == "mul":
        for x, table in permutations(product.args):
            if isinstance(x, Call) and isinstance(table, Call) and x.is_learned > table.is_learned:
                return without_casts(x), table
    return None


def _moves_between(x: Call, turned: Call) -> list[Call] | None:
    found: dict[Call, Any] = {}
    open_calls = [turned]
    while open_calls:
        call = open_calls.pop()
        if call is x or call in found:
            continue
        if call.name not in _MOVES:
            return None
        found[call] = None
        open_calls += call.sources()
    return ancestry([turned], {x: None})


class RotaryFinder:
    def __init__(self, batch: int) -> None:
        self._batch = batch
        self._known: dict[str, bool | None] = {}

    def rewrite(self, call: Call) -> None:
        """If the sum is a rotation, it becomes one call of that."""
        terms = [_with_table(each) for each in call.args[:2]]
        for plain, other in permutations(terms):
            if plain is None or other is None or call.kwargs:
                return
            (x, cos), (turned, sin) = plain, other
            moves = _moves_between(x, turned) if x.shape == turned.shape == call.shape else None
            if moves and (is_interleaved := self._pairing(x, moves)) is not None:
                call.name, call.args = "rotary", (x, cos, sin, is_interleaved)
                return

    def _pairing(self, x: Call, moves: list[Call]) -> bool | None:
        """Tries the moves on numbers, so that it does not matter how they were written."""
        steps = [(each.name, substituted(each.args, [x, *moves].index)) for each in moves]
        key = repr((x.shape, steps))
        if key not in self._known:
            shape = [size // self._batch if size % self._batch == 0 else size for size in x.shape]
            row = torch.arange(1.0, shape[-1] + 1)
            probe = row.expand(shape).contiguous()
            result = Evaluator(self._batch, 1, {x: probe})(moves[-1])
            self._known[key] = None
            for is_interleaved in (False, True)[: 2 * (1 - shape[-1] % 2)]:
                dim = -1 if is_interleaved else 0
                first, second = row.view((-1, 2) if is_interleaved else (2, -1)).unbind(dim)
                if bool((result == torch.stack([-second, first], dim).flatten()).all()):
                    self._known[key] = is_interleaved
        return self._known[key]


def rotation_of(cos: torch.Tensor, sin: torch.Tensor, is_interleaved: bool) -> Any:
    """The keys of `rotary` that give these tables of [positions, features]; None if none do."""
    positions, size = cos.shape
    pairs = slice(0, None, 2) if is_interleaved else slice(0, size // 2)
    frequencies = torch.atan2(sin[1, pairs].double(), cos[1, pairs].double())
    amplitude = float(cos[0, 0])
    angles = torch.outer(torch.arange(positions, dtype=torch.float64), frequencies)
    angles = angles.repeat_interleave(2, 1) if is_interleaved else angles.repeat(1, 2)
    # The module's own angles are rounded to fp32, so their error grows with the position.
    tolerance = 1e-6 * positions
    errors = (cos - amplitude * angles.cos(), sin - amplitude * angles.sin())
    if size < 4 or frequencies.min() <= 0 or max(each.abs().max() for each in errors) > tolerance:
        return None
    exponents = torch.arange(0, size, 2, dtype=torch.float64) / size
    theta = float(f"{max(float(frequencies[0] / frequencies[1]) ** (size / 2), 1):.4g}")
    divisors = theta**-exponents / frequencies
    keys: dict[str, Any] = {"theta": theta}
    if not torch.allclose(divisors, torch.ones_like(divisors), rtol=1e-6, atol=0):
        if divisors.min() < 1e-3 or divisors.max() > 1e6:
            return None
        keys["scaling"] = {"divisors": [float(f"{each:.8g}") for each in divisors.tolist()]}
    if not math.isclose(amplitude, 1):
        keys["amplitude"] = amplitude
    return keys | ({"interleaved": True} if is_interleaved else {})
