"""What may stand for a file."""

import json
import os
from collections.abc import Mapping, Sequence
from typing import Any, Protocol, TypeAlias, runtime_checkable

from tp_plan import _core
from tp_plan._result import Result, file_of


@runtime_checkable
class Config(Protocol):
    """A config of transformers."""

    def to_json_string(self, use_diff: bool = ...) -> str: ...


Source: TypeAlias = str | os.PathLike[str] | Mapping[str, Any]
Model: TypeAlias = Source | Config
Runs: TypeAlias = str | os.PathLike[str] | Sequence[Mapping[str, Any]]
Tokens: TypeAlias = str | os.PathLike[str] | Sequence[Sequence[int]]


def _plain(value: object) -> object:
    if isinstance(value, Result):
        return json.loads(file_of(value))
    if isinstance(value, Config):
        return json.loads(value.to_json_string(use_diff=False))
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if hasattr(value, "tolist"):  # the arrays and numbers of NumPy and PyTorch
        return value.tolist()
    raise TypeError(f"a {type(value).__name__} has no form in JSON")


def _text(value: object) -> str:
    try:
        return json.dumps(value, default=_plain)
    except ValueError as error:
        raise _core.InputError(f"{error}\n  give plain values only") from None


def _model_name(model: Mapping[str, Any]) -> str:
    path = str(model.get("_name_or_path") or "").rstrip("/")
    return os.path.basename(path) or str(model.get("model_type") or "model")


def source(value: object, what: str) -> _core.Source:
    """`what` names the argument, in messages."""
    if isinstance(value, str | os.PathLike):
        return _core.Source(os.fspath(value))
    if isinstance(value, Result):
        return _core.Source.from_text(file_of(value), what)
    if isinstance(value, Config):
        value = _plain(value)
    if isinstance(value, Mapping):
        return _core.Source.from_text(_text(value), _model_name(value) if what == "model" else what)
    if what == "tokens":
        return _core.Source.from_text(_text(value), what)
    if what in ("runs", "measurements") and isinstance(value, list | tuple):
        if any(isinstance(run, Result) or not isinstance(run, Mapping) for run in value):
            raise TypeError(f"a list in {what} must hold runs as dicts; pass files one by one")
        return _core.Source.from_text("".join(_text(run) + "\n" for run in value), "runs")
    remedy = "pass its .config" if hasattr(value, "config") else "pass a name, a path or a dict"
    if what == "model" and hasattr(value, "forward"):
        remedy += ", or what tp_plan.trace makes of it"
    raise TypeError(f"{what} cannot be a {type(value).__name__}; {remedy}")


def optional_source(value: object, what: str) -> _core.Source | None:
    return None if value is None else source(value, what)
