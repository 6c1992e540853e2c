"""The backend's goals for speed on a GPU, and the tables that hold measurements against them.

A goal that is missed fails nothing: the report says so.
"""

from statistics import median
from typing import Any

from kernel_ceilings import rate

OVER_EAGER = 1.3
OVER_COMPILED = 1.0
SHARE_OF_BANDWIDTH = 0.8
WARM_UP_STEPS = 2  # one loads or compiles the kernels, and the next records the graph


def steady_step_s(stats: Any) -> float:
    return float(median(step["time_s"] for step in stats["steps"][WARM_UP_STEPS:]))


def verdict(measured: float, goal: float) -> str:
    return "met" if measured >= goal else "missed"


def training_table(ours_s: float, eager_s: float, compiled_s: float | None) -> str:
    rows = ["| | a step | tp-plan's speed over it | goal |", "|---" * 4 + "|"]
    rows.append(f"| tp-plan | {1e3 * ours_s:.1f} ms | | |")
    for name, seconds, goal in (
        ("eager PyTorch", eager_s, OVER_EAGER),
        ("torch.compile", compiled_s, OVER_COMPILED),
    ):
        if seconds is not None:
            gain = seconds / ours_s
            cells = f"{1e3 * seconds:.1f} ms | {gain:.2f} | {goal}: {verdict(gain, goal)}"
            rows.append(f"| {name} | {cells} |")
    return "\n".join(rows)


def bandwidth_share(config: Any, cached_tokens: int, token_s: float, device: Any) -> float:
    """Counts only what a decode step must read, in 16 bits: each matrix but the embedding's table,
    and the cache. A batch is taken to be large enough to reach every expert."""
    hidden = config["hidden_size"]
    queries = config["num_attention_heads"] * config["head_dim"]
    keys = config["num_key_value_heads"] * config["head_dim"]
    experts = config.get("num_experts", 0)
    inner = experts * config["moe_intermediate_size"] if experts else config["intermediate_size"]
    layer = hidden * (2 * queries + 2 * keys + 3 * inner + experts) + 2 * keys * cached_tokens
    values = config["num_hidden_layers"] * layer + hidden * config["vocab_size"]
    return float(2 * values / token_s / rate(device["memory_bandwidth"]))


def decoding_row(name: str, batch: int, token_s: float, predicted_s: float, share: float) -> str:
    """The goal is for one sequence. A large batch also spends time on arithmetic."""
    goal = f"{SHARE_OF_BANDWIDTH:.0%}: {verdict(share, SHARE_OF_BANDWIDTH)}" if batch == 1 else ""
    times = f"{1e3 * token_s:.2f} ms | {1e3 * predicted_s:.2f} ms"
    return f"| {name} | {batch} | {times} | {share:.0%} | {goal} |"
