import json
import subprocess
import sys

import jsonschema
import modules
import pytest
import torch
import transformers
from modules import Of, features
from safetensors.torch import load_file, save_file
from torch import nn
from torch.nn import functional as F

import tp_plan

RUNNABLE = [*modules.PUBLISHED, *modules.PLAIN, *modules.OWN_BACKEND]
RUNNABLE.remove("unknown_operators")


def graph_of(traced, folder):
    traced.save(folder / "graph.json")
    return json.loads((folder / "graph.json").read_text())


def operators_of(graph):
    return [op for block in graph["blocks"].values() for op in block["ops"]]


def command(*words):
    return subprocess.run([sys.executable, "-m", "tp_plan", *words], capture_output=True, text=True)


@pytest.fixture(scope="module")
def schema():
    return jsonschema.Draft202012Validator(json.loads(command("schema", "graph").stdout))


def hold_against_module(module, args, kwargs, folder):
    """At tp = 2, the own backend gives the module's loss, output and gradients."""
    traced = tp_plan.trace(module, args, kwargs)
    assert traced["parameters"] == sum(each.numel() for each in module.parameters())
    plan = tp_plan.plan(traced, "cpu:2", tp=2, global_batch=len(args[0]), optimizer="sgd")
    files = {name: folder / f"{name}.safetensors" for name in ("weights", "inputs", "dump")}
    traced.save_weights(files["weights"])
    traced.save_inputs(files["inputs"], *args, **kwargs)
    tp_plan.run(plan, steps=1, **files)
    loss, output = modules.loss_of(module, args, kwargs)
    loss.backward()
    dump = load_file(files["dump"])
    pairs = {"loss": (dump["loss"].reshape(()), loss)}
    if output is not None:
        pairs["output"] = (traced.read_output(files["dump"]), output)
    pairs |= {name: (dump[f"grad.{name}"], each.grad) for name, each in module.named_parameters()}
    # Some gradients, such as those of the keys' bias, are zero but for rounding.
    floor = 0.1 * max(each.grad.abs().max() for each in module.parameters())
    errors = {
        name: float((own - theirs.detach()).abs().max() / max(theirs.detach().abs().max(), floor))
        for name, (own, theirs) in pairs.items()
    }
    print(f"{traced['name']}: the largest error is {max(errors.values()):.1e}")
    assert {name: error for name, error in errors.items() if not error < 1e-4} == {}
    for path in files.values():
        path.unlink()
    return traced, plan


@pytest.mark.parametrize("name", RUNNABLE)
def test_the_own_backend_computes_what_the_module_does(name, tmp_path, schema):
    traced, plan = hold_against_module(*modules.make(name), tmp_path)
    assert tp_plan.verify(plan)
    schema.validate(graph_of(traced, tmp_path))


@pytest.mark.parametrize(
    ("auto", "name", "inputs"),
    [
        ("AutoModel", "google-bert/bert-base-uncased", lambda: ((modules.ids(9, 30000),), {})),
        (
            "AutoModelForImageClassification",
            "google/vit-base-patch16-224",
            lambda: ((torch.randn(1, 3, 224, 224),), {}),
        ),
        (
            "AutoModelForSeq2SeqLM",
            "google-t5/t5-small",
            lambda: ((modules.ids(9, 30000),), {"labels": modules.ids(6, 30000)}),
        ),
    ],
)
def test_so_it_does_from_a_real_checkpoint(auto, name, inputs, tmp_path):
    torch.manual_seed(0)
    hold_against_module(getattr(transformers, auto).from_pretrained(name), *inputs(), tmp_path)


@pytest.mark.parametrize(
    "function",
    [
        lambda a, b: a.exp() / (b.abs() + 0.5) - (a * a + 1).log() * b.cos(),
        lambda a, b: torch.erf(a) + F.softplus(b, 2) + (a.abs() + 1) ** b,
        lambda a, b: torch.maximum(a, b) * torch.minimum(a, 2 * b).detach() + a.clamp(b, b + 0.3),
        lambda a, b: (a >= b) * F.selu(a) + F.glu(torch.cat([a, b], -1)) + a.std(1, keepdim=True),
        lambda a, b: torch.logsumexp(a, 1) + b.min(1).values + F.instance_norm(a)[:, -1],
        lambda a, b: F.cross_entropy(a + b, torch.ones(len(a), 6).long(), label_smoothing=0.1),
        lambda a, b: F.binary_cross_entropy(a.sigmoid(), b.sigmoid()) + F.l1_loss(a, b),
    ],
)
def test_each_function_has_pytorchs_value_and_slope(function, tmp_path):
    torch.manual_seed(0)
    module = Of(lambda own, x: function(own.a(x), own.b(x)), a=nn.Linear(3, 6), b=nn.Linear(3, 6))
    hold_against_module(module, (features(5, 3),), {}, tmp_path)


def test_what_is_written_out_is_recognised(tmp_path):
    def kinds(name):
        graph = graph_of(tp_plan.trace(*modules.make(name)), tmp_path)
        return graph, [op["op"] for op in operators_of(graph)]

    graph, found = kinds("nano_gpt")
    assert [layer.get("repeat") for layer in graph["layers"]] == [None, 3, None]
    (attention,) = (op for op in operators_of(graph) if op["op"] == "attention")
    assert attention["causal"] and attention["written_out"] and len(attention["inputs"]) == 3
    assert not {"softmax", "matmul", "slice", "elementwise"} & set(found)
    assert kinds("written_out")[1] == [
        *("linear", "slice", "add", "layer_norm", "linear", "linear", "activation", "linear"),
        *("add", "rms_norm", "mean_square"),
    ]


def test_a_traced_llama_is_planned_as_its_config_is():
    sizes = {"intermediate_size": 14336, "num_key_value_heads": 8, "vocab_size": 128256}
    config = transformers.LlamaConfig(max_position_embeddings=8192, **sizes)
    with torch.device("meta"):
        module = transformers.LlamaForCausalLM(config)
        traced = tp_plan.trace(module, (torch.zeros(1, 16, dtype=torch.long),))
    for cluster, options in [("h100:8", {}), ("a100:16", {"tp": 4}), ("h100:4", {"cp": 2})]:
        own, known = (tp_plan.plan(x, cluster, seq_len=8192, **options) for x in (traced, config))
        assert own["layout"] == known["layout"]
        ours, theirs = own["prediction"], known["prediction"]
        assert ours["step_time_s"] == pytest.approx(theirs["step_time_s"], rel=0.02)
        needs = [[stage["needed_bytes"] for stage in each["stages"]] for each in (ours, theirs)]
        assert needs[0] == pytest.approx(needs[1], rel=0.02)


def test_an_unknown_operator_is_kept_whole_and_named(tmp_path):
    module, args, _ = modules.make("unknown_operators")
    traced = tp_plan.trace(module, args)
    assert traced["parameters"] == sum(each.numel() for each in module.parameters())
    unknown = {
        op["kernel"]: op for op in operators_of(graph_of(traced, tmp_path)) if "kernel" in op
    }
    assert set(unknown) == {"gru", "cumsum", "Clipped.apply"}
    plan = tp_plan.plan(traced, "cpu:4", dp=2, tp=2, global_batch=4)
    for name, op in unknown.items():
        assert any(f"for {name} (calls: 1, the first at modules.py:" in x for x in plan.notes)
        assert len(set(op["equation"]) - set(op["whole"]) - set(",->")) == 1


def test_parameters_that_are_never_used_are_counted_and_named():
    module = Of(lambda own, x: own.used(x), used=nn.Linear(3, 4), idle=nn.Linear(5, 5))
    traced = tp_plan.trace(module, (features(3),))
    assert traced["parameters"] == 46
    assert "30 parameters, such as idle.weight" in traced.notes[1]


def branches(own, x):
    return own.first(x) if own.first(x).sum() > 0 else x


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (
            branches,
            r"depends on the values in a tensor\n  at .*test_trace.py:\d+: return own.first",
        ),
        (
            lambda own, x: own.norm(own.first(x)),
            r"batch norm mixes the samples.*\n  at .*modules.py",
        ),
        (lambda own, x: own.first(x) @ own.first(x).T, "matmul mixes the samples"),
        (lambda own, x: own.first(x) - own.first(x).mean(0), "mean mixes the samples"),
        (lambda own, x: own.first(x).cumsum(0), "cumsum mixes the samples"),
        (lambda own, x: own.first(x)[1:], "slice mixes the samples"),
        (lambda own, x: own.first(x).view(4, 3), r"shape .* is invalid(.|\n)*batch first"),
        (lambda own, x: x + 1, "depends on its parameters"),
    ],
)
def test_what_cannot_be_traced_gets_the_cause_and_the_line(function, message):
    module = Of(function, first=nn.Linear(3, 3), norm=nn.BatchNorm1d(3))
    with pytest.raises(tp_plan.InputError, match=message):
        tp_plan.trace(module, (features(3),))


def test_inputs_that_do_not_suit_are_refused(tmp_path):
    module, args, _ = modules.make("bert")
    traced, path = tp_plan.trace(module, args), tmp_path / "inputs.safetensors"
    plan = tp_plan.plan(traced, "cpu:1", global_batch=4)
    with pytest.raises(tp_plan.InputError, match="only the batch may differ"):
        traced.save_inputs(path, args[0])
    with pytest.raises(tp_plan.InputError, match="which tokens do not give"):
        tp_plan.run(plan, tokens=args[0])
    traced.save_inputs(path, *args)
    sound = {name: each.clone() for name, each in load_file(path).items()}
    for change, message in [
        ({"input_ids": sound["input_ids"][:2]}, r"is \[2, 6\], but the plan needs \[4, 6\]"),
        ({"input_ids": sound["input_ids"] + 50}, "whole numbers from 0 to 49"),
        ({"attention_mask": sound["attention_mask"] * torch.nan}, "holds NaN"),
        ({"input_ids": None}, "input_ids: is missing"),
    ]:
        save_file({name: x for name, x in (sound | change).items() if x is not None}, path)
        with pytest.raises(tp_plan.InputError, match=message):
            tp_plan.run(plan, inputs=path)


def test_the_command_line_traces_a_config_that_is_no_decoders(tmp_path):
    module, *_ = modules.make("flux")
    module.save_config(tmp_path / "transformer")
    done = command("inspect", str(tmp_path), "--json")
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["parameters"] == sum(x.numel() for x in module.parameters())
    assert "traced on hidden_states [batch, 4096, 6]" in json.loads(done.stdout)["notes"][0]


@pytest.mark.parametrize("name", ["bert", "vit", "t5", "whisper", "dit"])
def test_example_inputs_are_made_up_for_a_config(name):
    from tp_plan._tracing.pretrained import graph_of as traced_from

    module, *_ = modules.make(name)
    if name == "dit":
        keys = json.loads(module.to_json_string())
    else:
        keys = module.config.to_dict() | {"architectures": [type(module).__name__]}
    count = sum(each.numel() for each in module.parameters())
    assert tp_plan.inspect(traced_from(keys))["parameters"] == count
