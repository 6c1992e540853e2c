"""The CPU time and peak memory of tracing Flux without its weights, and planning it for 64 GPUs."""

import resource
import time
from typing import Any

import torch
from diffusers import FluxTransformer2DModel

import tp_plan

SHAPES = {
    "hidden_states": (1, 4096, 64),
    "encoder_hidden_states": (1, 512, 4096),
    "pooled_projections": (1, 768),
    "timestep": (1,),
    "guidance": (1,),
    "img_ids": (4096, 3),
    "txt_ids": (512, 3),
}


def main() -> None:
    print(f"{time.process_time():5.1f} s after the imports")
    with torch.device("meta"):
        module: Any = FluxTransformer2DModel(guidance_embeds=True)  # type: ignore[no-untyped-call]
        inputs = {name: torch.zeros(shape) for name, shape in SHAPES.items()}
    model = tp_plan.trace(module, kwargs=inputs)
    print(f"{time.process_time():5.1f} s after tracing {model['parameters']:,} parameters")
    for target in ("pytorch", "native"):
        step = tp_plan.plan(model, "h100:64", target=target)["prediction"]["step_time_s"]
        print(f"{time.process_time():5.1f} s after planning for {target} ({step:.2f} s a step)")
    print(f"{resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9:.2f} GB at the peak")


if __name__ == "__main__":
    main()
