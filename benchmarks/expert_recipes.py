"""Sets the free search's plan beside the published recipe, for each job on a model with experts."""

import argparse
import json
import tempfile
from pathlib import Path
from typing import Any

from run_accuracy import has_experts, job_of, predicted
from tool import Run, Tool

DEGREES = ("tp", "pp", "virtual_stages", "cp", "ep", "expert_tp", "micro_batch", "zero")
PARTS = ("compute_s", "exposed_communication_s", "bubble_s")


def recipes(runs: list[Run]) -> list[Run]:
    """The fastest run of each job. Its other runs are older recipes, or baselines."""
    jobs: dict[str, list[Run]] = {}
    for run in runs:
        if has_experts(run) and job_of(run) == "pre-training":
            job = json.dumps([run[key] for key in ("source", "model", "cluster", "workload")])
            jobs.setdefault(job, []).append(run)
    return [min(job, key=lambda run: run["measured"]["step_time_s"]) for job in jobs.values()]


def searched(tool: Tool, run: Run) -> dict[str, Any]:
    """The best plan for the run's job, software and cluster. A run is taken to recompute its
    experts only as a last resort, so that choice is tried apart."""
    software = run["software"] | {"recompute_experts": True}
    redoing = run | {"layout": {"recompute": "selective"}, "software": software}
    plans = [plan for _, plan in predicted(tool, [run | {"layout": {}}, redoing]) if plan["fits"]]
    return min(plans, key=lambda plan: plan["step_time_s"])


def layout_text(layout: dict[str, Any]) -> str:
    words = [f"{key}={layout[key]}" for key in DEGREES if layout[key] != 1]
    return " ".join(words + ([] if layout["recompute"] == "none" else [layout["recompute"]]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program", type=Path)
    parser.add_argument("files", type=Path, nargs="+", help="of measured runs")
    options = parser.parse_args()
    runs = [json.loads(line) for file in options.files for line in file.read_text().splitlines()]
    with tempfile.TemporaryDirectory() as folder:
        tool = Tool(options.program.resolve(), Path(folder))
        for run in recipes(runs):
            ((_, recipe),) = predicted(tool, [run])
            free = searched(tool, run)
            print(f"{run['id']}: measured {run['measured']['step_time_s']:.3g} s")
            for name, plan in (("recipe", recipe), ("search", free)):
                gib = max(stage["needed_bytes"] for stage in plan["stages"]) / 2**30
                parts = " + ".join(f"{plan[part]:.2f}" for part in PARTS)
                print(
                    f"  {name}  {plan['step_time_s']:6.2f} s = {parts:22} {gib:4.0f} GiB  "
                    f"{layout_text(plan['layout'])}"
                )
    print("A step is compute + exposed communication + the pipeline's bubble.")


if __name__ == "__main__":
    main()
