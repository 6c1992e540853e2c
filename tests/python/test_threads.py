"""Long work leaves Python alive."""

import logging
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import tp_plan

TINY = "tp_plan.plan('llama-tiny', 'cpu:2', seq_len=16, tp=2)"


class Calls(logging.Handler):
    def __init__(self, action):
        super().__init__()
        self.emit = action


@pytest.fixture
def on_progress(caplog):
    caplog.set_level(logging.INFO, "tp_plan")
    logger = logging.getLogger("tp_plan")
    yield lambda action: logger.addHandler(Calls(action))
    logger.handlers.clear()


def test_other_threads_run_meanwhile():
    # With so long an interval, a thread gets the GIL only if its holder lets go.
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)
    events = []
    start = threading.Event()
    other = threading.Thread(target=lambda: start.wait() and events.append("other"))
    try:
        other.start()
        start.set()
        tp_plan.plan("llama-3-70b", "h100:64")
        events.append("planned")
    finally:
        sys.setswitchinterval(interval)
        other.join()
    assert events == ["other", "planned"]


def test_threads_plan_side_by_side():
    def layout(gpus):
        return tp_plan.plan("llama-3-8b", {"preset": "h100", "devices": gpus})["layout"]

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(layout, [4, 8, 16, 32])) == [layout(n) for n in (4, 8, 16, 32)]


def test_what_a_log_handler_raises_ends_the_work(on_progress):
    plan = tp_plan.plan("llama-tiny", "cpu:2", seq_len=16)
    on_progress(lambda record: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        tp_plan.run(plan, steps=1_000_000)


@pytest.mark.parametrize(
    "work",
    [
        f"tp_plan.run({TINY}, steps=1_000_000)",
        "tp_plan.plan('qwen3-235b-a22b', 'h100:512+a100:512', sweep='600,700,800,900')",
    ],
)
def test_ctrl_c_raises_and_the_package_works_on(work):
    script = f"""
import os, signal, threading, tp_plan
signal.signal(signal.SIGINT, signal.default_int_handler)
threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGINT)).start()
try:
    {work}
except KeyboardInterrupt:
    print("interrupted", tp_plan.verify({TINY}).ok)
"""
    done = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, timeout=300
    )
    assert done.stdout == "interrupted True\n", done.stderr


def test_python_exits_cleanly_while_a_daemon_thread_runs_a_plan():
    script = f"""
import logging, threading, tp_plan
plan, has_begun = {TINY}, threading.Event()
logger = logging.getLogger("tp_plan")
logger.setLevel(logging.INFO)
logger.addFilter(lambda record: has_begun.set())
threading.Thread(target=lambda: tp_plan.run(plan, steps=1_000_000), daemon=True).start()
has_begun.wait()
"""
    done = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, timeout=300
    )
    assert (done.returncode, done.stderr) == (0, "")


def test_python_exits_cleanly_while_a_daemon_thread_makes_short_calls():
    script = """
import atexit, threading
atexit.register(lambda: print(bool(tp_plan.inspect("gpt2"))))
import tp_plan
has_begun = threading.Event()
def inspect_for_ever():
    while True:
        tp_plan.inspect("deepseek-v3")
        has_begun.set()
threading.Thread(target=inspect_for_ever, daemon=True).start()
has_begun.wait()
"""
    done = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, timeout=300
    )
    assert (done.returncode, done.stdout, done.stderr) == (0, "True\n", "")


def test_ctrl_c_ends_the_command(tmp_path):
    tp_plan.plan("llama-tiny", "cpu:2", seq_len=16).save(tmp_path / "plan.json")
    words = [sys.executable, "-m", "tp_plan", "run", "plan.json", "--steps", "1000000"]
    with subprocess.Popen(
        words,
        cwd=tmp_path,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as command:
        next(line for line in command.stderr if "loss" in line)
        command.send_signal(signal.SIGINT)
        command.communicate(timeout=300)
    assert command.returncode in (-signal.SIGINT, 128 + signal.SIGINT)
