"""The exported script takes a step on a tiny model of each family, and trains what is planned."""

import json
import math
import os
import runpy
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import pytest
import torch
import transformers
from tiny_inputs import save_rows, save_tokenizer, text_of

FAMILIES = runpy.run_path(str(Path(__file__).parents[2] / "pytorch/families.py"))
REFUSED = ("deepseek_v32", "deepseek_v4", "glm_moe_dsa", "llama4", "mimo_v2_flash", "minimax_m3")
LAUNCHED = [name for name in FAMILIES["CONFIGS"] if not name.startswith(REFUSED)]
MULTIMODAL = [name for name in LAUNCHED if "vision_config" in FAMILIES["CONFIGS"][name]]
JOB = "--cluster h100:1 --seq-len 16 --global-batch 2 --set sharding=ddp --recompute full"


def prepare():
    os.environ["HF_HUB_OFFLINE"] = "1"
    torch.set_num_threads(1)
    for module in ("trl.trainer.sft_trainer", "peft.tuners.lora", "torch._dynamo"):
        import_module(module)
    # The grouped kernel takes none of these odd sizes.
    import_module("transformers.integrations.moe")._can_use_grouped_mm = lambda *_: False


def save_checkpoint(name, folder):
    task = "ImageTextToText" if name in MULTIMODAL else "CausalLM"
    loader = getattr(transformers, f"AutoModelFor{task}")
    loader.from_config(FAMILIES["tiny_config"](name)).save_pretrained(folder)
    save_tokenizer(folder)


def take_step(exported):
    """Returns the size of each trained parameter, and the names of any that got no
    gradient."""
    folder = exported.path.parent
    import_module("datasets").config.HF_DATASETS_CACHE = folder / "cache"
    data = save_rows(folder / "data.jsonl", [{"text": text_of(40)}])
    sys.argv = ["train.py", "--data", data, "--output_dir", str(folder), "--attention", "eager"]
    trainer = runpy.run_path(str(exported.path))["make_trainer"]()
    trained = {name: p for name, p in trainer.model.named_parameters() if p.requires_grad}
    idle = set(trained)
    for name, each in trained.items():
        each.register_hook(lambda _, name=name: idle.discard(name))
    trainer.args.max_steps, trainer.args.save_strategy = 1, "no"
    trainer.train()
    return {name: each.numel() for name, each in trained.items()}, idle


def lora_flags(name):
    """PEFT refuses an adapter on the output of a Mamba mixer."""
    return f"--lora-rank 2 --lora-on {'q,v,up,experts' if name == 'nemotron_h' else 'all'}"


def planned_b(exported):
    model = json.loads((exported.path.parent / "plan.json").read_text())["model"]
    return sum(
        block["layers"] * math.prod(model["dims"][dim] for dim in parameter["dims"])
        for block in exported.inspected["blocks"]
        for name, parameter in model["blocks"][block["name"]].get("parameters", {}).items()
        if ".lora_b" in name
    )


@pytest.mark.parametrize("name", LAUNCHED)
def test_adapters_lie_where_the_plan_has_them(export, isolated, tmp_path, name):
    isolated((prepare,), save_checkpoint, name, tmp_path / "tiny")
    exported = export("transformers", f"{tmp_path}/tiny {JOB} {lora_flags(name)}", "t.py")
    trained, idle = isolated((prepare,), take_step, exported)
    assert not idle
    # Projections that a checkpoint fuses share one A in PEFT, so only the B are compared.
    assert sum(size for key, size in trained.items() if "lora_B" in key) == planned_b(exported)


@pytest.mark.parametrize("name", MULTIMODAL)
def test_the_towers_stay_frozen(export, isolated, tmp_path, name):
    isolated((prepare,), save_checkpoint, name, tmp_path / "tiny")
    exported = export("transformers", f"{tmp_path}/tiny {JOB}", "t.py")
    trained, idle = isolated((prepare,), take_step, exported)
    assert not idle
    assert sum(trained.values()) == exported.inspected["trained_parameters"]


def test_liger_is_offered_only_for_families_that_it_knows(tmp_path):
    patches = import_module("liger_kernel.transformers.monkey_patch").MODEL_TYPE_TO_APPLY_LIGER_FN
    offered = set()
    for name in LAUNCHED:
        config = FAMILIES["tiny_config"](name)
        config.save_pretrained(tmp_path)
        words = f"plan {tmp_path} {JOB} --target transformers --set kernels=liger".split()
        if subprocess.run([os.environ["TP_PLAN"], *words], capture_output=True).returncode == 0:
            offered.add(config.model_type)
    assert {"llama", "qwen3_moe"} <= offered <= set(patches)
