"""A rank's part of a tensor. It has the whole shape, so the module's code needs no change."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tp_plan._core import RunError


class Piece(NamedTuple):
    """Of each period, a rank holds an equal share. With a period of 0, it holds all."""

    size: int
    period: int


class Split(NamedTuple):
    dim: int
    pieces: tuple[Piece, ...]

    @staticmethod
    def of(dim: int, pieces: Iterable[Piece]) -> Split | None:
        """None if a rank holds everything."""
        merged: list[Piece] = []
        for size, period in pieces:
            joins = merged and merged[-1].period == period
            merged.append(Piece(size + (merged.pop().size if joins else 0), period))
        return Split(dim, tuple(merged)) if any(period for _, period in merged) else None

    @property
    def size(self) -> int:
        return sum(piece.size for piece in self.pieces)

    def held_before(self, index: int, ranks: int) -> int:
        """How many of the first indices a rank holds."""
        return sum(size // ranks if period else size for size, period in self.between(0, index))

    def between(self, start: int, end: int) -> list[Piece]:
        found = []
        for size, period in self.pieces:
            low, high = max(start, 0), min(end, size)
            if low < high:
                if period and (low % period or high % period):
                    raise UnfollowedError
                found.append(Piece(high - low, period))
            start, end = start - size, end - size
        return found

    def reshaped(self, old: Sequence[int], new: Sequence[int], ranks: int) -> Split:
        """The same elements under another shape."""
        inner = math.prod(old[self.dim + 1 :])
        flat = [Piece(size * inner, period * inner) for size, period in self.pieces]
        for dim, size in enumerate(new):
            step = math.prod(new[dim + 1 :])
            # A single piece repeats through the outer dimensions, so it fits any with a period.
            own = [Piece(size * step, flat[0].period)] if len(flat) == 1 else flat
            fits = (n % (period or step) == 0 and period // ranks % step == 0 for n, period in own)
            if sum(piece.size for piece in own) == size * step and all(fits):
                return Split(dim, tuple(Piece(n // step, period // step) for n, period in own))
        raise UnfollowedError


class UnfollowedError(Exception):
    """An operation needs what other ranks hold."""


class Part(Tensor):
    """Without a `split` every rank has all values, and a share of the gradient. Without a `local`
    it stands for a result that no rank has, which does no harm as long as nothing needs it."""

    local: Tensor | None
    split_as: Split | None
    gathers: int | None  # for a weight: the all-gathers that make its product whole
    cause: str

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def wrap(local: Tensor, split: Split | None, gathers: int | None = None) -> Part:
        shape = [split.size if split and i == split.dim else n for i, n in enumerate(local.shape)]
        part = Tensor._make_wrapper_subclass(Part, shape, dtype=local.dtype, device=local.device)
        part.local, part.split_as, part.gathers = local, split, gathers
        part.cause = "a tensor that tp has split is used outside the module's forward"
        return part

    @staticmethod
    def missing(like: Tensor, device: torch.device, cause: str) -> Part:
        part = Tensor._make_wrapper_subclass(Part, like.shape, dtype=like.dtype, device=device)
        part.local, part.split_as, part.gathers, part.cause = None, None, None, cause
        return part

    def alias(self) -> Part:
        if self.local is None:
            return Part.missing(self, self.device, self.cause)
        return Part.wrap(self.local, self.split_as, self.gathers)

    def held(self) -> Tensor:
        if self.local is None:
            raise self.error()
        return self.local

    def error(self) -> RunError:
        return RunError(f"{self.cause}\n  trace the module as it is called, and plan it again")

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"Part(shape={list(self.shape)}, split={self.split_as}, local={self.local!r})"

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        aten = torch.ops.aten
        if func is aten.detach.default or (
            func is aten.view.default and args[0].shape == tuple(args[1])
        ):
            return args[0].alias()
        leaves = torch.utils._pytree.tree_leaves((args, kwargs))
        raise next(each for each in leaves if isinstance(each, Part)).error()
