import json
from types import SimpleNamespace

import pytest
from deepspeed.runtime.config import DeepSpeedConfig
from deepspeed.runtime.tensor_parallel.config import get_tensor_parallel_config

JOBS = [
    "llama-3-8b --cluster h100:8 --tp 1 --pp 1 --zero 3",
    "llama-3-8b --cluster h100:8 --tp 2 --pp 1 --sequence-parallel off --zero 2",
    "llama-3-8b --cluster h100:16 --tp 1 --pp 1 --cp 2 --dtype fp16",
    "llama-3-70b --cluster h100:64",
    "llama-3-8b --cluster rtx-4090:4 --lora-rank 16",
    "mixtral-8x7b --cluster h100:64",
    "qwen3-30b-a3b --cluster h100:32 --ep 8",
]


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
