"""Runs tp-plan for the scripts in this folder."""

import contextlib
import json
import os
import signal
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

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


@dataclass
class Tool:
    binary: Path
    folder: Path
    launcher: Sequence[str] = ()

    def __call__(self, *words: object, timeout_s: float | None = None) -> Any:
        command = [*self.launcher, self.binary, *words, "--json"]
        return json.loads(run(command, self.folder, timeout_s))
