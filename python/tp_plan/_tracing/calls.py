"""The calls of ATen that a module makes, and the values of those that read no parameter."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import count
from typing import Any

import torch
from torch.fx.node import map_aggregate

from tp_plan._core import InputError

_numbers = count()


@dataclass(eq=False)
class Call:
    name: str  # of an operator, or "parameter", "argument" or "buffer"
    target: Any  # what computes it; of a parameter its name, of an argument its place
    example: Any  # its result, without data
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    scope: tuple[tuple[str, str], ...] = ()  # for each module that it is in: path, and which call
    line: str = ""
    is_learned: bool = False  # it depends on a parameter
    is_known: bool = True  # it depends on no argument, chance, or buffer without data
    number: int = field(default_factory=lambda: next(_numbers))

    def __post_init__(self) -> None:
        for source in self.sources():
            self.is_learned |= source.is_learned
            self.is_known &= source.is_known

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.example.shape)

    def sources(self) -> list[Call]:
        found: list[Call] = []
        substituted((self.args, self.kwargs), found.append)
        return found

    def error(self, problem: str, remedy: str) -> InputError:
        place = f"\n  at {self.line}" if self.line else ""
        return InputError(f"the module cannot be traced: {problem}{place}\n  {remedy}")


def substituted(arguments: Any, replacement: Callable[[Call], Any]) -> Any:
    if isinstance(arguments, Call):
        return replacement(arguments)
    if isinstance(arguments, list | tuple):
        return tuple(substituted(each, replacement) for each in arguments)
    if isinstance(arguments, dict):
        return {key: substituted(each, replacement) for key, each in arguments.items()}
    return arguments


def ancestry(calls: Iterable[Call], stops: Mapping[Call, Any] | None = None) -> list[Call]:
    """The calls and all that they need, each after its sources."""
    found: dict[Call, None] = {}
    open_calls: list[tuple[Call, Iterator[Call] | None]] = [(call, None) for call in calls]
    open_calls.reverse()
    while open_calls:
        call, sources = open_calls.pop()
        if call in found or call in (stops or {}):
            continue
        sources = sources or iter(call.sources())
        if (source := next(sources, None)) is None:
            found[call] = None
        else:
            open_calls += [(call, sources), (source, None)]
    return list(found)


class Evaluator:
    """Runs calls on the CPU in fp32, at another batch size than they were traced with."""

    def __init__(self, traced_batch: int, batch: int, given: Mapping[Call, Any] | None = None):
        self._traced_batch, self._batch = traced_batch, batch
        self._values = dict(given or {})

    def __call__(self, call: Call) -> Any:
        for each in ancestry([call], self._values):
            args, kwargs = map_aggregate((each.args, each.kwargs), self._resized)
            with torch.no_grad():
                result = each.target(*args, **kwargs)
            is_float = isinstance(result, torch.Tensor) and result.is_floating_point()
            self._values[each] = result.float() if is_float and result.itemsize < 4 else result
        return self._values[call]

    def _resized(self, value: Any) -> Any:
        if isinstance(value, Call):
            return self._values[value]
        if isinstance(value, torch.device):
            return torch.device("cpu")
        if value in (torch.bfloat16, torch.float16):
            return torch.float32
        if type(value) is int and abs(value) < 2**53 and value % self._traced_batch == 0:
            return value // self._traced_batch * self._batch
        return value


class Derived:
    """Calls that the tracer adds, such as a mask in another form. Equal ones are one call."""

    def __init__(self) -> None:
        self._known: dict[Any, Call] = {}

    def __call__(self, function: Callable[..., torch.Tensor], *args: Any) -> Call:
        if (function, args) not in self._known:
            meta = substituted(args, lambda call: _without_data(call.example))
            with torch.device("meta"):
                example = function(*meta)
            self._known[function, args] = Call(function.__name__, function, example, args)
        return self._known[function, args]


def _without_data(example: torch.Tensor) -> torch.Tensor:
    return torch.empty_strided(example.shape, example.stride(), dtype=example.dtype, device="meta")
