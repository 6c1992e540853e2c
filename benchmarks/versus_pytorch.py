"""Trains and decodes on the same cores with tp-plan and with PyTorch, in turns, and prints ratios.

Both get the same checkpoint and tokens, in fp32, and must give the same losses and tokens. A ratio
is the median over the rounds of two times taken in the same round. Memory is peak resident memory,
summed over processes; only tp-plan's includes the loading.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from math import isclose
from pathlib import Path
from statistics import median
from typing import Any

import torch
from safetensors.torch import load_file
from tool import Tool
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.utils import logging

MODELS: dict[str, dict[str, Any]] = {
    "gpt2": {"model_type": "gpt2"},
    "llama": {
        "model_type": "llama",
        "hidden_size": 768,
        "intermediate_size": 2048,
        "num_hidden_layers": 12,
        "num_attention_heads": 12,
        "num_key_value_heads": 4,
    },
}
CORES = 2
LEARNING_RATE = 1e-4
LOSS_TOLERANCE = 1e-4


@dataclass
class Turn:
    seconds: float
    peak_bytes: int
    result: Any  # the losses so far, or the tokens


Contender = Callable[[], Turn]


def write_tokens(file: Path, vocabulary: int, batch: int, length: int) -> None:
    file.write_text(json.dumps(torch.randint(vocabulary, (batch, length)).tolist()))


def write_model(name: str, folder: Path, options: argparse.Namespace) -> None:
    torch.manual_seed(0)
    config = AutoConfig.for_model(**MODELS[name])
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)  # type: ignore[no-untyped-call]
    write_tokens(folder / "batch.json", config.vocab_size, options.global_batch, options.seq_len)
    write_tokens(folder / "prompts.json", config.vocab_size, options.batch, options.input_len)


@contextmanager
def pytorch(folder: Path, ranks: int, *words: object) -> Iterator[Contender]:
    """Its processes sleep between turns."""
    script = Path(__file__).with_name("pytorch_rival.py")
    command = [sys.executable, script, folder, *words, "--threads", CORES // ranks]
    quiet = {"TRANSFORMERS_VERBOSITY": "error", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
    losses: list[float] = []
    with ExitStack() as stack:
        processes: list[Any] = [
            stack.enter_context(
                subprocess.Popen(
                    [str(word) for word in (*command, "--ranks", ranks, "--rank", rank)],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    env=os.environ | quiet | {"GLOO_SOCKET_IFNAME": "lo"},
                    bufsize=0,
                )
            )
            for rank in range(ranks)
        ]

        def turn() -> Turn:
            for process in processes:
                process.stdin.write(b"\n")
            answers = [json.loads(process.stdout.readline()) for process in processes]
            peak_bytes = sum(answer["peak_bytes"] for answer in answers)
            if "tokens" in answers[0]:
                return Turn(answers[0]["token_s"], peak_bytes, answers[0]["tokens"])
            losses.append(answers[0]["loss"])
            return Turn(max(answer["time_s"] for answer in answers), peak_bytes, losses)

        turn()  # warms up, as tp-plan's first step does
        yield turn


def run_plan(tool: Tool, plan: str, *words: object) -> tuple[Any, int]:
    """Through GNU time, as a child of this process would start with this one's peak memory."""
    timed = Tool(tool.binary, tool.folder, ("/usr/bin/time", "--format=%M", "--output=peak"))
    stats = timed("run", plan, "--weights", ".", "--steps", 2, *words)
    return stats, 1024 * int((tool.folder / "peak").read_text())


def own_training(tool: Tool, tp: int, options: argparse.Namespace) -> Contender:
    plan = f"train-{tp}.json"
    sizes = ("--seq-len", options.seq_len, "--global-batch", options.global_batch)
    layout = ("--tp", tp, "--micro-batch", options.global_batch, "--recompute", "none")
    tool("plan", ".", "--cluster", f"cpu:{tp}", *sizes, *layout, "-o", plan)

    def turn() -> Turn:
        stats, peak_bytes = run_plan(tool, plan, "--tokens", "batch.json", "--lr", LEARNING_RATE)
        return Turn(stats["step_time_s"], peak_bytes, stats["losses"])

    return turn


def own_decoding(tool: Tool, tp: int, options: argparse.Namespace) -> Contender:
    plan = f"infer-{tp}.json"
    sizes = ("--input-len", options.input_len, "--output-len", options.output_len)
    task = ("--task", "infer", "--batch", options.batch, *sizes)
    tool("plan", ".", "--cluster", f"cpu:{tp}", *task, "--tp", tp, "-o", plan)

    def turn() -> Turn:
        stats, peak_bytes = run_plan(tool, plan, "--tokens", "prompts.json", "--dump", "tokens")
        return Turn(
            stats["token_s"], peak_bytes, load_file(tool.folder / "tokens")["tokens"].tolist()
        )

    return turn


def same_losses(ours: Sequence[float], theirs: Sequence[float]) -> bool:
    return all(isclose(a, b, rel_tol=LOSS_TOLERANCE) for a, b in zip(ours, theirs, strict=False))


def race(
    title: str, contenders: dict[str, Contender], agree: Callable[[Any, Any], bool], rounds: int
) -> None:
    turns: dict[str, list[Turn]] = {name: [] for name in contenders}
    for number in range(rounds):
        for name in list(contenders)[:: -1 if number % 2 else 1]:
            turns[name].append(contenders[name]())
    ours = next(iter(turns.values()))
    print(f"\n| {title} | Time | Against the first | Range | Memory |\n" + "|---" * 5 + "|")
    for name, theirs in turns.items():
        if not agree(ours[0].result, theirs[0].result):
            sys.exit(f"{name} computed {theirs[0].result}, and not {ours[0].result}")
        ratios = [b.seconds / a.seconds for a, b in zip(ours, theirs, strict=True)]
        print(
            f"| {name} | {1e3 * median(turn.seconds for turn in theirs):,.1f} ms "
            f"| {median(ratios):.2f} | {min(ratios):.2f} to {max(ratios):.2f} "
            f"| {max(turn.peak_bytes for turn in theirs) / 2**20:,.0f} MiB |",
            flush=True,
        )


def race_training(name: str, tool: Tool, options: argparse.Namespace) -> None:
    words = (tool.folder / "batch.json", "--lr", LEARNING_RATE)
    with pytorch(tool.folder, 1, *words) as alone, pytorch(tool.folder, CORES, *words) as split:
        contenders = {
            "tp-plan, tp = 2": own_training(tool, CORES, options),
            "PyTorch, one process, two threads": alone,
            "PyTorch, DTensor over gloo": split,
            "tp-plan, one rank, two threads": own_training(tool, 1, options),
        }
        title = f"A step of {name}, {options.global_batch} x {options.seq_len} tokens"
        race(title, contenders, same_losses, options.rounds)


def race_decoding(name: str, tool: Tool, options: argparse.Namespace) -> None:
    words = (tool.folder / "prompts.json", "--output-len", options.output_len)
    with pytorch(tool.folder, 1, *words) as generate:
        contenders = {
            "tp-plan, tp = 2": own_decoding(tool, CORES, options),
            "transformers, two threads": generate,
            "tp-plan, one rank, two threads": own_decoding(tool, 1, options),
        }
        title = f"A token of {name}, batch {options.batch}"
        race(title, contenders, lambda ours, theirs: ours == theirs, options.rounds)


def main() -> None:
    races = {"train": race_training, "infer": race_decoding}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", type=Path)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--tasks", nargs="+", choices=races, default=list(races))
    sizes = {"seq-len": 256, "global-batch": 2, "input-len": 32, "output-len": 64, "batch": 1}
    for flag, default in (sizes | {"rounds": 5}).items():
        parser.add_argument(f"--{flag}", type=int, default=default)
    options = parser.parse_args()

    cores = sorted(os.sched_getaffinity(0))
    if len(cores) < CORES:
        sys.exit(f"this needs {CORES} cores")
    os.sched_setaffinity(0, cores[:CORES])
    logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    print(f"PyTorch {torch.__version__}")
    for name in options.models:
        with tempfile.TemporaryDirectory() as folder:
            write_model(name, Path(folder), options)
            for task in options.tasks:
                races[task](name, Tool(options.binary.resolve(), Path(folder)), options)


if __name__ == "__main__":
    main()
