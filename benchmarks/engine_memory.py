"""Holds the vllm target's weights and KV bytes a token against vLLM's start-up logs."""

import argparse
import json
from pathlib import Path

from tool import Tool

GIB = 2**30
# Short enough for every sliding window, which vLLM's own count of tokens ignores.
TOKENS = 128
DTYPES = {"bfloat16": "bf16", "float16": "fp16", "float32": "fp32"}
# Checkpoints of one shape, whose config the samples have under another name.
SAME_SHAPE = {
    "meta-llama/Llama-3.1-8B-Instruct": "meta-llama/Meta-Llama-3.1-8B",
    "google/gemma-2-9b-it": "google/gemma-2-9b",
    "deepseek-ai/DeepSeek-V2-Lite-Chat": "deepseek-ai/DeepSeek-V2-Lite",
    "mistralai/Mixtral-8x7B-Instruct-v0.1": "mistralai/Mixtral-8x7B-v0.1",
    "Qwen/Qwen2.5-72B-Instruct": "Qwen/Qwen2.5-72B",
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program", type=Path)
    parser.add_argument("logs", type=Path, help="inference_memory.jsonl")
    parser.add_argument("configs", type=Path, help="a folder of OWNER--MODEL.json")
    options = parser.parse_args()
    tool = Tool(options.program.resolve(), Path.cwd())
    rows: dict[str, tuple[float, float]] = {}
    for line in options.logs.read_text().splitlines():
        log = json.loads(line)
        name = SAME_SHAPE.get(log["model"], log["model"])
        config = options.configs / f"{name.replace('/', '--')}.json"
        # With a pipeline, the log's figures are those of different stages.
        if not config.exists() or log["pp"] > 1:
            continue
        plain = DTYPES[log["dtype"]]
        dtype = "fp8" if log["quantization"] == "fp8" else plain
        cache = "fp8" if log["kv_dtype"] == "fp8" else plain
        flags = f"--task infer --target vllm --cluster h100:{log['tp']} --tp {log['tp']} --ep 1"
        flags += f" --dtype {dtype} --kv-dtype {cache}"
        flags += f" --batch 1 --input-len {TOKENS} --output-len 1"
        held = tool("plan", config, *flags.split())["prediction"]["stages"][0]["bytes_by_kind"]
        rows[f"{name} tp={log['tp']} {dtype}, cache {cache}"] = (
            held["weights"] / GIB / log["weights_gib"] - 1,
            held["kv_cache"] / TOKENS / (log["kv_cache_gib"] * GIB / log["kv_cache_tokens"]) - 1,
        )
    print(f"{'':66}weights  KV a token")
    for title, (weights, cache_error) in rows.items():
        print(f"{title:66}{weights:+7.1%}{cache_error:+12.1%}")
    worst = [max(abs(errors[column]) for errors in rows.values()) for column in (0, 1)]
    print(f"{f'worst of {len(rows)}':66}{worst[0]:7.1%}{worst[1]:12.1%}")


if __name__ == "__main__":
    main()
