"""Runs `torch.export` on a module, and gives its calls."""

from __future__ import annotations

import contextlib
import inspect
import io
import logging
import operator
import re
import traceback
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import fx, nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.export.graph_signature import InputKind, OutputKind
from torch.utils import _pytree as pytree

from tp_plan._core import InputError
from tp_plan._tracing.calls import Call, substituted
from tp_plan._tracing.experts import as_one_operator
from tp_plan._tracing.functions import as_unknown_operators

_TORCH = str(Path(torch.__file__).parent)
_OWN = str(Path(__file__).parent)
_SHAPE_READERS = {"type_as": 1, "view_as": 1, "expand_as": 1, "reshape_as": 1}


@dataclass
class Capture:
    batch: int  # stands for the batch size, and divides no other size
    arguments: list[Call]
    outputs: list[Call]


def tensors_of(value: Any) -> list[torch.Tensor]:
    return [leaf for leaf in pytree.tree_leaves(value) if isinstance(leaf, torch.Tensor)]


class _Flattened(nn.Module):
    """Takes and gives only tensors, so that a cache among the results does no harm."""

    def __init__(self, module: nn.Module, arguments: Any) -> None:
        super().__init__()
        self.module = module
        self._leaves, self._structure = pytree.tree_flatten(arguments)

    def forward(self, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        rest = iter(tensors)
        leaves = [next(rest) if isinstance(each, torch.Tensor) else each for each in self._leaves]
        args, kwargs = pytree.tree_unflatten(leaves, self._structure)
        return tensors_of(self.module(*args, **kwargs))


def _odd_batch(tensors: list[torch.Tensor]) -> int:
    sizes = {size for tensor in tensors for size in tensor.shape if size > 0}
    primes = (n for n in range(1009, 10**6) if all(n % k for k in range(2, 1000)))
    return next(prime for prime in primes if all(size % prime for size in sizes))


@contextlib.contextmanager
def _prepared(module: nn.Module) -> Iterator[None]:
    """Layer drop would branch on a random number, and the plan must hold all layers anyway."""
    droppers = [each for each in module.modules() if each.training and hasattr(each, "layerdrop")]
    level = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    for each in droppers:
        each.training = False
    try:
        with (
            as_one_operator(module),
            as_unknown_operators(),
            warnings.catch_warnings(),
            contextlib.redirect_stderr(io.StringIO()),
            torch.enable_grad(),
        ):
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(level)
        for each in droppers:
            each.training = True


def _failure(error: Exception, batch: int) -> InputError:
    frames = traceback.extract_tb(error.__traceback__)
    users = [each for each in frames if not each.filename.startswith((_TORCH, _OWN, "<"))]
    place = "".join(f"\n  at {each.filename}:{each.lineno}: {each.line}" for each in users[-1:])
    cause = f"{type(error).__name__}: {(str(error).strip().splitlines() or [''])[0][:300]}"
    remedy = "check that module(*args) runs, and that torch.export takes the module"
    if "DataDependent" in cause or "data-dependent" in cause:
        cause = "what it does depends on the values in a tensor"
        remedy = "write that branch or loop with torch.where or a mask"
    elif str(batch) in cause:
        remedy = f"it was given a batch of {batch}; each input of samples must have batch first"
    return InputError(f"the module cannot be traced: {cause}{place}\n  {remedy}")


def _writes_into_view(graph: fx.Graph) -> bool:
    """Whether an operator changes a tensor that is read again under another name."""
    for node in graph.nodes:
        schema = getattr(node.target, "_schema", None)
        if schema is None or not schema.is_mutable:
            continue
        changed = node.args[0]
        is_view = getattr(getattr(changed, "target", None), "is_view", True)
        if is_view or any(getattr(user.target, "is_view", False) for user in changed.users):
            return True
    return False


def _line_of(node: fx.Node) -> str:
    frames = re.findall(r'File "(.*)", line (\d+).*\n\s*(.*)', node.meta.get("stack_trace") or "")
    others = [frame for frame in frames if not frame[0].startswith(_OWN)]
    users = [frame for frame in others if not frame[0].startswith(_TORCH)] or others
    return "{}:{}: {}".format(*users[-1]) if users else ""


def _scope_of(node: fx.Node) -> tuple[tuple[str, str], ...]:
    stack = node.meta.get("nn_module_stack") or {}
    paths = ((re.sub(r"@\d+$", "", path), key) for key, (path, _) in stack.items())
    return tuple((path.removeprefix("module."), key) for path, key in paths if "." in path)


def _zeros(shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    return torch.zeros((), dtype=dtype).expand(shape)


class _Reader:
    def __init__(self) -> None:
        self._constants: dict[Any, Call] = {}

    def read(self, program: fx.GraphModule, inputs: list[Any]) -> Any:
        results: dict[fx.Node, Any] = {}
        given = iter(inputs)
        for node in program.graph.nodes:
            args, kwargs = fx.map_arg((node.args, node.kwargs), results.__getitem__)
            if node.op == "output":
                return args[0]
            if node.op == "placeholder":
                results[node] = next(given)
            elif node.op == "get_attr":
                results[node] = getattr(program, node.target)
            else:
                results[node] = self._call(node, list(args), dict(kwargs))
        raise AssertionError("a graph ends in its output")

    def _call(self, node: fx.Node, args: list[Any], kwargs: dict[str, Any]) -> Any:
        target: Any = node.target
        name = target.__name__.split(".")[0]
        if name in ("wrap_with_set_grad_enabled", "wrap_with_autocast"):
            return self._region(node, args)
        if name == "function":
            name = f"{args[-1]}.apply"
        if target is operator.getitem and not isinstance(args[0], Call):
            return args[0][args[1]]
        if name.endswith("_") and not name.endswith("__") and hasattr(torch.ops.aten, name[:-1]):
            name = name[:-1]
            target = getattr(getattr(torch.ops.aten, name), target._overloadname, target)
        if (schema := getattr(target, "_schema", None)) is not None:
            positional = [each for each in schema.arguments if not each.kwarg_only]
            args += [kwargs.pop(each.name, each.default_value) for each in positional[len(args) :]]
        makes_new = name.startswith("new_") or name.endswith("_like")
        if (place := 0 if makes_new else _SHAPE_READERS.get(name)) is not None:
            like = args[place].example
            zeros = Call("zeros", _zeros, like, (tuple(like.shape), like.dtype))
            args[place] = self._once(zeros)
        is_random = torch.Tag.nondeterministic_seeded in getattr(target, "tags", ())
        call = Call(
            name, target, node.meta.get("val"), substituted(args, lambda each: each), kwargs
        )
        call.scope, call.line = _scope_of(node), _line_of(node)
        call.is_known &= not is_random
        return call if call.is_learned or is_random else self._once(call)

    def _region(self, node: fx.Node, args: list[Any]) -> list[Any]:
        place = next(i for i, each in enumerate(args) if isinstance(each, fx.GraphModule))
        results = list(self.read(args[place], args[place + 1 :]))
        if place != 1 or args[0]:
            return results
        detach = torch.ops.aten.detach.default
        return [
            Call("detach", detach, each.example, (each,), {}, each.scope, each.line)
            if each.is_learned
            else each
            for each in results
        ]

    def _once(self, call: Call) -> Call:
        """Layers that each derive the same mask or table then read one input."""
        key = (call.target, repr(substituted((call.args, call.kwargs), lambda each: [each.number])))
        return self._constants.setdefault(key, call)


def _buffer_data(module: nn.Module, name: str, tensor: torch.Tensor) -> torch.Tensor:
    """The rotary frequencies of transformers can be made again, by a module without weights."""
    owner_name, _, own = name.rpartition(".")
    if not tensor.is_meta or own != "inv_freq":
        return tensor
    owner = module.get_submodule(owner_name)
    if list(inspect.signature(type(owner)).parameters)[:1] != ["config"]:
        return tensor
    with torch.device("cpu"):
        return type(owner)(owner.config).get_buffer(own)


def _leaves(program: torch.export.ExportedProgram, root: nn.Module, arguments: list[Call]) -> Any:
    names = {id(each): name for name, each in root.get_submodule("module").named_parameters()}
    parameters: dict[str, Call] = {}
    buffers: list[tuple[Any, torch.Tensor, Call]] = []
    given = iter(arguments)
    for spec in program.graph_signature.input_specs:
        path = spec.target or ""
        if spec.kind == InputKind.USER_INPUT:
            yield next(given)
        elif spec.kind == InputKind.PARAMETER:
            name = names[id(tensor := root.get_parameter(path))]
            yield parameters.setdefault(name, Call("parameter", name, tensor, is_learned=True))
        else:
            data: Any = root.get_buffer(path) if spec.kind == InputKind.BUFFER else None
            data = _buffer_data(root, path, program.constants[path] if data is None else data)
            yield _buffer(path.removeprefix("module."), data, buffers)


def _buffer(name: str, data: torch.Tensor, known: list[tuple[Any, torch.Tensor, Call]]) -> Call:
    """Each layer's copy of one mask is the same call, so that the layers are alike."""
    key = (re.sub(r"\d+", "", name), data.shape, data.dtype, data.device)
    for other_key, other, call in known:
        if key == other_key and (data.is_meta or torch.equal(data, other)):
            return call

    def load() -> torch.Tensor:
        if data.is_meta:
            raise InputError(f"the buffer {name} has no data\n  trace the module with its weights")
        return data.cpu()

    known.append((key, data, Call("buffer", load, data, is_known=not data.is_meta)))
    return known[-1][2]


def capture(module: nn.Module, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Capture:
    examples = tensors_of((args, dict(kwargs)))
    if not examples or examples[0].ndim == 0:
        raise InputError("args: holds no batch\n  give a tuple of tensors, batch first")
    takes = list(inspect.signature(module.forward).parameters)[len(args) :]
    options = {"use_cache": False} if "use_cache" in takes else {}
    root = _Flattened(module, (args, options | dict(kwargs)))
    batch = _odd_batch([*examples, *module.parameters(), *module.buffers()])
    device = next(module.parameters()).device
    with FakeTensorMode(allow_non_fake_inputs=True):
        fakes = [
            torch.empty(
                (batch, *each.shape[1:]) if each.shape[:1] == examples[0].shape[:1] else each.shape,
                dtype=each.dtype,
                device=device,
            )
            for each in examples
        ]
    try:
        with _prepared(module):
            program = torch.export.export(root, (fakes,), strict=False)
            if _writes_into_view(program.graph):
                program = program.run_decompositions({})
    except Exception as error:
        raise _failure(error, batch) from error
    arguments = [Call("argument", i, each, is_known=False) for i, each in enumerate(fakes)]
    results = _Reader().read(program.graph_module, list(_leaves(program, root, arguments)))
    specs = zip(program.graph_signature.output_specs, results, strict=True)
    outputs = [call for spec, call in specs if spec.kind == OutputKind.USER_OUTPUT]
    return Capture(batch, arguments, outputs)
