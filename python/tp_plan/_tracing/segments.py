"""Cuts the operators into the module's layers, so that one tensor passes from each to the next."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from itertools import groupby, pairwise

from torch import nn

from tp_plan._tracing.calls import Call
from tp_plan._tracing.naming import DimNames
from tp_plan._tracing.ops import in_order
from tp_plan._tracing.records import Record, labels


@dataclass(eq=False)
class Segment:
    module: str  # empty for what lies between layers
    records: list[Record]
    input: Record | None = None
    shares: list[Record] = field(default_factory=list)
    relayed: Record | None = None  # what its input is to the later segments that read it


def _listed(module: nn.Module) -> list[tuple[str, nn.Module]]:
    """A lone linear is no layer, as tp's pairs of linears must not be cut apart."""
    children = [(name, each) for name, each in module.named_children() if name.isdigit()]
    return [
        (name, each)
        for name, each in children
        if len(list(each.parameters())) > len(each._parameters) or len(each._parameters) > 2
    ]


def _repeats(module: nn.Module) -> bool:
    shapes = [(type(each), *(p.shape for p in each.parameters())) for _, each in _listed(module)]
    return len(set(shapes)) < len(shapes)


def layer_paths(module: nn.Module, prefix: str = "") -> set[str]:
    """The entries of lists, but for stages, which differ and hold repeated layers themselves."""
    listed = dict(_listed(module))
    classes = Counter(type(each) for each in listed.values())
    paths = set()
    for name, child in module.named_children():
        is_entry = name in listed and (
            isinstance(module, nn.ModuleList) or classes[type(child)] > 1
        )
        if is_entry and (_repeats(module) or not any(map(_repeats, child.modules()))):
            paths.add(prefix + name)
        else:
            paths |= layer_paths(child, f"{prefix}{name}.")
    return paths


def _rejoined(record: Record) -> Record:
    """Slices that are only joined again are the tensor that they came from."""
    if record.kind != "concat" or any(each.kind != "slice" for each in record.inputs):
        return record
    whole, starts = record.inputs[0].inputs[0], [each.keys.get("start") for each in record.inputs]
    is_whole = all(
        each.inputs == [whole]
        and each.keys["from"] == record.keys["along"]
        and each.keys.get("step") == 1
        for each in record.inputs
    )
    return (
        whole
        if is_whole and whole.dims == record.dims and starts == record.keys["starts"]
        else record
    )


def _operators(losses: list[Record]) -> list[Record]:
    return [each for each in in_order(losses, lambda record: record.inputs) if each.inputs]


def _in_runs(losses: list[Record], paths: set[str]) -> list[Segment]:
    def layer_of(record: Record) -> tuple[str, str]:
        scope = () if record in losses else record.call.scope
        return next((each for each in scope if each[0] in paths), ("", ""))

    # A result stands no earlier than what it reads, though it may be named after an earlier call.
    numbers: dict[Record, int] = {}
    for record in _operators(losses):
        numbers[record] = max(record.call.number, *(numbers.get(x, 0) for x in record.inputs))
    ordered = sorted(numbers, key=lambda record: (record in losses, numbers[record]))
    return [Segment(path, list(run)) for (path, _), run in groupby(ordered, layer_of)]


def _join_glue(segments: list[Segment]) -> list[Segment]:
    """What a loop does between its layers, such as adding a residual, goes with the earlier one."""
    kinds: list[str] = []
    for layer, glue, after in zip(segments, segments[1:], [*segments[2:], None], strict=False):
        if not layer.module or glue.module:
            continue
        is_inside = after and after.module.rpartition(".")[0] == layer.module.rpartition(".")[0]
        taken = glue.records if is_inside else glue.records[: len(kinds)]
        has_weights = any(x.kind == "parameter" for record in taken for x in record.inputs)
        if not has_weights and (is_inside or kinds == [record.kind for record in taken]):
            layer.records += taken
            glue.records = glue.records[len(taken) :]
        kinds = [record.kind for record in taken] if is_inside else []
    return [each for each in segments if each.records]


def _replace(records: list[Record], new: dict[Record, Record]) -> None:
    for record in records:
        record.inputs = [new.get(each, each) for each in record.inputs]


def _packed(passing: list[Record], call: Call, names: DimNames) -> dict[Record, Record]:
    """For each tensor, the slice that takes it out of all of them joined. Empty if none can."""
    shortest = min(len(each.dims) for each in passing)

    def common(places: range) -> int:
        return next(
            (n for n, i in enumerate(places) if len({x.dims[i] for x in passing}) > 1), len(places)
        )

    outer = min(common(range(shortest)), max(passing[0].dims.index("batch") + 1, shortest - 1))
    inner = common(range(-1, outer - shortest - 1, -1))
    pieces = [each.dims[outer : len(each.dims) - inner] for each in passing]
    if any(name in ("batch", "seq") for piece in pieces for name in piece):
        return {}
    lengths = [math.prod(names.sizes[name] for name in piece) for piece in pieces]
    first = passing[0].dims
    dims = [*first[:outer], names.declare("carried", sum(lengths)), *first[len(first) - inner :]]
    if len(set(dims)) + sum(map(len, set(map(tuple, pieces)))) > 8:
        return {}
    along = [labels(dims)[outer]]
    joined = Record("concat", call, dims, list(passing), {"dims": dims, "along": along})
    return {
        each: Record(
            "slice",
            call,
            each.dims,
            [joined],
            {"from": along, "to": piece, "start": sum(lengths[:i])},
        )
        for i, (each, piece) in enumerate(zip(passing, pieces, strict=True))
    }


def cut(losses: list[Record], paths: set[str], names: DimNames) -> list[Segment]:
    for record in _operators(losses):
        record.inputs = [_rejoined(each) for each in record.inputs]
    segments = _join_glue(_in_runs(losses, paths))
    readers: dict[Record, set[Segment]] = defaultdict(set)
    for segment in segments:
        for record in segment.records:
            for each in record.inputs:
                readers[each].add(segment)
    plain = Call("carried", None, None)
    for segment, following in pairwise(segments):
        read = [each for each in segment.records if following in readers[each]]
        passing = [x for x in read if readers[x] <= {segment, following} and "batch" in x.dims]
        passing = sorted(passing, key=lambda record: record.dims) or (read or segment.records)[-1:]
        slices = _packed(passing, plain, names) if len(passing) > 1 else {}
        carried = list(slices) or passing[-1:]
        if not read:  # a block must read its input, so the next one is what shares it
            following.relayed, readers[carried[0]] = carried[0], set()
        segment.shares = [
            each
            for each in segment.records
            if readers[each] - {segment, following if each in carried else None}
        ]
        output = slices[carried[0]].inputs[0] if slices else carried[0]
        if any(output in record.inputs for record in segment.records):
            letters = "abcdefgh"[: len(output.dims)]
            keys = {"function": "copy", "equation": f"{letters}->{letters}"}
            output = Record("elementwise", plain, output.dims, [output], keys)
        segment.records = [each for each in segment.records if each is not output] + [output]
        following.input = output
        _replace(following.records, slices or {carried[0]: output})
        following.records[:0] = slices.values()
    return segments
