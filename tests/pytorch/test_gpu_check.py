"""`make gpu-check` is rehearsed on the doubles, so that it works when it first meets a GPU."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from reference import save_random, small_llama

ROOT = Path(__file__).parents[2]
DOUBLES = Path(os.environ.get("TP_PLAN", ROOT / "build/release/tp-plan")).parent / "doubles"

pytestmark = pytest.mark.skipif(
    not (DOUBLES / "tp-plan-cuda-tests").exists(), reason="needs `make test` with a CUDA toolkit"
)


def rehearse(folder, *options, doubles=DOUBLES, **machine):
    report = folder / "report.md"
    script = [sys.executable, ROOT / "benchmarks/gpu_check.py", "--rehearse", doubles, *options]
    done = subprocess.run(
        [*script, "--report", report], env=os.environ | machine, capture_output=True, text=True
    )
    assert report.read_text().strip() in done.stdout, done.stderr
    return done.returncode, report.read_text()


def test_every_check_runs(tmp_path):
    weights = save_random(small_llama(), tmp_path / "llama")
    # `make gpu-rehearsal` adds the build from a bundle, which compiles the whole project again.
    sections = "catalogue,models,checkpoint,kernels,decoding,bandwidth,pytorch,nccl"
    sections += ",memcheck,racecheck"
    options = ["--weights", weights, "--sections", sections]
    status, report = rehearse(tmp_path, *options, DOUBLES_GPUS="2")
    assert status == 0, report
    titles = "Operator catalogue,Whole models,Checkpoint,Kernels,Decoding,PyTorch,Several GPUs"
    for title in titles.split(","):
        assert f"## {title}: passed" in report
    for row in ("| Llama | 1 |", "| experts | 8 |", "| eager PyTorch |", "| torch.compile |"):
        assert row in report
    for kernel in ("attention", "tiled_attention", "norm_backward", "rotary", "permute", "adamw"):
        assert f"| {kernel} |" in report


def test_a_section_runs_apart_and_is_not_failed_for_lack_of_time(tmp_path):
    (tmp_path / "tp-plan-on-doubles").symlink_to(DOUBLES / "tp-plan-on-doubles")
    endless = tmp_path / "tp-plan-cuda-tests"
    endless.write_text("#!/bin/sh\nsleep 3600\n")
    endless.chmod(0o755)
    options = ["--sections", "catalogue,decoding", "--seconds", "20"]
    status, report = rehearse(tmp_path, *options, doubles=tmp_path)
    assert status == 0, report
    verdicts = [line.split(" (")[0] for line in report.splitlines() if line.startswith("## ")]
    assert verdicts == [
        "## Machine: passed",
        "## Operator catalogue: not run",
        "## Decoding: not run",
    ]


def test_a_machine_without_a_driver_fails_with_the_reason(tmp_path):
    status, report = rehearse(tmp_path, "--sections", "machine", DOUBLES_NO_DRIVER="1")
    assert status == 1
    assert "no NVIDIA driver" in report
