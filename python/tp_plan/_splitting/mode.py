"""While a module's forward runs, its parameters are parts or whole tensors, and not DTensors."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from tp_plan._core import RunError
from tp_plan._splitting.collectives import Ranks
from tp_plan._splitting.labels import PRODUCTS
from tp_plan._splitting.operations import Operation
from tp_plan._splitting.parts import Part, Piece, Split

_METADATA = {"size", "dim", "ndimension", "numel", "nelement", "__len__", "is_floating_point"}
_METADATA |= {"is_complex", "is_contiguous", "stride", "element_size", "__hash__", "__repr__"}
_VIEWING_ATTRIBUTES = {"T", "mT", "data"}
_WITH_WEIGHTS = PRODUCTS | {"layer_norm", "group_norm", "rms_norm", "batch_norm", "instance_norm"}
_WITH_WEIGHTS |= {"prelu", "scaled_dot_product_attention"}
_WITH_WEIGHTS |= {f"conv_transpose{rank}d" for rank in (1, 2, 3)}
_VIEW_NODES = {"BackwardHookFunctionBackward", "TransposeBackward0", "ViewBackward0"}
_BY_EXAMPLE = {"view_as": Tensor.view, "reshape_as": Tensor.reshape, "expand_as": Tensor.expand}


def _origin(tensor: Tensor) -> Any:
    """The same for equal views of one tensor. Backward hooks and CommDebugMode make such."""
    if tensor.grad_fn is None:
        return id(tensor), tensor._version
    node: Any = tensor.grad_fn
    place = tensor.output_nr
    while (name := type(node).__name__) in _VIEW_NODES:
        node, place = node.next_functions[place if name.startswith("BackwardHook") else 0]
    return node, place, tensor.shape, tensor.stride(), tensor.storage_offset()


class Scope:
    """One call of a layer, or of the module itself. All that it reads shares one all-reduce."""

    def __init__(self, module: nn.Module, treatments: Mapping[str, Any]) -> None:
        self.by_id = {id(p): treatments.get(name) for name, p in module.named_parameters()}
        self.known: dict[Any, Tensor] = {}


class PartMode(TorchFunctionMode):
    def __init__(self, ranks: Ranks | None, dtype: torch.dtype) -> None:
        super().__init__()
        self._ranks, self._dtype = ranks, dtype
        self._scopes: list[Scope | None] = []  # None while the hooks of FSDP run

    @contextlib.contextmanager
    def running(self, scope: Scope) -> Iterator[None]:
        is_on = any(self._scopes)
        self._scopes.append(scope)
        try:
            with contextlib.nullcontext() if is_on else self:
                yield
        finally:
            self._scopes.pop()

    def pause(self, *_: Any) -> None:
        self._scopes.append(None)

    def resume(self, *_: Any) -> None:
        self._scopes.pop()

    def whole(self, results: Any) -> Any:
        """A result of the module may be a part, if the loss was not traced through it."""
        ranks = self._ranks
        if ranks is None or not any(isinstance(x, Part) for x in pytree.tree_leaves(results)):
            return results
        return pytree.tree_map_only(
            Part, lambda x: x if x.local is None else ranks.gathered(x.local, x.split_as), results
        )

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        name = getattr(function, "__name__", "")
        if name == "__get__" and function.__self__.__name__ in _VIEWING_ATTRIBUTES:
            name = function.__self__.__name__
        if name in _METADATA or name == "__get__":
            return function(*args, **kwargs)
        if name == "multi_head_attention_forward":
            with self:
                return torch.overrides.redispatch_function(function, types, args, kwargs)  # type: ignore[no-untyped-call]
        if name in _BY_EXAMPLE:
            function, name, args = (
                _BY_EXAMPLE[name],
                name.removesuffix("_as"),
                (args[0], args[1].shape),
            )
        leaves = pytree.tree_leaves((args, kwargs))
        if self._scopes[-1] and any(isinstance(each, DTensor) for each in leaves):
            args, kwargs = pytree.tree_map_only(DTensor, self._parameter, (args, kwargs))
            leaves = pytree.tree_leaves((args, kwargs))
        # Buffers stay in fp32, and so does whatever is added to them.
        if name in _WITH_WEIGHTS and {self._dtype, torch.float32} == {
            each.dtype for each in leaves if isinstance(each, Tensor) and each.is_floating_point()
        } != {torch.float32}:
            with self:
                args, kwargs = pytree.tree_map_only(Tensor, self._narrowed, (args, kwargs))
        if self._ranks is None or not any(isinstance(each, Part) for each in leaves):
            return function(*args, **kwargs)
        if not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled():
            # A module's backward hooks pass its tensors through a Function that only aliases them.
            if name in ("view", "detach") and leaves[1:] in (
                [],
                list(args[0].shape),
                [args[0].shape],
            ):
                return args[0].alias()
            raise RunError(
                "a torch.autograd.Function reads a tensor that tp has split, and would lose its "
                "gradient\n  pin the linear before it with strategy={NAME: 'replicated'}"
            )
        return Operation(self._ranks, function, name, args, kwargs).run(self._copied)

    def _narrowed(self, x: Tensor) -> Tensor:
        return x.to(self._dtype) if x.dtype == torch.float32 else x

    def _once(self, tensor: Tensor, make: Any) -> Tensor:
        scope = self._scopes[-1]
        if scope is None or not (torch.is_grad_enabled() and tensor.requires_grad):
            result: Tensor = make(tensor)
            return result
        if (key := _origin(tensor)) not in scope.known:
            scope.known[key] = make(tensor)
        return scope.known[key]

    def _copied(self, whole: Tensor) -> Tensor:
        return self._once(whole, self._ranks.copied) if self._ranks else whole

    def _parameter(self, parameter: DTensor) -> Tensor:
        return self._once(parameter, self._in_use)

    def _in_use(self, parameter: DTensor) -> Tensor:
        local, ranks = parameter.to_local(), self._ranks
        scopes = (scope for scope in self._scopes[::-1] if scope and id(parameter) in scope.by_id)
        treatment = scope.by_id[id(parameter)] if (scope := next(scopes, None)) else None
        if treatment is None or ranks is None:
            return local
        dim, pieces = treatment["dim"], [Piece(*each) for each in treatment["pieces"]]
        if treatment["stored"] == "whole":
            cut = local.split([size for size, _ in pieces], dim) if len(pieces) > 1 else [local]  # type: ignore[no-untyped-call]
            shares = [
                ranks.shared_out(x, dim, period) if period else ranks.copied(x)
                for x, (_, period) in zip(cut, pieces, strict=True)
            ]
            local = torch.cat(shares, dim) if len(shares) > 1 else shares[0]
        return Part.wrap(local, Split.of(dim, pieces), treatment.get("gathers", 0))
