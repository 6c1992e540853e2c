"""The slowest searches in two builds of tp-plan, which take turns: CPU time, memory and plans."""

import argparse
import json
import statistics
import subprocess
import tempfile
from pathlib import Path

from tool import Usage, usage_of

SEARCHES = [
    "deepseek-v3 --cluster h100:8 --fewest-devices",
    "llama-3.1-405b --cluster l40s:240",
    "deepseek-v3 --cluster gb200:72",
    "qwen3-235b-a22b --cluster h100:512+a100:512",
    "deepseek-v3 --cluster h100:2048 --global-batch 15360",
    "llama-3.1-405b --cluster h100:16384 --global-batch 4096",
]


def measure(binary: Path, search: str, plan: Path) -> Usage:
    return usage_of([str(binary), "plan", *search.split(), "-o", str(plan)], plan.parent)


def predicted(binary: Path, plan: Path) -> str:
    """Both plans are priced by one build on its own preset, as a file holds its GPUs' rates."""
    cluster = json.loads(plan.read_text())["cluster"]["name"]
    words = [str(binary), "simulate", str(plan), "--cluster", cluster, "--json"]
    done = subprocess.run(words, capture_output=True, check=False)
    prediction = json.loads(done.stdout)["prediction"]
    return f"{prediction['step_time_s']:.4g} s{'' if prediction['fits'] else ' (does not fit)'}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", type=Path)
    parser.add_argument("other", type=Path)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument(
        "--json", action="store_true", help="skip the searches for other frameworks"
    )
    options = parser.parse_args()
    binaries = [options.binary.resolve(), options.other.resolve()]
    gains = []
    with tempfile.TemporaryDirectory() as folder:
        plans = [Path(folder, name) for name in ("own.json", "other.json")]
        for search in (f"{each} --json" if options.json else each for each in SEARCHES):
            rounds = [
                [measure(each, search, plan) for each, plan in zip(binaries, plans, strict=True)]
                for _ in range(options.repeats)
            ]
            own, other = (statistics.median_low(runs) for runs in zip(*rounds, strict=True))
            gains.append(other.cpu_s / own.cpu_s)
            print(f"{search}: {gains[-1]:.1f} times as fast")
            for usage, plan in zip((own, other), plans, strict=True):
                print(
                    f"  {plan.stem:5} {usage.cpu_s:5.1f} s of CPU, {usage.wall_s:5.1f} s in all,",
                    f"{usage.megabytes:4.0f} MB; a step takes {predicted(binaries[0], plan)}",
                    flush=True,
                )
    print(f"Geometric mean: {statistics.geometric_mean(gains):.2f} times as fast")


if __name__ == "__main__":
    main()
