"""Starts a command of `vllm serve` as far as a machine without a GPU can: it builds the model of
one rank of each stage on the meta device, and lays out their caches."""

import contextlib
import ctypes
import os
import subprocess
import sys
import tempfile
from types import SimpleNamespace
from unittest import mock

import torch
from torch.testing._internal.distributed.fake_pg import FakeStore

GPU_BYTES = 2**40


def stand_in_for_gpu(capability):
    """Call it before anything imports vLLM, which chooses its platform once for a process."""
    properties = SimpleNamespace(
        name="GPU",
        major=capability[0],
        minor=capability[1],
        total_memory=GPU_BYTES,
        multi_processor_count=132,
    )
    torch.cuda.get_device_capability = lambda *_: capability
    torch.cuda.get_device_properties = lambda *_: properties
    torch.cuda.get_device_name = lambda *_: properties.name
    torch.cuda.Stream = torch.cuda.Event = mock.Mock
    torch.cuda.current_device = lambda: "meta"
    torch.accelerator.current_device_index = lambda: 0
    # The kernels' libraries link to the driver. An empty one will do, as no kernel is launched.
    with tempfile.TemporaryDirectory() as folder:
        driver = f"{folder}/libcuda.so.1"
        subprocess.check_call(
            ["cc", "-shared", "-Wl,-soname,libcuda.so.1", "-o", driver, "-xc", os.devnull]
        )
        ctypes.CDLL(driver)
    sys.setdlopenflags(os.RTLD_LAZY)
    os.environ["HF_HUB_OFFLINE"] = "1"
    os.environ["VLLM_HAS_FLASHINFER_CUBIN"] = "1"  # or else its choice of kernels depends on nvcc
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # or else vLLM finds no driver for Triton, and drops it
    import vllm.platforms
    from vllm.platforms.cuda import NonNvmlCudaPlatform

    NonNvmlCudaPlatform.device_count = lambda *_: 64
    vllm.platforms._current_platform = NonNvmlCudaPlatform()
    # The slowest imports are made once, here.
    import vllm.entrypoints.cli.serve
    import vllm.model_executor.models.deepseek_v2
    import vllm.model_executor.models.qwen3_next
    import vllm.model_executor.models.qwen3_vl
    import vllm.v1.worker.gpu_worker
    from vllm.model_executor.models import registry

    # It would inspect each model in a new process, which has no stand-ins.
    registry._run_in_subprocess = lambda function: function()
    stand_in_for_deepep()


def stand_in_for_deepep():
    """vLLM imports its side of DeepEP only where that library is installed."""
    from vllm.model_executor.layers.fused_moe import all2all_utils

    sys.modules["deep_ep"] = mock.Mock()
    from vllm.model_executor.layers.fused_moe.prepare_finalize import deepep_v2

    del sys.modules["deep_ep"]
    all2all_utils.DeepEPV2PrepareAndFinalize = deepep_v2.DeepEPV2PrepareAndFinalize


class MetaForCuda(torch.overrides.TorchFunctionMode):
    """Some layers name their device."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if str(kwargs.get("device")).startswith("cuda"):
            kwargs = kwargs | {"device": "meta"}
        return func(*args, **kwargs)


def parse(words):
    from vllm.entrypoints.cli.serve import ServeSubcommand
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    parser, serve = FlexibleArgumentParser(), ServeSubcommand()
    serve.subparser_init(parser.add_subparsers(dest="subparser"))
    arguments = parser.parse_args(words)
    serve.validate(arguments)
    return arguments


def engine_config(words, folder):
    from vllm.engine.arg_utils import AsyncEngineArgs

    arguments = parse(words)
    arguments.model, arguments.skip_tokenizer_init = folder, True
    return AsyncEngineArgs.from_cli_args(arguments).create_engine_config()


@contextlib.contextmanager
def first_rank_of(stage, config):
    """Its peers are those of a fake process group."""
    from vllm.config import set_current_vllm_config
    from vllm.distributed import parallel_state

    degrees = config.parallel_config
    rank = stage * degrees.tensor_parallel_size
    torch.distributed.init_process_group(
        "fake", rank=rank, world_size=degrees.world_size_across_dp, store=FakeStore()
    )
    new_group, coordinator = torch.distributed.new_group, parallel_state.GroupCoordinator
    with (
        set_current_vllm_config(config),
        mock.patch("torch.distributed.new_group", lambda ranks, **_: new_group(ranks)),
        mock.patch.object(
            parallel_state,
            "GroupCoordinator",
            lambda group_ranks, group_name, **_: coordinator(
                group_ranks, 0, "fake", False, group_name=group_name
            ),
        ),
    ):
        ranks = list(range(degrees.world_size_across_dp))
        parallel_state._WORLD = parallel_state.init_world_group(ranks, 0, "fake")
        parallel_state._NODE_COUNT = degrees.nnodes
        parallel_state.initialize_model_parallel(
            degrees.tensor_parallel_size, degrees.pipeline_parallel_size
        )
        yield
    parallel_state.destroy_model_parallel()
    parallel_state.destroy_distributed_environment()


def build_stage(stage, config):
    """Returns the model, its layers' caches, and the layouts that their kernels can read."""
    from vllm.model_executor.model_loader.utils import initialize_model
    from vllm.platforms import current_platform
    from vllm.utils.torch_utils import set_default_torch_dtype
    from vllm.v1.worker.gpu.attn_utils import get_kv_cache_layer_configs
    from vllm.v1.worker.worker_base import WorkerBase
    from vllm.v1.worker.workspace import init_workspace_manager

    dtype = config.model_config.dtype
    config.compilation_config.static_forward_context.clear()  # of the previous stage's layers
    with first_rank_of(stage, config):
        init_workspace_manager(torch.device("meta"))
        with torch.device("meta"), MetaForCuda(), set_default_torch_dtype(dtype):
            model = initialize_model(config)
        current_platform.update_block_size_for_backend(config)
        layouts = WorkerBase.get_supported_kv_cache_layouts(SimpleNamespace(vllm_config=config))
        return model, get_kv_cache_layer_configs(config), layouts


def cache_configs(config, layers, layouts):
    from vllm.v1.attention.backends.utils import resolve_kv_cache_layout
    from vllm.v1.core import kv_cache_planning as planning

    resolve_kv_cache_layout(config, layouts, [each for own in layers for each in own.values()])
    groups = planning.get_global_kv_cache_groups(config, layers)
    return planning.get_kv_cache_configs(config, layers, [GPU_BYTES] * len(layers), groups)


def sequence_bytes(config, cache, tokens):
    """What a sequence of so many tokens holds of a stage's pool, while it generates."""
    config.model_config.max_model_len = tokens
    with mock.patch.object(type(config), "max_in_flight_tokens", 1):
        blocks = sum(
            each.max_allocated_blocks_per_request(config) for each in cache.kv_cache_groups
        )
    return blocks * cache.kv_cache_tensors[0].size // cache.num_blocks


def start(words, environment, folder, tokens):
    """Returns, for one rank of each stage, its parameters by name and a sequence's bytes."""
    from vllm.model_executor.models.interfaces import supports_lora

    with mock.patch.dict(os.environ, environment):
        config = engine_config(words, folder)
        stages = range(config.parallel_config.pipeline_parallel_size)
        models, layers, layouts = zip(*(build_stage(each, config) for each in stages), strict=True)
    return SimpleNamespace(
        parameters=[
            {name: each.numel() for name, each in own.named_parameters()} for own in models
        ],
        sequence_bytes=[
            sequence_bytes(config, cache, tokens)
            for cache in cache_configs(config, layers, layouts)
        ],
        takes_adapters=supports_lora(models[0]),
    )
