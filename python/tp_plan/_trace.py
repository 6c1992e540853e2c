"""`trace`, and what it returns."""

from __future__ import annotations

import logging
import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from tp_plan import _core
from tp_plan._files import replacing
from tp_plan._result import Result
from tp_plan._sources import source

if TYPE_CHECKING:
    import torch
    from torch import nn

    from tp_plan._tracing.tracer import Traced

_log = logging.getLogger("tp_plan")


def _save(tensors: dict[str, torch.Tensor], path: str | os.PathLike[str]) -> None:
    from safetensors.torch import save_file

    with replacing(path) as draft:
        save_file(tensors, draft)


class Trace(Result):
    """What `inspect` says of a traced module. It serves as a model, and `save` writes its graph."""

    def __init__(self, module: nn.Module, traced: Traced) -> None:
        super().__init__("inspect", _core.inspect(source(traced.graph, "model")))
        self.notes = list(self["notes"])
        self._module, self._traced = module, traced

    def save_weights(self, path: str | os.PathLike[str]) -> None:
        """Writes the module's parameters, as safetensors for `run`'s `weights`."""
        named = dict(self._module.named_parameters())
        if any(each.is_meta for each in named.values()):
            raise _core.InputError("the module has no weights\n  trace it off the meta device")
        _save({name: each.detach().cpu().contiguous() for name, each in named.items()}, path)

    def save_inputs(self, path: str | os.PathLike[str], /, *args: Any, **kwargs: Any) -> None:
        """Writes what the graph reads for these arguments of the module, for `run`'s `inputs`."""
        _save(self._traced.input_tensors(args, kwargs), path)

    def read_output(self, dump: str | os.PathLike[str]) -> torch.Tensor:
        """What the loss read in the run that wrote this `dump`, in the module's own shape."""
        from safetensors import safe_open

        with safe_open(dump, "pt") as file:
            name = "logits" if self._traced.loss.kind == "cross_entropy" else "output"
            return self._traced.output_from(file.get_tensor(name))


def trace(module: nn.Module, args: Any = (), kwargs: Mapping[str, Any] | None = None) -> Trace:
    """Turns a module into a model for `plan`, from example inputs with the batch first.

    The module and the inputs may be on the meta device, as only their shapes are read.
    """
    from torch import nn

    from tp_plan._tracing.tracer import trace_module

    if not isinstance(module, nn.Module):
        raise TypeError(f"module cannot be a {type(module).__name__}; pass a torch.nn.Module")
    if next(module.parameters(), None) is None:
        raise _core.InputError("the module has no parameters\n  there is nothing to split")
    positional = tuple(args) if isinstance(args, tuple | list) else (args,)
    result = Trace(module, trace_module(module, positional, kwargs or {}))
    for note in result.notes:
        _log.warning(note)
    return result
