"""Runs tp-plan for the scripts in this folder."""

import contextlib
import json
import os
import signal
import subprocess
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

Run = dict[str, Any]  # a measured run
Pair = tuple[Run, dict[str, Any]]  # a run and its prediction


class CommandError(Exception):
    """Its text is the command and the end of what it printed."""


def run(words: Sequence[object], folder: Path, timeout_s: float | None = None) -> str:
    command = [str(word) for word in words]
    pipe = subprocess.PIPE
    with subprocess.Popen(
        command, cwd=folder, stdout=pipe, stderr=pipe, text=True, start_new_session=True
    ) as process:
        try:
            out, err = process.communicate(timeout=timeout_s)
        finally:
            # A build's compilers, or a sanitizer's program, would otherwise outlive a time-out.
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
    if process.returncode != 0:
        raise CommandError(f"{' '.join(command)}\n{out[-3000:]}{err[-3000:]}")
    return out


class Usage(NamedTuple):
    cpu_s: float
    wall_s: float
    megabytes: float


def usage_of(words: Sequence[str], folder: Path) -> Usage:
    """What the whole process takes. Its output is dropped."""
    start = time.perf_counter()
    child = subprocess.Popen(
        words, cwd=folder, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    )
    _, status, usage = os.wait4(child.pid, 0)
    if status != 0:
        raise CommandError(" ".join(words))
    wall_s = time.perf_counter() - start
    return Usage(usage.ru_utime + usage.ru_stime, wall_s, usage.ru_maxrss * 1024 / 1e6)


@dataclass
class Tool:
    binary: Path
    folder: Path
    launcher: Sequence[str] = ()

    def __call__(self, *words: object, timeout_s: float | None = None) -> Any:
        command = [*self.launcher, self.binary, *words, "--json"]
        return json.loads(run(command, self.folder, timeout_s))
