"""The request simulator forms the batches that vLLM forms, when it is launched as exported."""

import json
import random

import pytest
import vllm_core
from vllm_core import Batch

HOPPER = (vllm_core.prepare, (9, 0))
DENSE = "llama-3.2-1b --cluster h100:1 --input-len 600 --output-len 100 --length-spread 0.9"
ROOMY = "--set max_batched_tokens=2048 --set max_sequences=64"
# These leave room for about ten sequences.
TIGHT = "--set max_batched_tokens=512 --set max_sequences=32 --set memory_share=0.04"
STATES = "qwen3.5-27b --cluster h100:1 --input-len 1200 --output-len 400 --length-spread 0.9"
WINDOWS = "gpt-oss-20b --cluster h100:1 --input-len 600 --output-len 200 --length-spread 0.9"


def compare(export, isolated, job):
    """Returns the simulator's log, once each of its batches has matched vLLM's."""
    exported = export("vllm", f"{job} --task serve --disaggregate off", "serve.sh")
    (server,) = exported.started()
    log = exported.batches()
    batches, ends_s = [], []
    for each in log["iterations"]:
        chunks = [(own["request"], own["cached"], own["tokens"]) for own in each["chunks"]]
        step_s = (each["end_s"] - each["start_s"]) / each["steps"]
        for step in range(each["steps"]):
            preempted = [] if step else sorted(each["preempted"])
            batches.append(Batch(each["decoding"], chunks, preempted))
            ends_s.append(each["end_s"] - (each["steps"] - 1 - step) * step_s)
    own = isolated(
        HOPPER,
        vllm_core.run,
        server.words,
        server.environment,
        exported.save_config(),
        exported.prediction["memory"]["cache_bytes"],
        log["requests"],
        ends_s,
    )
    assert own["scheduler"] == "AsyncScheduler"
    assert own["blocks"] == log["cache"]["blocks"]
    for step, (ours, theirs) in enumerate(zip(batches, own["batches"], strict=False)):
        assert ours == theirs, f"step {step}"
    assert len(batches) == len(own["batches"]) > 100
    return log


def preemptions(log):
    return sum(len(each["preempted"]) for each in log["iterations"])


def most_sequences(log):
    return max(len(each["decoding"]) + len(each["chunks"]) for each in log["iterations"])


LOADS = [
    "--concurrency 24 --requests 200",
    "--request-rate 60 --requests 200",
    "--request-rate 3 --requests 30",
    "--request-rate 80 --arrivals even --requests 200",
    "--arrivals burst --requests 150",
]


@pytest.mark.parametrize("load", LOADS)
def test_each_kind_of_load(export, isolated, load):
    assert preemptions(compare(export, isolated, f"{DENSE} {ROOMY} {load}")) == 0


@pytest.mark.parametrize("budget", [16, 100])
def test_a_small_budget_cuts_prompts(export, isolated, budget):
    limits = f"--set max_batched_tokens={budget} --set max_sequences=16"
    log = compare(export, isolated, f"{DENSE} {limits} --concurrency 24 --requests 60")
    assert any(own["cached"] > 0 for each in log["iterations"] for own in each["chunks"])


@pytest.mark.parametrize("cap", [1, 8])
def test_the_cap_on_sequences(export, isolated, cap):
    limits = f"--set max_batched_tokens=2048 --set max_sequences={cap}"
    log = compare(export, isolated, f"{DENSE} {limits} --request-rate 100 --requests 60")
    assert most_sequences(log) == cap


@pytest.mark.parametrize("seed", [0, 1])
@pytest.mark.parametrize("load", [LOADS[0], LOADS[1], LOADS[4]])
def test_a_cache_that_runs_out(export, isolated, load, seed):
    job = f"{DENSE} {TIGHT} {load} --seed {seed}".replace("--output-len 100", "--output-len 300")
    assert preemptions(compare(export, isolated, job)) >= 10


def test_a_trace_with_very_short_and_long_requests(export, isolated, tmp_path):
    draw, time_s, lines = random.Random(0), 0.0, []
    for _ in range(300):
        time_s += draw.choice([0, 0, 0.001, 0.02, 0.1])
        lengths = draw.choice([1, 63, 64, 65, 700, 2500]), draw.choice([1, 2, 3, 64, 1500])
        keys = ("arrival_s", "input_len", "output_len")
        lines.append(json.dumps(dict(zip(keys, (time_s, *lengths), strict=True))))
    (tmp_path / "trace.jsonl").write_text("\n".join(lines))
    job = f"llama-3.2-1b --cluster h100:1 {TIGHT} --trace {tmp_path / 'trace.jsonl'}"
    assert preemptions(compare(export, isolated, job)) > 0


def test_recurrent_states_in_a_cache_that_runs_out(export, isolated):
    limits = "--set max_batched_tokens=2048 --set max_sequences=32 --set memory_share=0.7"
    log = compare(export, isolated, f"{STATES} {limits} --concurrency 24 --requests 80")
    assert preemptions(log) > 0


def test_sliding_windows(export, isolated):
    log = compare(export, isolated, f"{WINDOWS} {ROOMY} --concurrency 80 --requests 200")
    assert most_sequences(log) == 64
