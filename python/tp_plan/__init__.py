"""Plans, checks and runs the splitting of a model over GPUs.

Each function is the `tp-plan` command of its name, and takes that command's flags as keywords.
"""

from tp_plan import _core
from tp_plan._core import InputError, RunError
from tp_plan._dtensor import parallelize
from tp_plan._result import Result
from tp_plan._tokenize import tokenize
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
InputError.__module__ = RunError.__module__ = Result.__module__ = __name__

__all__ = [
    "InputError",
    "Result",
    "RunError",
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
    "tune",
    "verify",
]
