"""Holds the capacity of a server's cache to the manual's limit, for each start-up log."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
SHARED = ROOT.parent / "shared"
LOGS = SHARED / "measurements" / "inference_memory.jsonl"


def test_every_cache_is_within_three_percent():
    if not LOGS.exists():
        pytest.skip("needs ../shared/measurements")
    script = ROOT / "benchmarks" / "engine_memory.py"
    program = ROOT / "build" / "release" / "tp-plan"
    command = [sys.executable, script, program, LOGS, SHARED / "samples" / "configs", "--json"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.stdout, done.stderr
    rows = json.loads(done.stdout)
    assert len(rows) == len(LOGS.read_text().splitlines())
    assert [row for row in rows if abs(row["error"]) > 0.03] == []
