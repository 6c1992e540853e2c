import json
import math
import os
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import pytest
from isolation import Isolation
from mock_server import Asked, mock_server, save_tokenizer

SAMPLES = Path(__file__).parents[3] / "shared/samples/configs-2026"
# Keys that vLLM needs stated, though transformers has defaults for them.
CONFIGS = json.loads((Path(__file__).parent / "configs.json").read_text())
# Presets leave these out, and their checkpoints do not have the names that transformers would give.
ARCHITECTURES = {
    "gemma4": "Gemma4ForConditionalGeneration",
    "kimi_k2": "DeepseekV3ForCausalLM",
    "minimax_m3_vl": "MiniMaxM3SparseForConditionalGeneration",
    "mistral3": "Mistral3ForConditionalGeneration",
    "qwen3_5": "Qwen3_5ForConditionalGeneration",
    "qwen3_5_moe": "Qwen3_5MoeForConditionalGeneration",
    "step3p5": "Step3p5ForCausalLM",
}
PROGRAMS = ("vllm", "vllm-router", "sglang", "python3", "trtllm-serve", "nginx", "mpirun", "srun")
# It stands in for those, and keeps the configs that they are given.
RECORDER = """import json, os, pathlib, sys
own = pathlib.Path(sys.argv[0])
configs = [open(word).read() for word in sys.argv if word.endswith(".yaml")]
record = [own.name, sys.argv[1:], dict(os.environ), "".join(configs)]
(own.parent / f"{os.getpid()}.json").write_text(json.dumps(record))
"""


class Started(NamedTuple):
    program: str
    words: list[str]
    environment: dict[str, str]
    config: str

    def value(self, flag: str) -> str | None:
        return self.words[self.words.index(flag) + 1] if flag in self.words else None


def command(*words):
    done = subprocess.run([os.environ["TP_PLAN"], *words, "--json"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr + done.stdout
    return json.loads(done.stdout)


def as_in_checkpoint(keys):
    """Presets are shorter than a checkpoint's config in ways that its readers do not all allow."""
    floats = {
        key: float(keys[key]) for key in ("factor", "final_logit_softcapping") if keys.get(key)
    }
    scheme = {"activation_scheme": "dynamic"} if keys.get("quant_method") == "fp8" else {}
    return scheme | keys | floats


def model_of(word, folder):
    """`type:NAME` is that family with its default sizes, and `sample:NAME` a real config."""
    kind, _, name = word.partition(":")
    if kind == "type":
        (folder / "model.json").write_text(json.dumps({"model_type": name} | CONFIGS.get(name, {})))
        return str(folder / "model.json")
    if kind == "sample" and not SAMPLES.is_dir():
        pytest.skip("the samples are absent")
    return str(SAMPLES / f"{name}.json") if kind == "sample" else word


class Exported:
    def __init__(self, folder, target, flags, file):
        model, *words = flags.split()
        model = model_of(model, folder)
        self.path = folder / file
        plan = str(folder / "plan.json")
        self.request = ["plan", model, *words, "--target", target]
        planned = command(*self.request, "-o", plan)
        self.layout, self.workload = planned["layout"], planned["workload"]
        self.planned, self.prediction = planned, planned["prediction"]
        self.stages = self.prediction.get("stages")
        self.settings = planned.get("settings", {})
        self.step_time_s = self.prediction.get("step_time_s")
        self.launch = command("export", plan, "-o", str(self.path))
        mtp = words[words.index("--mtp") :][:2] if "--mtp" in words else []
        self.inspected = command("inspect", model, *mtp)
        self.parameters = self.inspected["parameters"]
        self.config = json.loads((folder / "plan.json").read_text())["model"]["config"]
        self.devices = self.prediction.get("devices") or math.prod(
            self.layout[degree] for degree in ("dp", "tp", "pp", "cp")
        )

    def refuses(self, flags, reason):
        """Whether `plan` refuses the same job with these further flags, for this reason."""
        words = [os.environ["TP_PLAN"], *self.request, *flags.split()]
        return reason in subprocess.run(words, capture_output=True, text=True).stderr

    def compare(self, log: str | None = None) -> dict[str, Any]:
        """Runs the command that the export has printed, on this log if the launch wrote none."""
        _, name, plan, file = shlex.split(self.launch["compare"])
        if log is not None:
            (self.path.parent / file).write_text(log)
        return command(name, plan, str(self.path.parent / file))

    def save_config(self):
        """Returns a folder with the config.json that the model's own would have."""
        from transformers.models.auto.modeling_auto import (
            MODEL_FOR_CAUSAL_LM_MAPPING_NAMES as names,
        )

        config = json.loads(json.dumps(self.config), object_hook=as_in_checkpoint)
        if "architectures" not in config:
            kind = config["model_type"]
            config["architectures"] = [ARCHITECTURES.get(kind) or names[kind]]
        (self.path.parent / "config.json").write_text(json.dumps(config))
        return str(self.path.parent)

    def run_script(self, program, **variables):
        """The arguments and the environment with which bash starts the script's program."""
        double = self.path.parent / program
        double.write_text(
            "#!/usr/bin/env python3\nimport json, os, sys\n"
            "print(json.dumps([sys.argv[1:], dict(os.environ)]))\n"
        )
        double.chmod(0o755)
        variables["PATH"] = f"{double.parent}:{os.environ['PATH']}"
        shown = subprocess.check_output(self.launch["command"], shell=True, env=variables)
        return json.loads(shown)

    def started(self, *words: str, **variables: str) -> list[Started]:
        """What the script of a deployment starts on one node, in the order of their ports."""
        folder = Path(tempfile.mkdtemp(dir=self.path.parent))
        for program in PROGRAMS:
            (folder / program).write_text(f"#!{sys.executable}\n{RECORDER}")
            (folder / program).chmod(0o755)
        variables["PATH"] = f"{folder}:{os.environ['PATH']}"
        subprocess.run(["bash", self.path, *words], env=variables, check=True)
        records = [Started(*json.loads(path.read_text())) for path in folder.glob("*.json")]
        return sorted(records, key=lambda each: each.value("--port") or "")

    def benchmark(self) -> list[Asked]:
        """Runs the script's benchmark, with this environment's client, against a mock server."""
        folder = self.path.parent
        save_tokenizer(Path(self.save_config()))
        with mock_server() as (port, asked):
            variables = {
                "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
                "MODEL": str(folder),
                "PORT": str(port),
                "HF_HUB_OFFLINE": "1",
            }
            command = self.launch["benchmark"]["command"]
            subprocess.run(command, shell=True, cwd=folder, env=os.environ | variables, check=True)
        return asked

    def batches(self) -> dict[str, Any]:
        folder = self.path.parent
        command("simulate", str(folder / "plan.json"), "--batches", str(folder / "batches.json"))
        return dict(json.loads((folder / "batches.json").read_text()))


@pytest.fixture
def export(tmp_path):
    return lambda target, flags, file: Exported(tmp_path, target, flags, file)


@pytest.fixture(scope="module")
def isolated():
    isolation = Isolation()
    yield isolation.run
    isolation.close()
