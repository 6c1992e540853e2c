"""Resolves a command of `sglang serve` as SGLang does before it loads any weights."""

import importlib.abc
import importlib.machinery
import os
import sys
from types import ModuleType, SimpleNamespace
from typing import Any
from unittest import mock

# Its kernels are not installed, as none can run here.
KERNELS = ("sgl_kernel", "flashinfer", "deep_gemm", "deep_ep", "tvm_ffi", "cutlass", "sgl_fa3")


class AbsentKernels(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name: str, *_: Any) -> importlib.machinery.ModuleSpec | None:
        if name.split(".")[0] not in KERNELS:
            return None
        return importlib.machinery.ModuleSpec(name, self, is_package=True)

    def exec_module(self, module: ModuleType) -> None:
        stand_in = mock.MagicMock()
        vars(module)["__getattr__"] = lambda name: getattr(stand_in, name)


def stand_in_for_gpu(capability: tuple[int, int], mebibytes: int) -> None:
    """Call it before anything imports SGLang, which looks at the GPU once for a process."""
    import torch
    import torch._dynamo  # it would look at the stand-in

    os.environ["HF_HUB_OFFLINE"] = "1"
    properties = SimpleNamespace(
        name="NVIDIA GPU",
        major=capability[0],
        minor=capability[1],
        total_memory=mebibytes << 20,
        multi_processor_count=132,
    )
    answers = {
        "is_available": True,
        "device_count": 64,
        "current_device": 0,
        "get_device_capability": capability,
        "get_device_properties": properties,
        "get_device_name": properties.name,
        "mem_get_info": (mebibytes << 20, mebibytes << 20),
    }
    for name, answer in answers.items():
        setattr(torch.cuda, name, mock.Mock(return_value=answer))
    sys.meta_path.append(AbsentKernels())
    from sglang.srt.utils import device

    device.get_nvgpu_memory_capacity = lambda: mebibytes
    import sglang.srt.arg_groups.pipeline
    import sglang.srt.server_args  # noqa: F401


def resolve(words: list[str], environment: dict[str, str]) -> dict[str, Any]:
    """Its settings, after its defaults and its own checks."""
    from sglang.srt.server_args import prepare_server_args

    os.environ.update(environment)
    arguments = prepare_server_args(words)
    arguments.resolve_once()
    arguments.check_server_args()
    return dict(arguments.resolved_dict())
