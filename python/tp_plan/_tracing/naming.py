"""Names dimensions by what they are used for, and chooses the one that is `seq`."""

from __future__ import annotations

from collections.abc import Iterable

from tp_plan._tracing.dims import Dim
from tp_plan._tracing.ops import Factor, Op

# A dimension takes its name from the first of these roles that it has.
_ROLES = {
    ("attention", "queries"): "tokens",
    ("attention", "keys"): "tokens",
    ("attention", "size"): "head_size",
    ("attention", "values"): "head_size",
    ("attention", "group"): "group",
    ("attention", "heads"): "heads",
    ("cross_entropy", "classes"): "classes",
    ("embedding", "rows"): "rows",
    ("experts", "experts"): "experts",
    ("layer_norm", "over"): "hidden",
    ("rms_norm", "over"): "hidden",
    **{(kind, "window"): "taps" for kind in ("unfold", "fold")},
    **{(kind, side): "pixels" for kind in ("unfold", "fold") for side in ("from", "to")},
}


def is_prefix_of_table(op: Op) -> bool:
    """Whether it takes the first rows of a parameter, as learned positions are read."""
    return (
        op.kind == "slice"
        and op.inputs[0].op.kind == "parameter"
        and (op.keys.get("start"), op.keys.get("step")) == (0, 1)
        and len(op.groups["from"]) == len(op.groups["to"]) == 1 < len(op.output)
    )


def _fixed_dims(op: Op) -> Iterable[Factor]:
    if op.kind == "parameter":
        return op.output
    takes_first = op.kind == "slice" and op.keys.get("start") == 0 and not op.groups["to"]
    if takes_first or is_prefix_of_table(op):
        return []
    free = ("over", "queries", "keys", "batch")
    return [factor for name, group in op.groups.items() if name not in free for factor in group]


def _sequence(ops: list[Op], batch: int) -> Dim | None:
    """The length of the first tokens or the first attention, if the workload can set it."""
    fixed = {factor.dim for op in ops for factor in _fixed_dims(op)}
    ids = [op.inputs[0].factors for op in ops if op.kind == "embedding"]
    found = [factors[1] for factors in ids if len(factors) == 2 and factors[0].size == batch]
    found += [op.groups["queries"][0] for op in ops if op.kind == "attention"]
    return next((each.dim for each in found[:1] if each.size > 1 and each.dim not in fixed), None)


class DimNames:
    def __init__(self, ops: list[Op], batch: int) -> None:
        self._batch = batch
        self.seq = _sequence(ops, batch)
        self.sizes: dict[str, int] = {}
        self._roles: dict[Dim, str] = {}
        for (kind, group), role in _ROLES.items():
            for op in ops:
                for factor in op.groups[group] if op.kind == kind else ():
                    self._roles.setdefault(factor.dim, role)

    def __call__(self, factors: Iterable[Factor]) -> list[str]:
        return [self._name(factor.dim) for factor in factors]

    def _name(self, dim: Dim) -> str:
        if dim is self.seq or dim.size == self._batch:
            return "seq" if dim is self.seq else "batch"
        return self.declare("one" if dim.size == 1 else self._roles.get(dim, "features"), dim.size)

    def declare(self, role: str, size: int) -> str:
        name = role if self.sizes.setdefault(role, size) == size else f"{role}_{size}"
        self.sizes[name] = size
        return name

    def tokens_first(self, factors: Iterable[Factor]) -> list[Factor]:
        """With seq first its shards are contiguous. Cross-attention's other lengths follow."""

        def rank(factor: Factor) -> int:
            if self.seq and (factor.dim is self.seq or self._roles.get(factor.dim) == "tokens"):
                return 0
            return 1 if factor.size == self._batch else 2

        return sorted(factors, key=rank)
