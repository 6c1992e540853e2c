"""Applies the `pytorch` export of a plan to the module that was traced."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Container, Mapping
from typing import Any

import torch
from torch import distributed, nn
from torch.distributed._composable.replicate_with_fsdp import replicate
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.distributed.tensor.placement_types import Placement, _StridedShard
from torch.utils import _pytree as pytree
from torch.utils.checkpoint import checkpoint

from tp_plan._core import InputError
from tp_plan._splitting.checkpoints import teach_fused_weights
from tp_plan._splitting.collectives import Ranks
from tp_plan._splitting.mode import PartMode, Scope
from tp_plan._splitting.parts import Part

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}
_CACHES = ("past_key_values", "past_key_value", "layer_past")


def _check_module(module: nn.Module, plan: Mapping[str, Any]) -> None:
    remedy = "trace this module, and plan that"
    named, paths = dict(module.named_parameters()), dict(module.named_modules())
    if any(isinstance(each, DTensor) for each in named.values()):
        raise InputError("the module has been split already\n  call parallelize once")
    if (count := sum(each.numel() for each in named.values())) != plan["parameter_count"]:
        raise InputError(
            f"the plan is for a {plan['module']} of {plan['parameter_count']:,} parameters, and "
            f"this {type(module).__name__} has {count:,}\n  {remedy}"
        )
    for name, treatment in plan["parameters"].items():
        if name not in named or list(named[name].shape) != treatment["shape"]:
            raise InputError(f"the module has no {name} of shape {treatment['shape']}\n  {remedy}")
    for layer in plan["layers"]:
        if layer["module"] not in paths:
            raise InputError(f"the module has no layer {layer['module']}\n  {remedy}")


def _mesh(module: nn.Module, plan: Mapping[str, Any], given: DeviceMesh | None) -> DeviceMesh:
    dp, tp, shards = plan["dp"], plan["tp"], plan["zero_group"]
    shape, names = (dp // shards, shards, tp), ("replicate", "shard", "tp")
    if given is not None:
        if given.size() != dp * tp or (given.ndim > 1 and given.shape[-1] != tp):
            raise InputError(
                f"the mesh has the shape {given.shape}\n  pass one of dp = {dp} by tp = {tp}"
            )
        return DeviceMesh(given.device_type, given.mesh.reshape(shape), mesh_dim_names=names)
    is_joined = distributed.is_initialized()
    ranks = distributed.get_world_size() if is_joined else int(os.environ.get("WORLD_SIZE", 1))
    if ranks != dp * tp:
        raise InputError(
            f"the plan is for dp = {dp} and tp = {tp}, and the number of processes is {ranks}\n"
            f"  start {dp * tp}, as torchrun --nproc_per_node {dp * tp} does"
        )
    has_gpus = "nccl" in distributed.get_backend() if is_joined else torch.cuda.is_available()
    is_on_gpus = has_gpus or next(module.parameters()).is_cuda
    return init_device_mesh("cuda" if is_on_gpus else "cpu", shape, mesh_dim_names=names)


def _first_ranks(tensor: torch.Tensor, mesh: DeviceMesh) -> torch.Tensor:
    """Ranks that were not seeded alike would otherwise train different models without a sign."""
    if tensor.is_meta:
        return tensor
    own = tensor.to(mesh.device_type).contiguous()
    for axis in range(mesh.ndim):
        if mesh.size(axis) > 1:
            distributed.broadcast(own, group=mesh.get_group(axis), group_src=0)
    return own


def _agree_on_chance(mesh: DeviceMesh) -> None:
    """Dropout on a whole tensor must have one mask in a replica, and another in the next."""
    seed = _first_ranks(torch.randint(2**62, (1,), device="cpu"), mesh)
    replica = mesh.get_local_rank(0) * mesh.size(1) + mesh.get_local_rank(1)
    torch.manual_seed(int(seed) + replica)


def _replace_parameters(
    module: nn.Module, wanted: Container[str], new_for: Callable[[str, Any], nn.Parameter]
) -> None:
    """One at a time, so that each old one is freed. Tied parameters stay tied."""
    names: dict[int, list[str]] = {}
    for name, parameter in module.named_parameters(remove_duplicate=False):
        names.setdefault(id(parameter), []).append(name)
    for own in names.values():
        if own[0] not in wanted:
            continue
        new = new_for(own[0], module.get_parameter(own[0]))
        for name in own:
            owner, _, key = name.rpartition(".")
            setattr(module.get_submodule(owner), key, new)


def _distribute(
    module: nn.Module, names: set[str], plan: Mapping[str, Any], mesh: DeviceMesh
) -> None:
    """All parameters become DTensors, as optimizers cannot mix the two kinds."""

    def distributed_as(name: str, old: nn.Parameter) -> nn.Parameter:
        local = data = _first_ranks(old.detach(), mesh)
        treatment = plan["parameters"].get(name, {})
        placement: Placement = Replicate()
        if treatment.get("stored") == "split":
            dim, ((size, period),) = treatment["dim"], treatment["pieces"]
            local = Ranks(mesh["tp"]).own_share(data, dim, period).clone()
            placement = Shard(dim)
            if size != period:
                placement = _StridedShard(dim, split_factor=size // period)
                teach_fused_weights()
        if plan["tp"] > 1:
            data = DTensor.from_local(
                local, mesh["tp"], [placement], shape=data.shape, stride=data.stride()
            )
        return nn.Parameter(data, old.requires_grad)

    _replace_parameters(module, names, distributed_as)


def _beside_strides(parameter: nn.Parameter) -> Shard | None:
    """A dimension that tp cuts in several periods cannot be cut once more."""
    own = parameter.placements[0] if isinstance(parameter, DTensor) else None
    return Shard(1) if isinstance(own, _StridedShard) and own.dim == 0 else None


def _replicate_scalars(module: nn.Module, has_replicas: bool) -> None:
    """FSDP takes no scalars. They join the other parameters' mesh, and average their gradients."""
    mesh = next(x.device_mesh for x in module.parameters() if isinstance(x, DTensor) and x.ndim)
    whole = [Replicate()] * mesh.ndim
    partial = [
        Replicate() if name == "tp" else Partial("avg") for name in mesh.mesh_dim_names or ()
    ]

    def averaged(gradient: DTensor) -> DTensor:
        return DTensor.from_local(gradient.to_local(), mesh, partial).redistribute(mesh, whole)

    def replacement(_: str, old: nn.Parameter) -> nn.Parameter:
        data = (old.to_local() if isinstance(old, DTensor) else old).detach()
        new = nn.Parameter(DTensor.from_local(data, mesh, whole), old.requires_grad)
        if has_replicas and new.requires_grad:
            new.register_hook(averaged)  # type: ignore[no-untyped-call]
        return new

    scalars = {name for name, each in module.named_parameters() if each.ndim == 0}
    _replace_parameters(module, scalars, replacement)


def _shard(unit: nn.Module, is_root: bool, plan: Mapping[str, Any], mesh: DeviceMesh) -> None:
    dtype = _DTYPES[plan["dtype"]]
    is_mixed = dtype != torch.float32
    policy = MixedPrecisionPolicy(dtype, torch.float32) if is_mixed else MixedPrecisionPolicy()
    scalars = {each for each in unit.parameters() if each.ndim == 0}
    if plan["zero"] == 0:
        replicate(unit, mesh=mesh["replicate"], mp_policy=policy, ignored_params=scalars)
    else:
        fully_shard(
            unit,
            mesh=mesh["replicate", "shard"] if mesh.size(0) > 1 else mesh["shard"],
            reshard_after_forward=plan["zero"] == 3 and not is_root,
            shard_placement_fn=_beside_strides,
            mp_policy=policy,
            ignored_params=scalars,
        )
    if is_root and scalars:
        _replicate_scalars(unit, plan["dp"] > 1)


def _place(module: nn.Module, plan: Mapping[str, Any], mesh: DeviceMesh) -> None:
    """Unit by unit, as the device may have room for little more than its shards."""
    for owner in module.modules():
        for name, buffer in owner.named_buffers(recurse=False):
            setattr(owner, name, buffer if buffer.is_meta else buffer.to(mesh.device_type))
    waiting = {name for name, _ in module.named_parameters()}
    for path in [*(layer["module"] for layer in plan["layers"] if layer["unit"]), ""]:
        own = {name for name in waiting if not path or name.startswith(f"{path}.")}
        waiting -= own
        _distribute(module, own, plan, mesh)
        if plan["dp"] > 1 or plan["dtype"] != "fp32":
            _shard(module.get_submodule(path), not path, plan, mesh)


def _recompute(layer: nn.Module) -> None:
    forward = layer.forward

    @functools.wraps(forward)
    def checkpointed(*args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return forward(*args, **kwargs)
        # A cache would be filled twice.
        kwargs |= {key: None for key in _CACHES if key in kwargs}
        # PyTorch is shown the whole tensors, by whose devices it saves the state of chance.
        shown = [
            x
            for x in pytree.tree_leaves((args, kwargs))
            if type(x) is not Part and torch.is_tensor(x)
        ]
        return checkpoint(lambda *_: forward(*args, **kwargs), *shown, use_reentrant=False)

    layer.forward = checkpointed


def _run_on_parts(layer: nn.Module, path: str, plan: Mapping[str, Any], mode: PartMode) -> None:
    forward, prefix = layer.forward, f"{path}." if path else ""
    treatments = {
        name.removeprefix(prefix): each
        for name, each in plan["parameters"].items()
        if name.startswith(prefix)
    }

    @functools.wraps(forward)
    def on_parts(*args: Any, **kwargs: Any) -> Any:
        with mode.running(Scope(layer, treatments)):
            results = forward(*args, **kwargs)
        return results if path else mode.whole(results)

    layer.forward = on_parts


def apply_plan(module: nn.Module, plan: Mapping[str, Any], given: DeviceMesh | None) -> None:
    _check_module(module, plan)
    is_plain = plan["dp"] * plan["tp"] == 1 and plan["dtype"] == "fp32"
    mesh = None if is_plain else _mesh(module, plan, given)
    ranks = Ranks(mesh["tp"]) if mesh and plan["tp"] > 1 else None
    mode = PartMode(ranks, _DTYPES[plan["dtype"]])
    has_mode = ranks is not None or plan["dtype"] != "fp32"
    has_mode |= mesh is not None and any(each.ndim == 0 for each in module.parameters())
    layers = {each["module"]: each for each in plan["layers"]}
    for path, layer in [*layers.items(), ("", {"recompute": False})]:
        if has_mode:
            _run_on_parts(module.get_submodule(path), path, plan, mode)
        if layer["recompute"]:
            _recompute(module.get_submodule(path))
    if mesh is None:
        return
    _place(module, plan, mesh)
    for path in layers if has_mode else ():
        module.get_submodule(path).register_forward_pre_hook(mode.pause, prepend=True)
        module.get_submodule(path).register_forward_hook(mode.resume, always_call=True)
    if ranks:
        _agree_on_chance(mesh)
