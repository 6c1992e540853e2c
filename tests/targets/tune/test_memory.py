"""The predicted live bytes, against those of the exported script's trainer on a fake GPU."""

import json
from importlib import import_module

import pytest
from conftest import command

PINS = {
    "--micro-batch": "1",
    "--recompute": "full",
    "--chunked-loss": "on",
    "--offload": "none",
    "--offload-activations": "off",
    "--expert-imbalance": "1",
}
KEPT = "--recompute none"
STOCK = "--chunked-loss off"
LORA = "--lora-rank 16"
HALF = "--set master_weights=false"
NF4 = "--lora-rank 16 --base-weights nf4"
DDP = "--set sharding=ddp"
FSDP = "--set sharding=fsdp"
DEEPSPEED = "--set sharding=deepspeed"

# Each has a model, the layers that are kept of it, its GPUs, its sequence length, its global batch,
# and further flags.
JOBS = {
    "llama-full": ("llama-3-8b", 4, 1, 1024, 1, f"{KEPT} {STOCK}"),
    "llama-full-long": ("llama-3.2-1b", 8, 1, 16384, 2, f"{KEPT}"),
    "llama-full-recomputed": ("llama-2-7b", 6, 1, 8192, 8, f"--micro-batch 4 {STOCK}"),
    "llama-half": ("llama-3-8b", 4, 1, 4096, 2, f"{HALF} {KEPT} {STOCK}"),
    "llama-lora": ("llama-3-8b", 6, 1, 4096, 2, f"{LORA} {KEPT} {STOCK}"),
    "llama-lora-long": ("llama-3-8b", 6, 1, 131072, 1, LORA),
    "llama-lora-half": ("llama-2-7b", 6, 1, 4096, 2, f"{LORA} {HALF} {KEPT} --micro-batch 2"),
    "llama-lora-no-autocast": ("llama-2-7b", 4, 1, 4096, 1, f"{LORA} {KEPT} --set autocast=false"),
    "mistral-full": ("mistral-7b-v0.1", 4, 1, 8192, 2, ""),
    "mistral-lora": ("mistral-7b-v0.2", 8, 1, 2048, 8, f"--lora-rank 64 --micro-batch 8 {STOCK}"),
    "qwen2-half": ("qwen2.5-7b", 4, 1, 512, 1, HALF),
    "qwen3-lora": ("qwen3-8b", 4, 1, 8192, 1, f"{LORA} {KEPT}"),
    "gemma2-full": ("gemma-2-9b", 4, 1, 2048, 2, f"{KEPT} {STOCK}"),
    "gemma3-lora": ("type:gemma3_text", 6, 1, 8192, 2, f"{LORA} {KEPT} --micro-batch 2"),
    "phi3-full": ("phi-3-mini", 6, 1, 1024, 16, f"--micro-batch 16 {KEPT}"),
    "gpt2-full": ("gpt2-xl", 8, 1, 1024, 16, f"--micro-batch 8 {KEPT} {STOCK}"),
    "mixtral-half": ("mixtral-8x7b", 2, 1, 8192, 2, f"{HALF} {KEPT}"),
    "qwen3-moe-full": ("qwen3-30b-a3b", 4, 1, 8192, 1, KEPT),
    "qwen3-moe-lora": ("qwen3-30b-a3b", 4, 1, 16384, 2, f"{LORA} --lora-on q,k,v,attention_out"),
    "experts-lora": ("qwen3-30b-a3b", 4, 1, 4096, 1, f"{LORA} --lora-on all {KEPT}"),
    "experts-lora-fsdp": ("qwen3-30b-a3b", 4, 4, 4096, 8, f"{LORA} --lora-on all {FSDP}"),
    "ddp-llama-full": ("llama-3.2-3b", 6, 4, 4096, 8, f"{DDP} {KEPT} {STOCK}"),
    "ddp-qwen3-half": ("qwen3-8b", 4, 2, 2048, 2, f"{DDP} {HALF}"),
    "ddp-qwen2-lora": ("qwen2.5-7b", 6, 8, 4096, 32, f"{DDP} {LORA} --micro-batch 2 {STOCK}"),
    "fsdp-llama-full": ("llama-3-8b", 6, 8, 4096, 8, f"{FSDP} {KEPT} {STOCK}"),
    "fsdp-llama-short": ("llama-3-8b", 6, 4, 512, 8, FSDP),
    "fsdp-llama-tied": ("llama-3.2-3b", 6, 8, 8192, 32, f"{FSDP} --micro-batch 2"),
    "fsdp-llama-lora": ("llama-3-70b", 4, 4, 4096, 8, f"{FSDP} {LORA}"),
    "fsdp-mistral-half": (
        "mistral-7b-v0.2",
        6,
        2,
        4096,
        8,
        f"{FSDP} {HALF} --micro-batch 4 {STOCK}",
    ),
    "fsdp-qwen3-lora": ("qwen3-8b", 6, 2, 4096, 4, f"{FSDP} {LORA} {KEPT} {STOCK}"),
    "fsdp-gemma2-full": ("gemma-2-9b", 4, 8, 8192, 8, f"{FSDP} {KEPT}"),
    "fsdp-phi3-lora": ("phi-3-mini", 8, 4, 4096, 16, f"{FSDP} {LORA} {HALF} --micro-batch 4"),
    "fsdp-mixtral-full": ("mixtral-8x7b", 4, 8, 4096, 16, FSDP),
    "fsdp-qwen3-moe-full": ("qwen3-30b-a3b", 4, 8, 8192, 8, f"{FSDP} {KEPT} {STOCK}"),
    "fsdp-offloaded": ("llama-3-8b", 6, 2, 4096, 4, f"{FSDP} --offload all"),
    "nf4": ("llama-3-8b", 8, 1, 2048, 2, NF4),
    "nf4-kept": ("mistral-7b-v0.2", 6, 1, 2048, 2, f"{NF4} {KEPT} {STOCK} --micro-batch 2"),
    "nf4-upcast": ("qwen2.5-7b", 6, 1, 4096, 1, f"{NF4} --set kbit_upcast=true {STOCK}"),
    "nf4-fsdp": ("llama-3-70b", 4, 2, 2048, 4, f"{NF4} {FSDP}"),
    "nf4-fsdp-offloaded": ("llama-3-70b", 4, 2, 2048, 4, f"{NF4} {FSDP} --offload all {STOCK}"),
    "nf4-fsdp-all-offloaded": (
        "llama-3-70b",
        4,
        2,
        4096,
        8,
        f"{NF4} {FSDP} --offload all --offload-activations on --micro-batch 4",
    ),
    "offloaded-activations": ("llama-3-8b", 8, 1, 65536, 1, f"{LORA} --offload-activations on"),
    "dpo-full": ("llama-3.2-3b", 4, 1, 4096, 4, f"--reference-model --micro-batch 2 {KEPT}"),
    "dpo-lora": ("llama-3-8b", 4, 1, 8192, 4, f"--reference-model --micro-batch 4 {LORA}"),
    "dpo-fsdp": ("mistral-7b-v0.2", 4, 4, 2048, 16, f"--reference-model --micro-batch 2 {FSDP}"),
    "packed": ("llama-3-8b", 4, 1, 8192, 1, f"{LORA} {KEPT} --mean-len 512 --packing on"),
    "padded": ("qwen3-8b", 4, 1, 2048, 4, f"{LORA} --micro-batch 4 --mean-len 512 --packing off"),
    "eager": ("llama-2-7b", 4, 1, 2048, 1, f"{LORA} {KEPT} --set flash_attention=false"),
    "muon": ("llama-2-7b", 4, 1, 1024, 1, "--optimizer muon"),
    "adam8bit": ("llama-3.2-3b", 6, 1, 1024, 1, "--optimizer adam8bit"),
    "zero1": ("llama-2-7b", 4, 4, 2048, 8, f"{DEEPSPEED} --zero 1"),
    "zero2": ("llama-3-8b", 4, 8, 4096, 16, f"{DEEPSPEED} --zero 2 {KEPT} {STOCK}"),
    "zero3": ("qwen2.5-7b", 4, 8, 4096, 16, f"{DEEPSPEED} --zero 3"),
    "zero3-lora": ("llama-3-8b", 4, 4, 4096, 4, f"{DEEPSPEED} --zero 3 {LORA} {KEPT}"),
    "zero-offloaded-optimizer": ("llama-3-8b", 6, 1, 4096, 2, f"{DEEPSPEED} --offload optimizer"),
    "zero-offloaded": ("llama-3-8b", 4, 2, 4096, 4, f"{DEEPSPEED} --offload all {STOCK}"),
}


def job_flags(folder, model, layers, gpus, seq_len, global_batch, flags):
    kind, _, family = model.partition(":")
    config = {"model_type": family}
    if kind != "type":
        command("inspect", model, "-o", str(folder / "graph.json"))
        config = json.loads((folder / "graph.json").read_text())["config"]
    depth = "n_layer" if "n_layer" in config else "num_hidden_layers"
    (folder / "shallow.json").write_text(json.dumps(config | {depth: layers}))
    cluster = {"preset": "h100", "devices": gpus, "device": {"memory": "1000 GiB"}}
    (folder / "cluster.json").write_text(json.dumps(cluster))
    sizes = f"--seq-len {seq_len} --global-batch {global_batch} --dp {gpus}"
    pins = [f"{flag} {value}" for flag, value in PINS.items() if flag not in flags.split()]
    return " ".join([f"{folder}/shallow.json --cluster {folder}/cluster.json", sizes, flags, *pins])


def count(exported):
    return import_module("trainer_step").count_bytes(exported)


@pytest.mark.parametrize("job", JOBS)
def test_the_trainer_holds_what_is_predicted(export, isolated, tmp_path, job):
    exported = export("transformers", job_flags(tmp_path, *JOBS[job]), "train.py")
    counted = isolated((import_module, "trainer_step"), count, exported)
    predicted, peak = exported.stages[0]["allocated_bytes"], counted["peak"]
    error = predicted / peak - 1
    print(f"predicted {predicted / 2**30:.2f} GiB, counted {peak / 2**30:.2f}: {error:+.1%}")
    assert counted["loading_peak"] <= peak
    assert predicted == pytest.approx(peak, rel=0.03)
