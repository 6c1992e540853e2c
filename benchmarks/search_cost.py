"""The whole-process CPU time and peak memory of `tp-plan plan`, and how they grow."""

import argparse
import json
import statistics
import tempfile
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

from tool import Usage, usage_of

REPEATS = 3
LIMITS = "--max-first-token 2s --max-token-time 50ms"


@dataclass(frozen=True)
class Search:
    model: str
    cluster: str
    batch: int | None
    task: str = "train"
    flags: str = ""


SEARCHES = [
    Search("llama-3-8b", "h100:8", 64),
    Search("llama-3-70b", "h100:64", 512),
    Search("gpt3-175b", "a100:512", 1536),
    Search("gpt3-175b", "a100:4096", 4096),
    Search("llama-3.1-405b", "h100:16384", 4096),
    Search("llama-3.1-405b", "h100:16384", 131072),
    Search("qwen3-235b-a22b", "h100:1024", 1024),
    Search("qwen3-235b-a22b", "h100:1024", 4096),
    Search("qwen3-235b-a22b", "h100:1024", 8192),
    Search("deepseek-v3", "h100:2048", 16384),
    Search("deepseek-v3", "h100:2048", 2048),
    Search("deepseek-v3", "h100:2048", 4096),
    Search("deepseek-v3", "h100:2048", 15360),
    Search("deepseek-v3", "h200:16", None, "infer"),
    *(
        Search(model, cluster, None, "serve", f"{flags} {LIMITS}".strip())
        for model, cluster in [
            ("llama-3-8b", "h100:64"),
            ("llama-3-70b", "h100:32"),
            ("llama-3-70b", "h100:64"),
            ("deepseek-v3", "h200:32"),
            ("deepseek-v3", "h200:64"),
        ]
        for flags in ("", "--percentile 99", "--request-rate 10", "--concurrency 128")
    ),
]
TENFOLD = {
    "layers": (
        Search("24-layers.json", "a100:512", 1536),
        Search("240-layers.json", "a100:512", 1536),
    ),
    "GPUs and batch": (
        Search("gpt3-175b", "a100:512", 1536),
        Search("gpt3-175b", "a100:5120", 15360),
    ),
}
# Models with several kinds of layer, each set against the first on the same cluster.
FLAGSHIPS = [
    "deepseek-v3",
    "qwen3.5-397b-a17b",
    "glm-5",
    "glm-5.2",
    "deepseek-v4-flash",
    "deepseek-v4-pro",
]
FLAGSHIP_JOBS = [("h200:512", "train"), ("h100:2048", "train"), ("h200:16", "infer")]


def measure(binary: Path, search: Search, folder: Path) -> Usage:
    words = [str(binary), "plan", search.model, "--cluster", search.cluster]
    words += ["--task", search.task, *search.flags.split()]
    words += ["--global-batch", str(search.batch)] if search.batch else []
    return usage_of(words, folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", type=Path)
    binary = parser.parse_args().binary.resolve()
    flagships = [
        [Search(model, cluster, None, task) for model in FLAGSHIPS]
        for cluster, task in FLAGSHIP_JOBS
    ]
    searches = dict.fromkeys(chain(SEARCHES, *TENFOLD.values(), *flagships))
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        gpt3 = {"model_type": "gpt2", "n_embd": 12288, "n_head": 96, "n_positions": 2048}
        for layers in (24, 240):
            (folder / f"{layers}-layers.json").write_text(json.dumps(gpt3 | {"n_layer": layers}))
        # In turns, so that a drift in the machine's speed falls on all alike.
        rounds = [
            {each: measure(binary, each, folder) for each in searches} for _ in range(REPEATS)
        ]
    seconds = {each: statistics.median(one[each].cpu_s for one in rounds) for each in searches}
    for each in searches:
        megabytes = max(one[each].megabytes for one in rounds)
        print(
            f"{each.model:17} {each.cluster:11} {each.task} batch {each.batch or 'default':<7}",
            f"{seconds[each]:5.2f} s {megabytes:4.0f} MB",
            each.flags.removesuffix(LIMITS),
        )
    for what, (small, large) in TENFOLD.items():
        print(f"Ten times the {what}: {seconds[large] / seconds[small]:.1f} times as long")
    for first, *others in flagships:
        ratios = (f"{each.model} {seconds[each] / seconds[first]:.1f}" for each in others)
        print(f"Against {first.model}, {first.task} on {first.cluster}:", ", ".join(ratios))


if __name__ == "__main__":
    main()
