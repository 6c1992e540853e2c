import json
import re
import subprocess
import sys
from pathlib import Path

import jsonschema
import pytest

import tp_plan

ROOT = Path(__file__).parents[2]


def schema_of(kind):
    schema = json.loads(subprocess.check_output([sys.executable, "-m", "tp_plan", "schema", kind]))
    jsonschema.Draft202012Validator.check_schema(schema)
    return schema


def read(path):
    return json.loads(path.read_text())


def test_the_examples_and_all_that_the_tool_writes_are_valid(tmp_path):
    clusters = [read(path) for path in ROOT.glob("examples/*-cluster.json")]
    clusters += [read(path) for path in ROOT.glob("tests/formats/*/cluster.json")]
    graphs = [read(ROOT / "examples" / name) for name in ("mlp.json", "custom-operator.json")]
    for model in tp_plan.presets()["models"]:
        tp_plan.inspect(model["name"]).save(tmp_path / "graph.json")
        graphs.append(read(tmp_path / "graph.json"))
    tp_plan.plan("gpt2", "h100:8+a100:8", lora_rank=4).save(tmp_path / "plan.json")
    clusters.append(read(tmp_path / "plan.json")["cluster"])
    graphs.append(read(tmp_path / "plan.json")["model"])
    lines = (ROOT / "examples/megatron-papers.jsonl").read_text().splitlines()
    lines += (ROOT / "tests/fuzz/seeds/runs/runs.lines").read_text().splitlines()[-1:]
    runs = [json.loads(line) for line in lines]
    for kind, files in {
        "cluster": clusters,
        "graph": graphs,
        "run": runs,
        "tokens": [[[1, 2]]],
    }.items():
        validator = jsonschema.Draft202012Validator(schema_of(kind))
        for file in files:
            validator.validate(file)


@pytest.mark.parametrize(
    ("kind", "file"),
    [
        ("cluster", {"preset": "h100", "devices": 8, "device": {"memory": 80}}),
        ("cluster", {"preset": "h100"}),
        ("graph", {"dims": {}, "inputs": {}, "ops": [{"name": "a", "op": "conv", "inputs": []}]}),
        ("run", {"model": "gpt2", "cluster": "h100:8", "workload": {"seq_len": 8}}),
        ("tokens", [1, 2]),
    ],
)
def test_a_slip_is_invalid(kind, file):
    assert not jsonschema.Draft202012Validator(schema_of(kind)).is_valid(file)


def keys_that_a_refusal_lists(workflow):
    with pytest.raises(tp_plan.InputError) as refusal:
        workflow()
    return set(re.search(r"use one of: (.*)", str(refusal.value))[1].split(", "))


def test_the_schemas_have_the_keys_that_the_readers_take():
    cluster, graph, slip = schema_of("cluster"), schema_of("graph"), {"?": 1}
    h100, mlp = {"preset": "h100", "devices": 8}, read(ROOT / "examples/mlp.json")
    for part, workflow in [
        (cluster, lambda: tp_plan.plan("gpt2", h100 | slip)),
        (cluster["$defs"]["device"], lambda: tp_plan.plan("gpt2", h100 | {"device": slip})),
        (cluster["$defs"]["link"], lambda: tp_plan.plan("gpt2", h100 | {"links": {"node": slip}})),
        (graph, lambda: tp_plan.inspect(mlp | slip)),
        (graph["$defs"]["parameter"], lambda: tp_plan.inspect(mlp | {"parameters": {"w": slip}})),
    ]:
        assert set(part["properties"]) == keys_that_a_refusal_lists(workflow)
