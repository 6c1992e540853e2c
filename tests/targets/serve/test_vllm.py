import os
import subprocess

import pytest
import torch
import vllm.envs
import vllm.platforms
from vllm.platforms.cpu import CpuPlatform

# Without a GPU it finds no platform, and cannot build its parser.
vllm.platforms._current_platform = CpuPlatform()
# That platform's own checks ask for kernels, and no model runs here.
CpuPlatform.check_and_update_config = lambda *_: None

from vllm.config import (  # noqa: E402
    CacheConfig,
    LoadConfig,
    ModelConfig,
    ParallelConfig,
    VllmConfig,
    set_current_vllm_config,
)
from vllm.distributed import parallel_state  # noqa: E402
from vllm.distributed.utils import get_pp_indices  # noqa: E402
from vllm.model_executor.model_loader.utils import initialize_model  # noqa: E402
from vllm.model_executor.model_loader.weight_utils import get_quant_config  # noqa: E402
from vllm.utils.torch_utils import nvfp4_kv_cache_full_dim  # noqa: E402
from vllm_worker import parse  # noqa: E402

JOBS = [
    "qwen2.5-72b --cluster h100:6 --max-token-time 30ms",
    "llama-3-70b --cluster h100:6 --pp 3 --batch 32 --kv-dtype fp8",
    "llama-3.1-405b --cluster h100:16 --tp 8 --batch 8 --dtype fp8",
    "llama-3-8b --cluster a100:4 --dp 4 --batch 64 --lora-rank 12",
    "mixtral-8x7b --cluster h100:8 --tp 2 --pp 1 --ep 8 --batch 64",
    "qwen3-30b-a3b --cluster h100:4 --tp 2 --pp 1 --ep 2 --batch 16",
]


def parameter_count(model, folder):
    """Of the whole model, as vLLM builds it on one rank."""
    config = VllmConfig(model_config=model)
    with set_current_vllm_config(config):
        parallel_state.init_distributed_environment(1, 0, f"file://{folder}/store", 0, "gloo")
        parallel_state.destroy_model_parallel()  # its groups depend on the model
        parallel_state.initialize_model_parallel(1, 1)
        with torch.device("meta"):
            return sum(each.numel() for each in initialize_model(config).parameters())


@pytest.mark.parametrize("job", JOBS)
def test_vllm_takes_the_command(export, monkeypatch, job):
    exported = export("vllm", job + " --task infer", "serve.sh")
    words, environment = exported.run_script("vllm")
    arguments, layout = parse(words), exported.layout
    assert arguments.tensor_parallel_size == layout["tp"]
    assert arguments.pipeline_parallel_size == layout["pp"]
    assert arguments.enable_expert_parallel == (layout["ep"] > 1)
    assert arguments.max_num_seqs * layout["dp"] >= exported.workload["batch"]
    assert not arguments.headless

    model = ModelConfig(
        exported.save_config(),
        skip_tokenizer_init=True,
        dtype=arguments.dtype,
        max_model_len=arguments.max_model_len,
    )
    assert arguments.max_num_batched_tokens >= arguments.max_num_seqs
    assert parameter_count(model, exported.path.parent) == exported.parameters
    model.verify_with_parallel_config(
        ParallelConfig(
            tensor_parallel_size=arguments.tensor_parallel_size,
            pipeline_parallel_size=arguments.pipeline_parallel_size,
            enable_expert_parallel=arguments.enable_expert_parallel,
            distributed_executor_backend="mp",
        )
    )

    if layout["pp"] > 1:
        monkeypatch.setenv("VLLM_PP_LAYER_PARTITION", environment["VLLM_PP_LAYER_PARTITION"])
        first, end = get_pp_indices(exported.config["num_hidden_layers"], 0, layout["pp"])
        assert end - first == layout["chunks"][0]["layers"] - 1


@pytest.mark.parametrize("dtype", ["mxfp8", "mxfp4"])
def test_vllm_converts_weights_to_the_planned_format(export, dtype):
    job = f"mixtral-8x7b --cluster b200:1 --task infer --batch 1 --dtype {dtype} --kv-dtype nvfp4"
    exported = export("vllm", job, "serve.sh")
    arguments = parse(exported.run_script("vllm")[0])
    assert CacheConfig(cache_dtype=arguments.kv_cache_dtype).cache_dtype == "nvfp4"
    assert nvfp4_kv_cache_full_dim(128) * 8 == 128 * 4.5
    model = ModelConfig(
        exported.save_config(), skip_tokenizer_init=True, quantization=arguments.quantization
    )
    online = get_quant_config(model, LoadConfig()).args
    assert str(online.linear) == str(online.moe) == dtype


def test_a_plan_in_nvfp4_asks_for_its_checkpoint(export):
    exported = export("vllm", "llama-3-8b --cluster b200:1 --task infer --dtype fp4", "serve.sh")
    arguments = parse(exported.run_script("vllm", MODEL="own/model-NVFP4")[0])
    assert (arguments.model_tag, arguments.quantization) == ("own/model-NVFP4", None)
    with pytest.raises(subprocess.CalledProcessError):
        exported.run_script("vllm")


def test_servers_on_amd_take_their_own_gpus(export):
    job = "mixtral-8x7b --cluster mi300x:8 --task infer --dp 4 --tp 2 --ep 1 --expert-tp 2"
    job += " --batch 8"
    _, environment = export("vllm", job, "serve.sh").run_script(
        "vllm", SERVER="2", CUDA_VISIBLE_DEVICES="0,1,2,3,4,5,6,7"
    )
    assert environment["HIP_VISIBLE_DEVICES"] == "4,5"
    assert "CUDA_VISIBLE_DEVICES" not in environment
    assert environment["VLLM_ROCM_USE_AITER"] == "1"
    assert "VLLM_ROCM_USE_AITER" in vllm.envs.environment_variables


def test_later_nodes_are_headless(export):
    exported = export("vllm", "llama-3.1-405b --cluster h100:16 --task infer --batch 4", "serve.sh")
    arguments = parse(exported.run_script("vllm", NODE_RANK="1", MASTER_ADDR="head")[0])
    assert (arguments.nnodes, arguments.node_rank, arguments.master_addr) == (2, 1, "head")
    assert arguments.headless


def slurm_tasks(exported, folder):
    """What each task of the batch script starts, under stand-ins for Slurm and for vLLM."""
    doubles = {
        "scontrol": "printf 'node%s\\n' 0 1 2 3",
        "srun": """tasks=${1#*=} each=${2#*=}; shift 4
for ((task = 0; task < tasks; task++)); do
  SLURM_PROCID=$task SLURM_LOCALID=$((task % each)) "$@"
done""",
        "vllm": 'echo "${CUDA_VISIBLE_DEVICES:-all}" "$@"',
    }
    for name, text in doubles.items():
        (folder / name).write_text(f"#!/usr/bin/env bash\n{text}\n")
        (folder / name).chmod(0o755)
    variables = {"PATH": f"{folder}:{os.environ['PATH']}", "SLURM_JOB_NODELIST": "node[0-3]"}
    shown = subprocess.check_output(
        ["bash", "-c", exported.launch["slurm"]], env=variables, text=True
    )
    return [(line.split()[0], parse(line.split()[1:])) for line in shown.splitlines()]


def test_slurm_gives_each_server_its_own_head_node(export, tmp_path):
    job = "llama-3.1-405b --cluster h100:32 --task infer --dp 2 --tp 8 --batch 8"
    tasks = slurm_tasks(export("vllm", job, "serve.sh"), tmp_path)
    places = [(each.master_addr, each.node_rank) for _, each in tasks]
    assert places == [("node0", 0), ("node0", 1), ("node2", 0), ("node2", 1)]


def test_slurm_gives_the_servers_of_a_node_their_own_gpus_and_ports(export, tmp_path):
    job = "llama-3-70b --cluster h100:12 --task infer --dp 3 --tp 4 --batch 6"
    tasks = slurm_tasks(export("vllm", job, "serve.sh"), tmp_path)
    places = [(gpus, each.port) for gpus, each in tasks]
    assert places == [("0,1,2,3", 8000), ("4,5,6,7", 8001), ("0,1,2,3", 8000)]
