"""`parallelize`: reads a plan or its export, and applies it."""

from __future__ import annotations

import json
import logging
import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, TypeVar

from tp_plan import _core
from tp_plan._core import InputError
from tp_plan._dtensor import apply_styles
from tp_plan._result import Result, file_of
from tp_plan._sources import Source, source

if TYPE_CHECKING:
    from torch import nn
    from torch.distributed.device_mesh import DeviceMesh

Module = TypeVar("Module", bound="nn.Module")

_log = logging.getLogger("tp_plan")
_NEWEST_VERSION = 1
_TITLES = {"dtensor": "the DTensor plan", "pytorch": "the PyTorch plan"}
_KEYS: dict[str, dict[str, type]] = {
    "dtensor": {"model_type": str, "tp": int, "modules": dict},
    "pytorch": {
        **dict.fromkeys(("parameter_count", "dp", "tp", "zero", "zero_group"), int),
        **{"module": str, "dtype": str, "layers": list, "parameters": dict},
    },
}
_EXPORT_AGAIN = "write it again with `tp-plan export`"


def _contents(plan: Source) -> Any:
    if isinstance(plan, Mapping) and not isinstance(plan, Result):
        return plan
    try:
        if isinstance(plan, Result):
            return json.loads(file_of(plan))
        with open(plan, "rb") as file:
            return json.load(file)
    except (OSError, ValueError) as error:
        name = "the result" if isinstance(plan, Result) else os.fspath(plan)
        raise InputError(f"{name}: cannot be read: {error}\n  {_EXPORT_AGAIN}") from None


def _exported(plan: Source) -> Mapping[str, Any]:
    document = _contents(plan)
    known = document if isinstance(document, Mapping) else {}
    if known.get("format") not in list(_KEYS):
        is_traced = isinstance(known.get("model"), Mapping) and "module" in known["model"]
        words = [("to", "pytorch" if is_traced else "dtensor")]
        launch = Result("export", _core.export(source(plan, "plan"), words, _log.info))
        if not launch.ok:
            raise InputError(launch.text)
        for note in launch.notes[:-1]:  # the last one says how to launch what is running by now
            _log.warning(note)
        document = launch["config"]
    title = _TITLES[document["format"]]
    for key, kind in {"format_version": int, **_KEYS[document["format"]]}.items():
        if not isinstance(document.get(key), kind):
            problem = "has the wrong type" if key in document else "is missing"
            raise InputError(f"{title}: {key}: {problem}\n  {_EXPORT_AGAIN}")
    if document["format_version"] > _NEWEST_VERSION:
        raise InputError(f"{title}: format_version: is from a later release\n  upgrade tp-plan")
    return dict(document)


def parallelize(model: Module, plan: Source, mesh: DeviceMesh | None = None) -> Module:
    """Splits a module in place, as a plan or its export says. Every process calls it.

    A plan of a traced module is applied whole, and `mesh` is then one of dp by tp. Of a plan from a
    config only tp is applied, and `mesh` is that one axis. By default tp's ranks are consecutive.
    """
    document = _exported(plan)
    if document["format"] == "dtensor":
        apply_styles(model, document, mesh)
    else:
        from tp_plan._splitting.apply import apply_plan

        apply_plan(model, document, mesh)
    return model
