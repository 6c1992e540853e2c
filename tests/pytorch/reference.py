"""Trains a checkpoint in transformers, and holds a run of tp-plan against that."""

import copy
import json
import os
import re
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch.nn.functional import cross_entropy
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    GenerationConfig,
    LlamaConfig,
)
from transformers.utils.logging import disable_progress_bar

disable_progress_bar()

BINARY = os.environ.get("TP_PLAN", Path(__file__).parents[2] / "build/release/tp-plan")
TOLERANCE = 1e-4
STEPS = 5
# A multimodal checkpoint also holds towers, which a run does not read.
EXPECTED_NOTE = re.compile(
    r"was trained on|is multimodal|add --mtp|has one KV head|"
    r"without --save|such as \S*(vision|visual|projector)"
)
SIZES = {
    "hidden_size": 32,
    "intermediate_size": 23,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_hidden_layers": 2,
    "vocab_size": 131,
}


@dataclass
class Reference:
    folder: Path
    tokens: list
    lr: float
    clip: float | None
    tensors: dict
    losses: list


def is_multimodal(config):
    return hasattr(config, "vision_config")


def model_class(config):
    return AutoModelForImageTextToText if is_multimodal(config) else AutoModelForCausalLM


def load(folder):
    # Only eager attention caps Gemma's scores, but it adds Falcon's ALiBi twice.
    config = AutoConfig.from_pretrained(folder)
    model, loading = model_class(config).from_pretrained(
        folder,
        dtype=torch.float64,
        experts_implementation="eager",
        attn_implementation="sdpa" if config.model_type == "falcon" else "eager",
        output_loading_info=True,
    )
    assert not loading["missing_keys"]
    return model.eval()


def stored_gradients(model):
    """transformers fuses and renames tensors as it loads them, and undoes that as it saves."""
    gradients = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    is_converted = any(".experts." in name or "gpt_neox" in name for name in gradients)
    if not is_converted and not is_multimodal(model.config):
        return {name: gradient.clone() for name, gradient in gradients.items()}
    # A model that was not loaded saves as `save_random`'s did. NaN marks what has no gradient.
    holder = model_class(model.config).from_config(copy.deepcopy(model.config), dtype=torch.float64)
    for tensor in holder.state_dict().values():
        if tensor.is_floating_point():
            tensor.fill_(torch.nan)
    holder.load_state_dict(gradients, strict=False)
    with tempfile.TemporaryDirectory() as folder:
        holder.save_pretrained(folder)
        stored = load_file(f"{folder}/model.safetensors")
        return {
            name: each.clone()
            for name, each in stored.items()
            if each.is_floating_point() and not each.isnan().all()
        }


def train_in_pytorch(
    folder,
    tokens,
    lr,
    clip=None,
    model=None,
    optimizer=torch.optim.AdamW,
    steps=STEPS,
    gradients=stored_gradients,
):
    # In fp32, PyTorch's own cross-entropy over 50,257 classes moves GPT-2's gradients by more than
    # the tolerance. transformers would cast the logits to fp32, so the loss is taken here.
    model = model or load(folder)
    optimizer = optimizer(model.parameters(), lr=lr)
    width = max(len(row) for row in tokens)
    ids = torch.tensor([row + [0] * (width - len(row)) for row in tokens])
    labels = torch.tensor([row + [-100] * (width - len(row)) for row in tokens])
    tensors, losses = {}, []
    for _ in range(steps):
        optimizer.zero_grad()
        logits = model(input_ids=ids).logits
        loss = cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten())
        loss.backward()
        if not tensors:
            tensors = {"loss": loss.detach(), "logits": logits.detach()}
            tensors |= {f"grad.{name}": each for name, each in gradients(model).items()}
        if clip is not None:
            assert torch.nn.utils.clip_grad_norm_(model.parameters(), clip) > clip
        optimizer.step()
        losses.append(loss.item())
    return Reference(Path(folder), tokens, lr, clip, tensors, losses)


def tp_plan(*words):
    done = subprocess.run([BINARY, *map(str, words), "--json"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    notes = [line for line in done.stderr.splitlines() if "note:" in line]
    assert all(EXPECTED_NOTE.search(note) for note in notes), notes
    return json.loads(done.stdout)


def check(reference, folder, ranks, *pins):
    plan, tokens, dump = folder / "plan.json", folder / "tokens.json", folder / "dump.safetensors"
    tokens.write_text(json.dumps(reference.tokens))
    workload = ["--seq-len", len(reference.tokens[0]), "--global-batch", len(reference.tokens)]
    planned = tp_plan(
        "plan", reference.folder, "--cluster", f"cpu:{ranks}", *workload, *pins, "-o", plan
    )
    run = ["run", plan, "--weights", reference.folder, "--tokens", tokens, "--lr", reference.lr]
    if reference.clip is not None:
        run += ["--clip-grad-norm", reference.clip]

    tp_plan(*run, "--steps", 1, "--dump", dump)
    dumped = load_file(dump)
    assert len(dumped) == len(reference.tensors)
    errors = {}
    for name, expected in reference.tensors.items():
        actual = dumped.get(name, dumped.get(name.replace("transformer.", "")))
        assert actual.shape == expected.shape, name
        # A key's bias has no gradient but rounding, so that is measured against its weight's.
        is_key_bias = name.endswith("k_proj.bias") and expected.abs().max() < 1e-7
        scale = reference.tensors[name.replace(".bias", ".weight")] if is_key_bias else expected
        difference = (actual - expected).abs().max()
        errors[name] = (difference / scale.abs().max()).item() if difference != 0 else 0
    dump.unlink()
    wrong = {name: error for name, error in errors.items() if not error <= TOLERANCE}
    assert not wrong, wrong

    losses = tp_plan(*run, "--steps", len(reference.losses))["losses"]
    assert losses == pytest.approx(reference.losses, rel=TOLERANCE)
    drift = max(
        abs(ours / theirs - 1) for ours, theirs in zip(losses, reference.losses, strict=True)
    )
    print(f"worst tensor {max(errors.values()):.1e}, worst of {len(losses)} losses {drift:.1e}")
    return planned["layout"]


def random_tokens(vocabulary, *lengths):
    generator = torch.Generator().manual_seed(0)
    return [torch.randint(vocabulary, (n,), generator=generator).tolist() for n in lengths]


def random_model(config, build=None):
    """No parameter is left at zero or one, where a wrong sum would not show."""
    torch.manual_seed(0)
    model = (build or model_class(config).from_config)(config)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.1 * torch.randn_like(parameter)
        for name, tensor in model.state_dict().items():
            if name.endswith(("correction_bias", "expert_bias", "layer_scalar")):
                tensor += 0.1 * torch.randn_like(tensor)
            if name.endswith("gate_up_proj_bias"):
                tensor *= 50  # which takes some values past the limit
            if name.endswith("tid2eid"):
                scores = torch.rand(len(tensor), config.n_routed_experts)
                tensor.copy_(scores.topk(tensor.shape[1]).indices)
    return model.eval()


def save_random(config, folder, dtype=torch.float32, **options):
    random_model(config).to(dtype).save_pretrained(folder, **options)
    return folder


def small_llama(**changes):
    sizes = {
        "hidden_size": 64,
        "intermediate_size": 101,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "num_hidden_layers": 2,
        "vocab_size": 131,
        "attention_bias": True,
        "mlp_bias": True,
    }
    return LlamaConfig(**sizes | changes)


def check_pinned(reference, folder, ranks, pins, *others):
    flags = [word for key, value in pins.items() for word in ("--" + key.replace("_", "-"), value)]
    assert check(reference, folder, ranks, *flags, *others).items() >= pins.items()


def decode_in_pytorch(folder, prompts, count):
    """transformers' own greedy search, with its cache, and with no token that ends it early."""
    model = load(folder)
    model.generation_config = GenerationConfig(
        do_sample=False, max_new_tokens=count, use_cache=True
    )
    model.config.eos_token_id = None
    rows = [torch.tensor([prompt]) for prompt in prompts]
    return [
        model.generate(row, attention_mask=torch.ones_like(row))[0, -count:].tolist()
        for row in rows
    ]


def decode(model, prompts, count, folder, ranks, *pins):
    plan, tokens, dump = folder / "plan.json", folder / "tokens.json", folder / "dump.safetensors"
    tokens.write_text(json.dumps(prompts))
    workload = [
        "--input-len",
        max(map(len, prompts)),
        "--output-len",
        count,
        "--batch",
        len(prompts),
    ]
    tp_plan(
        "plan", model, "--cluster", f"cpu:{ranks}", "--task", "infer", *workload, *pins, "-o", plan
    )
    tp_plan("run", plan, "--weights", model, "--tokens", tokens, "--steps", 1, "--dump", dump)
    picked = load_file(dump)["tokens"]
    assert picked.dtype == torch.int64
    return picked.tolist()
