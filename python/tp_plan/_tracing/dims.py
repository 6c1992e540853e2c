"""Dimensions that are factored until every reshape only regroups them."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple, TypeAlias

Slot: TypeAlias = tuple[int, ...]


class ConflictError(Exception):
    """Two ways to factor a size have no common refinement, as (4, 6) and (6, 4) have none."""


class Dim:
    """Operators unite dimensions, and reshapes split them. Both reach every tensor that has one."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.parts: tuple[Dim, ...] = ()
        self.stays_apart = False  # it is not merged with a neighbour again
        self._parent = self

    @property
    def root(self) -> Dim:
        dim = self
        while dim._parent is not dim:
            dim._parent = dim._parent._parent
            dim = dim._parent
        return dim

    def split(self, outer: int) -> None:
        self.root.parts = (Dim(outer), Dim(self.size // outer))

    def unite(self, other: Dim) -> None:
        self.root.stays_apart |= other.root.stays_apart
        other.root._parent = self.root


class Ref(NamedTuple):
    """A dimension of one tensor. Without a slot, the tensor is only broadcast along it."""

    slot: Slot | None
    dim: Dim


Axis: TypeAlias = list[Ref]


def leaves(refs: Iterable[Ref]) -> Axis:
    found: Axis = []
    for slot, dim in refs:
        parts = enumerate(dim.root.parts)
        inner = [Ref(None if slot is None else (*slot, i), part) for i, part in parts]
        found += leaves(inner) if inner else [Ref(slot, dim.root)]
    return found


def size_of(refs: Iterable[Ref]) -> int:
    return math.prod(ref.dim.size for ref in refs)


def new_axis(size: int, slot: Slot | None = None) -> Axis:
    return [Ref(slot, Dim(size))] if size > 1 else []


def regroup(refs: Axis, shape: Sequence[int]) -> list[Axis]:
    rest, axes = list(refs), []
    for size in shape:
        axis: Axis = []
        while size > 1:
            rest = leaves(rest)
            own = rest[0].dim.size
            if size % own == 0:
                axis.append(rest.pop(0))
                size //= own
            elif own % size == 0:
                rest[0].dim.split(size)
            else:
                raise ConflictError
        axes.append(axis)
    return axes


def unite(one: Axis, other: Axis) -> None:
    while one := leaves(one):
        other = leaves(other)
        small, large = sorted((one[0].dim, other[0].dim), key=lambda dim: dim.size)
        if large.size % small.size:
            raise ConflictError
        if small.size < large.size:
            large.split(small.size)
        else:
            small.unite(large)
            one, other = one[1:], other[1:]
