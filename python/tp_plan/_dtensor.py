"""Applies the `dtensor` export to a model of transformers, with PyTorch's parallel styles."""

from __future__ import annotations

import fnmatch
import os
import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from tp_plan._core import InputError

if TYPE_CHECKING:
    from torch import nn
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.tensor.parallel import ParallelStyle

_STYLES = (
    "ColwiseParallel",
    "RowwiseParallel",
    "SequenceParallel",
    "PrepareModuleInput",
    "PrepareModuleOutput",
)


def _placements(value: Any) -> Any:
    from torch.distributed.tensor import Replicate, Shard

    if isinstance(value, Mapping):
        return {key: _placements(each) for key, each in value.items()}
    if isinstance(value, str) and (shard := re.fullmatch(r"Shard\((-?\d+)\)", value)):
        return Shard(int(shard[1]))
    return Replicate() if value == "Replicate()" else value


def _style(pattern: str, entry: Mapping[str, Any]) -> ParallelStyle:
    from torch.distributed.tensor import parallel

    keywords = _placements(entry)
    name = keywords.pop("style", None)
    if name not in _STYLES:
        raise InputError(
            f"the DTensor plan: {pattern}.style: cannot be {name!r}\n"
            f"  use one of: {', '.join(_STYLES)}"
        )
    style: ParallelStyle = getattr(parallel, name)(**keywords)
    return style


def _check_model(model: nn.Module, document: Mapping[str, Any]) -> None:
    """Refuses a model that the plan was not made for.

    PyTorch would only warn about a pattern that matches no module, and would split a head in two.
    """
    config: Any = model.config
    remedy = "plan for this model: tp_plan.plan(model.config, ...)"
    if config.model_type != document["model_type"]:
        raise InputError(
            f"the plan is for a {document['model_type']}, not a {config.model_type}\n  {remedy}"
        )
    if config.num_key_value_heads % document["tp"]:
        raise InputError(
            f"tp = {document['tp']} does not divide the model's "
            f"{config.num_key_value_heads} KV heads\n  {remedy}"
        )
    names = [name for name, _ in model.named_modules()]
    for pattern in document["modules"]:
        if not fnmatch.filter(names, pattern):
            raise InputError(
                f"the model has no module {pattern}\n  load it with AutoModelForCausalLM"
            )


def _tp_mesh(model: nn.Module, tp: int) -> DeviceMesh:
    from torch import distributed
    from torch.distributed.device_mesh import init_device_mesh

    is_joined = distributed.is_initialized()
    ranks = distributed.get_world_size() if is_joined else int(os.environ.get("WORLD_SIZE", 1))
    if ranks % tp:
        raise InputError(
            f"the plan has tp = {tp}, which does not divide the number of processes, {ranks}\n"
            f"  start them with torchrun --nproc_per_node {tp}"
        )
    device = next(model.parameters()).device.type
    if is_joined and distributed.get_backend() == "nccl":
        device = "cuda"
    return init_device_mesh(device, (ranks // tp, tp), mesh_dim_names=("dp", "tp"))["tp"]


def _replicate_the_rest(model: nn.Module, mesh: DeviceMesh) -> None:
    """Makes the other parameters DTensors too, as optimizers cannot mix the two kinds."""
    from torch.distributed.tensor import DTensor, distribute_module

    def enter(_: nn.Module, inputs: Any, mesh: DeviceMesh) -> Any:
        first = inputs[0]
        return first if isinstance(first, DTensor) else DTensor.from_local(first, mesh)

    def leave(_: nn.Module, output: Any, __: DeviceMesh) -> Any:
        return output.to_local() if output.placements[0].is_replicate() else output

    for module in model.modules():
        if any(not isinstance(each, DTensor) for each in module.parameters(recurse=False)):
            distribute_module(module, mesh, input_fn=enter, output_fn=leave)


def apply_styles(model: nn.Module, document: Mapping[str, Any], mesh: DeviceMesh | None) -> None:
    from torch.distributed.tensor.parallel import parallelize_module

    _check_model(model, document)
    tp = document["tp"]
    if mesh is not None and (mesh.ndim != 1 or mesh.size() != tp):
        raise InputError(
            f"the mesh has the shape {mesh.shape}\n  pass one axis of the plan's tp = {tp}"
        )
    if tp == 1:
        return
    styles = {pattern: _style(pattern, entry) for pattern, entry in document["modules"].items()}
    embedding, head = model.get_submodule("model.embed_tokens"), model.get_submodule("lm_head")
    is_tied = embedding.weight is head.weight
    mesh = mesh or _tp_mesh(model, tp)
    parallelize_module(model, mesh, styles)
    _replicate_the_rest(model, mesh)
    if is_tied:  # each style has made a parameter of its own
        head.weight = embedding.weight
