"""Trains the model of FOLDER/config.json in PyTorch, and prints its losses and step time as JSON.

An eager run leaves the first weights and the tokens in FOLDER, so that tp-plan can do the same. As
there, weights and optimizer state are fp32, and products are bf16.
"""

import argparse
import json
import time
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    for flag in ("--seq-len", "--global-batch", "--steps"):
        parser.add_argument(flag, type=int, required=True)
    parser.add_argument("--lr", type=float, required=True)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--compile", metavar="BACKEND", help="of torch.compile; eager without it")
    options = parser.parse_args()

    torch.manual_seed(0)
    config = AutoConfig.from_pretrained(options.folder, use_cache=False)
    with torch.device(options.device):
        model = AutoModelForCausalLM.from_config(config)  # type: ignore[no-untyped-call]
        ids = torch.randint(config.vocab_size, (options.global_batch, options.seq_len))
    if options.compile:
        model.compile(backend=options.compile)
    else:
        model.save_pretrained(options.folder)
        (options.folder / "tokens.json").write_text(json.dumps(ids.tolist()))

    optimizer = torch.optim.AdamW(model.parameters(), lr=options.lr, fused=True)
    losses, seconds = [], []
    for _ in range(options.steps):
        start = time.perf_counter()
        optimizer.zero_grad()
        with torch.autocast(options.device, torch.bfloat16):
            loss = model(input_ids=ids, labels=ids).loss
        loss.backward()
        optimizer.step()
        losses.append(loss.item())  # which waits for the GPU
        seconds.append(time.perf_counter() - start)
    steps = [{"time_s": time_s} for time_s in seconds]
    print(json.dumps({"version": torch.__version__, "losses": losses, "steps": steps}))


if __name__ == "__main__":
    main()
