import json
import os
import subprocess

import pytest


def command(*words):
    done = subprocess.run([os.environ["TP_PLAN"], *words, "--json"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr + done.stdout
    return json.loads(done.stdout)


class Exported:
    def __init__(self, folder, target, flags, file):
        self.path = folder / file
        plan = str(folder / "plan.json")
        planned = command("plan", *flags.split(), "--target", target, "-o", plan)
        self.layout, self.workload = planned["layout"], planned["workload"]
        self.stages = planned["prediction"]["stages"]
        self.launch = command("export", plan, "-o", str(self.path))
        self.parameters = command("inspect", flags.split()[0])["parameters"]
        self.config = json.loads((folder / "plan.json").read_text())["model"]["config"]
        self.devices = 1
        for degree in ("dp", "tp", "pp", "cp"):
            self.devices *= self.layout[degree]

    def save_config(self):
        """Returns a folder with the config.json that the model's own would have."""
        from transformers.models.auto.modeling_auto import (
            MODEL_FOR_CAUSAL_LM_MAPPING_NAMES as names,
        )

        config = self.config | {"architectures": [names[self.config["model_type"]]]}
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


@pytest.fixture
def export(tmp_path):
    return lambda target, flags, file: Exported(tmp_path, target, flags, file)
