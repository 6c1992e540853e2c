import copy
import json
from pathlib import Path

import pytest
import torch
import transformers
from torch import distributed, multiprocessing

import tp_plan

SAMPLE = Path(__file__).parents[1] / "formats/v4/dtensor.json"
SIZES = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "vocab_size": 101,
    "initializer_range": 0.2,
}
SPLITS = dict.fromkeys(("q", "k", "v", "gate", "up"), "column")
SPLITS |= dict.fromkeys(("attention_out", "down"), "row")
CASES = [
    ("llama", False, {}),
    ("llama", False, {"token_embedding": "vocabulary", "logits": "vocabulary"}),
    ("llama", False, {"token_embedding": "hidden", "logits": "row"}),
    ("llama", False, {"token_embedding": "replicated", "logits": "replicated"}),
    ("llama", True, {"token_embedding": "vocabulary", "logits": "vocabulary"}),
    *((family, True, {}) for family in ("mistral", "qwen2", "qwen3", "gemma2", "gemma3_text")),
]


def config_of(family, tied=False):
    return transformers.AutoConfig.for_model(family, tie_word_embeddings=tied, **SIZES)


def hold_against_unsharded(config, plan):
    torch.manual_seed(0)
    whole = transformers.AutoModelForCausalLM.from_config(config)
    split = tp_plan.parallelize(copy.deepcopy(whole), plan)
    matrix = split.model.layers[1].mlp.down_proj.weight
    assert matrix.to_local().shape == (32, 24)
    tokens = torch.randint(1, 101, (2, 12))
    expected, actual = whole(tokens, labels=tokens), split(tokens, labels=tokens)
    torch.testing.assert_close(actual.logits, expected.logits, rtol=1e-5, atol=1e-5)
    expected.loss.backward()
    actual.loss.backward()
    for (name, own), other in zip(split.named_parameters(), whole.parameters(), strict=True):
        torch.testing.assert_close(
            own.grad.full_tensor(), other.grad, rtol=1e-4, atol=1e-5, msg=name
        )
    norms = [torch.nn.utils.clip_grad_norm_(each.parameters(), 1) for each in (split, whole)]
    torch.testing.assert_close(norms[0].full_tensor(), norms[1], rtol=1e-4, atol=0)


def rank_main(rank, store, jobs):
    torch.set_num_threads(1)
    distributed.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    for config, plan in jobs:
        hold_against_unsharded(config, plan)
    distributed.destroy_process_group()


def test_a_split_model_gives_the_unsharded_logits_and_gradients(tmp_path):
    jobs = [(config_of("llama"), SAMPLE)]
    for family, tied, ends in CASES:
        for by_token in (False, True):
            config = config_of(family, tied)
            plan = tp_plan.plan(
                config,
                "cpu:2",
                seq_len=12,
                tp=2,
                sequence_parallel=by_token,
                strategy=SPLITS | ends,
            )
            path = tmp_path / f"{len(jobs)}.json"
            # It takes a plan file as well as its export.
            (tp_plan.export(plan, "dtensor") if by_token else plan).save(path)
            jobs.append((config, path))
    multiprocessing.spawn(rank_main, (tmp_path / "store", jobs), nprocs=2)


def test_a_plan_that_does_not_suit_is_refused():
    exported = json.loads(SAMPLE.read_text())
    llama = transformers.AutoModelForCausalLM.from_config(config_of("llama"))
    for model, plan, message in [
        (llama, exported, "torchrun --nproc_per_node 2"),
        (llama, exported | {"tp": 4}, "2 KV heads"),
        (llama, exported | {"model_type": "qwen3"}, "is for a qwen3"),
        (llama.model, exported, "has no module"),
        (llama, tp_plan.plan(llama.config, "cpu:2", pp=2), "pp = 2"),
        (llama, "missing.json", "missing.json: cannot be read"),
    ]:
        with pytest.raises(tp_plan.InputError, match=message):
            tp_plan.parallelize(model, plan)
