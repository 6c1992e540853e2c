import itertools
import json
import os
import re
import runpy
import sys
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import pytest
import torch
import transformers
from deepspeed.module_inject.auto_ep_presets.registry import PRESET_MODELS
from deepspeed.module_inject.tp_plan_converter import TPPlanConverter
from deepspeed.runtime.config import DeepSpeedConfig
from deepspeed.runtime.tensor_parallel.config import get_tensor_parallel_config
from deepspeed.utils import timer
from torch.distributed.run import get_args_parser

# It is no package, so scripts/target-envs puts its source beside the environments.
MEGATRON_DEEPSPEED = Path(
    os.environ.get("MEGATRON_DEEPSPEED", Path(sys.prefix).parent / "Megatron-DeepSpeed")
)
MEGATRON_JOBS = [
    "llama-3-70b --cluster h100:64 --pp 4 --recompute full",
    "llama-2-7b --cluster h100:8 --tp 2 --pp 1 --sequence-parallel on --zero 2"
    " --recompute selective",
    "gpt2-xl --cluster v100:8 --pp 2 --optimizer sgd",
]
JOBS = [
    "llama-3-8b --cluster h100:8 --tp 1 --pp 1 --zero 3",
    "llama-3-8b --cluster h100:8 --tp 2 --pp 1 --sequence-parallel off --zero 2",
    "llama-3-8b --cluster h100:16 --tp 1 --pp 1 --cp 2 --dtype fp16",
    "llama-3-70b --cluster h100:64",
    "llama-3-8b --cluster rtx-4090:4 --lora-rank 16",
    "mixtral-8x7b --cluster h100:64",
    "qwen3-30b-a3b --cluster h100:32 --ep 8",
    "qwen3-30b-a3b --cluster h100:16 --zero 3",
]
FAMILY_JOBS = [
    "olmo-3-7b --cluster h100:8 --cp 2",
    "type:smollm3 --cluster h100:8 --tp 2",
    "type:granite --cluster h100:8 --tp 2",
    "type:ministral3 --cluster h100:8 --tp 2",
    "type:lfm2 --cluster h100:8",
    "type:kimi_linear --cluster h200:64",
    "type:muse_glimmer_text --cluster h200:32 --tp 2",
    "type:qwen3_5_moe_text --cluster h200:32 --ep 8",
    "type:gemma4_text --cluster h100:8 --tp 2",
    "nemotron-3-nano --cluster h200:32",
    "minimax-m2.7 --cluster b200:256",
]


@pytest.mark.parametrize("job", FAMILY_JOBS)
def test_transformers_has_the_planned_model(export, job):
    exported = export("deepspeed", job, "ds_config.json")
    config = transformers.AutoConfig.for_model(**exported.config)
    with torch.device("meta"):
        model = transformers.AutoModel.from_config(config)
    head = 0 if config.tie_word_embeddings else config.vocab_size * config.hidden_size
    assert sum(each.numel() for each in model.parameters()) + head == exported.parameters
    attention = re.search(r'attn_implementation="(\w+)"', " ".join(exported.launch["steps"]))[1]
    trait = {"flash_attention_2": "flash_attn", "flex_attention": "flex_attn"}.get(
        attention, "sdpa"
    )
    assert getattr(model, f"_supports_{trait}")
    if exported.layout["tp"] > 1:
        assert TPPlanConverter.convert(config.base_model_tp_plan)
    if exported.layout["ep"] > 1:
        preset = exported.launch["config"]["expert_parallel"]["preset_model"]
        assert config.model_type in PRESET_MODELS[preset].hf_model_types


@pytest.mark.parametrize("job", JOBS)
def test_deepspeed_takes_the_config(export, monkeypatch, job):
    exported = export("deepspeed", job, "ds_config.json")
    layout, stated = exported.layout, json.loads(exported.path.read_text())
    # It asks the process group, which is not there, for its place among the replicas.
    monkeypatch.setattr("deepspeed.comm.get_rank", lambda: 0)
    replicas = SimpleNamespace(get_data_parallel_world_size=lambda: layout["dp"])
    config = DeepSpeedConfig(str(exported.path), mpu=replicas)
    assert config.world_size == layout["dp"]
    assert config.train_batch_size == exported.workload["global_batch"]
    assert config.zero_optimization_stage == layout["zero"]
    assert config.expert_parallel_config.autoep_size == layout["ep"]
    if "pretrain_gpt.py" not in exported.launch["command"]:
        assert max(1, get_tensor_parallel_config(stated).autotp_size) == layout["tp"]


def test_its_reports_are_read(export: Any, monkeypatch: pytest.MonkeyPatch) -> None:
    exported = export("deepspeed", JOBS[0], "ds_config.json")
    monkeypatch.setattr("deepspeed.comm.get_rank", lambda: 0)
    replicas = SimpleNamespace(get_data_parallel_world_size=lambda: exported.layout["dp"])
    config = DeepSpeedConfig(str(exported.path), mpu=replicas)
    assert config.log_level == "info"
    lines: list[str] = []
    clock = timer.ThroughputTimer(
        config.timers_config,
        config.train_batch_size,
        steps_per_output=config.steps_per_print,
        logging_fn=lines.append,
    )
    monkeypatch.setattr(timer, "time", mock.Mock(time=itertools.count(1, 4).__next__))
    for _ in range(20):
        clock.start()
        clock.stop(global_step=True)
    assert exported.compare("\n".join(lines))["measured_s"] == pytest.approx(4)


@pytest.mark.skipif(not MEGATRON_DEEPSPEED.exists(), reason=f"{MEGATRON_DEEPSPEED} is missing")
@pytest.mark.parametrize("job", MEGATRON_JOBS)
def test_megatron_deepspeed_takes_the_command(export, monkeypatch, job):
    exported = export("deepspeed", job, "ds_config.json")
    words, environment = exported.run_script("torchrun", DATA="corpus")
    torchrun = get_args_parser().parse_args(words)
    for name, value in (environment | {"WORLD_SIZE": str(exported.devices)}).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(sys, "argv", [torchrun.training_script, *torchrun.training_script_args])
    # The rest of it needs Apex and a GPU, and its parser needs none of that rest.
    for module in (
        "megatron",
        "megatron.global_vars",
        "megatron.core",
        "megatron.core.transformer",
        "tools",
        "tools.retro",
        "tools.retro.utils",
    ):
        monkeypatch.setitem(sys.modules, module, mock.Mock(get_retro_args=lambda: None))
    arguments = runpy.run_path(str(MEGATRON_DEEPSPEED / "megatron/arguments.py"))
    args, layout = arguments["validate_args"](arguments["parse_args"]()), exported.layout
    assert args.data_parallel_size == layout["dp"]
    assert args.pipeline_model_parallel_size == layout["pp"]
    assert args.sequence_parallel == layout["sequence_parallel"]
    assert args.rope_theta == exported.config.get("rope_theta", 10000)
