"""A command's JSON document as flat tables."""

from collections.abc import Mapping
from typing import Any, TypeAlias

Row: TypeAlias = dict[str, Any]
Table: TypeAlias = list[Row]

# The table that a command's result shows and converts by default.
MAIN_TABLES = {
    "presets": "models",
    "inspect": "blocks",
    "plan": "candidates",
    "simulate": "stages",
    "verify": "errors",
    "run": "steps",
    "compare": "parts",
    "compare_runs": "runs",
    "calibrate": "changes",
    "tune": "trials",
    "export": "settings",
    "report": "stages",
}
_WITHOUT_PREFIX = ("layout", "prediction")
# What a deployment under a load has besides.
_OF_LOAD = (
    "disaggregated",
    "replicas",
    "settings",
    "prefill_settings",
    "keeps_limits",
    "binding",
    "user_tokens_per_s",
    "device_tokens_per_s",
    "cost_per_million_tokens",
)


def _flat(entry: Mapping[str, Any]) -> Row:
    row: Row = {}
    for key, value in entry.items():
        if key == "stages":
            for counter in ("allocated_bytes", "reserved_bytes", "device_bytes", "needed_bytes"):
                row[counter] = max(stage[counter] for stage in value)
        elif key == "bytes_by_kind":
            row |= {f"{kind}_bytes": size for kind, size in value.items()}
        elif isinstance(value, Mapping):
            prefix = "" if key in _WITHOUT_PREFIX else f"{key}_"
            row |= {prefix + name: each for name, each in _flat(value).items()}
        else:
            row[key] = value
    return row


def tables_of(command: str, document: Mapping[str, Any]) -> dict[str, Table]:
    lists: dict[str, Any] = {MAIN_TABLES[command]: []} | dict(document)
    if "stages" in document.get("prediction", {}):
        lists["stages"] = document["prediction"]["stages"]
    if command == "plan":
        keys = ("layout", "prediction", "batch", *(_OF_LOAD if "binding" in document else ()))
        best = {key: document[key] for key in keys if key in document}
        lists["candidates"] = [best, *lists.pop("alternatives")]
    elif command == "verify":
        lists["errors"] = [{"tensor": n, "error": e} for n, e in document["errors"].items()]
    elif command == "export":
        lists = {"settings": [{key: document.get(key) for key in ("target", "command")}]}
    elif command == "tune":
        rounds = enumerate(lists.pop("rounds", []), start=1)
        lists["trials"] = [{"round": n} | trial for n, trials in rounds for trial in trials]
    return {
        name: [_flat(entry) for entry in entries]
        for name, entries in lists.items()
        if isinstance(entries, list)
        and (entries or name == MAIN_TABLES[command])
        and all(isinstance(entry, Mapping) for entry in entries)
    }
