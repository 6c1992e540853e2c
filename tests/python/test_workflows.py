import json
import re
import subprocess
import sys
import typing
from pathlib import Path

import numpy
import pytest
import transformers

import tp_plan
from tp_plan import _options

EXAMPLES = Path(__file__).parents[2] / "examples"


def command(*words):
    return subprocess.run([sys.executable, "-m", "tp_plan", *words], capture_output=True, text=True)


@pytest.fixture(scope="module")
def tiny():
    return tp_plan.plan("llama-tiny", "cpu:2", seq_len=16, global_batch=2, tp=2)


def test_a_function_gives_what_its_command_prints_and_writes(tmp_path):
    words = ["plan", "llama-3-8b", "--cluster", "h100:8", "--tp", "2", "--sequence-parallel", "off"]
    plan = tp_plan.plan("llama-3-8b", "h100:8", tp=numpy.int64(2), sequence_parallel=False, pp=None)
    assert plan.text == command(*words, "--target", "native").stdout
    assert dict(plan) == json.loads(command(*words, "--json", "-o", tmp_path / "a.json").stdout)
    plan.save(tmp_path / "b.json")
    assert (tmp_path / "a.json").read_text() == (tmp_path / "b.json").read_text()


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("plan", _options.PlanOptions),
        ("tune", _options.TuneOptions),
        ("simulate", _options.SimulateOptions),
        ("verify", _options.VerifyOptions),
        ("run", _options.RunOptions),
        ("compare", _options.CompareOptions),
        ("calibrate", _options.CalibrateOptions),
    ],
)
def test_the_typed_options_are_the_commands_flags(name, kind):
    flags = re.findall(r"^  (?:-\w,)?--([a-z0-9-]+)", command(name, "--help").stdout, re.MULTILINE)
    others = {"help", "json", "output", "cluster", "tokens"}
    assert {flag.replace("-", "_") for flag in flags} - others == set(kind.__annotations__)


@pytest.mark.parametrize("key", ["dtype", "kv_dtype", "optimizer", "schedule", "recompute"])
def test_the_typed_choices_are_those_of_the_flag(key):
    flag = "--" + key.replace("_", "-")
    choices = re.search(rf"^  {flag} (\S+)", command("plan", "--help").stdout, re.MULTILINE)[1]
    literal, _ = typing.get_args(typing.get_type_hints(_options.PlanOptions)[key])
    assert set(typing.get_args(literal)) == set(choices.split("|"))


def test_a_plan_is_compared_with_a_time_or_a_trainers_state() -> None:
    plan = tp_plan.plan("llama-3.2-1b", "h100:1", target="transformers")
    assert tp_plan.compare(plan, step_time=2.5)["measured_s"] == 2.5
    state = {"log_history": [{"step": 40, "train_runtime": 120.0}]}
    assert tp_plan.compare(plan, state)["measured_s"] == 3
    calibrated = tp_plan.calibrate(plan, state)
    assert tp_plan.compare(plan, state, cluster=calibrated)["predicted_s"] == pytest.approx(3)


def test_each_form_of_an_option():
    tuned = tp_plan.plan(
        "llama-3-8b",
        "h100:4",
        seq_len=2048.0,
        lora_rank=8,
        lora_on=["q", "v"],
        strategy={"down": "row"},
        tp=2,
        tp_overlap=False,
        memory_front=False,
        sweep=[4, 8],
    )
    assert [each["devices"] for each in tuned["sweep"]] == [4, 8]
    assert tuned["workload"]["seq_len"] == 2048
    assert "memory_front" not in tuned
    for limit in (0.01, "10ms"):
        served = tp_plan.plan("llama-3-8b", "h100:2", task="infer", max_token_time=limit)
        assert 0.009 < served["prediction"]["token_s"] <= 0.01


def test_a_model_is_a_path_a_dict_or_a_config(tmp_path):
    config = transformers.LlamaConfig(
        hidden_size=32, intermediate_size=48, num_hidden_layers=2, num_attention_heads=4
    )
    model = transformers.LlamaForCausalLM(config)
    config.save_pretrained(tmp_path)
    for source in (config, config.to_dict(), tmp_path, str(tmp_path / "config.json")):
        assert tp_plan.inspect(source)["parameters"] == model.num_parameters()
    with pytest.raises(TypeError, match=r"pass its \.config"):
        tp_plan.inspect(model)


def test_results_pass_from_one_workflow_to_the_next(tiny):
    assert tp_plan.verify(tiny).ok
    stats = tp_plan.run(tiny, tokens=numpy.arange(12).reshape(2, 6), steps=3)
    assert stats["losses"][2] < stats["losses"][0]
    cluster = tp_plan.calibrate("cpu:2", stats)
    assert tp_plan.simulate(tiny, cluster=cluster)["prediction"]["basis"] == "measured"


def test_every_result_has_tables(tiny):
    stats = tp_plan.run(tiny, steps=2)
    for result in (
        tiny,
        stats,
        tp_plan.presets(),
        tp_plan.inspect("gpt2"),
        tp_plan.plan("llama-3-8b", "h100:2", task="infer"),
        tp_plan.simulate(tiny),
        tp_plan.verify(tiny),
        tp_plan.compare(tiny, stats),
        tp_plan.compare_runs(EXAMPLES / "megatron-papers.jsonl"),
        tp_plan.calibrate("cpu:2", stats),
        tp_plan.tune("gpt2-tiny", "cpu:2", seq_len=16, global_batch=2, rounds=1, steps=2),
    ):
        assert len(result.to_pandas()) > 0, result.text
        assert "<td>" in result._repr_html_()
        assert all(len(result.to_pandas(name)) == len(rows) for name, rows in result.tables.items())
    assert tiny.to_pandas().step_time_s[0] == tiny["prediction"]["step_time_s"]


def test_names_stay_text_in_a_notebook():
    run = json.loads((EXAMPLES / "megatron-papers.jsonl").read_text().splitlines()[0])
    page = tp_plan.compare_runs([run | {"id": "<b>", "source": "<i>"}])._repr_html_()
    assert "&lt;i&gt;" in page
    assert "<b>" not in page and "<i>" not in page


def test_a_no_is_a_false_result():
    none = tp_plan.plan("llama-3-70b", "h100:1")
    assert not none
    assert "<details open>" in none._repr_html_()
    with pytest.raises(tp_plan.InputError, match="has no plan"):
        tp_plan.verify(none)


def test_mistakes_raise_with_a_remedy(tiny, tmp_path):
    with pytest.raises(TypeError, match="did you mean 'seq_len'"):
        tp_plan.plan("gpt2", "h100:8", seqlen=8)
    with pytest.raises(tp_plan.InputError, match="llama-3-8b"):
        tp_plan.plan("llama-3-8", "h100:8")
    with pytest.raises(ValueError, match=r"^global_batch"):
        tp_plan.plan("gpt2", "h100:8", global_batch=0)
    with pytest.raises(tp_plan.InputError, match=r"<cluster>: devices"):
        tp_plan.plan("gpt2", {"preset": "h100", "devices": "many"})
    with pytest.raises(tp_plan.InputError, match="missing"):
        tiny.save(tmp_path / "missing" / "plan.json")
    with pytest.raises(tp_plan.RunError, match="loss"):
        tp_plan.run(tiny, lr=1e30)


def test_notes_go_to_the_log_and_nothing_is_printed(caplog, capfd):
    plan = tp_plan.plan("llama-3-8b", "h100:8", seq_len=16384, tp=8)
    assert "trained" in plan.notes[0]
    assert plan.notes[0] in caplog.text
    assert capfd.readouterr() == ("", "")


def test_the_package_may_be_imported_before_pytorch():
    subprocess.run([sys.executable, "-c", "import tp_plan, torch"], check=True)


def test_a_file_that_is_no_text_is_bad_input(tmp_path):
    (tmp_path / "model.bin").write_bytes(bytes(range(128, 256)))
    with pytest.raises(tp_plan.InputError, match=r"model\.bin"):
        tp_plan.inspect(tmp_path / "model.bin")
