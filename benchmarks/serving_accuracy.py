"""The part of run_accuracy.py that scores runs under a load. Its figures are medians, since one
queue that is wrongly foreseen is an error of fifty times."""

import itertools
import json
import statistics
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from typing import TypeVar

from tool import Pair, Run

Item = TypeVar("Item")
FIGURES = {"TPOT": "token_s", "throughput": "tokens_per_s", "TTFT": "first_token_s"}
LEAST_DIFFERENCE = 1.05  # of two layouts whose order counts
SATURATED = 0.9  # of the offered tokens a second


def is_served(run: Run) -> bool:
    return bool(run["workload"].get("task") == "serve")


def grouped(items: Iterable[Item], key: Callable[[Item], Hashable]) -> list[list[Item]]:
    groups: dict[Hashable, list[Item]] = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return list(groups.values())


def deployment_of(run: Run) -> str:
    """The model, the GPU, the engine and its version."""
    software = run["software"]
    engine = software["target"], software.get("version")
    return json.dumps([run["source"], run["model"], run["cluster"]["gpu"], engine])


def states(run: Run, key: str) -> bool:
    """Below saturation an open load's throughput is only its rate, which is no prediction."""
    workload, measured = run["workload"], run["measured"]
    if key == "tokens_per_s" and key in measured and "request_rate" in workload:
        return bool(measured[key] < SATURATED * workload["request_rate"] * workload["output_len"])
    return key in measured


def median_error(pairs: Iterable[Pair], key: str) -> float | None:
    errors = [abs(p[key] / r["measured"][key] - 1) for r, p in pairs if states(r, key)]
    return statistics.median(errors) if errors else None


def share_in_range(pairs: Iterable[Pair], key: str) -> float | None:
    hits = [
        p["ranges"][key][0] <= r["measured"][key] <= p["ranges"][key][1]
        for r, p in pairs
        if states(r, key)
    ]
    return statistics.mean(hits) if hits else None


def rightly_ranked(pairs: Iterable[Pair]) -> list[bool]:
    """For two layouts of one deployment with the same users for each GPU, whether the one whose
    requests took less time, and which so served more, was predicted to."""

    def job(pair: Pair) -> str:
        workload = dict(pair[0]["workload"], requests=None)
        workload["concurrency"] /= pair[0]["cluster"]["gpus"]
        return deployment_of(pair[0]) + json.dumps(workload, sort_keys=True)

    def latency(run: Run, figures: dict[str, float]) -> float:
        steps: int = run["workload"]["output_len"] - 1
        return figures["first_token_s"] + steps * figures["token_s"]

    verdicts = []
    for group in grouped((pair for pair in pairs if "concurrency" in pair[0]["workload"]), job):
        for (one, predicted), (other, other_predicted) in itertools.combinations(group, 2):
            ratio = latency(one, one["measured"]) / latency(other, other["measured"])
            if one["layout"] != other["layout"] and max(ratio, 1 / ratio) > LEAST_DIFFERENCE:
                is_slower = latency(one, predicted) > latency(other, other_predicted)
                verdicts.append(is_slower == (ratio > 1))
    return verdicts


def served_summary(left_out: list[Pair], calibrated: list[Pair]) -> dict[str, float | None]:
    figures: dict[str, float | None] = {}
    for name, key in FIGURES.items():
        figures[f"{name}, median"] = median_error(left_out, key)
        figures[f"{name} after three runs, median"] = median_error(calibrated, key)
        figures[f"{name} in range"] = share_in_range(left_out, key)
        figures[f"{name} in range after three runs"] = share_in_range(calibrated, key)
    verdicts = rightly_ranked(left_out)
    figures["pairs of layouts ranked rightly"] = statistics.mean(verdicts) if verdicts else None
    return figures


def served_sources(left_out: list[Pair]) -> dict[str, list[float | None]]:
    return {
        f"{pairs[0][0]['source']} ({len(pairs)})": [
            median_error(pairs, key) for key in FIGURES.values()
        ]
        for pairs in grouped(left_out, lambda pair: pair[0]["source"])
    }
