"""A torch.autograd.Function is one unknown operator, as its forward does not tell its gradient."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.utils import _pytree as pytree


@torch.library.custom_op("tp_plan::function", mutates_args=())
def _function(inputs: list[Tensor], shape: list[int], dtype: torch.dtype, name: str) -> Tensor:
    raise RuntimeError("this operator is only traced")


_function.register_fake(lambda inputs, shape, dtype, _: inputs[0].new_empty(shape, dtype=dtype))


@contextlib.contextmanager
def as_unknown_operators() -> Iterator[None]:
    original = vars(torch.autograd.Function)["apply"].__func__

    def apply(own: type, *args: Any, **kwargs: Any) -> Any:
        results = original(own, *args, **kwargs)
        inputs = [each for each in pytree.tree_leaves((args, kwargs)) if isinstance(each, Tensor)]
        if own.__module__.startswith("torch.") or not any(each.requires_grad for each in inputs):
            return results
        return pytree.tree_map_only(
            Tensor, lambda x: _function(inputs, list(x.shape), x.dtype, own.__name__), results
        )

    with mock.patch.object(torch.autograd.Function, "apply", classmethod(apply)):
        yield
