"""Every family against transformers, from a tiny random checkpoint and a sharded plan."""

import json
from pathlib import Path

import pytest
from families import CONFIGS, tiny_config
from reference import (
    check,
    decode,
    decode_in_pytorch,
    load,
    random_tokens,
    save_random,
    tp_plan,
    train_in_pytorch,
)
from saved_runs import ROWS, loss_of, trained_and_saved
from transformers import AutoConfig

FAMILIES = json.loads((Path(__file__).parents[2] / "models/data/families.json").read_text())
# Without these, transformers' defaults make no model that runs.
NEEDED_KEYS = {
    "deepseek_v2": {"num_experts_per_tok": 6},
    "glm4_moe": {"head_dim": 128},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 16},
}


@pytest.fixture(scope="module", params=CONFIGS)
def checkpoint(request, tmp_path_factory):
    return save_random(tiny_config(request.param), tmp_path_factory.mktemp("model"))


def test_logits_and_gradients(checkpoint, tmp_path):
    reference = train_in_pytorch(checkpoint, random_tokens(131, 70, 70, 70, 70), lr=1e-3, steps=2)
    assert check(reference, tmp_path, 4, "--tp", 2, "--pp", 2)["tp"] == 2


def test_transformers_loads_what_is_saved(checkpoint, tmp_path):
    held_out = trained_and_saved(checkpoint, tmp_path, flags=["--weights", checkpoint])
    assert loss_of(load(tmp_path / "saved"), ROWS).item() == held_out


def test_greedy_tokens(checkpoint, tmp_path):
    # Past its trained length, a dynamic base changes with each token there, and only once here.
    is_dynamic = "dynamic" in (checkpoint / "config.json").read_text()
    prompts = random_tokens(131, *((4, 3, 4) if is_dynamic else (23, 17, 23)))
    assert decode(checkpoint, prompts, 12, tmp_path, 4, "--tp", 2, "--pp", 2) == decode_in_pytorch(
        checkpoint, prompts, 12
    )


def test_the_table_has_every_family():
    tested = {tiny_config(name).get_text_config().model_type for name in CONFIGS}
    assert set(FAMILIES["families"]) - tested == {
        "qwen2_vl_text"
    }  # which is qwen2 but for defaults


@pytest.mark.parametrize("family", FAMILIES["families"])
def test_absent_keys_take_the_defaults_of_transformers(family, tmp_path):
    needed = NEEDED_KEYS.get(family, {})
    graphs = []
    for config in (
        {"model_type": family} | needed,
        AutoConfig.for_model(family, **needed).to_dict(),
    ):
        (tmp_path / "config.json").write_text(json.dumps(config))
        tp_plan("inspect", tmp_path, "-o", tmp_path / "graph.json")
        graphs.append(json.loads((tmp_path / "graph.json").read_text()) | {"config": None})
    assert graphs[0] == graphs[1]
