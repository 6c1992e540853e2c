"""Holds the memory of a server of the vllm target against vLLM's start-up logs."""

import argparse
import json
import statistics
import sys
import tempfile
from pathlib import Path
from typing import Any

from tool import Tool

GIB = 2**30
DTYPES = {"bfloat16": "bf16", "float16": "fp16", "float32": "fp32"}
KNOWN = json.loads((Path(__file__).parent / "engine_memory_models.json").read_text())
TOLERANCE = 0.03


def config_of(checkpoint: str, samples: Path) -> dict[str, Any]:
    name, config = checkpoint.split("/")[1], {}
    for suffix, quantisation in KNOWN["quantisations"].items():
        if name.endswith(suffix):
            name, config = name.removesuffix("-" + suffix), {"quantization_config": quantisation}
    config |= KNOWN["models"][name]
    sample = config.pop("sample", None)
    return (json.loads((samples / f"{sample}.json").read_text()) if sample else {}) | config


def predicted(tool: Tool, log: dict[str, Any], samples: Path) -> dict[str, Any]:
    """The logs are of servers with vLLM's default limits on an H100."""
    (tool.folder / "config.json").write_text(json.dumps(config_of(log["model"], samples)))
    plain = DTYPES[log["dtype"]]
    flags = f"""--task serve --target vllm --cluster h100:{log["tp"] * log["pp"]}
        --tp {log["tp"]} --pp {log["pp"]} --ep 1 --disaggregate off
        --dtype {"fp8" if log["quantization"] == "fp8" else plain}
        --kv-dtype {"fp8" if log["kv_dtype"] == "fp8" else plain}
        --set memory_share={log["gpu_memory_utilization"]}
        --set max_batched_tokens=8192 --set max_sequences=1024
        --concurrency 1 --input-len 128 --output-len 8"""
    return dict(tool("plan", "config.json", *flags.split())["prediction"])


def compared(log: dict[str, Any], prediction: dict[str, Any]) -> dict[str, Any]:
    title = f"{log['model'].split('/')[1]} tp={log['tp']} pp={log['pp']}"
    title += f" {DTYPES[log['dtype']]}{', fp8' if log['quantization'] == 'fp8' else ''}"
    title += ", cache fp8" if log["kv_dtype"] == "fp8" else ""
    row = {"title": title, "error": prediction["kv_tokens"] / log["kv_cache_tokens"] - 1}
    # With a pipeline, the log's figures are those of different stages.
    if log["pp"] == 1:
        memory = prediction["memory"]
        row["weights_gib"] = memory["weight_bytes"] / GIB - log["weights_gib"]
        row["activations_gib"] = memory["activation_bytes"] / GIB - log["activation_gib"]
    return row


def print_table(rows: list[dict[str, Any]]) -> None:
    print(f"{'':74}GiB above the log's      tokens")
    print(f"{'':74}weights  activations   in the cache")
    for row in rows:
        parts = ""
        if "weights_gib" in row:
            parts = f"{row['weights_gib']:+7.2f}{row['activations_gib']:+13.2f}"
        print(f"{row['title']:74}{parts:20}{row['error']:+15.1%}")
    sizes = [abs(row["error"]) for row in rows]
    print(f"{len(sizes)} logs: median {statistics.median(sizes):.2%}, worst {max(sizes):.1%}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program", type=Path)
    parser.add_argument("logs", type=Path, help="inference_memory.jsonl")
    parser.add_argument("configs", type=Path, help="a folder of OWNER--MODEL.json")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        tool = Tool(options.program.resolve(), Path(folder))
        logs = map(json.loads, options.logs.read_text().splitlines())
        rows = [compared(log, predicted(tool, log, options.configs)) for log in logs]
    if options.json:
        print(json.dumps(rows))
    else:
        print_table(rows)
    sys.exit(any(abs(row["error"]) > TOLERANCE for row in rows))


if __name__ == "__main__":
    main()
