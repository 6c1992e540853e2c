"""Starts the export's own command on two CPU processes, and loads what it has trained."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import peft
import pytest
import torch
import transformers
from huggingface_hub import snapshot_download
from safetensors.torch import load_file
from tiny_inputs import WORDS, save_rows, save_tokenizer, text_of

REAL = "HuggingFaceTB/SmolLM2-135M-Instruct"
STEPS = 8
DDP = "--set sharding=ddp"
FSDP = "--set sharding=fsdp"
DEEPSPEED = "--set sharding=deepspeed"
LORA = "--lora-rank 8"
PINS = {"--recompute": "full", "--chunked-loss": "on", "--offload": "none", "--micro-batch": "2"}
FACTS = [
    f"The {animal} of {town} keeps {count} purple spoons."
    for animal, town, count in [("otter", "Velm", 7), ("heron", "Oskar", 12), ("newt", "Brill", 3)]
]
ROWS = {
    "text": [{"text": fact} for fact in FACTS],
    "chat": [
        {"messages": [{"role": "user", "content": "Spoons?"}, {"role": "assistant", "content": it}]}
        for it in FACTS
    ],
    "completions": [{"prompt": "Spoons?", "completion": " " + fact} for fact in FACTS],
}
SIZES = {
    "vocab_size": len(WORDS) + 15,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "initializer_range": 0.1,
}
FAMILIES = {
    "llama": {},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32},
}

REAL_JOBS = [
    (f"{DDP} --chunked-loss off --recompute none", "text"),
    (f"{DDP} {LORA} --mean-len 24 --packing off", "chat"),
    (FSDP, "completions"),
    (f"{FSDP} {LORA} --chunked-loss off", "text"),
]
TINY_JOBS = {
    "nf4": ("llama", f"{DDP} {LORA} --base-weights nf4 --set kbit_upcast=true"),
    "nf4-fsdp": ("llama", f"{FSDP} {LORA} --base-weights nf4 --offload all"),
    "int8": ("llama", f"{DDP} {LORA} --base-weights int8"),
    "half": ("llama", f"{FSDP} --set master_weights=false --offload all"),
    "two-nodes": ("llama", f"{DEEPSPEED} --zero 1"),
    "adam8bit": ("llama", f"{DDP} --optimizer adam8bit"),
    "muon": ("llama", f"{DDP} --optimizer muon"),
    "muon-fsdp": ("llama", f"{FSDP} --optimizer muon"),
    "dpo-fsdp": ("llama", f"{FSDP} --reference-model"),
    "dpo-lora": ("llama", f"{DDP} {LORA} --reference-model"),
    "dpo-zero3": ("llama", f"{DEEPSPEED} --zero 3 --reference-model"),
    "zero2-offloaded": ("llama", f"{DEEPSPEED} --zero 2 --offload optimizer"),
    "zero3-offloaded": ("llama", f"{DEEPSPEED} {LORA} --offload all"),
    "experts-fsdp": ("qwen3_moe", f"{FSDP} {LORA} --lora-on all"),
    "experts-zero3": ("qwen3_moe", f"{DEEPSPEED} --zero 3 {LORA} --lora-on all"),
}


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def train(export, model, flags, rows, arguments, nodes=1):
    """Returns the folder of the result, and the loss of each step."""
    pins = " ".join(f"{flag} {value}" for flag, value in PINS.items() if flag not in flags.split())
    cluster = "a100:2"
    if nodes > 1:
        cluster = Path(model) / "cluster.json"
        links = {"node": {"devices": 1}}
        cluster.write_text(json.dumps({"preset": "a100", "devices": 2, "links": links}))
    job = f"{model} --cluster {cluster} --dp 2 --seq-len 32 --global-batch 8 {flags} {pins}"
    exported = export("transformers", job, "train.py")
    folder = exported.path.parent
    launch = exported.launch["command"].replace(
        " launch ", f" launch --main_process_port {free_port()} "
    )
    variables = {
        "DATA": save_rows(folder / "data.jsonl", rows),
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
        "HF_DATASETS_CACHE": str(folder / "cache"),
        "HF_HUB_OFFLINE": "1",
        "DS_ACCELERATOR": "cpu",
        "MASTER_ADDR": "127.0.0.1",
    }
    with open(folder / "log", "w") as log:
        launchers = [
            subprocess.Popen(
                f"{launch} --max_steps {STEPS} --logging_steps 1 {arguments}",
                shell=True,
                cwd=folder,
                env=os.environ | variables | {"NODE_RANK": str(node)},
                stderr=log,
            )
            for node in range(nodes)
        ]
        assert not any([each.wait() for each in launchers]), (folder / "log").read_text()
    history = json.loads((folder / "trained/trainer_state.json").read_text())["log_history"]
    losses = [entry["loss"] for entry in history if "loss" in entry]
    print("losses:", *(f"{loss:.2f}" for loss in losses))
    assert len(losses) == STEPS
    steps = exported.compare()["log"]
    assert steps["left_out"]["warm-up"] >= 1
    assert steps["steps"] + sum(steps["left_out"].values()) == STEPS
    assert steps["checked"] == ["global batch", "micro-batch"]
    return folder / "trained", losses


def loss_of(base, trained, text):
    has_adapters = (Path(trained) / "adapter_config.json").exists()
    model = transformers.AutoModelForCausalLM.from_pretrained(
        base if has_adapters else trained, dtype=torch.float32, use_kernels=False
    )
    if has_adapters:
        model = peft.PeftModel.from_pretrained(model, trained)
    ids = transformers.AutoTokenizer.from_pretrained(trained)(text, return_tensors="pt").input_ids
    with torch.no_grad():
        return model(input_ids=ids, labels=ids).loss.item()


def unchanged_weights(base, trained):
    """An adapter's B starts at zero."""
    if (trained / "adapter_config.json").exists():
        adapters = load_file(trained / "adapter_model.safetensors")
        assert adapters
        return [name for name, each in adapters.items() if not each.any()]
    after = load_file(trained / "model.safetensors")
    before = load_file(Path(base) / "model.safetensors")
    return [name for name, each in before.items() if each.to(after[name]).equal(after[name])]


@pytest.mark.parametrize(("flags", "data"), REAL_JOBS)
def test_a_real_checkpoint_learns(export, flags, data):
    model = snapshot_download(REAL, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    rate = 3e-3 if LORA in flags else 2e-4
    arguments = f"--learning_rate {rate} --save_strategy no"
    trained, losses = train(export, model, flags, ROWS[data] * 80, arguments)
    assert losses[-1] < 0.7 * losses[0]
    assert not unchanged_weights(model, trained)
    row = ROWS[data][0]
    if data == "chat":
        tokenizer = transformers.AutoTokenizer.from_pretrained(model)
        row = {"text": tokenizer.apply_chat_template(row["messages"], tokenize=False)}
    text = "".join(row.values())
    assert loss_of(model, trained, text) < 0.8 * loss_of(model, model, text)


@pytest.mark.parametrize("job", TINY_JOBS)
def test_each_choice_trains_and_saves(export, tmp_path, job):
    family, flags = TINY_JOBS[job]
    model = tmp_path / "tiny"
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **SIZES, **FAMILIES[family], eos_token_id=0)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(model)
    save_tokenizer(model)
    rows = [{"text": text_of(40, first)} for first in range(64)]
    if "--reference-model" in flags:
        rows = [{"prompt": "a", "chosen": " " + text_of(20, 1), "rejected": " c a" * 6}] * 64
    arguments = f"--learning_rate 1e-2 --save_steps {STEPS}"
    trained, losses = train(export, model, flags, rows, arguments, 2 if job == "two-nodes" else 1)
    assert losses[-1] < 0.7 * losses[0]
    assert not unchanged_weights(model, trained)
    assert loss_of(model, trained, text_of(20)) < loss_of(model, model, text_of(20))
    # Each sharding has its own files in a checkpoint, so these show which one ran.
    saved = {path.name for path in (trained / f"checkpoint-{STEPS}").iterdir()}
    assert ("pytorch_model_fsdp.bin" in saved) == (FSDP in flags)
    assert (f"global_step{STEPS}" in saved) == (DEEPSPEED in flags)
    assert "rng_state_1.pth" in saved
