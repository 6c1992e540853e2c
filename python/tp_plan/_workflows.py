"""The commands as functions."""

from __future__ import annotations

import logging
from collections.abc import Callable
from typing import TYPE_CHECKING

from tp_plan import _core
from tp_plan._options import (
    CalibrateOptions,
    CompareOptions,
    ExportTarget,
    PlanOptions,
    RunOptions,
    SimulateOptions,
    TuneOptions,
    VerifyOptions,
    flags,
    in_keywords,
)
from tp_plan._result import Result
from tp_plan._sources import Model, Runs, Source, Tokens, optional_source, source

if TYPE_CHECKING:
    from typing_extensions import Unpack

_log = logging.getLogger("tp_plan")


def _call(workflow: Callable[..., _core.Result], *arguments: object) -> Result:
    try:
        result = Result(workflow.__name__, workflow(*arguments))
    except _core.InputError as error:
        raise in_keywords(error) from None
    except UnicodeDecodeError as error:  # the message quotes a file that is no text
        raise _core.InputError(error.object.decode(errors="replace")) from None
    for note in result.notes:
        _log.warning(note)
    return result


def presets() -> Result:
    """Lists the models and the devices that have a name."""
    return _call(_core.presets)


def inspect(model: Model) -> Result:
    """Shows a model as it was read: a preset, a config or its folder, or a graph."""
    return _call(_core.inspect, source(model, "model"))


def plan(model: Model, cluster: Source, **options: Unpack[PlanOptions]) -> Result:
    """Searches for the fastest layout that fits. Options of the layout pin that choice.

    >>> plan("llama-3-8b", "h100:8", seq_len=8192, global_batch=64, target="megatron")
    >>> plan("llama-3-8b", "h100:8", task="serve", max_first_token="1s", max_token_time="30ms")
    """
    words = flags("plan", options, PlanOptions)
    return _call(_core.plan, source(model, "model"), source(cluster, "cluster"), words, _log.info)


def simulate(
    plan: Source, *, cluster: Source | None = None, **options: Unpack[SimulateOptions]
) -> Result:
    """Checks a plan, and predicts its time and memory, on another `cluster` if one is given."""
    words = flags("simulate", options, SimulateOptions)
    other = optional_source(cluster, "cluster")
    return _call(_core.simulate, source(plan, "plan"), other, words, _log.info)


def verify(plan: Source, **options: Unpack[VerifyOptions]) -> Result:
    """Compares a plan's outputs and gradients with the unsharded model's."""
    words = flags("verify", options, VerifyOptions)
    return _call(_core.verify, source(plan, "plan"), words, _log.info)


def run(plan: Source, *, tokens: Tokens | None = None, **options: Unpack[RunOptions]) -> Result:
    """Trains or generates with a plan, and measures every step."""
    words = flags("run", options, RunOptions)
    ids = optional_source(tokens, "tokens")
    return _call(_core.run, source(plan, "plan"), ids, words, _log.info)


def compare(
    plan: Source,
    stats: Source | None = None,
    *,
    cluster: Source | None = None,
    **options: Unpack[CompareOptions],
) -> Result:
    """Shows predicted against measured for a plan.

    `stats` is what `run` made of it, or another framework's log, trainer_state.json or profiler
    trace. `step_time` or `out_of_memory` can take its place.
    """
    words = flags("compare", options, CompareOptions)
    measured, other = optional_source(stats, "stats"), optional_source(cluster, "cluster")
    return _call(_core.compare, source(plan, "plan"), measured, other, words)


def compare_runs(runs: Runs, *, cluster: Source | None = None) -> Result:
    """Shows predicted against measured, for runs of any software: a .jsonl file, or its lines.

    A Megatron log stands for one run, and needs `cluster`.
    """
    own = optional_source(cluster, "cluster")
    return _call(_core.compare_runs, source(runs, "runs"), own, _log.info)


def calibrate(
    cluster: Source, *measurements: Source | Runs, **options: Unpack[CalibrateOptions]
) -> Result:
    """Fits a cluster to stats, logs, a topology or measured runs; with none, to this machine.

    With `step_time`, `out_of_memory`, or a trainer's log or trace, `cluster` is the plan that was
    measured. A Megatron log can do without its plan.
    """
    words = flags("calibrate", options, CalibrateOptions)
    files = [source(each, "measurements") for each in measurements]
    return _call(_core.calibrate, source(cluster, "cluster"), files, words, _log.info)


def tune(model: Model, cluster: Source, **options: Unpack[TuneOptions]) -> Result:
    """Plans, runs the best few, calibrates on them, and plans again."""
    words = flags("tune", options, TuneOptions)
    return _call(_core.tune, source(model, "model"), source(cluster, "cluster"), words, _log.info)


def export(plan: Source, to: ExportTarget | None = None) -> Result:
    """Turns a plan into a launch, by default for its own target. `save` writes the file."""
    words = [("to", to)] if to else []
    return _call(_core.export, source(plan, "plan"), words, _log.info)


def report(plan: Source, stats: Source | None = None) -> Result:
    """Makes one HTML page about a plan, which `save` writes."""
    return _call(_core.report, source(plan, "plan"), optional_source(stats, "stats"), _log.info)
