"""Traces the model of a config of transformers or diffusers, without weights. The command line
starts this with the config on standard input, and reads the graph from standard output."""

from __future__ import annotations

import contextlib
import importlib
import inspect
import json
import sys
from typing import Any

import torch
from torch import nn

from tp_plan._core import InputError
from tp_plan._tracing.tracer import trace_module

_BATCH = 2
_TOKENS = 512
_TEXT_TOKENS = 77  # of a prompt for CLIP's text encoder
_IMAGE_TOKENS = 4096  # of Flux, for an image of 1024 by 1024 pixels
_SAMPLES = 160_000  # ten seconds of sound


def _class_in(library: Any, names: list[Any]) -> Any:
    """Only a model class of the library itself, as the names come from a file."""
    found = (getattr(library, name, None) for name in names if isinstance(name, str))
    return next(
        (each for each in found if inspect.isclass(each) and issubclass(each, nn.Module)), None
    )


def _of_transformers(keys: dict[str, Any]) -> tuple[nn.Module, dict[str, Any]]:
    transformers = importlib.import_module("transformers")
    if keys["model_type"] not in transformers.CONFIG_MAPPING:
        raise InputError(f"transformers {transformers.__version__} does not define it")
    config = transformers.CONFIG_MAPPING[keys["model_type"]].from_dict(keys)
    own = _class_in(transformers, keys.get("architectures") or [])
    model = (
        own(config) if own else transformers.AutoModel.from_config(config, trust_remote_code=False)
    )
    text, vision = config.get_text_config(), getattr(config, "vision_config", config)
    limits = ("max_position_embeddings", "max_target_positions")
    tokens = min([_TOKENS, *(n for key in limits if (n := getattr(text, key, None)) and n > 0)])
    side = getattr(vision, "image_size", 224)
    makers = {
        "input_ids": lambda: torch.zeros(_BATCH, tokens, dtype=torch.long),
        "pixel_values": lambda: torch.zeros(
            _BATCH,
            getattr(vision, "num_channels", 3),
            *([side] * 2 if isinstance(side, int) else side),
        ),
        "input_features": lambda: torch.zeros(
            _BATCH, config.num_mel_bins, 2 * config.max_source_positions
        ),
        "input_values": lambda: torch.zeros(_BATCH, _SAMPLES),
    }
    if model.main_input_name not in makers:
        raise InputError(f"no example of its {model.main_input_name} is known; use tp_plan.trace")
    inputs = {model.main_input_name: makers[model.main_input_name]()}
    if vision is not config:
        inputs |= {name: makers[name]() for name in ("input_ids", "pixel_values")}
    if "decoder_input_ids" in inspect.signature(model.forward).parameters:
        inputs["decoder_input_ids"] = makers["input_ids"]()
    return model, inputs


def _of_diffusers(keys: dict[str, Any]) -> tuple[nn.Module, dict[str, Any]]:
    own = _class_in(importlib.import_module("diffusers"), [keys["_class_name"]])
    if own is None:
        raise InputError(
            f"diffusers has no network {keys['_class_name']}; name a pipeline's folder"
        )
    model = own.from_config(keys)
    config = model.config
    takes = list(inspect.signature(model.forward).parameters)
    side = config.get("sample_size") or 64
    latent = (config.get("in_channels"), *([side] * 2 if isinstance(side, int) else side))
    is_flat = "img_ids" in takes
    text = (
        config.get("joint_attention_dim")
        or config.get("caption_channels")
        or config.get("cross_attention_dim")
    )
    tokens = _TOKENS if is_flat else _TEXT_TOKENS
    shapes = {
        takes[0]: (_BATCH, _IMAGE_TOKENS, latent[0]) if is_flat else (_BATCH, *latent),
        "timestep": (_BATCH,),
        "encoder_hidden_states": text and (_BATCH, tokens, text),
        "pooled_projections": (_BATCH, config.get("pooled_projection_dim")),
        "guidance": config.get("guidance_embeds") and (_BATCH,),
        "img_ids": (_IMAGE_TOKENS, 3),
        "txt_ids": (tokens, 3),
    }
    inputs = {name: torch.zeros(shape) for name, shape in shapes.items() if name in takes and shape}
    if "class_labels" in takes and (
        config.get("num_embeds_ada_norm") or config.get("num_class_embeds")
    ):
        inputs["class_labels"] = torch.zeros(_BATCH, dtype=torch.long)
    return model, inputs


def graph_of(keys: dict[str, Any]) -> dict[str, Any]:
    with torch.device("meta"):
        model, inputs = (_of_transformers if "model_type" in keys else _of_diffusers)(keys)
    graph = trace_module(model.train(), (), inputs).graph
    shapes = ", ".join(
        f"{name} [{', '.join(map(str, ['batch', *x.shape[1:]] if len(x) == _BATCH else x.shape))}]"
        for name, x in inputs.items()
    )
    graph["notes"].insert(
        0, f"{graph['name']} was traced on {shapes}; tp_plan.trace takes other inputs"
    )
    return graph


def main() -> None:
    try:
        with contextlib.redirect_stdout(sys.stderr):
            graph = graph_of(json.load(sys.stdin))
    except Exception as error:  # whatever the library raises is the cause to report
        sys.exit("; ".join(line.strip() for line in str(error).splitlines() if line.strip()))
    json.dump(graph, sys.stdout)
