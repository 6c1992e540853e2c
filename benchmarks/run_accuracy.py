"""Scores predictions of measured runs whose source the fit has not seen, through the product's own
`calibrate` and `compare`."""

import argparse
import json
import statistics
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from serving_accuracy import (
    FIGURES,
    deployment_of,
    grouped,
    is_served,
    served_sources,
    served_summary,
)
from tool import Pair, Run, Tool

BySource = dict[str, list[float]]
LEAST_RUNS = 5  # of a source or a sweep that counts toward a mean
OWN_RUNS = 3
TIMES = ("step_time_s", "total_s", "first_token_s")


def write(path: Path, runs: Iterable[Run]) -> Path:
    path.write_text("".join(json.dumps(run) + "\n" for run in runs))
    return path


def predicted(tool: Tool, runs: list[Run], *flags: object) -> list[Pair]:
    predictions = tool("compare", write(tool.folder / "scored.jsonl", runs), *flags)["runs"]
    return list(zip(runs, predictions, strict=True))


def job_of(run: Run) -> str:
    if run["workload"].get("task") == "infer":
        return "inference"
    return "fine-tuning" if run["software"]["target"] == "transformers" else "pre-training"


def has_experts(run: Run) -> bool:
    return "experts" in json.dumps(run["model"])


def time_errors(pair: Pair) -> list[float]:
    measured, prediction = pair[0]["measured"], pair[1]
    return [abs(prediction[key] / measured[key] - 1) for key in TIMES if key in measured]


def in_range(pair: Pair) -> list[float]:
    low, high = pair[1]["time_range_s"]
    seconds = pair[0]["measured"].get("step_time_s")
    return [] if seconds is None else [float(low <= seconds <= high)]


def memory_errors(*counters: str) -> Callable[[Pair], list[float]]:
    def errors(pair: Pair) -> list[float]:
        memory = pair[0]["measured"].get("memory", {})
        if memory.get("counter") not in counters:
            return []
        stages = [stage[memory["counter"] + "_bytes"] / 2**30 for stage in pair[1]["stages"]]
        gib = {"first": stages[0], "last": stages[-1], "max": max(stages)}[memory["stage"]]
        return [abs(gib / memory["gib"] - 1)]

    return errors


def by_source(pairs: Iterable[Pair], figures: Callable[[Pair], list[float]]) -> BySource:
    found: BySource = defaultdict(list)
    for pair in pairs:
        found[pair[0]["source"]] += figures(pair)
    return found


def mean_of(pairs: Iterable[Pair], figures: Callable[[Pair], list[float]]) -> float | None:
    """The mean over sources, so that one with many runs counts no more than the others."""
    each = [statistics.mean(e) for e in by_source(pairs, figures).values() if len(e) >= LEAST_RUNS]
    return statistics.mean(each) if each else None


def wrong_share(pairs: list[Pair], status: str) -> float | None:
    wrong = [p["fits"] != (status == "ok") for r, p in pairs if r["measured"]["status"] == status]
    return statistics.mean(wrong) if wrong else None


def picks(pairs: list[Pair]) -> dict[str, float | None]:
    """For each sweep, how much slower than its best run the run predicted to be fastest was. None
    stands for a pick that ran out of memory."""
    sweeps: dict[str, list[Pair]] = defaultdict(list)
    for run, prediction in pairs:
        measured = run["measured"]
        if "sweep" in run and (measured["status"] == "oom" or "step_time_s" in measured):
            sweeps[run["sweep"]].append((run, prediction))
    slowdowns: dict[str, float | None] = {}
    for name, members in sweeps.items():
        times = [
            r["measured"]["step_time_s"] for r, _ in members if r["measured"]["status"] == "ok"
        ]
        if len(times) < LEAST_RUNS:
            continue
        run, prediction = min(
            members, key=lambda pair: (not pair[1]["fits"], pair[1]["step_time_s"])
        )
        has_run = prediction["fits"] and run["measured"]["status"] == "ok"
        slowdowns[name] = run["measured"]["step_time_s"] / min(times) - 1 if has_run else None
    return slowdowns


def after_three(tool: Tool, runs: list[Run]) -> list[Pair]:
    """The other runs, once three that are evenly spaced have calibrated the cluster."""
    chosen = [runs[(2 * i + 1) * len(runs) // (2 * OWN_RUNS)] for i in range(OWN_RUNS)]
    cluster = runs[0]["cluster"]["gpu"] + ":8"
    tool("calibrate", cluster, write(tool.folder / "own.jsonl", chosen), "-o", "own.json")
    return predicted(tool, [run for run in runs if run not in chosen], "--cluster", "own.json")


def after_own_runs(tool: Tool, runs: list[Run]) -> list[Pair]:
    """Under a load, that is done for each deployment, and otherwise for the commonest GPU."""
    if is_served(runs[0]):
        deployments = [each for each in grouped(runs, deployment_of) if len(each) > OWN_RUNS]
        return [pair for each in deployments for pair in after_three(tool, each)]
    timed = [run for run in runs if any(key in run["measured"] for key in TIMES)]
    gpu = statistics.mode(run["cluster"]["gpu"] for run in timed)
    timed = [run for run in timed if run["cluster"]["gpu"] == gpu]
    return after_three(tool, timed) if len(timed) >= OWN_RUNS + LEAST_RUNS else []


def fits_without(tool: Tool, runs: list[Run], refitted: list[str]) -> dict[str, Any]:
    """The fit without each source. Those in `refitted` are fitted again from the start."""

    def fit(kept: Iterable[Run]) -> Any:
        return tool(
            "calibrate", "presets", write(tool.folder / "kept.jsonl", kept), "-o", "fit.json"
        )

    if not refitted:
        return dict(fit(runs)["without_source"])
    fits = {}
    for source in refitted:
        fit(run for run in runs if run["source"] != source)
        fits[source] = json.loads((tool.folder / "fit.json").read_text())
    return fits


def summary(left_out: list[Pair], calibrated: list[Pair]) -> dict[str, Any]:
    def of_job(pairs: list[Pair], job: str) -> list[Pair]:
        return [pair for pair in pairs if job_of(pair[0]) == job]

    training = of_job(left_out, "pre-training") + of_job(left_out, "fine-tuning")
    experts = [pair for pair in training if has_experts(pair[0])]
    dense = [pair for pair in training if not has_experts(pair[0])]
    slowdowns = picks(training)
    ran = [slowdown for slowdown in slowdowns.values() if slowdown is not None]
    figures: dict[str, Any] = {}
    for job in ("pre-training", "fine-tuning", "inference"):
        figures[f"time, {job}"] = mean_of(of_job(left_out, job), time_errors)
        figures[f"time after three runs, {job}"] = mean_of(of_job(calibrated, job), time_errors)
    return figures | {
        "time, experts": mean_of(experts, time_errors),
        "in range, dense": mean_of(dense, in_range),
        "in range, experts": mean_of(experts, in_range),
        "in range after three runs": mean_of(calibrated, in_range),
        "allocated memory": mean_of(training, memory_errors("allocated")),
        "reserved memory": mean_of(training, memory_errors("reserved", "device")),
        "missed out of memory": wrong_share(training, "oom"),
        "false out of memory": wrong_share(training, "ok"),
        "picks, slowdown": statistics.mean(ran) if ran else None,
        "picks, out of memory": 1 - len(ran) / len(slowdowns) if slowdowns else None,
    }


def score(tool: Tool, runs: list[Run], fits: dict[str, Any]) -> dict[str, Any]:
    unseen = Tool(tool.binary, tool.folder, ["env", f"TP_PLAN_FITS={tool.folder}"])
    left_out: list[Pair] = []
    calibrated: list[Pair] = []
    for source, fit in fits.items():
        (tool.folder / "run_fit.json").write_text(json.dumps(fit))
        own = [run for run in runs if run["source"] == source]
        left_out += predicted(unseen, own)
        calibrated += after_own_runs(unseen, own)
    count = sum("fits" in prediction for _, prediction in left_out)
    served, served_after = ([p for p in all_ if is_served(p[0])] for all_ in (left_out, calibrated))
    left_out, calibrated = (
        [p for p in all_ if not is_served(p[0])] for all_ in (left_out, calibrated)
    )
    after = by_source(calibrated, time_errors)
    return {
        "predicted": count,
        "summary": summary(left_out, calibrated) | served_summary(served, served_after),
        "served": served_sources(served),
        "sources": {
            source: [statistics.mean(e) if e else None for e in (errors, after[source])]
            for source, errors in by_source(left_out, time_errors).items()
        },
        "picks": picks(left_out),
    }


def show(result: dict[str, Any]) -> None:
    def row(name: str, *shares: float | None) -> None:
        print(f"{name:50}" + "".join(f"{'-' if s is None else f'{s:.1%}':>18}" for s in shares))

    print(f"{result['predicted']} runs{'':41}{'source left out':>18}{'after three runs':>18}")
    for source, errors in result["sources"].items():
        row(source, *errors)
    print(f"\n{'under a load, median':50}" + "".join(f"{name:>18}" for name in FIGURES))
    for source, errors in result["served"].items():
        row(source, *errors)
    for part in ("picks", "summary"):
        print(f"\n{part}")
        for name, share in result[part].items():
            row(name, share)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program", type=Path)
    parser.add_argument("files", type=Path, nargs="+", help="of runs, with a `source` in each")
    parser.add_argument(
        "--refit",
        metavar="SOURCE",
        action="append",
        default=[],
        help="score only this source, after a whole fit without it in place of the linearised one",
    )
    parser.add_argument(
        "--together",
        metavar="PREFIX",
        action="append",
        default=[],
        help="take the sources whose names begin so for one, as they have one publisher",
    )
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    runs = [json.loads(line) for file in options.files for line in file.read_text().splitlines()]
    for run in runs:
        run["source"] = next(filter(run["source"].startswith, options.together), run["source"])
    with tempfile.TemporaryDirectory() as folder:
        tool = Tool(options.program.resolve(), Path(folder))
        result = score(tool, runs, fits_without(tool, runs, options.refit))
    if options.json:
        print(json.dumps(result))
    else:
        show(result)


if __name__ == "__main__":
    main()
