"""How well a calibrated cluster predicts layouts that calibration never ran, on this machine."""

import argparse
import json
import sys
import tempfile
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from statistics import median

from tool import Tool

GLOBAL_BATCH = 12
WORKLOAD = ["--seq-len", "96", "--global-batch", str(GLOBAL_BATCH)]
# Their sizes differ from those of the models that `calibrate` benchmarks.
MODELS = {
    "llama": {
        "model_type": "llama",
        "hidden_size": 512,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "intermediate_size": 1408,
        "num_hidden_layers": 2,
        "vocab_size": 3000,
    },
    "gpt2": {"model_type": "gpt2", "n_embd": 288, "n_head": 6, "n_layer": 4, "vocab_size": 5003},
}
BASES = ("no calibration", "machine benchmark", "two other layouts")


@dataclass
class Layout:
    plan: Path
    stats: list[Path] = field(default_factory=list)
    measured_s: list[float] = field(default_factory=list)
    predicted_s: dict[str, float] = field(default_factory=dict)

    def error(self, basis: str) -> float:
        return abs(self.predicted_s[basis] / median(self.measured_s) - 1)

    def spread(self) -> float:
        middle = median(self.measured_s)
        return median(abs(seconds / middle - 1) for seconds in self.measured_s)


def plain_layouts(ranks: int) -> list[list[object]]:
    """Each tp, with the smallest and the largest micro-batch, with and without a split sequence."""
    plain = ["--pp", 1, "--cp", 1, "--zero", 0]
    return [
        [*plain, "--tp", tp, "--micro-batch", micro_batch, "--sequence-parallel", sequence_parallel]
        for tp in range(1, ranks + 1)
        if ranks % tp == 0
        for micro_batch in (1, GLOBAL_BATCH * tp // ranks)
        for sequence_parallel in (("off", "on") if tp > 1 else ("off",))
    ]


def staged_layouts(ranks: int) -> list[list[object]]:
    """Pipelines and ZeRO, between the two plain layouts that calibration sees."""
    first, *_, last = plain_layouts(ranks)
    schedules = ("gpipe", "1f1b", "interleaved", "zero-bubble")
    pipelines = [
        ["--pp", 2, "--cp", 1, "--micro-batch", 1, "--schedule", name] for name in schedules
    ]
    zeros = [["--dp", ranks, "--micro-batch", 1, "--zero", zero] for zero in (1, 2, 3)]
    return [first, *(pipelines if ranks % 2 == 0 else []), *zeros, last]


FAMILIES = {"plain": plain_layouts, "staged": staged_layouts}


def plan_layouts(tool: Tool, ranks: int, name: str, family: str) -> list[Layout]:
    model = tool.folder / f"{name}.json"
    model.write_text(json.dumps(MODELS[name]))
    layouts = []
    for index, pins in enumerate(FAMILIES[family](ranks)):
        layouts.append(Layout(tool.folder / f"{name}-{ranks}-{index}.json"))
        tool("plan", model, "--cluster", f"cpu:{ranks}", *WORKLOAD, *pins, "-o", layouts[-1].plan)
    return layouts


def measure(tool: Tool, ranks: int, repeats: int, family: str) -> list[Layout]:
    """Calibration takes turns with the layouts that test it, as a shared machine's speed drifts."""
    cluster = f"cpu:{ranks}"
    models = [plan_layouts(tool, ranks, name, family) for name in MODELS]
    benchmarked = [f"benchmarked-{repeat}.json" for repeat in range(repeats)]
    for repeat in range(repeats):
        print(f"{cluster}: repeat {repeat + 1} of {repeats}", file=sys.stderr)
        tool("calibrate", cluster, "-o", benchmarked[repeat])
        for layout in chain(*models):
            layout.stats.append(layout.plan.with_suffix(f".stats-{repeat}.json"))
            result = tool("run", layout.plan, "--steps", 3, "-o", layout.stats[-1])
            layout.measured_s.append(result["step_time_s"])

    held_out = []
    for first, *others, last in models:
        tool("calibrate", cluster, *first.stats, *last.stats, "-o", "fitted.json")
        for layout in others:
            for basis, files in zip(BASES, ([cluster], benchmarked, ["fitted.json"]), strict=True):
                results = [tool("simulate", layout.plan, "--cluster", file) for file in files]
                layout.predicted_s[basis] = median(
                    result["prediction"]["step_time_s"] for result in results
                )
        held_out += others
    return held_out


def row(title: str, layouts: list[Layout]) -> str:
    columns = [[layout.error(basis) for layout in layouts] for basis in BASES]
    columns.append([layout.spread() for layout in layouts])
    cells = [f"{median(column):.1%} ({max(column):.1%})" for column in columns]
    return f"| {title} | {len(layouts)} | {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", type=Path)
    parser.add_argument("--ranks", type=int, nargs="+", default=[2, 3, 4], choices=[2, 3, 4, 6, 12])
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--layouts", choices=FAMILIES, default="plain")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        tool = Tool(options.binary.resolve(), Path(folder))
        results = {
            ranks: measure(tool, ranks, options.repeats, options.layouts) for ranks in options.ranks
        }
    print("Median (and worst) error of the predicted step time\n")
    print(f"| cluster | layouts | {' | '.join(BASES)} | spread of repeats |")
    print("|---" * (len(BASES) + 3) + "|")
    for ranks, layouts in results.items():
        print(row(f"cpu:{ranks}", layouts))
    print(row("all", [layout for layouts in results.values() for layout in layouts]))


if __name__ == "__main__":
    main()
