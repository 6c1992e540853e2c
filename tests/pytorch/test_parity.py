"""Sharded runs of real checkpoints against transformers: logits, loss, gradients and AdamW."""

import pytest
import torch
from huggingface_hub import snapshot_download
from reference import (
    check,
    check_pinned,
    decode,
    decode_in_pytorch,
    random_tokens,
    save_random,
    small_llama,
    train_in_pytorch,
)
from transformers import GPT2Config

LAYOUTS = [(1, "off")] + [(tp, split) for tp in (2, 3, 4) for split in ("off", "on")]


def check_layout(reference, folder, tp, split):
    layout = check(reference, folder, tp, "--tp", tp, "--sequence-parallel", split)
    assert (layout["tp"], layout["sequence_parallel"]) == (tp, split == "on")


@pytest.fixture(scope="module")
def gpt2():
    wanted = ["config.json", "model.safetensors"]
    folder = snapshot_download("openai-community/gpt2", allow_patterns=wanted)
    return train_in_pytorch(folder, random_tokens(50257, 35, 35), lr=1e-4)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    folder = save_random(small_llama(), tmp_path_factory.mktemp("llama"))
    return train_in_pytorch(folder, random_tokens(131, 77, 77, 77, 77), lr=1e-3)


@pytest.mark.parametrize(("tp", "split"), LAYOUTS)
def test_real_gpt2(gpt2, tmp_path, tp, split):
    check_layout(gpt2, tmp_path, tp, split)


@pytest.mark.parametrize(("tp", "split"), LAYOUTS)
def test_llama_with_grouped_heads_and_biases(llama, tmp_path, tp, split):
    check_layout(llama, tmp_path, tp, split)


COMBINATIONS = {
    "1f1b": (4, {"pp": 4, "schedule": "1f1b", "micro_batch": 1}),
    "gpipe, recomputed": (2, {"pp": 2, "schedule": "gpipe", "recompute": "full"}),
    "interleaved, tp": (4, {"tp": 2, "pp": 2, "virtual_stages": 2, "recompute": "selective"}),
    "zero bubble, zero 1": (4, {"dp": 2, "pp": 2, "schedule": "zero-bubble", "zero": 1}),
    "zero bubble in a V": (2, {"pp": 2, "schedule": "zero-bubble-v", "micro_batch": 1}),
    "zero 2, uneven": (3, {"dp": 3, "zero": 2}),
    "zero 3, all": (8, {"dp": 2, "tp": 2, "pp": 2, "zero": 3, "recompute": "full"}),
}


@pytest.mark.parametrize("combination", COMBINATIONS)
def test_pipelines_zero_and_recomputation(llama, tmp_path, combination):
    check_pinned(llama, tmp_path, *COMBINATIONS[combination])


def test_real_gpt2_with_its_tied_embedding_on_two_stages(gpt2, tmp_path):
    check_pinned(gpt2, tmp_path, 4, {"dp": 2, "pp": 2, "zero": 3})


# "Hello, my name is" and "The capital of France".
PROMPTS = [[15496, 11, 616, 1438, 318], [464, 3139, 286, 4881]]


@pytest.fixture(scope="module")
def gpt2_tokens(gpt2):
    return decode_in_pytorch(gpt2.folder, PROMPTS, 64)


@pytest.mark.parametrize(("flag", "ranks"), [("--tp", 1), ("--tp", 2), ("--tp", 3), ("--pp", 2)])
def test_real_gpt2_decodes_the_same_tokens(gpt2, gpt2_tokens, tmp_path, flag, ranks):
    assert decode(gpt2.folder, PROMPTS, 64, tmp_path, ranks, flag, ranks) == gpt2_tokens


def test_2d_blocks(llama, tmp_path):
    assert check(llama, tmp_path, 4, "--strategy", "up=2d", "--strategy", "down=2d")["tp"] == 4


def test_replicas_accumulation_clipping_and_short_sequences(llama, tmp_path):
    reference = train_in_pytorch(llama.folder, random_tokens(131, 20, 3, 1, 11), lr=1e-3, clip=0.1)
    check(reference, tmp_path, 4, "--dp", 2, "--micro-batch", 1)


LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
VARIANTS = {
    "bf16 shards": (small_llama(), {"dtype": torch.bfloat16, "max_shard_size": "40KB"}),
    "fp16": (small_llama(), {"dtype": torch.float16}),
    "tied, with a padding row": (small_llama(tie_word_embeddings=True, pad_token_id=7), {}),
    "llama 3 rotary": (small_llama(head_dim=12, rope_parameters=LLAMA3_ROPE), {}),
    "linear rotary": (small_llama(rope_parameters={"rope_type": "linear", "factor": 4.0}), {}),
    "untied gpt2, exact gelu, unscaled": (
        GPT2Config(
            n_embd=24,
            n_head=3,
            n_layer=2,
            vocab_size=131,
            activation_function="gelu",
            scale_attn_weights=False,
            tie_word_embeddings=False,
        ),
        {},
    ),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_checkpoint_variants(tmp_path, variant):
    config, options = VARIANTS[variant]
    folder = save_random(config, tmp_path / "model", **options)
    assert (folder / "model.safetensors.index.json").exists() == ("max_shard_size" in options)
    tokens = [[7, *row] for row in random_tokens(131, 40, 40)]
    check(train_in_pytorch(folder, tokens, lr=1e-3), tmp_path, 2, "--tp", 2)
