"""Lets `torch.distributed.checkpoint` save and load fused weights, and their optimizer state.

PyTorch takes a rank's share of a DTensor to be one box. A rank's share of a fused weight is a box
in each projection. Left alone, PyTorch refuses to save it, and broadcasts the wrong rows into it.
"""

from __future__ import annotations

import dataclasses
import functools
from typing import Any

import torch
from torch.distributed import _state_dict_utils
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex
from torch.distributed.checkpoint.planner_helpers import _create_write_items_for_dtensor
from torch.distributed.tensor import DTensor, Replicate, distribute_tensor
from torch.distributed.tensor._utils import compute_local_shape_and_global_offset
from torch.distributed.tensor.placement_types import _StridedShard


def _is_fused(tensor: DTensor) -> bool:
    """FSDP's own strides are never on the last axis of a mesh."""
    return isinstance(tensor.placements[-1], _StridedShard)


def _boxes(tensor: Any) -> dict[torch.Size, torch.Tensor]:
    """Views of the rank's share, by their offsets in the whole tensor."""
    mesh, (*others, strided) = tensor.device_mesh, tensor.placements
    corner = list(
        compute_local_shape_and_global_offset(tensor.shape, mesh, [*others, Replicate()])[1]
    )
    found = {}
    for i, box in enumerate(tensor.to_local().chunk(strided.split_factor, strided.dim)):
        place = i * mesh.size(-1) + mesh.get_local_rank(mesh.ndim - 1)
        corner[strided.dim] = place * box.size(strided.dim)
        found[torch.Size(corner)] = box
    return found


def _chunk_list(tensor: DTensor) -> list[ChunkStorageMetadata]:
    return [ChunkStorageMetadata(corner, box.shape) for corner, box in _boxes(tensor).items()]


def _write_items(tensor: DTensor, name: str, _: Any) -> list[Any]:
    usual: Any = _create_write_items_for_dtensor(name, tensor)
    return [
        dataclasses.replace(
            usual,
            index=MetadataIndex(name, chunk.offsets),
            tensor_data=dataclasses.replace(usual.tensor_data, chunk=chunk),
        )
        for chunk in _chunk_list(tensor)
    ]


def _override(method: str, own: Any) -> None:
    usual = getattr(DTensor, method)
    setattr(DTensor, method, lambda self, *args: (own if _is_fused(self) else usual)(self, *args))


@functools.cache
def teach_fused_weights() -> None:
    """Every other tensor takes PyTorch's own path."""
    _override("__create_write_items__", _write_items)
    _override("__create_chunk_list__", _chunk_list)
    _override("__get_tensor_shard__", lambda tensor, index: _boxes(tensor)[index.offset])
    usual = _state_dict_utils._distribute_tensors

    def distribute(state: dict[str, Any], keys: list[str], *args: Any) -> None:
        for key in keys:
            if isinstance(state.get(key), tuple) and _is_fused(own := state[key][0]):
                where = (own.device_mesh, own.placements)
                state[key] = distribute_tensor(state[key][1], *where, src_data_rank=None)
        usual(state, keys, *args)

    _state_dict_utils._distribute_tensors = distribute  # type: ignore[assignment]
