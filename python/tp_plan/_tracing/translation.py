"""Translates a module's calls into nodes. The files of `aten/` say how, for each operator."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, TypeVar

from tp_plan._tracing.algebra import Algebra, Loss, UnknownError
from tp_plan._tracing.calls import Call, Derived, Evaluator, ancestry, substituted
from tp_plan._tracing.dims import Axis, Dim, leaves, new_axis
from tp_plan._tracing.nodes import Letters, Node, Value

Handler = TypeVar("Handler", bound=Callable[..., Any])

_HANDLERS: dict[str, tuple[Callable[..., Any], bool]] = {}


def translates(*names: str, takes_calls: bool = False) -> Callable[[Handler], Handler]:
    """A handler gets the translator and the call's arguments, by default as values."""

    def register(handler: Handler) -> Handler:
        _HANDLERS.update(dict.fromkeys(names, (handler, takes_calls)))
        return handler

    return register


@dataclass
class Retry:
    """What earlier translations of a module have shown."""

    uncut: set[str] = field(default_factory=set)  # stored tensors that must stay one parameter
    flat_lines: set[tuple[str, str]] = field(default_factory=set)  # with too many dimensions


class Translator(Algebra):
    def __init__(self, batch: int, evaluate: Evaluator, derived: Derived, retry: Retry) -> None:
        super().__init__(batch, retry.uncut)
        self._flat_lines = retry.flat_lines
        self.evaluate, self.derived = evaluate, derived
        self.users: Counter[Call] = Counter()
        self._values: dict[Call, Any] = {}
        self._inputs: dict[Call, Value] = {}

    @property
    def shape(self) -> tuple[int, ...]:
        return self.call.shape

    def translate(self, outputs: list[Call]) -> list[Any]:
        calls = sorted(ancestry(outputs), key=lambda call: call.number)
        self.users.update(source for call in calls for source in call.sources())
        self.users.update(outputs)
        for call in calls:
            if call.is_learned:
                self.call = call
                is_flat = (call.name, call.line) in self._flat_lines
                self._values[call] = (self._on_copies if is_flat else self._translated)(call)
        return [self._values[call] for call in outputs]

    def _on_copies(self, call: Call) -> Any:
        """Copies before and after the call keep reshapes elsewhere from factoring its axes."""
        new: set[Dim] = set()
        kept = {each: self._values[each] for each in call.sources() if each.is_learned}
        for source, value in kept.items():
            if not isinstance(value, Value) or source.name == "parameter":
                continue
            for axis in range(value.rank):
                if sum(ref.dim.size != self.batch for ref in leaves(value.axes[axis])) > 1:
                    value = self.relabelled(value, axis)
                    new.add(value.axes[axis][-1].dim)
            self._values[source] = value
        result = self._translated(call)
        self._values |= kept
        for axis in range(result.rank if isinstance(result, Value) else 0):
            if {ref.dim for ref in leaves(result.axes[axis])} & {dim.root for dim in new}:
                result = self.relabelled(result, axis)
        return result

    def _translated(self, call: Call) -> Any:
        if call.name == "parameter":
            return self.reshaped(self.parameter(call), call.shape)
        if call.name == "getitem":
            results = self._values[call.args[0]]
            found = results[call.args[1]] if call.args[1] < len(results) else None
            return found or self._unknown(call.args[0], call.shape)
        handler, takes_calls = _HANDLERS.get(call.name, (None, False))
        if any(isinstance(self._values.get(each), Loss) for each in call.sources()):
            if call.name not in ("add", "sub", "mul", "div", "neg", "to", "_to_copy", "mean"):
                raise self.mixing()
            if call.name in ("to", "_to_copy", "mean"):
                return self._values[call.args[0]]
        try:
            if handler is None:
                raise UnknownError
            arguments = (call.args, call.kwargs)
            args, kwargs = arguments if takes_calls else substituted(arguments, self.value)
            return handler(self, *args, **kwargs)
        except UnknownError:
            is_many = isinstance(call.example, list | tuple)
            return [] if is_many else self._unknown(call, call.shape)

    def value(self, call: Call) -> Any:
        """A call that reads no parameter is an input of the graph."""
        return self._values[call] if call.is_learned else self.input(call)

    def term(self, call: Any) -> Any:
        """The same, but a tensor of one known value is that number."""
        if not isinstance(call, Call):
            return call
        if call not in self._values and call.is_known and not call.example.is_complex():
            data = self.evaluate(call)
            if data.numel() and bool(data.min() == data.max()):
                self._values[call] = float(data.max())
        return self._values[call] if call in self._values else self.input(call)

    def input(self, call: Call) -> Value:
        if call not in self._inputs:
            loops: dict[Hashable, Axis] = {}
            for axis, size in enumerate(call.shape):
                is_repeated = call.example.stride(axis) == 0 and call.name != "zeros"
                if size == self.batch and call.is_known and not is_repeated:
                    is_repeated = (
                        self.evaluate(call)
                        .select(axis, 0)
                        .equal(self.evaluate(call).select(axis, 1))
                    )
                if not is_repeated:
                    loops[axis] = new_axis(size, (axis,))
            axes = [loops.get(axis, new_axis(size)) for axis, size in enumerate(call.shape)]
            keys = {"repeated": [axis for axis in range(len(axes)) if axis not in loops]}
            self._inputs[call] = Value(Node("input", call, loops, list(loops), keys=keys), axes)
        return self._inputs[call]

    def _unknown(self, call: Call, shape: tuple[int, ...]) -> Value:
        """An operator that is kept whole, but for the batch. Dimensions of one size share a loop,
        as an operator can have only a few."""
        operands: list[tuple[Value, Letters]] = []
        like: list[Letters] = []
        for source in call.sources():
            is_own = source.name == "parameter" and self.users[source] == 1
            value = self.parameter(source) if is_own else self.term(source)
            if not isinstance(value, Value):
                continue
            seen: Counter[int] = Counter()
            axes = [[self._letter(ref.dim.size, seen) for ref in leaves(a)] for a in value.axes]
            spread = Value(value.node, [[ref] for ref in value.refs()])
            operands.append((spread, [letter for axis in axes for letter in axis]))
            like += axes
        schema = getattr(call.target, "_schema", None)
        named = {
            a.name: v for a, v in zip(getattr(schema, "arguments", ()), call.args, strict=False)
        }
        dims = named.get("dim", named.get("dims", ()))
        along = [call.sources()[0].shape[i] for i in ([dims] if type(dims) is int else dims or ())]
        output, made = self._result_letters(shape, like)
        has_batch = any((self.batch, 1) in letters for _, letters in operands)
        if any(size % self.batch == 0 for size in along) or has_batch > ((self.batch, 1) in output):
            raise self.mixing()
        groups: dict[str, Letters] = {"to": list(made)}
        result = self.add("custom", operands, output, groups, made, kernel=call.name)
        result.node.call = call
        return self.reshaped(result, shape)

    @staticmethod
    def _letter(size: int, seen: Counter[int]) -> Hashable:
        seen[size] += 1
        return size, seen[size]

    def _result_letters(self, shape: tuple[int, ...], like: list[Any]) -> Any:
        output: list[Hashable] = []
        made: dict[Hashable, Axis] = {}
        for axis, size in enumerate(shape):
            for letters in like:
                if _product(letters) == size and not set(letters) & set(output):
                    output += letters
                    break
            else:
                if size % self.batch == 0 and [(self.batch, 1)] in like:
                    output.append((self.batch, 1))
                    size //= self.batch
                made["new", axis] = new_axis(size)
                output.append(("new", axis))
        return output, made


def _product(letters: list[tuple[int, int]]) -> int:
    return math.prod(size for size, _ in letters)
