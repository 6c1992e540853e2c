import json
import os
import re
import subprocess

import expert_loading
import pytest
import vllm_worker

CAPABILITIES = {"b200": (10, 0), "h200": (9, 0), "a100": (8, 0), "rtx-5090": (12, 0)}
LENGTHS = "--task infer --batch 4 --input-len 512 --output-len 64"

# Neither width of these experts fills a tile of 256.
SIZES = {"hidden_size": 1152, "moe_intermediate_size": 416, "num_experts_per_tok": 2}
SIZES |= {"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 128, "vocab_size": 1024}
GATED = SIZES | {"model_type": "qwen3_moe", "num_hidden_layers": 2, "num_experts": 4}
GATED |= {"norm_topk_prob": True}
UNGATED = SIZES | {"model_type": "nemotron_h", "hybrid_override_pattern": "*E*E"}
UNGATED |= {"num_hidden_layers": 4, "n_routed_experts": 4, "n_group": 1, "topk_group": 1}
UNGATED |= {"moe_shared_expert_intermediate_size": 1024}


def by_modelopt(config, algorithm):
    return config | {"quantization_config": {"quant_method": "modelopt", "quant_algo": algorithm}}


def in_int4(config):
    weights = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 32}
    scheme = {"quant_method": "compressed-tensors", "format": "pack-quantized"}
    scheme["config_groups"] = {"all": {"targets": ["Linear"], "weights": weights}}
    return config | {"quantization_config": scheme | {"ignore": ["lm_head", "re:.*mlp.gate$"]}}


MODELS = {
    "gated": GATED,
    "unnormalised": GATED | {"norm_topk_prob": False},
    "ungated": UNGATED,
    "gated-fp8": by_modelopt(GATED, "FP8"),
    "ungated-fp8": by_modelopt(UNGATED, "FP8"),
    "gated-nvfp4": by_modelopt(GATED, "NVFP4"),
    "ungated-nvfp4": by_modelopt(UNGATED, "NVFP4"),
    "gated-int4": in_int4(GATED),
}
# Each job has the bits of an expert's weight, with its share of the scales.
EVERYWHERE = {
    "gated": 16,
    "gated --tp 2 --ep 1": 16,
    "gated --dtype mxfp8": 8.25,
    "gated --dtype mxfp4": 4.25,
    "gated-fp8": 8,
    "ungated-nvfp4": 4.5,
    "gated-int4": 4.5,
    "gpt-oss-20b": 4.25,
}
WITH_FP8 = {"gated --dtype fp8": 8, "ungated-fp8": 8}
FURTHER = {
    "b200": {
        **WITH_FP8,
        "nemotron-3-nano": 16,
        "nemotron-3-nano --tp 2 --ep 1": 16,
        "nemotron-3-nano --tp 2 --ep 2": 16,
        "gemma-4-26b-a4b": 16,
        "gated --lora-rank 8": 16,
        "unnormalised": 16,
        "ungated --dtype mxfp8": 8.25,
        "gated-nvfp4": 4.5,
    },
    "h200": {**WITH_FP8, "nemotron-3-nano --tp 4 --ep 1": 16, "gemma-4-26b-a4b --tp 4 --ep 1": 16},
    "a100": {"gated-nvfp4": 4.5},
    "rtx-5090": WITH_FP8,
}
JOBS = [
    (gpu, job, bits) for gpu in CAPABILITIES for job, bits in (EVERYWHERE | FURTHER[gpu]).items()
]


def planned_padding(folder):
    program = folder / "program.txt"
    words = ["simulate", folder / "plan.json", "--program", program]
    subprocess.run([os.environ["TP_PLAN"], *words], check=True, capture_output=True)
    found = re.search(r"(\d+) B of weights.*# the experts' padding", program.read_text())
    return int(found[1]) if found else 0


@pytest.mark.parametrize(("gpu", "job", "bits"), JOBS)
def test_experts_are_padded_as_planned(export, isolated, tmp_path, gpu, job, bits):
    model, _, flags = job.partition(" ")
    if model in MODELS:
        (tmp_path / "model.json").write_text(json.dumps(MODELS[model]))
        model = tmp_path / "model.json"
    devices = re.search(r"--tp (\d+)", flags)
    cluster = f"--cluster {gpu}:{devices[1] if devices else 1}"
    exported = export("vllm", f"{model} {flags} {cluster} {LENGTHS}", "serve.sh")
    words, environment = exported.run_script("vllm")
    own = {name: value for name, value in environment.items() if name.startswith("VLLM")}
    setup = (vllm_worker.stand_in_for_gpu, CAPABILITIES[gpu])
    loaded = isolated(setup, expert_loading.load, words, own, exported.save_config(), int(bits))
    assert planned_padding(tmp_path) == loaded.layers * loaded.padding * bits / 8


@pytest.mark.parametrize(("model", "inner"), [("gated", 160), ("gated", 416), ("ungated", 416)])
def test_experts_are_padded_as_on_rocm(export, isolated, tmp_path, model, inner):
    sizes = {"hidden_size": 1024, "moe_intermediate_size": inner}
    (tmp_path / "model.json").write_text(json.dumps(MODELS[model] | sizes))
    export("vllm", f"{tmp_path / 'model.json'} --cluster mi300x:1 {LENGTHS}", "serve.sh")
    setup = (vllm_worker.stand_in_for_gpu, CAPABILITIES["rtx-5090"])  # any GPU will do
    layer = isolated(setup, expert_loading.rocm_padding, 4, inner, 1024, model == "gated")
    assert planned_padding(tmp_path) == 2 * layer > 0
