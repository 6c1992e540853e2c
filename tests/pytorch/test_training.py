"""Whole jobs against PyTorch: data, schedules and evaluation, and what loads the saved folder."""

import json
import pydoc_data.topics
import subprocess
import sys

import numpy
import pytest
import torch
from families import tiny_config
from huggingface_hub import snapshot_download
from peft import PeftModel
from reference import BINARY, SIZES, load, save_random, small_llama, tp_plan
from safetensors.torch import load_file, save_file
from saved_runs import ROWS, loss_of, make_plan, trained_and_saved, write_lines
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    GPT2Config,
    MixtralConfig,
    Qwen3MoeConfig,
    get_scheduler,
)


def train(model, batches, optimizer, schedule, clip):
    losses = []
    for rows in batches:
        optimizer.zero_grad()
        loss = loss_of(model, rows)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), clip)
        optimizer.step()
        schedule.step()
        losses.append(loss.item())
    return losses


def test_real_gpt2_is_fine_tuned_on_real_text(tmp_path):
    wanted = ["config.json", "model.safetensors", "tokenizer*", "vocab.json", "merges.txt"]
    gpt2 = snapshot_download("openai-community/gpt2", allow_patterns=wanted)
    text = " ".join(" ".join(pydoc_data.topics.topics.values()).split())[:30_000]
    ids = AutoTokenizer.from_pretrained(gpt2)(text, verbose=False)["input_ids"]
    windows = [ids[start : start + 33] for start in range(0, 106 * 32, 32)]
    numpy.array(ids[: 100 * 32 + 1], numpy.uint16).tofile(tmp_path / "train.bin")
    held_out = write_lines(tmp_path / "held-out.jsonl", windows[101:])

    stats = tp_plan(
        *("run", make_plan(gpt2, tmp_path, 2, 32, 2, "--tp", 2), "--weights", gpt2),
        *("--data", tmp_path / "train.bin", "--eval-data", held_out, "--save", tmp_path / "tuned"),
        *("--lr", 1e-4, "--warmup-steps", 5, "--lr-decay", "cosine", "--clip-grad-norm", 1),
    )
    model = AutoModelForCausalLM.from_pretrained(gpt2).eval()
    before = loss_of(model, windows[101:]).item()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
    batches = [windows[first : first + 2] for first in range(0, 100, 2)]
    losses = train(model, batches, optimizer, get_scheduler("cosine", optimizer, 5, 50), 1)
    assert stats["losses"] == pytest.approx(losses, abs=1e-3)

    tuned, loading = AutoModelForCausalLM.from_pretrained(
        tmp_path / "tuned", output_loading_info=True
    )
    assert not loading["missing_keys"]
    assert tuned.lm_head.weight is tuned.transformer.wte.weight
    assert (
        AutoTokenizer.from_pretrained(tmp_path / "tuned")(text, verbose=False)["input_ids"] == ids
    )
    ours, loaded = stats["evaluations"][-1]["loss"], loss_of(tuned, windows[101:]).item()
    assert loaded == pytest.approx(ours, abs=1e-4)
    assert ours == pytest.approx(loss_of(model, windows[101:]).item(), abs=1e-3)
    assert ours < before - 0.2
    drift = max(abs(one - other) for one, other in zip(stats["losses"], losses, strict=True))
    print(f"worst of 50 losses {drift:.1e}; held out {before:.4f}, {ours:.6f}, loaded {loaded:.6f}")


def test_the_settings_of_adamw(tmp_path):
    folder = save_random(small_llama(), tmp_path / "model")
    stats = tp_plan(
        *(
            "run",
            make_plan(folder, tmp_path, 4, 16, 2, "--tp", 2, "--zero", 1),
            "--weights",
            folder,
        ),
        *("--data", write_lines(tmp_path / "rows.jsonl", ROWS), "--save", tmp_path / "saved"),
        *("--lr", 0.01, "--warmup-steps", 2, "--lr-decay", "linear", "--clip-grad-norm", 0.5),
        *("--adam-beta1", 0.8, "--adam-beta2", 0.95, "--adam-eps", 1e-4),
        *("--weight-decay", 2, "--decay-vectors", "off"),
    )
    model = load(folder)
    groups = [
        {"params": [p for p in model.parameters() if p.ndim > 1], "weight_decay": 2},
        {"params": [p for p in model.parameters() if p.ndim == 1], "weight_decay": 0},
    ]
    optimizer = torch.optim.AdamW(groups, 0.01, (0.8, 0.95), 1e-4)
    batches = [ROWS[first : first + 2] for first in range(0, 12, 2)]
    losses = train(model, batches, optimizer, get_scheduler("linear", optimizer, 2, 6), 0.5)
    assert stats["losses"] == pytest.approx(losses, rel=1e-5)
    saved = load(tmp_path / "saved").state_dict()
    torch.testing.assert_close(saved, model.state_dict(), rtol=0, atol=1e-5)


@pytest.mark.parametrize("model", ["gpt2-tiny", "llama-tiny"])
def test_transformers_loads_a_preset_that_was_trained_from_scratch(tmp_path, model):
    held_out = trained_and_saved(model, tmp_path)
    assert loss_of(load(tmp_path / "saved"), ROWS).item() == held_out


def test_frozen_tensors_stay_as_they_are_and_a_tied_head_stays_tied(tmp_path):
    folder = save_random(small_llama(tie_word_embeddings=True), tmp_path / "model", torch.bfloat16)
    stored = load_file(folder / "model.safetensors")
    stored["lm_head.weight"] = stored["model.embed_tokens.weight"].clone()
    save_file(stored, folder / "model.safetensors")
    plan = make_plan(folder, tmp_path, 1, 16, 4, "--freeze", "up")
    run = [BINARY, "run", plan, "--weights", folder, "--save", tmp_path / "saved"]
    subprocess.run(run, check=True, capture_output=True)
    saved = load_file(tmp_path / "saved" / "model.safetensors")
    assert set(stored) - set(saved) == {"lm_head.weight"}
    kept = {name for name, each in saved.items() if each.dtype == torch.bfloat16}
    assert kept == {name for name in stored if "up_proj" in name}
    assert all(torch.equal(saved[name], stored[name]) for name in kept)


GPT2 = GPT2Config(n_embd=32, n_head=4, n_layer=2, vocab_size=131)
EXPERTS = {"num_experts_per_tok": 2, **SIZES}
ADAPTED = {
    "llama": (small_llama(), "all-linear"),
    "the head": (small_llama(), "v,logits"),
    "a tied head": (small_llama(tie_word_embeddings=True), "q,logits"),
    "GPT-2's tied head": (GPT2, "logits"),
    "fused and transposed": (GPT2, "all-linear"),
    "a part of a fused module": (GPT2, "v"),
    "fused": (tiny_config("phi3"), "all-linear"),
    "fused by heads": (tiny_config("gpt_neox"), "all-linear"),
    "experts": (Qwen3MoeConfig(**EXPERTS, moe_intermediate_size=19, num_experts=5), "all"),
    "renamed experts": (MixtralConfig(**EXPERTS, num_local_experts=3), "all"),
    "one matrix of experts": (
        Qwen3MoeConfig(**EXPERTS, moe_intermediate_size=19, num_experts=5),
        "experts.gate_up_proj",
    ),
}


@pytest.mark.parametrize("case", ADAPTED)
def test_peft_loads_the_adapters(tmp_path, case):
    config, targets = ADAPTED[case]
    folder = save_random(config, tmp_path / "model")
    lora = ["--lora-rank", 3, "--lora-alpha", 6, "--lora-on", targets]
    held_out = trained_and_saved(folder, tmp_path, *lora, flags=["--weights", folder])
    base = load(folder)
    assert loss_of(base, ROWS).item() != held_out
    assert loss_of(PeftModel.from_pretrained(base, tmp_path / "saved"), ROWS).item() == held_out


def balancing_loss(router_logits, counted, top_k):
    """DeepSeek-V3's sequence-wise loss, over the tokens that have a label."""
    total = 0
    for logits in router_logits:
        for own, mask in zip(logits.unflatten(0, counted.shape), counted, strict=True):
            scores, experts = own[mask].softmax(-1), own.shape[-1]
            chosen = scores.topk(top_k).indices.flatten()
            load = chosen.bincount(minlength=experts) * experts / len(chosen)
            total = total + (load * scores.sum(0)).sum()
    return total / counted.sum()


def test_the_balancing_loss_and_its_gradients(tmp_path):
    folder = save_random(MixtralConfig(**EXPERTS, num_local_experts=4), tmp_path / "model")
    plan = make_plan(folder, tmp_path, 4, 16, 4, "--tp", 2, "--dp", 2, "--ep", 2)
    data, log, dump = tmp_path / "rows.jsonl", tmp_path / "log", tmp_path / "dump"
    run = ["run", plan, "--weights", folder, "--data", write_lines(data, ROWS), "--steps", 1]
    tp_plan(*run, "--balancing-loss", 0.5, "--metrics", log, "--dump", dump)

    model, rows = load(folder), ROWS[:4]
    ids = torch.tensor([(row + [0] * 16)[:16] for row in rows])
    counted = torch.arange(16) < torch.tensor([len(row) - 1 for row in rows])[:, None]
    routed = model(input_ids=ids, output_router_logits=True).router_logits
    balance, loss = 0.5 * balancing_loss(routed, counted, 2), loss_of(model, rows)
    (loss + balance).backward()
    metrics = json.loads(log.read_text())
    assert metrics["balancing_loss"] == pytest.approx(balance.item(), rel=1e-5)
    assert metrics["loss"] == pytest.approx(loss.item(), rel=1e-5)
    gradients = load_file(dump)
    for ours, theirs in (
        ("layers.0.block_sparse_moe.gate", model.model.layers[0].mlp.gate),
        ("embed_tokens", model.model.embed_tokens),
    ):
        gradient = gradients[f"grad.model.{ours}.weight"]
        torch.testing.assert_close(gradient, theirs.weight.grad.float(), rtol=1e-4, atol=1e-6)


def peak_kib(*words):
    """A small process starts the program, as a child's peak includes that of its parent."""
    script = (
        "import resource as r, subprocess as s, sys; s.run(sys.argv[1:], check=True, stdout=-3)"
    )
    script += "; print(r.getrusage(r.RUSAGE_CHILDREN).ru_maxrss)"
    return int(subprocess.check_output([sys.executable, "-c", script, BINARY, *map(str, words)]))


@pytest.mark.parametrize("name", ["rows.jsonl", "rows.bin"])
def test_memory_grows_with_neither_data_nor_steps(tmp_path, name):
    folder = save_random(small_llama(), tmp_path / "model")
    plan = make_plan(folder, tmp_path, 2, 16, 4, "--dp", 2)
    lines = write_lines(tmp_path / name, ROWS).read_bytes()
    tokens = numpy.concatenate(ROWS).astype(numpy.uint16).tobytes()
    piece = lines if name.endswith(".jsonl") else tokens
    peaks = []
    for times in (1, 10):
        (tmp_path / name).write_bytes(piece * (times * 4_000_000 // len(piece)))
        saved = ["--save", tmp_path / f"saved-{times}", "--save-every", 50]
        run = ["run", plan, "--data", tmp_path / name, "--shuffle", "--steps", 200 * times]
        peaks.append(peak_kib(*run, *saved, "--metrics", tmp_path / "log", "-o", tmp_path / "out"))
    print(f"peaks of {peaks} KiB")
    assert peaks[1] < peaks[0] + 4096  # the data grew by 36 MB
