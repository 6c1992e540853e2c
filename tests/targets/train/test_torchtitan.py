import json
import re
import shlex
import sys
from importlib import import_module
from typing import Any
from unittest import mock

import pytest
import torch
from torch.distributed.pipelining import schedules
from torchtitan.config.loader import ConfigLoader
from torchtitan.models.common.linear.async_linear import AsyncColumnParallelLinear
from torchtitan.models.common.moe.token_dispatcher import LocalTokenDispatcher
from torchtitan.observability import metrics

SCHEDULES = {
    "gpipe": schedules.ScheduleGPipe,
    "1f1b": schedules.Schedule1F1B,
    "interleaved": schedules.ScheduleInterleaved1F1B,
    "zero-bubble": schedules.ScheduleInterleavedZeroBubble,
    "zero-bubble-v": schedules.ScheduleZBVZeroBubble,
    "dualpipe-v": schedules.ScheduleDualPipeV,
}
JOBS = [
    "llama-3-70b --cluster h100:64",
    "llama-3-8b --cluster rtx-4090:4 --lora-rank 16",
    "llama-3.1-8b --cluster h100:16 --tp 2 --pp 2 --cp 2 --virtual-stages 2 --recompute selective",
    "llama-3.1-8b --cluster h100:8 --tp 4 --sequence-parallel on --tp-overlap on",
    "llama-3.2-1b --cluster h100:8",
    "qwen3-8b --cluster h100:8 --pp 2 --schedule zero-bubble",
    "qwen3-8b --cluster h100:8 --pp 2 --schedule zbv",
    "qwen3-30b-a3b --cluster h100:32 --ep 8 --pp 4 --schedule dualpipev",
    "qwen3-30b-a3b --cluster h100:32 --ep 8",
    "deepseek-v2-lite --cluster h100:16 --cp 2",
    "gpt-oss-20b --cluster h100:16 --cp 2",
    "llama-3.1-8b --cluster mi300x:8",
    "deepseek-v3 --cluster h200:512 --tp 1 --pp 1 --ep 64 --cp 1 --mtp 1",
    "sample:Qwen--Qwen3-VL-32B-Instruct --cluster h100:32",
    "qwen3.5-27b --cluster h100:32 --tp 2 --pp 2 --cp 2",
    "qwen3.5-27b --cluster h100:8 --lora-rank 16",
    "qwen3.5-35b-a3b --cluster h100:32 --ep 8",
    "sample:Qwen--Qwen3.8-2.4T-A95B --cluster b200:1024 --tp 1 --pp 4 --ep 64 --cp 1",
    "kimi-k2 --cluster h200:512 --tp 1 --pp 4 --ep 64",
    "sample:moonshotai--Kimi-K3 --cluster b300:2048 --tp 1 --pp 4 --ep 64 --cp 2",
    "sample:meta-models--Muse-Glimmer-30B --cluster h100:32 --tp 2 --cp 2",
    "sample:meta-models--Muse-Glimmer-30B --cluster h100:8 --lora-rank 16",
    "deepseek-v4-flash --cluster h200:256 --tp 2 --ep 64",
    # Through its backend for transformers.
    "llama-2-7b --cluster h100:8 --pp 2",
    "llama-2-7b --cluster h100:8 --pp 2 --schedule zbv",
    "mistral-7b-v0.1 --cluster h100:8 --tp 2",
    "qwen2.5-7b --cluster h100:8",
    "mixtral-8x7b --cluster h100:64 --ep 8",
]
EXPERTS = "qwen3-30b-a3b --tp 1 --pp 1 --cp 1 --ep 8 --cluster"
DENSE = "llama-3.1-8b --cluster h100:16 --tp 2 --pp 1 --cp 1 --sequence-parallel on"
# Each job has what must be in effect for it.
SETTING_JOBS = {
    f"{EXPERTS} h100:32": {"moe_dispatcher": "deepep", "cuda_graphs": False},
    f"{EXPERTS} gb200:32": {"moe_dispatcher": "hybridep", "cuda_graphs": False},
    f"{EXPERTS} h100:32 --set moe_dispatcher=all-to-all": {"moe_dispatcher": "all-to-all"},
    "qwen3-30b-a3b --cluster h200:32 --tp 1 --ep 1": {"cuda_graphs": True},
    DENSE: {"cuda_graphs": True, "tp_overlap": True, "compiled": True},
    f"{DENSE} --lora-rank 16": {"tp_overlap": False},
    f"{DENSE} --zero 3 --zero-group 4 --set cuda_graphs=false --set compiled=false": {
        "cuda_graphs": False,
        "compiled": False,
    },
}
DISPATCHERS = {
    "all-to-all": "AllToAllTokenDispatcher",
    "deepep": "DeepEPTokenDispatcher",
    "hybridep": "HybridEPTokenDispatcher",
}


def check_settings(exported: Any, config: Any, model: torch.nn.Module) -> None:
    """What the plan was priced at is what torchtitan has built."""
    settings, layout = exported.settings, exported.layout
    assert config.training.disable_cuda_graphs != settings.get("cuda_graphs", False)
    assert bool(config.model.local_compile_regions) == settings.get("compiled", True)
    overlaps = any(isinstance(each, AsyncColumnParallelLinear) for each in model.modules())
    assert overlaps == settings.get("tp_overlap", False)
    assert config.parallelism.data_parallel_shard_degree * layout["cp"] == layout["zero_shards"]
    if "moe_dispatcher" not in settings:
        return
    dispatchers = [each for _, each, _, _ in config.model.traverse(LocalTokenDispatcher.Config)]
    assert {each._owner.__name__ for each in dispatchers} == {
        DISPATCHERS[settings["moe_dispatcher"]]
    }
    tokens = config.training.num_tokens_per_microbatch_per_dp_rank // (layout["tp"] * layout["cp"])
    assert getattr(dispatchers[0], "num_max_tokens_per_rank", tokens) == tokens


@pytest.mark.parametrize("job", [*JOBS, *SETTING_JOBS])
def test_torchtitan_takes_the_recipe(export, monkeypatch, tmp_path, job):
    exported = export("torchtitan", job, "my_recipe.py")
    # Its checks of CUDA graphs apply only on a GPU, and its dispatchers import DeepEP.
    monkeypatch.setattr("torchtitan.distributed.cuda_graph.cuda_graphs_supported", lambda: True)
    monkeypatch.setitem(sys.modules, "deep_ep", mock.Mock(ElasticBuffer=object))
    monkeypatch.chdir(exported.save_config())
    monkeypatch.setenv("HF_ASSETS", ".")
    monkeypatch.syspath_prepend(tmp_path)
    sys.modules.pop("my_recipe", None)
    words = shlex.split(exported.launch["command"])
    config = ConfigLoader().load(words[words.index("torchtitan.train") + 1 :])

    layout, degrees = exported.layout, config.parallelism
    replicas = degrees.data_parallel_replicate_degree * degrees.data_parallel_shard_degree
    assert replicas == layout["dp"]
    assert degrees.tensor_parallel_degree == layout["tp"]
    assert degrees.pipeline_parallel_degree == layout["pp"]
    if layout["pp"] > 1:
        assert (
            schedules.get_schedule_class(degrees.pipeline_parallel_schedule)
            is SCHEDULES[layout["schedule"]]
        )
    assert degrees.context_parallel_degree == layout["cp"]
    assert degrees.expert_parallel_degree == layout["ep"]
    tokens = config.training.num_tokens_per_microbatch_per_dp_rank * layout["micro_batches"]
    assert tokens * replicas == config.training.num_tokens_per_train_step

    with torch.device("meta"):
        model = config.model.build()
    assert SETTING_JOBS.get(job, {}).items() <= exported.settings.items()
    check_settings(exported, config, model)
    assert getattr(config.model, "is_moe", None) in (None, "mixtral" in job)
    own = [each for name, each in model.named_parameters() if "lora" not in name]
    # Kimi K3's first branch has one sum to attend to, so torchtitan gives it no weights for that.
    idle = 2 * config.model.dim if "Kimi-K3" in job else 0
    assert sum(each.numel() for each in own) == exported.parameters - idle
    assert all(each.requires_grad != ("--lora-rank" in job) for each in own)
    if "--lora-rank" in job:
        targets = re.search(r"target_modules=(\[.*?\])", exported.path.read_text(), re.S)[1]
        adapted = [name for name, _ in model.named_parameters() if "lora" in name]
        assert all(any(f".{each}." in name for name in adapted) for each in json.loads(targets))
    parts = degrees.pipeline_parallel_module_fqns_per_model_part or [[""]]
    placed = [model.get_submodule(name) for part in parts for name in part]
    assert {each for module in placed for each in module.parameters()} == set(model.parameters())


def test_its_reports_are_read(export: Any, monkeypatch: pytest.MonkeyPatch) -> None:
    exported = export("torchtitan", DENSE, "recipe.py")
    processor = mock.Mock(
        ntokens_since_last_log=5 * exported.workload["global_batch"] * 4096 // 8,
        time_last_log=0,
        step_last_log=0,
        num_flops_per_token=5.1e10,
        gpu_peak_flops=989e12,
        has_quantization=False,
        data_loading_times=[0],
        color=import_module("torchtitan.observability.logging").Color(),
    )
    processor.parallelism_context.non_data_parallel_size = 2
    processor.device_memory_monitor.get_peak_stats.return_value = mock.Mock(
        max_reserved_gib=39.6, max_reserved_pct=50.0
    )
    lines: list[str] = []
    monkeypatch.setattr(metrics, "logger", mock.Mock(info=lines.append))
    monkeypatch.setattr(metrics, "time", mock.Mock(perf_counter=lambda: 20))
    for step in (1, 5, 10):
        metrics.MetricsProcessor.log(processor, step, 9.0, 9.0, 1.0)
    compared = exported.compare("\n".join(lines))
    assert compared["measured_s"] == pytest.approx(4)
    assert compared["measured_peak_bytes"] == pytest.approx(39.6 * 2**30)


def test_what_torchtitan_lacks_is_refused(export: Any) -> None:
    exported = export("torchtitan", f"{EXPERTS} h100:32", "recipe.py")
    assert exported.refuses("--set moe_dispatcher=all-gather", "has only all-to-all")
    assert exported.refuses("--set fused_permutation=true", "has no such setting")


SHARDED_JOBS = [
    "qwen3.5-27b --cluster h100:32 --tp 2 --pp 2 --cp 1 --recompute selective",
    "qwen3.5-35b-a3b --cluster h100:32 --tp 2 --pp 1 --ep 8 --recompute full",
    "kimi-k2 --cluster h200:512 --tp 2 --pp 4 --ep 64 --recompute full",
    "sample:moonshotai--Kimi-K3 --cluster b300:4096 --tp 2 --pp 4 --ep 64 --cp 1 --schedule 1f1b",
    # A rank's 16 experts are shared out whole, so the first of three shards has six.
    "qwen3-30b-a3b --cluster h100:24 --dp 24 --ep 8 --zero 2 --global-batch 24 --recompute full",
    "sample:meta-models--Muse-Glimmer-30B --cluster h100:32 --tp 2 --cp 1 --pp 2",
    "deepseek-v4-flash --cluster h200:256 --tp 2 --ep 64 --recompute full",
]


@pytest.mark.parametrize("job", SHARDED_JOBS)
def test_torchtitan_shards_the_newer_families(export, isolated, job):
    """Their kernels need a GPU, so the engine is only set up."""
    exported = export("torchtitan", job, "recipe.py")
    last = len(exported.stages) - 1
    held = isolated((import_module, "torchtitan_step"), shard_elements, exported, last)
    planned = exported.stages[last]["bytes_by_kind"]["optimizer"]
    # An fp32 weight and two moments, for all but an indexer.
    assert planned == pytest.approx(12 * held, rel=0.005)


def shard_elements(*arguments):
    return import_module("torchtitan_step").shard_elements(*arguments)
