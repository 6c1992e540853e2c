import sys

import pytest
from megatron.training import argument_utils, arguments
from torch.distributed.run import get_args_parser

JOBS = [
    "llama-3-70b --cluster h100:64",
    "llama-3.1-405b --cluster h100:1024 --tp 8 --pp 16 --virtual-stages 2",
    "llama-3-8b --cluster h100:16 --tp 2 --pp 2 --cp 2 --virtual-stages 4 --recompute selective",
    "llama-3-8b --cluster h100:8 --tp 1 --pp 1 --zero 3 --recompute full",
    "llama-3-8b --cluster h100:12 --tp 4 --pp 3 --sequence-parallel on --tp-overlap on --dtype fp8",
    "gpt2 --cluster v100:8 --tp 2 --optimizer sgd",
    "qwen2.5-7b --cluster a100:8",
    "qwen3-8b --cluster h100:8 --cp 2 --cp-exchange all-to-all",
    "mistral-7b-v0.1 --cluster h100:8",
    "nemotron-4-340b --cluster h100:768",
    "mixtral-8x7b --cluster h100:32",
    "mixtral-8x7b --cluster h100:64 --tp 2 --ep 4 --expert-tp 2 --expert-capacity 1.5",
    "qwen3-30b-a3b --cluster h100:32 --ep 8",
    "deepseek-v2-lite --cluster h100:16",
    "deepseek-v3 --cluster h100:1024 --pp 16 --ep 64 --tp 1",
    "gpt-oss-20b --cluster h100:16",
]


def checked_arguments(exported, monkeypatch):
    words, environment = exported.run_script("torchrun")
    torchrun = get_args_parser().parse_args(words)
    assert torchrun.training_script == "pretrain_gpt.py"
    monkeypatch.delenv("CUDA_DEVICE_MAX_CONNECTIONS", raising=False)
    for name, value in (environment | {"WORLD_SIZE": str(exported.devices)}).items():
        monkeypatch.setenv(name, value)
    # That fusion needs Transformer Engine, which needs a GPU.
    flags = [*torchrun.training_script_args, "--no-rope-fusion"]
    monkeypatch.setattr(sys, "argv", ["pretrain_gpt.py", *flags])
    monkeypatch.setattr("torch.cuda.get_device_capability", lambda *_: (9, 0))
    monkeypatch.setattr(arguments, "get_device_arch_version", lambda: 9)
    return arguments.validate_args(arguments.parse_args())


@pytest.mark.parametrize("job", JOBS)
def test_megatron_takes_the_command(export, monkeypatch, job):
    exported = export("megatron", job, "launch.sh")
    args, layout = checked_arguments(exported, monkeypatch), exported.layout
    config = argument_utils.core_transformer_config_from_args(args)
    assert args.data_parallel_size == layout["dp"]
    assert config.tensor_model_parallel_size == layout["tp"]
    assert config.pipeline_model_parallel_size == layout["pp"]
    assert config.expert_model_parallel_size == layout["ep"]
    assert (config.virtual_pipeline_model_parallel_size or 1) == layout["virtual_stages"]
    assert config.sequence_parallel == layout["sequence_parallel"]
