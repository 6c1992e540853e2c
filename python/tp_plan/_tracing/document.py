"""Writes segments as the blocks and layers of a graph file."""

from __future__ import annotations

import json
import re
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from tp_plan._tracing.calls import Call, ancestry
from tp_plan._tracing.records import Record
from tp_plan._tracing.segments import Segment

_PRIVATE_KEYS = ("is_term", "starts")


def plain_name(text: str) -> str:
    return re.sub(r"[^\w.-]", "_", text)[-200:]


def _fresh(name: str, taken: set[str]) -> str:
    name = plain_name(name)
    numbered = (name if n == 1 else f"{name}_{n}" for n in range(1, len(taken) + 2))
    taken.add(found := next(each for each in numbered if each not in taken))
    return found


def _stated(keys: Mapping[str, Any]) -> dict[str, Any]:
    return {key: v for key, v in keys.items() if v is not None and key not in _PRIVATE_KEYS}


def _shared_by(segment: Segment) -> list[Record]:
    return [*filter(None, [segment.relayed]), *segment.shares]


class Document:
    def __init__(self, segments: list[Segment], argument_names: Mapping[Call, str]) -> None:
        self._segments = segments
        self._taken = {"input", "loss"}
        self._names: dict[Record, str] = {}  # of what all blocks can read
        self.inputs: dict[str, Record] = {}
        self._parameters: dict[str, Any] = {}
        leaves = [(s, x) for s in segments for r in s.records for x in r.inputs if not x.inputs]
        common = self._common_tensors([(s, x) for s, x in leaves if x.kind == "parameter"])
        for record in dict.fromkeys(leaf for _, leaf in leaves):
            if record.kind == "input":
                self._add_input(record, argument_names)
            elif record.call.target in common:
                self._names[record] = _fresh(record.call.target, self._taken)
                self._parameters[self._names[record]] = {"dims": record.dims} | record.keys
        for segment in segments:
            self._names |= {each: _fresh("shared", self._taken) for each in _shared_by(segment)}

    @staticmethod
    def _common_tensors(uses: list[tuple[Segment, Record]]) -> set[str]:
        """The stored tensors that belong to no one block. FSDP takes all of a layer's or none."""
        readers: dict[str, set[Segment]] = defaultdict(set)
        for segment, parameter in uses:
            readers[parameter.call.target].add(segment)
        layers = {segment.module for segment, _ in uses} - {""}
        owners = {
            name: next(
                (name[:i] for i, c in enumerate(name) if c == "." and name[:i] in layers), ""
            )
            for name in readers
        }
        common = {
            name
            for name, own in readers.items()
            if len(own) > 1 or next(iter(own)).module != owners[name]
        }
        opened = {owners[name] for name in common} - {""}
        return common | {name for name in readers if owners[name] in opened}

    def _add_input(self, record: Record, argument_names: Mapping[Call, str]) -> None:
        has_tokens = any(each.keys["kind"] == "tokens" for each in self.inputs.values())
        is_ids = record.keys["kind"] == "labels" and record.call.name == "argument"
        if is_ids and record.dims == ["seq", "batch"] and not has_tokens:
            record.keys["kind"] = "tokens"
        if record.keys.get("predicts") and record.dims == ["seq", "batch"]:
            record.keys["kind"] = "next_tokens"
        name = record.keys["kind"]
        if name not in ("positions", "next_tokens"):
            sources = [argument_names[x] for x in ancestry([record.call]) if x in argument_names]
            name = sources[0] if sources else "table"
        self._names[record] = _fresh(name, self._taken)
        self.inputs[self._names[record]] = record

    def _block(self, segment: Segment) -> dict[str, Any]:
        prefix = segment.module + "." if segment.module else ""
        pattern = re.sub(r"\d+$", "{layer}", segment.module)
        taken, parameters, ops = set(self._taken), {}, []
        names = {segment.input: "input"}
        for record in segment.records:
            for each in record.inputs:
                if each.kind == "parameter" and each not in self._names and each not in names:
                    own = each.call.target.removeprefix(prefix)
                    stored, view = f"{pattern}.{own}" if prefix else own, each.keys["checkpoint"]
                    view = stored if isinstance(view, str) else view | {"name": stored}
                    names[each] = _fresh(own, taken)
                    parameters[names[each]] = {"dims": each.dims} | each.keys | {"checkpoint": view}
            names[record] = _fresh(self._operator_name(record, segment), taken)
            names[record] += ".term" if record.keys.get("is_term") else ""
            inputs = [names.get(each) or self._names[each] for each in record.inputs]
            ops.append(
                {"name": names[record], "op": record.kind, "inputs": inputs} | _stated(record.keys)
            )
        ops += [
            {"name": self._names[x], "op": "share", "inputs": [names.get(x, "input")]}
            for x in _shared_by(segment)
        ]
        return _stated({"module": pattern or None, "parameters": parameters or None, "ops": ops})

    @staticmethod
    def _operator_name(record: Record, segment: Segment) -> str:
        """The path of the submodule that holds its weights, or else what it does."""
        if len(record.inputs) > 1 and record.inputs[1].kind == "parameter" and record.kind != "add":
            owner: str = record.inputs[1].call.target.rpartition(".")[0]
            if owner != segment.module:
                return owner.removeprefix(segment.module + ".")
        return str(record.keys.get("function") or record.kind)

    def contents(self) -> dict[str, Any]:
        blocks: dict[str, Any] = {}
        known: dict[str, str] = {}
        layers: list[dict[str, Any]] = []
        for segment in self._segments:
            block = self._block(segment)
            key = json.dumps([block, segment.input and segment.input.dims])
            path, _, number = segment.module.rpartition(".")
            if key not in known:
                usual = "head" if segment is self._segments[-1] else "between" if layers else "stem"
                words = [word for word in path.split(".") if not word.isdigit()]
                name = ("_".join(words[-2:]) or "layer") if segment.module else usual
                known[key] = _fresh(name, set(blocks))
                blocks[known[key]] = block
            last = layers[-1] if layers else {}
            if number and (
                last.get("block"),
                last.get("first_layer", 0) + last.get("repeat", 0),
            ) == (known[key], int(number)):
                last["repeat"] += 1
            else:
                layers.append(
                    {"block": known[key]}
                    | ({"repeat": 1, "first_layer": int(number)} if number else {})
                )
        inputs = {name: {"kind": x.keys["kind"], "dims": x.dims} for name, x in self.inputs.items()}
        return {
            "inputs": inputs,
            "parameters": self._parameters,
            "blocks": blocks,
            "layers": layers,
        }
