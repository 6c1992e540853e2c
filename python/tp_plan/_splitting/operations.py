"""PyTorch's functions on parts. Most are the same function on what the rank holds."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils import _pytree as pytree

from tp_plan._splitting.collectives import Ranks
from tp_plan._splitting.labels import CONVOLUTIONS, PRODUCTS, is_summed, labels_of
from tp_plan._splitting.parts import Part, Piece, Split, UnfollowedError

_CASTS = {"to", "type", "type_as", "cpu", "cuda"}
_RESHAPES = {"view", "reshape", "flatten", "unflatten", "squeeze"}
_EXPANSIONS = {"expand", "broadcast_to"}
_SLICES = {"__getitem__", "narrow", "select", "split", "split_with_sizes", "chunk", "unbind"}
_SLICES |= {"tensor_split"}
_JOINS = {"cat", "concat", "concatenate"}
_MOST_SHAPES = 10_000


class Operation:
    """One call that has a part among its arguments."""

    _results: dict[str, Any] = {}  # noqa: RUF012  (all calls share it)

    def __init__(self, ranks: Ranks, function: Any, name: str, args: Any, kwargs: Any) -> None:
        self._ranks, self._function, self._name = ranks, function, name
        self._args, self._kwargs = args, kwargs
        self._leaves, self._structure = pytree.tree_flatten((args, kwargs))
        self._tensors = [each for each in self._leaves if isinstance(each, Tensor)]
        self._parts = [each for each in self._tensors if isinstance(each, Part)]

    def run(self, copied: Callable[[Tensor], Tensor]) -> Any:
        """`copied` prepares a whole tensor for work on parts."""
        first = self._tensors[0]
        if self._name in _CASTS or self._name.startswith("new_"):
            result = self._call([x.held() if isinstance(x, Part) else x for x in self._tensors])
            if isinstance(first, Part) and self._name in _CASTS:
                return self._like(first, result, first.split_as)
            return result
        lost = [each.cause for each in self._parts if each.local is None]
        writes = (
            self._name == "__setitem__"
            or self._name.startswith("__i")
            or self._name[-1:] == "_" != self._name[0]
        )
        with contextlib.suppress(UnfollowedError):
            if not lost and (isinstance(first, Part) or not writes):
                return self._on_parts(copied)
        cause = (lost or [f"{self._name} needs all of a tensor that tp has split"])[0]
        missing = pytree.tree_map_only(
            Tensor, lambda x: Part.missing(x, first.device, cause), self._whole()
        )
        if writes or not any(isinstance(each, Part) for each in pytree.tree_leaves(missing)):
            raise Part.missing(first, first.device, cause).error()
        return missing

    def _call(self, tensors: list[Any]) -> Any:
        rest = iter(tensors)
        leaves = [next(rest) if isinstance(each, Tensor) else each for each in self._leaves]
        args, kwargs = pytree.tree_unflatten(leaves, self._structure)
        return self._function(*args, **kwargs)

    def _whole(self, marked: int | None = None) -> Any:
        """The results without data, in their whole shapes. A view of the first tensor moves by 1
        along its dimension `marked`, and by 0 along any other."""
        leaves = [(x.shape, x.dtype) if isinstance(x, Tensor) else x for x in self._leaves]
        key = repr((self._function, leaves, list(self._kwargs), marked))
        if key not in self._results:
            metas = [torch.empty(x.shape, dtype=x.dtype, device="meta") for x in self._tensors]
            if marked is not None:
                strides = [int(dim == marked) for dim in range(metas[0].ndim)]
                metas[0] = metas[0].as_strided(metas[0].shape, strides)
            if len(self._results) > _MOST_SHAPES:
                self._results.clear()
            try:
                self._results[key] = self._call(metas)
            except (RuntimeError, TypeError):  # the result depends on the values
                return None
        return self._results[key]

    def _like(self, part: Part, local: Tensor, split: Split | None) -> Tensor:
        return part if local is part.local else Part.wrap(local, split, part.gathers)

    def _on_parts(self, copied: Callable[[Tensor], Tensor]) -> Any:
        first = self._tensors[0]
        if isinstance(first, Part) and first.split_as and len(self._tensors) == 1:
            is_basic = not any(isinstance(each, list) for each in self._args[1:])
            is_basic &= not any(
                isinstance(x, list)
                for each in self._args[1:]
                if isinstance(each, tuple)
                for x in each
            )
            if self._name in _RESHAPES | _EXPANSIONS:
                return self._reshaped(first, first.split_as)
            if self._name in _SLICES and (is_basic or self._name != "__getitem__"):
                return self._sliced(first, first.split_as)
        if self._name in _JOINS and (joined := self._joined(copied)) is not None:
            return joined
        return self._computed(copied)

    def _local_shape(self, shape: Any, split: Split | None) -> list[int]:
        held = split.held_before(split.size, self._ranks.count) if split else 0
        return [held if split and dim == split.dim else size for dim, size in enumerate(shape)]

    def _reshaped(self, part: Part, split: Split) -> Tensor:
        if (whole := self._whole()) is None:
            raise UnfollowedError
        if self._name in _EXPANSIONS:
            split = split._replace(dim=split.dim + whole.ndim - part.ndim)
            return self._like(
                part, part.held().expand(self._local_shape(whole.shape, split)), split
            )
        split = split.reshaped(part.shape, whole.shape, self._ranks.count)
        return Part.wrap(
            part.held().reshape(self._local_shape(whole.shape, split)), split, part.gathers
        )

    def _sliced(self, part: Part, split: Split) -> Any:
        whole = self._whole(split.dim)
        views = pytree.tree_leaves(whole)
        if whole is None or 0 in views[0].shape:
            raise UnfollowedError
        dims = [
            next((i for i, step in enumerate(x.stride()) if step == 1 < x.shape[i]), None)
            for x in views
        ]
        counts = [1 if dim is None else x.shape[dim] for x, dim in zip(views, dims, strict=True)]
        if counts[0] == split.size:
            results = self._call([part.held()])
            own = split._replace(dim=dims[0] or 0)
            return pytree.tree_map(lambda local: Part.wrap(local, own, part.gathers), results)
        ends = [x.storage_offset() + count for x, count in zip(views, counts, strict=True)]
        cuts = [
            split.held_before(at, self._ranks.count) for at in (views[0].storage_offset(), *ends)
        ]
        found = []
        shares = part.held().tensor_split(cuts, split.dim)[1:-1]
        for view, dim, count, end, local in zip(views, dims, counts, ends, shares, strict=True):
            if view.numel() * split.size != math.prod(part.shape) * count:
                raise UnfollowedError
            piece = Split.of(dim or 0, split.between(end - count, end))
            found.append(
                Part.wrap(local.reshape(self._local_shape(view.shape, piece)), piece, part.gathers)
            )
        return found[0] if isinstance(whole, Tensor) else tuple(found)

    def _joined(self, copied: Callable[[Tensor], Tensor]) -> Tensor | None:
        """None unless the tensors are joined along the dimension that is split."""
        dim = (
            self._args[1]
            if len(self._args) > 1
            else self._kwargs.get("dim", self._kwargs.get("axis", 0))
        )
        dim %= self._parts[0].ndim
        splits = [each.split_as if isinstance(each, Part) else None for each in self._tensors]
        if {split.dim for split in splits if split} != {dim}:
            return None
        pieces = [
            piece
            for x, split in zip(self._tensors, splits, strict=True)
            for piece in (split.pieces if split else [Piece(x.shape[dim], 0)])
        ]
        local = self._call([x.held() if isinstance(x, Part) else copied(x) for x in self._tensors])
        return Part.wrap(local, Split.of(dim, pieces), self._parts[0].gathers)

    def _computed(self, copied: Callable[[Tensor], Tensor]) -> Any:
        labels = labels_of(self._name, self._args, self._tensors)
        splits = [each.split_as if isinstance(each, Part) else None for each in self._tensors]
        # A product is split as its weight is.
        order = sorted(
            range(len(splits)), key=lambda i: getattr(self._tensors[i], "gathers", None) is None
        )
        lead = next((i for i in order if splits[i]), None)
        if lead is None or (split := splits[lead]) is None:
            result = self._call(
                [x.held() if isinstance(x, Part) else copied(x) for x in self._tensors]
            )
            return pytree.tree_map_only(Tensor, lambda local: self._result(local, None), result)
        label = labels[lead][split.dim]
        sums = is_summed(self._name, self._args, label)
        if sums and getattr(self._tensors[lead], "gathers", None) is None:
            raise UnfollowedError
        bias = (
            {"linear": 2, "addmm": 0, **dict.fromkeys(CONVOLUTIONS, 2)}.get(self._name)
            if sums
            else None
        )
        held: list[Tensor | None] = []
        for index, (x, own, own_labels) in enumerate(
            zip(self._tensors, splits, labels, strict=True)
        ):
            local = x.held() if isinstance(x, Part) else x if index == bias else copied(x)
            dim = own_labels.index(label) if label in own_labels else None
            if own and own.dim != dim:
                raise UnfollowedError
            if dim is not None and x.shape[dim] == split.size:
                local = self._ranks.narrowed(local, own, split._replace(dim=dim))
            held.append(local)
        if sums:
            return self._summed(held, split, bias)
        return self._mapped(held, split, self._tensors[lead])

    def _summed(self, held: list[Any], split: Split, bias: int | None) -> Tensor:
        if self._name == "embedding":
            return self._ranks.summed(self._own_rows(held[0], held[1], split))
        if bias is None or len(held) < 3:
            return self._ranks.summed(self._call(held))
        addend, held[bias] = held[bias], torch.zeros_like(held[bias])
        trailing = held[0].ndim - 2 if self._name in CONVOLUTIONS else 0
        total: Tensor = self._ranks.summed(self._call(held)) + addend[(..., *[None] * trailing)]
        return total

    def _own_rows(self, ids: Tensor, rows: Tensor, split: Split) -> Tensor:
        ((size, period),) = split.pieces
        share = period // self._ranks.count
        torch._assert_async(((ids >= 0) & (ids < size)).all(), "an id is outside the embedding")

        def place_of(index: Any) -> Any:
            return (
                index % period // share == self._ranks.rank,
                index // period * share + index % share,
            )

        is_own, places = place_of(ids)
        padding = self._kwargs.get("padding_idx")
        holds_padding, own_padding = place_of(padding % size) if padding is not None else (False, 0)
        found = functional.embedding(places, rows, own_padding if holds_padding else None)
        return found.masked_fill(~is_own[..., None], 0)

    def _mapped(self, held: list[Any], split: Split, lead: Any) -> Any:
        if (whole := self._whole()) is None and self._name != "__setitem__":
            raise UnfollowedError
        is_random = ("dropout" in self._name and self._kwargs.get("training", True)) or (
            self._name == "scaled_dot_product_attention"
            and self._kwargs.get("dropout_p", (*self._args[4:], 0)[0])
        )
        if self._name == "group_norm":
            self._leaves[1] //= self._ranks.count
        with self._ranks.own_chance(lead.device) if is_random else contextlib.nullcontext():
            results = self._call(held)

        def wrapped(local: Any, shaped: Any) -> Any:
            if local is None:
                return None
            dims = [i for i, size in enumerate(shaped.shape) if size != local.shape[i]]
            if len(dims) != 1:
                raise UnfollowedError
            own, times = split._replace(dim=dims[0]), shaped.shape[dims[0]] // split.size
            if self._name == "repeat_interleave":
                own = own._replace(pieces=tuple(Piece(n * times, p * times) for n, p in own.pieces))
            if own.size != shaped.shape[own.dim]:
                raise UnfollowedError
            if self._name in PRODUCTS and lead.gathers:
                return self._ranks.gathered(local, own, lead.gathers)
            return self._result(local, own)

        return pytree.tree_map(wrapped, results, whole)

    def _result(self, local: Tensor, split: Split | None) -> Tensor:
        first = self._tensors[0]
        if isinstance(first, Part) and len(self._tensors) == 1:
            return self._like(first, local, split)
        return first if local is getattr(first, "local", None) else Part.wrap(local, split)
