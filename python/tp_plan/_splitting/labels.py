"""Which dimensions of a function's operands belong together, as the letters of an einsum tell."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

from torch import Tensor

CONVOLUTIONS = {"conv1d", "conv2d", "conv3d"}
MATMULS = {"matmul", "__matmul__", "mm", "bmm", "mv"}
PRODUCTS = {"linear", "addmm", "baddbmm", "einsum", "embedding"} | CONVOLUTIONS | MATMULS
_BY_CHANNEL = {"batch_norm", "instance_norm", "group_norm", "prelu"}


def spelled_out(term: str, rank: int) -> list[Hashable]:
    """The letters of a term of an einsum. An ellipsis stands for numbers, counted from its end."""
    before, _, after = term.partition("...")
    return [*before, *range(len(before + after) - rank, 0), *after]


def labels_of(name: str, args: Sequence[Any], tensors: list[Tensor]) -> list[list[Hashable]]:
    """`tensors` are those among the arguments, in order. By default they broadcast."""
    terms: Sequence[str] = ["..."] * len(tensors)
    if name == "linear":
        terms = ("...i", "oi", "o")
    elif name in CONVOLUTIONS:
        taps = "xyz"[: tensors[1].ndim - 2]
        terms = ("bi...", "oi" + taps, "o")
    elif name == "embedding":
        terms = ("...", "io")
    elif name == "einsum":
        terms = args[0].replace(" ", "").partition("->")[0].split(",")
    elif name in _BY_CHANNEL:
        terms = ["c" if each.ndim == 1 else "bc..." for each in tensors]
    elif name in MATMULS | {"addmm", "baddbmm"}:
        *bias, a, b = (each.ndim for each in tensors[: 2 if name in MATMULS else 3])
        terms = ["...mn" if n > 1 else "n"[:n] for n in bias]
        terms += ["...mi" if a > 1 else "i", "...in" if b > 1 else "i"]
    return [spelled_out(term, each.ndim) for term, each in zip(terms, tensors, strict=False)]


def is_summed(name: str, args: Sequence[Any], label: Hashable) -> bool:
    if name == "einsum":
        return isinstance(label, str) and label not in args[0].partition("->")[2]
    return name in PRODUCTS and label == "i"
