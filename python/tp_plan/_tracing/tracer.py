"""The steps from a module to a graph."""

from __future__ import annotations

import inspect
import math
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from tp_plan._core import InputError
from tp_plan._tracing import aten  # noqa: F401  (it registers the translations)
from tp_plan._tracing.attention import AttentionFinder
from tp_plan._tracing.calls import Call, Derived, Evaluator, ancestry
from tp_plan._tracing.capture import Capture, capture, tensors_of
from tp_plan._tracing.document import Document, plain_name
from tp_plan._tracing.experts import read_router
from tp_plan._tracing.naming import DimNames
from tp_plan._tracing.nodes import Node, leaf_strides
from tp_plan._tracing.objective import losses_of, scored_outputs
from tp_plan._tracing.ops import Op, live_nodes, live_ops, merge_dims, resolve
from tp_plan._tracing.patterns import find_patterns, fold_dropout
from tp_plan._tracing.records import Record, TooManyDimsError
from tp_plan._tracing.rotary import RotaryFinder
from tp_plan._tracing.segments import cut, layer_paths
from tp_plan._tracing.translation import Retry, Translator
from tp_plan._tracing.writer import Writer


@dataclass
class Traced:
    graph: dict[str, Any]
    captured: Capture
    inputs: dict[str, Record]
    loss: Record
    output_shape: list[int]  # of what the loss reads

    def input_tensors(self, args: Any, kwargs: Any) -> dict[str, torch.Tensor]:
        tensors, traced = tensors_of((args, kwargs)), self.captured.batch
        batch = len(tensors[0]) if tensors else 0
        wanted = [[batch if n == traced else n for n in x.shape] for x in self.captured.arguments]
        if (given := [list(each.shape) for each in tensors]) != wanted:
            raise InputError(
                f"the inputs have the shapes {given}, and not {wanted}\n"
                "  give them as they were traced; only the batch may differ"
            )
        data = [each.cpu().float() if each.is_floating_point() else each.cpu() for each in tensors]
        evaluate = Evaluator(traced, batch, dict(zip(self.captured.arguments, data, strict=True)))
        found = {}
        for name, record in self.inputs.items():
            if record.arrangement:
                value = evaluate(record.call)
                for axis in record.keys.get("repeated", ())[::-1]:
                    value = value.select(axis, 0)
                value = value.float() if record.keys["kind"] == "features" else value.long()
                found[name] = record.arrangement.to_file(value, batch).clone()
        return found

    def output_from(self, dumped: torch.Tensor) -> torch.Tensor:
        assert self.loss.arrangement
        shape = [-1 if size % self.captured.batch == 0 else size for size in self.output_shape]
        return self.loss.arrangement.from_file(dumped).reshape(shape)


def _badly_cut(losses: list[Node]) -> set[str]:
    """The stored tensors whose pieces overlap, or leave something out."""
    pieces: dict[Call, list[Node]] = defaultdict(list)
    for node in live_nodes(losses):
        if node.kind == "parameter":
            pieces[node.call].append(node)
    found = set()
    for call, nodes in pieces.items():
        count = twice_sum = 0  # of the indices that they cover
        for node in nodes:
            sizes = {ref.slot: ref.dim.size for ref in node.value().refs()}
            span = sum((sizes[slot] - 1) * stride for slot, stride in leaf_strides(node).items())
            count += math.prod(sizes.values())
            twice_sum += math.prod(sizes.values()) * (2 * node.keys["offset"] + span)
        if count != math.prod(call.shape) or twice_sum != count * (count - 1):
            found.add(call.target)
    return found


def _written(captured: Capture) -> tuple[list[Node], list[Op], list[Record], DimNames, list[str]]:
    """Translates hopefully, and again without whatever did not work out."""
    batch, outputs = captured.batch, scored_outputs(captured.outputs)
    evaluate, derived, rotary, retry = Evaluator(batch, 2), Derived(), RotaryFinder(batch), Retry()
    for call in ancestry(outputs):
        if call.name == "add" and call.is_learned:
            rotary.rewrite(call)
        elif call.name == "experts":
            read_router(call)
    while True:
        notes: list[str] = []
        nodes = losses_of(Translator(batch, evaluate, derived, retry), outputs, notes)
        if more := _badly_cut(nodes) - retry.uncut:
            retry.uncut |= more
            continue
        losses = resolve(nodes)
        _check_samples(live_ops(losses), batch)
        merge_dims(live_ops(losses), batch)
        AttentionFinder(batch, evaluate, derived).rewrite(losses)
        find_patterns(losses)
        fold_dropout(losses)
        ops = live_ops(losses)
        names = DimNames(ops, batch)
        try:
            return nodes, ops, Writer(names, batch, evaluate).write(losses), names, notes
        except TooManyDimsError as error:
            if (place := (error.call.name, error.call.line)) in retry.flat_lines:
                raise error.call.error(
                    f"{error.call.name} {error}, once the module's reshapes are undone",
                    "describe the network as a graph (docs/graph-format.md)",
                ) from None
            retry.flat_lines.add(place)


def _check_samples(ops: list[Op], batch: int) -> None:
    for op in ops:
        sizes = [factor.size for factor in op.factors() if factor.size % batch == 0]
        grouped = [f for name, own in op.groups.items() if name != "batch" for f in own]
        is_mixed = any(factor.size == batch for factor in grouped) or not any(
            factor.size == batch for factor in op.output
        )
        if op.inputs and sizes and (sizes != [batch] or (op.output and is_mixed)):
            raise op.call.error(
                f"{op.call.name} mixes the samples of a batch, so micro-batches would change it",
                "trace the module without that, and give each input with its batch first",
            )


def _unknown_notes(ops: list[Op]) -> list[str]:
    unknown = [op.call for op in ops if op.kind == "custom"]
    lines = {call.name: call.line.split(": ")[0].rpartition("/")[2] for call in unknown[::-1]}
    return [
        f"the graph has no operator for {name} (calls: {count}, the first at {lines[name]}). "
        "It is split only along the batch and priced by its memory traffic, and `run` and "
        "`verify` cannot execute it"
        for name, count in Counter(call.name for call in unknown).items()
    ]


def _argument_names(module: nn.Module, args: Any, kwargs: Any, calls: list[Call]) -> Any:
    known = [*inspect.signature(module.forward).parameters, *["argument"] * len(args)]
    named = [*zip(known, args, strict=False), *kwargs.items()]
    return dict(zip(calls, (name for name, value in named for _ in tensors_of(value)), strict=True))


def trace_module(module: nn.Module, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Traced:
    captured = capture(module, args, kwargs)
    with torch.device("cpu"):  # the caller may have made meta the default
        nodes, ops, records, names, notes = _written(captured)
    segments = cut(records, layer_paths(module), names)
    document = Document(segments, _argument_names(module, args, kwargs, captured.arguments))
    name = type(module).__name__
    graph: dict[str, Any] = {"format": "graph", "format_version": 1, "name": plain_name(name)}
    graph |= {"module": name} | ({"seq_len": names.seq.size} if names.seq else {})
    used = {op.call.target for op in ops if op.kind == "parameter"}
    if idle := {key: each.numel() for key, each in module.named_parameters() if key not in used}:
        graph["tower_parameters"] = sum(idle.values())
        notes.append(
            f"{sum(idle.values()):,} parameters, such as {next(iter(idle))}, do not reach the "
            "loss, and only take memory"
        )
    graph |= {"notes": notes + _unknown_notes(ops), "dims": names.sizes} | document.contents()
    return Traced(graph, captured, document.inputs, records[-1], nodes[-1].operands[0][0].shape)
