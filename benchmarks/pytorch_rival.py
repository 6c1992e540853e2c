"""One PyTorch process of versus_pytorch.py. It answers each line of input with a line of JSON."""

import argparse
import gc
import json
import sys
import time
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from pytorch_decoder import Decoder
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import loss_parallel
from transformers import AutoModelForCausalLM

Work = Callable[[], dict[str, Any]]


def load(folder: Path) -> Any:
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def training(folder: Path, ids: torch.Tensor, options: argparse.Namespace) -> Work:
    model = Decoder(load(folder))
    if options.ranks > 1:
        torch.distributed.init_process_group(
            "gloo", f"file://{folder}/meeting", world_size=options.ranks, rank=options.rank
        )
        model.split(init_device_mesh("cpu", (options.ranks,)))
    for whole in model.parameters():
        if not isinstance(whole, DTensor):
            whole.data = whole.data.clone()  # lets go of the mapped checkpoint
    # The fused optimizer takes no group that mixes the two kinds of tensor.
    groups = [
        [each for each in model.parameters() if isinstance(each, DTensor) == is_split]
        for is_split in (False, True)
    ]
    optimizer = torch.optim.AdamW(
        [{"params": group} for group in groups if group], lr=options.lr, fused=True
    )

    def step() -> dict[str, Any]:
        with loss_parallel() if options.ranks > 1 else nullcontext():
            loss = model(ids)
            loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return {"loss": loss.item()}

    return step


def generation(folder: Path, ids: torch.Tensor, output_len: int) -> Work:
    model = load(folder)
    model.generation_config.eos_token_id = None

    def generate() -> dict[str, Any]:
        clock = TokenClock()
        with torch.inference_mode():
            out = model.generate(ids, max_new_tokens=output_len, do_sample=False, streamer=clock)
        return {
            "tokens": out[:, ids.shape[1] :].tolist(),
            "token_s": (clock.times[-1] - clock.times[1]) / (output_len - 1),
        }

    return generate


class TokenClock:
    """`generate` hands it the prompt, and then each token."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, _: torch.Tensor) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


def peak_bytes() -> int:
    return 1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("tokens", type=Path)
    for flag, default in {"--threads": 1, "--ranks": 1, "--rank": 0, "--output-len": 0}.items():
        parser.add_argument(flag, type=int, default=default)
    parser.add_argument("--lr", type=float)
    options = parser.parse_args()

    torch.set_num_threads(options.threads)
    ids = torch.tensor(json.loads(options.tokens.read_text()))
    if options.output_len:
        work = generation(options.folder, ids, options.output_len)
    else:
        work = training(options.folder, ids, options)
    gc.collect()
    Path("/proc/self/clear_refs").write_text("5")  # so that the peak leaves out the loading
    for _ in sys.stdin:
        start = time.perf_counter()
        answer = work()
        answer |= {"time_s": time.perf_counter() - start, "peak_bytes": peak_bytes()}
        print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    main()
