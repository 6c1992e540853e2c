"""The exported benchmark, run by vLLM's own client, sends the load that was planned."""

import json
from itertools import pairwise
from statistics import mean, median

import pytest

JOB = "llama-3.2-1b --cluster h100:1 --task serve"


def test_lengths_are_spread_around_their_means(export):
    load = "--input-len 200 --output-len 20 --length-spread 0.5 --concurrency 4 --requests 400"
    exported = export("vllm", f"{JOB} {load}", "serve.sh")
    asked = exported.benchmark()
    assert len(asked) == 400
    assert all(each.ignores_end for each in asked)
    for lengths, planned in (
        ([len(each.prompt) for each in asked], 200),
        ([each.output_len for each in asked], 20),
    ):
        assert mean(lengths) == pytest.approx(planned, rel=0.05)
        assert min(lengths) == pytest.approx(planned * 0.5, rel=0.05)
        assert max(lengths) == pytest.approx(planned * 1.5, rel=0.05)
    assert exported.compare()


def test_it_stands_in_for_a_client_that_lacks_even_arrivals_and_prefixes(export):
    load = "--input-len 200 --output-len 4 --shared-prefix 0.75 --request-rate 20 --arrivals even"
    asked = export("sglang", f"{JOB} {load} --requests 40", "serve.sh").benchmark()
    assert {len(each.prompt) for each in asked} == {200}
    assert len({tuple(each.prompt[:150]) for each in asked}) == 1
    assert len({tuple(each.prompt[150:]) for each in asked}) > 30
    gaps = [later.time_s - earlier.time_s for earlier, later in pairwise(asked)]
    assert median(abs(gap - 0.05) for gap in gaps) < 0.01


def test_a_trace_is_replayed(export, tmp_path):
    rows = [(0, 700, 5), (1, 1, 2), (2, 256, 9)]
    keys = ("arrival_s", "input_len", "output_len")
    lines = [json.dumps(dict(zip(keys, row, strict=True))) for row in rows]
    (tmp_path / "trace.jsonl").write_text("\n".join(lines))
    asked = export("vllm", f"{JOB} --trace {tmp_path / 'trace.jsonl'}", "serve.sh").benchmark()
    assert [(len(each.prompt), each.output_len) for each in asked] == [row[1:] for row in rows]
    assert asked[2].time_s - asked[0].time_s == pytest.approx(2, abs=0.5)
