"""Builds the CUDA backend, checks its numbers and its speed on this machine's GPUs, and prints and
writes one report. It needs no network."""

import argparse
import importlib.util
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from gpu_build import ROOT, build, rehearse_build
from gpu_goals import bandwidth_share, decoding_row, steady_step_s, training_table
from kernel_ceilings import ceiling_table
from tool import CommandError, Tool, run

BUDGET_S = 540
REHEARSAL_BUDGET_S = 1800
FP32_TOLERANCE = 1e-4
BF16_LOSS_TOLERANCE = 2**-7


class SkippedError(Exception):
    """The machine lacks what a check needs."""


@dataclass
class Checks:
    """Each check returns its part of the report, or raises."""

    program: Path
    tests: Path
    folder: Path
    deadline: float
    rehearsal: bool
    weights: Path | None
    runs_all: bool

    def left_s(self, share_s: float) -> float:
        """A share keeps one section from using up the others' time."""
        left_s = self.deadline - time.monotonic()
        return min(share_s, left_s) if self.runs_all else left_s

    def one_gpu(self) -> list[str]:
        first = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
        return ["env", "DOUBLES_GPUS=1" if self.rehearsal else f"CUDA_VISIBLE_DEVICES={first}"]

    def tool(self, *words: object, all_gpus: bool = False) -> Any:
        launcher = [] if all_gpus else self.one_gpu()
        return Tool(self.program, self.folder, launcher)(*words, timeout_s=self.left_s(120))

    def size(self, full: int) -> int:
        return max(1, full // 64) if self.rehearsal else full

    def model(self, family: str, hidden: int, layers: int, vocabulary: int, **further: int) -> Path:
        heads = max(2, self.size(hidden) // 128)
        config = {
            "model_type": family,
            "hidden_size": self.size(hidden),
            "intermediate_size": self.size(hidden) * 7 // 2,
            "num_attention_heads": heads,
            "num_key_value_heads": max(1, heads // 4),
            "head_dim": self.size(hidden) // heads,
            "num_hidden_layers": layers,
            "vocab_size": self.size(vocabulary),
            "max_position_embeddings": 2048,
        }
        folder = Path(tempfile.mkdtemp(dir=self.folder))
        (folder / "config.json").write_text(json.dumps(config | further))
        return folder

    def plan(self, model: Path, seq_len: int, batch: int, all_gpus: bool = False) -> Any:
        workload = ["--cluster", "local", "--seq-len", seq_len, "--global-batch", batch]
        self.tool("plan", model, *workload, "-o", "plan.json", all_gpus=all_gpus)
        return json.loads((self.folder / "plan.json").read_text())["cluster"]

    def machine(self) -> str:
        cluster = self.plan(self.model("llama", 1024, 1, 1024), 16, 840, all_gpus=True)
        device = cluster["device"]
        if device["kind"] != "gpu":
            self.tool("verify", "plan.json", "--backend", "cuda")  # fails, and says why
        return (
            f"{cluster['devices']} x {device['name']}, with {device['memory_bandwidth']} and "
            f"{device['peak']['bf16']} in bf16. Attention is {device.get('attention', 'fused')}."
        )

    def parity_tests(self, wrapper: list[str], cases: str, most_s: float) -> str:
        files = "--source-file=*/parity_test.cpp,*/fused_kernels_test.cpp"
        words = [*self.one_gpu(), *wrapper, self.tests, files]
        cases = "a step repeats*" if self.rehearsal else cases
        lines = run([*words, f"--test-case={cases}"], self.folder, self.left_s(most_s)).splitlines()
        return "\n".join(f"    {line}" for line in lines if "passed" in line or "SUMMARY" in line)

    def catalogue(self) -> str:
        return "Against CPU ranks, with all ranks on one GPU:\n\n" + self.parity_tests([], "*", 180)

    def whole_models(self) -> str:
        rows = ["| GPU against CPU, fp32 | worst of 2 losses |", "|---|---|"]
        for family in ("gpt2", "llama"):
            self.plan(self.model(family, 1024, 2, 8191), self.size(200) + 1, 1)
            on_gpu, on_cpu = [
                self.tool("run", "plan.json", "--steps", 2, "--dtype", "fp32", "--backend", backend)
                for backend in ("cuda", "cpu")
            ]
            rows.append(f"| {family} | {drift(on_gpu, on_cpu, FP32_TOLERANCE):.1e} |")
        return "\n".join(rows)

    def checkpoint(self) -> str:
        if self.weights is None:
            raise SkippedError("no folder of GPT-2 or Llama weights is named with WEIGHTS")
        self.plan(self.weights, self.size(128) + 1, 1)
        words = ["run", "plan.json", "--weights", self.weights, "--steps", 2, "--lr", 1e-5]
        on_cpu = self.tool(*words, "--dtype", "fp32", "--backend", "cpu")
        rows = [f"| {self.weights.name}, against the CPU | worst of 2 losses |", "|---|---|"]
        for dtype, tolerance in (("fp32", FP32_TOLERANCE), ("bf16", 4 * BF16_LOSS_TOLERANCE)):
            on_gpu = self.tool(*words, "--dtype", dtype, "--backend", "cuda")
            rows.append(f"| {dtype} | {drift(on_gpu, on_cpu, tolerance):.1e} |")
        return "\n".join(rows)

    def several_gpus(self) -> str:
        model = self.model("llama", 4096, 2, 32000)
        gpus = self.plan(model, 16, 840, all_gpus=True)["devices"]
        if gpus == 1:
            raise SkippedError("NCCL needs two GPUs")
        workload = ["--cluster", "local", "--seq-len", self.size(2048), "--global-batch", gpus]
        rows = ["| verified over NCCL | predicted | measured |", "|---|---|---|"]
        for pins in ("--tp 1", f"--tp {gpus} --sequence-parallel on"):
            self.tool("plan", model, *workload, *pins.split(), "-o", "plan.json", all_gpus=True)
            for dtype in ("fp32", "bf16"):
                self.tool(
                    "verify", "plan.json", "--backend", "cuda", "--dtype", dtype, all_gpus=True
                )
            self.tool("run", "plan.json", "--steps", 3, "-o", "stats.json", all_gpus=True)
            times = self.tool("compare", "plan.json", "stats.json")
            cells = [f"{1e3 * times[key]:.1f} ms" for key in ("predicted_s", "measured_s")]
            rows.append(f"| {pins} | {' | '.join(cells)} |")
        return "\n".join(rows)

    def kernels(self) -> str:
        # Dropout makes GPT-2's attention tiled, and the graph adds the kernels that neither has.
        graph = self.folder / "graph.json"
        graph.write_text(json.dumps(transposing_graph(self.size(4096))))
        models = [self.model("llama", 4096, 1, 32000), self.model("gpt2", 2048, 1, 50257), graph]
        timings = []
        for model in models:
            device = self.plan(model, self.size(2048), 2)["device"]
            timings += self.tool(
                "run", "plan.json", "--steps", 3 if self.rehearsal else 9, "--dropout"
            )["timings"]
        return ceiling_table(timings, device)

    def decoding(self) -> str:
        rows = ["| verified, batch of 8 | predicted a token | measured |", "|---|---|---|"]
        workload = ["--task", "infer", "--batch", 8, "--input-len", self.size(512)]
        workload += ["--output-len", max(3, self.size(64)), "--cluster", "local"]
        for family in ("llama", "mixtral"):
            self.tool("plan", self.model(family, 2048, 2, 32000), *workload, "-o", "plan.json")
            self.tool("verify", "plan.json", "--backend", "cuda")
            self.tool("run", "plan.json", "-o", "stats.json")
            times = self.tool("compare", "plan.json", "stats.json")["token"]
            cells = [f"{1e3 * times[key]:.2f} ms" for key in ("predicted_s", "measured_s")]
            rows.append(f"| {family} | {' | '.join(cells)} |")
        return "\n".join(rows)

    def bandwidth(self) -> str:
        experts = {"num_experts": 8 if self.rehearsal else 64, "num_experts_per_tok": 4}
        experts |= {"moe_intermediate_size": self.size(1024)}
        llama = self.model("llama", 4096, 1 if self.rehearsal else 6, 32000)
        input_len, output_len = self.size(256), max(3, self.size(64))
        rows = [
            "| decoding | batch | a token | predicted | of the bandwidth | goal |",
            "|---" * 6 + "|",
        ]
        for name, model, batch in (
            ("Llama", llama, 1),
            ("experts", self.model("qwen3_moe", 2048, 2, 32000, **experts), self.size(512)),
        ):
            workload = ["--task", "infer", "--batch", batch, "--input-len", input_len]
            workload += ["--output-len", output_len, "--cluster", "local"]
            predicted = self.tool("plan", model, *workload, "-o", "plan.json")["prediction"]
            stats = self.tool("run", "plan.json", "--profile", "off")
            device = json.loads((self.folder / "plan.json").read_text())["cluster"]["device"]
            config = json.loads((model / "config.json").read_text())
            cached = batch * (input_len + output_len // 2)
            share = bandwidth_share(config, cached, stats["token_s"], device)
            rows.append(decoding_row(name, batch, stats["token_s"], predicted["token_s"], share))
        return "\n".join(rows)

    def pytorch(self) -> str:
        if not all(importlib.util.find_spec(name) for name in ("torch", "transformers")):
            raise SkippedError(f"{sys.executable} lacks PyTorch or transformers")
        model, seq_len, batch = self.model("llama", 2048, 4, 32000), self.size(2048), 2
        training = ["--steps", 3 if self.rehearsal else 10, "--lr", 1e-5]
        script = Path(__file__).with_name("pytorch_step.py")
        words = [*self.one_gpu(), sys.executable, script, model]
        words += ["--seq-len", seq_len, "--global-batch", batch, *training]
        words += ["--device", "cpu" if self.rehearsal else "cuda"]

        def in_pytorch(*further: str) -> Any:
            said = run([*words, *further], self.folder, self.left_s(150))
            return json.loads(said.splitlines()[-1])

        eager = in_pytorch()
        self.plan(model, seq_len, batch)
        inputs = ["--weights", model, "--tokens", model / "tokens.json"]
        ours = self.tool("run", "plan.json", *inputs, *training, "--profile", "off")
        text = f"The losses agree to {drift(ours, eager, BF16_LOSS_TOLERANCE):.1e}."
        compiled_s = None
        try:
            # The rehearsal only traces the model, as generating its code for CPUs takes minutes.
            compiled = in_pytorch("--compile", "eager" if self.rehearsal else "inductor")
            compiled_s = steady_step_s(compiled)
        except subprocess.TimeoutExpired:
            text += " torch.compile ran out of time: `SECTIONS=pytorch` gives it all the time."
        except CommandError as error:
            text += f" torch.compile failed: {str(error).strip().splitlines()[-1]}"
        table = training_table(steady_step_s(ours), steady_step_s(eager), compiled_s)
        title = f"A Llama's training step in bf16, against PyTorch {eager['version']}:"
        return f"{title}\n\n{table}\n\n{text}"

    def sanitizer(self, tool: str, cases: str) -> str:
        if self.rehearsal or shutil.which("compute-sanitizer") is None:
            raise SkippedError("there is no compute-sanitizer for this device")
        # Polling a stream returns "not ready", which would count as a failed call.
        wrapper = ["compute-sanitizer", f"--tool={tool}", "--error-exitcode=1"]
        wrapper += ["--report-api-errors=no", "--kernel-name", "kns=tp_plan"]
        try:
            return self.parity_tests(wrapper, cases, 60)
        except CommandError as error:
            if "Device not supported" in str(error):
                raise SkippedError("compute-sanitizer does not support this device") from error
            raise

    def memcheck(self) -> str:
        return self.sanitizer("memcheck", "each operator alone*,a step repeats*")

    def racecheck(self) -> str:
        return self.sanitizer("racecheck", "rows that are longer*")


# In the order in which they run. The first two are what all others need.
SECTIONS: dict[str, tuple[str, Callable[[Checks], str] | None]] = {
    "build": ("Build", None),
    "machine": ("Machine", Checks.machine),
    "catalogue": ("Operator catalogue", Checks.catalogue),
    "models": ("Whole models", Checks.whole_models),
    "checkpoint": ("Checkpoint", Checks.checkpoint),
    "kernels": ("Kernels", Checks.kernels),
    "decoding": ("Decoding", Checks.decoding),
    "bandwidth": ("Decoding against the bandwidth", Checks.bandwidth),
    "pytorch": ("PyTorch", Checks.pytorch),
    "nccl": ("Several GPUs", Checks.several_gpus),
    "memcheck": ("compute-sanitizer's memcheck", Checks.memcheck),
    "racecheck": ("compute-sanitizer's racecheck", Checks.racecheck),
}


def transposing_graph(width: int) -> dict[str, Any]:
    return {
        "dims": {"in": width, "out": width},
        "inputs": {"x": {"dims": ["seq", "batch", "in"]}},
        "parameters": {"w": {"dims": ["in", "out"]}},
        "ops": [{"name": "y", "op": "matmul", "inputs": ["x", "w"], "equation": "sbi,io->bso"}],
    }


def drift(ours: Any, theirs: Any, tolerance: float) -> float:
    worst: float = max(
        abs(a / b - 1) for a, b in zip(ours["losses"], theirs["losses"], strict=True)
    )
    if not worst <= tolerance:
        raise CommandError(f"losses {ours['losses']} differ from {theirs['losses']}")
    return worst


def section(name: str, check: Callable[[], str], deadline: float) -> tuple[str, str]:
    """The verdict, and the text for the report."""
    start = time.monotonic()
    late = "not run", f"It ran out of time. `make gpu-check SECTIONS={name}` gives it all the time."
    try:
        verdict, text = ("passed", check()) if start < deadline else late
    except SkippedError as reason:
        verdict, text = "not run", f"Left out, as {reason}."
    except subprocess.TimeoutExpired:
        verdict, text = late
    except (CommandError, OSError) as error:
        verdict, text = "FAILED", f"```\n{error}\n```"
    took_s = time.monotonic() - start
    return verdict, f"## {SECTIONS[name][0]}: {verdict} ({took_s:.0f} s)\n\n{text}\n"


def save(path: Path, sections: list[str]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(path.name + ".part")
    draft.write_text("\n".join(sections))
    draft.replace(path)


def section_names(text: str) -> list[str]:
    names = text.replace(",", " ").split()
    if unknown := [name for name in names if name not in SECTIONS]:
        raise argparse.ArgumentTypeError(f"'{unknown[0]}' is none of {', '.join(SECTIONS)}")
    return names


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bundle", type=Path, help="from `make bundle`")
    parser.add_argument("--report", type=Path, default=ROOT / "build/gpu-check.md")
    parser.add_argument("--sections", type=section_names, help=f"some of {','.join(SECTIONS)}")
    parser.add_argument("--seconds", type=float, help=f"for all sections together ({BUDGET_S})")
    parser.add_argument("--weights", type=Path, help="a Hugging Face folder of GPT-2 or a Llama")
    parser.add_argument(
        "--rehearse", type=Path, metavar="FOLDER", help="on the doubles there, small"
    )
    return parser.parse_args()


def main() -> None:
    options = parse_options()
    rehearsal = options.rehearse is not None
    usual_s = REHEARSAL_BUDGET_S if rehearsal else BUDGET_S
    deadline = time.monotonic() + (usual_s if options.seconds is None else options.seconds)
    built = (options.rehearse or ROOT / "build/gpu-check").resolve()
    program, tests = ("-on-doubles", "-cuda-tests") if rehearsal else ("", "-gpu-tests")
    # A build that is up to date takes a moment, and the doubles come built.
    wanted = set(options.sections or SECTIONS) | (set() if rehearsal else {"build"})
    wanted |= {"machine"} if wanted != {"build"} else set()
    report = ["# tp-plan on " + ("the doubles: no time here is real\n" if rehearsal else "GPUs\n")]
    print(report[0], flush=True)
    failed = False
    with tempfile.TemporaryDirectory() as folder:
        checks = Checks(
            built / f"tp-plan{program}",
            built / f"tp-plan{tests}",
            Path(folder),
            deadline,
            rehearsal,
            options.weights and options.weights.resolve(),
            runs_all=not options.sections and not rehearsal,
        )
        builder = (
            partial(rehearse_build, Path(folder) / "checkout", deadline)
            if rehearsal
            else partial(build, ROOT, built, options.bundle, deadline)
        )
        for name in (name for name in SECTIONS if name in wanted):
            check = SECTIONS[name][1]
            verdict, text = section(name, partial(check, checks) if check else builder, deadline)
            report.append(text)
            print(text, flush=True)
            save(options.report, report)  # at once, as a borrowed machine may be taken away
            has_no_basis = name in ("build", "machine") and verdict != "passed"
            failed |= verdict == "FAILED" or has_no_basis
            if has_no_basis:
                break
    print(f"Wrote {options.report}")
    sys.exit(int(failed))


if __name__ == "__main__":
    main()
