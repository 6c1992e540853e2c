"""Operators whose dimensions are settled. Each has its own factors, as an einsum has letters."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import permutations
from typing import Any, NamedTuple

from tp_plan._tracing.calls import Call
from tp_plan._tracing.dims import Dim, Slot, leaves
from tp_plan._tracing.nodes import Node, leaf_strides

# These cannot broadcast an operand along any of its loops.
_NEED_WHOLE_OPERANDS = ("concat", "experts", "cross_entropy", "mean", "dropout")


@dataclass(eq=False)
class Factor:
    dim: Dim
    places: list[int] = field(default_factory=list)  # among its node's loops, before any merging
    stride: int = 1  # in a parameter's stored tensor

    @property
    def size(self) -> int:
        return self.dim.size


class Use(NamedTuple):
    op: Op
    factors: list[Factor]  # the reader's, for each of the operator's `output`

    def inputs(self) -> list[Use]:
        """What the operator reads, in the terms of its own reader."""
        return [Use(each.op, self.outer(each.factors)) for each in self.op.inputs]

    def outer(self, factors: Iterable[Factor]) -> list[Factor]:
        names = dict(zip(self.op.output, self.factors, strict=True))
        return [names.get(factor, factor) for factor in factors]


@dataclass(eq=False)
class Op:
    kind: str
    call: Call
    output: list[Factor]
    inputs: list[Use] = field(default_factory=list)
    groups: dict[str, list[Factor]] = field(default_factory=dict)
    keys: dict[str, Any] = field(default_factory=dict)
    sizes: list[int] = field(default_factory=list)  # of those places

    def lists(self) -> list[list[Factor]]:
        return [*(use.factors for use in self.inputs), self.output, *self.groups.values()]

    def factors(self) -> list[Factor]:
        return list(dict.fromkeys(factor for each in self.lists() for factor in each))


def unit() -> Factor:
    return Factor(Dim(1))


def in_order(ends: Iterable[Any], sources: Any) -> list[Any]:
    """The ends and all that leads to them, each after its sources."""
    found: dict[Any, None] = {}
    stack = [(end, False) for end in ends][::-1]
    while stack:
        item, is_ready = stack.pop()
        if is_ready:
            found[item] = None
        elif item not in found:
            stack += [(item, True), *((source, False) for source in sources(item)[::-1])]
    return list(found)


def live_ops(ends: Iterable[Op]) -> list[Op]:
    return in_order(ends, lambda op: [use.op for use in op.inputs])


def live_nodes(ends: Iterable[Node]) -> list[Node]:
    return in_order(ends, lambda node: [value.node for value, _ in node.operands])


def reader_counts(ops: Iterable[Op]) -> Counter[Op]:
    return Counter(use.op for op in ops for use in op.inputs)


def broadcast(use: Use, wanted: Iterable[Factor], call: Call) -> Use:
    """The tensor, repeated along those of the factors that it lacks."""
    missing = [factor for factor in wanted if factor not in use.factors]
    if not missing:
        return use
    new = [Factor(factor.dim) for factor in missing]
    if use.op.kind == "input":
        own = [Factor(each.dim, list(each.places)) for each in use.op.output]
        op = Op("input", use.op.call, own + new, keys=use.op.keys, sizes=use.op.sizes)
    else:
        own = [Factor(each.dim) for each in use.op.output]
        op = Op("elementwise", call, own + new, [Use(use.op, list(own))], keys={"function": "copy"})
    return Use(op, use.factors + missing)


def resolve(ends: list[Node]) -> list[Op]:
    """Gives the operator of each end. No dimension is split after this."""
    done: dict[Node, tuple[Op, list[Slot | None]]] = {}
    for node in live_nodes(ends):
        done[node] = _resolved(node, done)
    return [done[node][0] for node in ends]


def _resolved(node: Node, done: dict[Node, tuple[Op, list[Slot | None]]]) -> Any:
    loops = {letter: leaves(axis) for letter, axis in node.loops.items()}
    refs = [ref for axis in loops.values() for ref in axis]
    factors = {ref.slot: Factor(ref.dim, [place]) for place, ref in enumerate(refs)}
    if node.kind == "parameter":
        for slot, stride in leaf_strides(node).items():
            factors[slot].stride = stride

    def of(letters: Any) -> list[Factor]:
        return [factors[ref.slot] for letter in letters for ref in loops[letter]]

    one = unit()
    groups = {name: of(letters) for name, letters in node.groups.items()}
    op = Op(node.kind, node.call, [], [], groups, dict(node.keys), [ref.dim.size for ref in refs])
    kept = of(node.output)
    needed = {f for f in factors.values() if f not in kept or node.kind in _NEED_WHOLE_OPERANDS}
    needed.update(factor for group in groups.values() for factor in group)
    for value, letters in node.operands:
        own = {
            ref.slot: factor
            for axis, letter in zip(value.axes, letters, strict=True)
            for ref, factor in zip(leaves(axis), of([letter]), strict=False)
        }
        source, slots = done[value.node]
        use = Use(source, [one if slot is None else own[slot] for slot in slots])
        is_turned = node.kind == "rotary" and not op.inputs
        wanted = [factor for factor in of(letters) if factor in needed or is_turned]
        op.inputs.append(broadcast(use, wanted, node.call))
    present = set(op.factors()) if node.operands else set(kept)
    slots = [slot for slot, factor in factors.items() if factor in present]
    slots = sorted((s for s in slots if factors[s] in kept), key=lambda s: kept.index(factors[s]))
    op.output = [factors[slot] for slot in slots]
    if op.output or node.kind in ("mean", "cross_entropy"):
        return op, slots
    # The graph has no scalars but its losses.
    op.output = [one]
    op.inputs[:1] = [broadcast(use, [one], node.call) for use in op.inputs[:1]]
    return op, [None]


def merge_dims(ops: list[Op], batch: int) -> None:
    """Merges dimensions that no operator tells apart, such as the rows and columns of an image."""
    holders: dict[Dim, list[Op]] = defaultdict(list)
    for op in ops:
        for dim in dict.fromkeys(factor.dim for factor in op.factors()):
            if dim.size not in (1, batch) and not dim.stays_apart:
                holders[dim].append(op)
    alike: dict[tuple[Op, ...], list[Dim]] = defaultdict(list)
    for dim, own in holders.items():
        alike[tuple(own)].append(dim)
    for own_ops, dims in alike.items():
        while pairs := next(
            (found for a, b in permutations(dims, 2) if (found := _pairs(own_ops, a, b))), None
        ):
            outer, inner = (factor.dim for factor in pairs[own_ops[0]][0])
            dims[dims.index(outer)] = merged = Dim(outer.size * inner.size)
            dims.remove(inner)
            for op, own_pairs in pairs.items():
                for first, second in own_pairs:
                    first.dim, first.stride = merged, second.stride
                    first.places += second.places
                    for factors in op.lists():
                        if second in factors:
                            factors.remove(second)


def _pairs(ops: tuple[Op, ...], outer: Dim, inner: Dim) -> Any:
    """For each operator, the factors that would merge; None if they cannot."""
    found: dict[Op, list[tuple[Factor, Factor]]] = {}
    for op in ops:
        firsts, seconds = ([f for f in op.factors() if f.dim is dim] for dim in (outer, inner))
        if len(firsts) != len(seconds):
            return None
        found[op] = list(zip(firsts, seconds, strict=True))
        if not all(_go_together(op, first, second, found) for first, second in found[op]):
            return None
    return found


def _go_together(op: Op, first: Factor, second: Factor, found: dict[Op, Any]) -> bool:
    if any((first in factors) != (second in factors) for factors in op.lists()):
        return False
    if op.kind == "parameter" and first.stride != second.size * second.stride:
        return False
    for name, group in op.groups.items():
        if name != "over" and first in group and group.index(second) != group.index(first) + 1:
            return False
    return all(
        tuple(use.op.output[use.factors.index(each)] for each in (first, second)) in found[use.op]
        for use in op.inputs
        if first in use.factors
    )
