"""Holds the predictions for sources that the fit has not seen to the manual's limits."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
MEASUREMENTS = ROOT.parent / "shared" / "measurements"
FILES = [
    MEASUREMENTS / f"{name}.jsonl"
    for name in ("training", "training_2026", "fine_tuning", "inference", "serving")
]


@pytest.fixture(scope="module")
def result():
    if not MEASUREMENTS.exists():
        pytest.skip("needs ../shared/measurements")
    script = ROOT / "benchmarks" / "run_accuracy.py"
    command = [sys.executable, script, ROOT / "build" / "release" / "tp-plan", *FILES]
    command += ["--together", "inferencex", "--json"]
    return json.loads(subprocess.run(command, capture_output=True, check=True).stdout)


def test_every_run_is_predicted(result):
    assert result["predicted"] == sum(len(file.read_text().splitlines()) for file in FILES)


@pytest.mark.parametrize(
    ("figure", "most"),
    [
        ("time, pre-training", 0.09),
        ("time, experts", 0.13),
        ("time, fine-tuning", 0.1),
        ("time, inference", 0.15),
        ("TPOT, median", 0.13),
        ("throughput, median", 0.18),
        ("TTFT, median", 0.33),
        ("TPOT after three runs, median", 0.08),
        ("allocated memory", 0.03),
        ("missed out of memory", 0.05),
        ("false out of memory", 0.05),
        ("picks, slowdown", 0.035),
        ("picks, out of memory", 0),
    ],
)
def test_errors_with_sources_left_out(result, figure, most):
    assert result["summary"][figure] <= most


@pytest.mark.parametrize("models", ["dense", "experts"])
def test_ranges_hold_most_runs_and_no_more(result, models):
    assert 0.7 <= result["summary"][f"in range, {models}"] <= 0.9


def test_layouts_under_a_load_are_ranked_rightly(result):
    assert result["summary"]["pairs of layouts ranked rightly"] >= 0.9
