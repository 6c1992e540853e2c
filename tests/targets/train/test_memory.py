"""The predicted live bytes, against those of the framework's own step on fake tensors."""

import json
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from importlib import import_module

import pytest
from conftest import command

# Each job changes the frameworks' global state, and so gets a process of its own.
PROCESSES = multiprocessing.get_context("forkserver")
PROCESSES.set_forkserver_preload(
    ["torch._dynamo", "torch.distributed.fsdp", "transformers.modeling_utils", "deepspeed"]
)
PINS = {"--tp": "1", "--pp": "1", "--cp": "1", "--micro-batch": "1", "--expert-imbalance": "1"}

# With the layers that are kept, where the time is better spent on more jobs than on deeper ones.
TRANSFORMERS_JOBS = [
    (
        "llama-3.2-1b",
        None,
        "h100:1 --seq-len 16384 --global-batch 2 --lora-rank 8 --recompute full",
    ),
    ("llama-3-8b", None, "h200:8 --global-batch 8 --zero 2 --recompute none"),
    ("llama-3-8b", 6, "h100:8 --seq-len 1024 --global-batch 16 --zero 1 --recompute full"),
    ("llama-3-8b", 6, "h100:8 --seq-len 1024 --global-batch 16 --zero 3 --recompute full"),
    ("llama-3-8b", 6, "h100:8 --global-batch 8 --tp 2 --zero 2 --recompute none"),
    ("llama-2-7b", 8, "h100:2 --seq-len 512 --global-batch 4 --zero 0 --recompute none"),
    (
        "qwen2.5-7b",
        8,
        "h100:4 --global-batch 8 --micro-batch 2 --lora-rank 16 --zero 3 --recompute none",
    ),
    (
        "qwen3-30b-a3b",
        4,
        "h200:8 --seq-len 8192 --global-batch 16 --ep 1 --zero 3 --recompute none",
    ),
    (
        "gemma-2-9b",
        4,
        "h100:8 --seq-len 2048 --global-batch 16 --micro-batch 2 --zero 1 --recompute none",
    ),
    (
        "phi-3-mini",
        4,
        "h100:4 --seq-len 1024 --global-batch 32 --micro-batch 8 --zero 2 --recompute none",
    ),
]
# Its own models are known by their sizes, and so stay whole.
TORCHTITAN_JOBS = [
    ("llama-3.2-1b", None, "h100:8 --global-batch 16 --zero 3 --recompute none"),
    ("llama-3.2-1b", None, "h100:8 --global-batch 16 --zero 2 --recompute full"),
    ("llama-3.2-1b", None, "h100:1 --global-batch 2 --recompute selective"),
    ("llama-3.2-1b", None, "l4:4 --global-batch 4 --lora-rank 16 --zero 3 --recompute none"),
    (
        "llama-3.2-1b",
        None,
        "h100:8 --seq-len 8192 --global-batch 8 --micro-batch 2 --tp 2"
        " --sequence-parallel on --zero 3 --recompute selective",
    ),
    *(
        (
            "llama-3.2-1b",
            None,
            "h100:8 --seq-len 8192 --global-batch 8 --micro-batch 2 --tp 2"
            f" --sequence-parallel on --zero 3 --recompute {level} --tp-overlap {overlap}",
        )
        for level, overlap in [("selective", "off"), ("none", "on"), ("full", "on")]
    ),
    (
        "llama-3.2-3b",
        None,
        "h100:8 --global-batch 16 --micro-batch 2 --zero 3 --recompute selective",
    ),
    (
        "llama-3-8b",
        None,
        "h100:16 --global-batch 32 --pp 4 --schedule 1f1b --zero 3 --recompute full",
    ),
    ("qwen3-8b", None, "h100:8 --seq-len 16384 --global-batch 8 --zero 3 --recompute full"),
    (
        "qwen3-30b-a3b",
        None,
        "b200:8 --seq-len 8192 --global-batch 64 --micro-batch 8 --ep 1 --zero 3"
        " --recompute selective",
    ),
    # HybridEP's kernels need a GPU.
    (
        "qwen3-30b-a3b",
        None,
        "b200:8 --global-batch 8 --ep 8 --zero 3 --recompute none --set moe_dispatcher=all-to-all",
    ),
    ("qwen3-30b-a3b", None, "b200:8 --global-batch 8 --ep 1 --zero 3 --recompute none"),
    ("llama-2-7b", 12, "h100:8 --global-batch 16 --zero 3 --recompute none"),
]


def job_flags(folder, model, layers, flags):
    if layers:
        command("inspect", model, "-o", str(folder / "graph.json"))
        config = json.loads((folder / "graph.json").read_text())["config"]
        model = folder / "shallow.json"
        model.write_text(json.dumps(config | {"num_hidden_layers": layers}))
    pins = [f"{flag} {value}" for flag, value in PINS.items() if flag not in flags.split()]
    return " ".join([str(model), "--cluster", flags, *pins])


def count(module, *arguments):
    return import_module(module).peak_bytes(*arguments)


def check(predicted, module, *arguments):
    with ProcessPoolExecutor(1, PROCESSES) as pool:
        counted = pool.submit(count, module, *arguments).result()
    error = predicted / counted - 1
    print(f"predicted {predicted / 2**30:.2f} GiB, counted {counted / 2**30:.2f}: {error:+.1%}")
    assert predicted == pytest.approx(counted, rel=0.05)


@pytest.mark.parametrize(("model", "layers", "flags"), TRANSFORMERS_JOBS)
def test_deepspeed_with_transformers_holds_what_is_predicted(
    export, tmp_path, model, layers, flags
):
    job = job_flags(tmp_path, model, layers, f"{flags} --set program=transformers")
    exported = export("deepspeed", job, "ds_config.json")
    check(exported.stages[0]["allocated_bytes"], "deepspeed_step", exported)


@pytest.mark.parametrize(("model", "layers", "flags"), TORCHTITAN_JOBS)
def test_torchtitan_holds_what_is_predicted(export, tmp_path, model, layers, flags):
    exported = export("torchtitan", job_flags(tmp_path, model, layers, flags), "recipe.py")
    last = len(exported.stages) - 1
    check(exported.stages[last]["allocated_bytes"], "torchtitan_step", exported, last)


@pytest.mark.parametrize("schedule", ["zero-bubble", "zero-bubble-v", "dualpipe-v"])
@pytest.mark.parametrize("stage", [0, 1])
def test_torchtitan_holds_what_is_predicted_when_it_splits_backward(
    export, tmp_path, schedule, stage
):
    flags = f"h200:4 --global-batch 8 --pp 2 --schedule {schedule} --zero 2 --recompute none"
    exported = export("torchtitan", job_flags(tmp_path, "llama-3-8b", None, flags), "recipe.py")
    check(exported.stages[stage]["allocated_bytes"], "torchtitan_step", exported, stage)
