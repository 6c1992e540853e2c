"""Scores predictions of measured runs that the fit has not seen, through the product's own
`calibrate` and `compare`."""

import argparse
import json
import statistics
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from tool import Tool

Run = dict[str, Any]
Errors = dict[str, list[float]]
Pairs = list[tuple[Run, dict[str, Any]]]  # each run with its prediction
LEAST_RUNS = 5  # of a source that counts toward the mean
OWN_RUNS = 3
SHAPE = [("num_hidden_layers", "n_layer", "n_layers"), ("hidden_size", "n_embd", "d_model")]
TIMES = {"step_time_s", "total_s", "first_token_s"}


def write(path: Path, runs: Iterable[Run]) -> Path:
    path.write_text("".join(json.dumps(run) + "\n" for run in runs))
    return path


def predicted(tool: Tool, runs: list[Run], *flags: object) -> Pairs:
    predictions = tool("compare", write(tool.folder / "scored.jsonl", runs), *flags)["runs"]
    return list(zip(runs, predictions, strict=True))


def time_errors(pairs: Pairs) -> Errors:
    errors: Errors = defaultdict(list)
    for run, prediction in pairs:
        for key in TIMES & set(run["measured"]):
            errors[run["source"]].append(abs(prediction[key] / run["measured"][key] - 1))
    return errors


def model_of(run: Run) -> str:
    """Its depth and width, as sources spell one model's config in different ways."""
    return str([next(run["model"][key] for key in keys if key in run["model"]) for keys in SHAPE])


def refits(
    tool: Tool, runs: list[Run], group_of: Callable[[Run], str], folds: int, only: str | None
) -> Iterator[tuple[Tool, list[Run]]]:
    """For each fold: the program as fitted without it, and its runs."""
    groups = list(dict.fromkeys(map(group_of, runs)))
    fold_of = {group: index % folds for index, group in enumerate(groups)}
    for fold in range(min(folds, len(groups))):
        kept = write(tool.folder / "kept.jsonl", (r for r in runs if fold_of[group_of(r)] != fold))
        tool(
            "calibrate", "presets", kept, *(["--only", only] if only else []), "-o", "run_fit.json"
        )
        refitted = Tool(tool.binary, tool.folder, ["env", f"TP_PLAN_FITS={tool.folder}"])
        yield refitted, [run for run in runs if fold_of[group_of(run)] == fold]


def merged(parts: Iterable[Errors]) -> Errors:
    errors: Errors = defaultdict(list)
    for part in parts:
        for source, found in part.items():
            errors[source] += found
    return errors


def own_runs(tool: Tool, runs: list[Run]) -> tuple[Errors, Errors]:
    """Each source's other runs on its commonest GPU: before and after three of them calibrate."""
    before: Errors = {}
    after: Errors = {}
    for source in dict.fromkeys(run["source"] for run in runs):
        timed = [r for r in runs if r["source"] == source and set(r["measured"]) & TIMES]
        gpu = statistics.mode(run["cluster"]["gpu"] for run in timed)
        timed = [run for run in timed if run["cluster"]["gpu"] == gpu]
        if len(timed) < OWN_RUNS + LEAST_RUNS:
            continue
        chosen = [timed[(2 * i + 1) * len(timed) // (2 * OWN_RUNS)] for i in range(OWN_RUNS)]
        others = [run for run in timed if run not in chosen]
        tool("calibrate", f"{gpu}:8", write(tool.folder / "own.jsonl", chosen), "-o", "own.json")
        before |= time_errors(predicted(tool, others))
        after |= time_errors(predicted(tool, others, "--cluster", "own.json"))
    return before, after


def show(columns: dict[str, Errors]) -> None:
    print(f"{'':30}" + "".join(f"{title:>20}" for title in columns))
    for source in next(iter(columns.values())):
        cells = (statistics.mean(errors[source]) for errors in columns.values())
        print(f"{source:30}" + "".join(f"{cell:20.1%}" for cell in cells))
    means = (
        statistics.mean(statistics.mean(e) for e in errors.values() if len(e) >= LEAST_RUNS)
        for errors in columns.values()
    )
    print(f"{'mean over sources':30}" + "".join(f"{mean:20.1%}" for mean in means))


def show_memory(pairs: Pairs) -> None:
    errors: Errors = defaultdict(list)
    for run, prediction in pairs:
        memory = run["measured"].get("memory", {})
        if memory.get("counter") == "allocated":
            stages = [stage["allocated_bytes"] / 2**30 for stage in prediction["stages"]]
            gib = {"first": stages[0], "last": stages[-1], "max": max(stages)}[memory["stage"]]
            errors[run["source"]].append(abs(gib / memory["gib"] - 1))
    if errors:
        show({"allocated memory": errors})
    for status, title in (("oom", "out of memory, missed"), ("ok", "false alarms")):
        wrong = [
            p["fits"] != (status == "ok") for r, p in pairs if r["measured"]["status"] == status
        ]
        if wrong:
            print(f"{title:30}{statistics.mean(wrong):20.1%} of {len(wrong)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program", type=Path)
    parser.add_argument("runs", type=Path, help="with a `source` in each")
    parser.add_argument("test", choices=["models", "sources", "own"])
    parser.add_argument("--folds", type=int, default=5)
    parser.add_argument("--only", help="fit only this target again, as `calibrate presets` does")
    options = parser.parse_args()
    runs = [json.loads(line) for line in options.runs.read_text().splitlines()]
    with tempfile.TemporaryDirectory() as folder:
        tool = Tool(options.program.resolve(), Path(folder))
        if options.test == "own":
            show(dict(zip(["before", "after"], own_runs(tool, runs), strict=True)))
        elif options.test == "models":
            folds = refits(tool, runs, model_of, options.folds, options.only)
            unseen = [pair for fold in folds for pair in predicted(*fold)]
            show(
                {
                    "fitted to all": time_errors(predicted(tool, runs)),
                    "models left out": time_errors(unseen),
                }
            )
            show_memory(unseen)
        else:
            folds = refits(tool, runs, lambda run: str(run["source"]), options.folds, options.only)
            before, after = zip(*(own_runs(*fold) for fold in folds), strict=True)
            show({"source left out": merged(before), "then 3 of its runs": merged(after)})


if __name__ == "__main__":
    main()
