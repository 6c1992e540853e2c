"""Plans, checks and runs the splitting of a model over GPUs.

Each function is the `tp-plan` command of its name, and takes that command's flags as keywords.
"""

import os
import sys

from tp_plan import _core
from tp_plan._core import InputError, RunError
from tp_plan._parallelize import parallelize
from tp_plan._result import Result
from tp_plan._tokenize import tokenize
from tp_plan._trace import Trace, trace
from tp_plan._workflows import (
    calibrate,
    compare,
    compare_runs,
    export,
    inspect,
    plan,
    presets,
    report,
    run,
    simulate,
    tune,
    verify,
)

__version__: str = _core.version
InputError.__module__ = RunError.__module__ = Result.__module__ = Trace.__module__ = __name__
# A config that is no decoder's is traced in a child process, which needs these packages.
os.environ.setdefault("TP_PLAN_PYTHON", sys.executable)

__all__ = [
    "InputError",
    "Result",
    "RunError",
    "Trace",
    "calibrate",
    "compare",
    "compare_runs",
    "export",
    "inspect",
    "parallelize",
    "plan",
    "presets",
    "report",
    "run",
    "simulate",
    "tokenize",
    "trace",
    "tune",
    "verify",
]
