"""The commands' flags as keywords. `tp-plan COMMAND --help` explains each."""

import difflib
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Literal, TypeAlias, TypedDict

from tp_plan._core import InputError

Path: TypeAlias = str | os.PathLike[str]
Precision: TypeAlias = Literal["fp32", "bf16", "fp16", "fp8", "mxfp8", "nvfp4", "mxfp4", "fp4"]
ExportTarget: TypeAlias = Literal[
    "megatron",
    "torchtitan",
    "deepspeed",
    "transformers",
    "vllm",
    "sglang",
    "trtllm",
    "dtensor",
    "pytorch",
]
Time: TypeAlias = str | float  # "30ms", or seconds


class SearchOptions(TypedDict, total=False):
    task: Literal["train", "infer", "serve"] | None
    target: str | None
    set: Mapping[str, str | bool | float] | None
    dtype: Precision | None
    seq_len: int | None
    global_batch: int | None
    tp_overlap: bool | None
    expert_imbalance: float | None
    expert_capacity: float | None
    headroom: str | Literal[0] | None  # "4GiB" or "5%"
    host_memory: str | None  # "128GiB"

    input_len: int | None
    output_len: int | None
    batch: int | None
    objective: Literal["latency", "throughput"] | None
    max_first_token: Time | None
    max_token_time: Time | None
    kv_dtype: Precision | None

    request_rate: float | None
    concurrency: int | None
    arrivals: Literal["poisson", "even", "burst"] | None
    requests: int | None
    length_spread: float | None
    trace: Path | None
    shared_prefix: float | None
    draft_tokens: int | None
    acceptance: float | None
    seed: int | None
    percentile: float | None
    disaggregate: bool | None
    prefill: Mapping[str, float] | None  # {"tp": 4, "replicas": 2}
    decode: Mapping[str, float] | None

    optimizer: Literal["adamw", "sgd", "adam8bit", "muon"] | None
    base_weights: str | None
    reference_model: bool | None
    mean_len: int | None
    packing: bool | None
    mtp: int | None
    freeze: Sequence[str] | None
    lora_rank: int | None
    lora_alpha: float | None
    lora_on: Sequence[str] | None

    dp: int | None
    tp: int | None
    pp: int | None
    cp: int | None
    cp_exchange: Literal["ring", "all-to-all"] | None
    ep: int | None
    expert_tp: int | None
    schedule: (
        Literal["gpipe", "1f1b", "interleaved", "zero-bubble", "zero-bubble-v", "dualpipe-v"] | None
    )
    virtual_stages: int | None
    zero: int | None
    zero_group: int | None
    recompute: Literal["none", "selective", "full"] | None
    offload: Literal["none", "optimizer", "all"] | None
    offload_activations: bool | None
    chunked_loss: bool | None
    micro_batch: int | None
    sequence_parallel: bool | None
    strategy: Mapping[str, str] | None
    sharding: Mapping[str, str] | None


class PlanOptions(SearchOptions, total=False):
    fewest_devices: bool | None
    sweep: str | Sequence[int] | None
    token_budget: str | float | None
    price: float | None
    memory_front: bool | None
    why: bool | None
    operators: bool | None


class LaunchOptions(TypedDict, total=False):
    timeout: float | None  # acts only under mpirun or srun


class CompareOptions(TypedDict, total=False):
    step_time: Time | None
    out_of_memory: bool | None


class CalibrateOptions(CompareOptions, LaunchOptions, total=False):
    pass


class TuneOptions(SearchOptions, LaunchOptions, total=False):
    rounds: int | None
    steps: int | None


class SimulateOptions(TypedDict, total=False):
    trace: Path | None
    program: Path | None
    batches: Path | None
    all_ranks: bool | None
    slow_device: Mapping[int, float] | None
    slow_link: Mapping[str, float] | None


class VerifyOptions(LaunchOptions, total=False):
    backend: Literal["cpu", "cuda"] | None
    dtype: Literal["fp32", "bf16", "fp16"] | None


class RunOptions(VerifyOptions, total=False):
    weights: Path | None
    inputs: Path | None
    steps: int | None
    profile: bool | None
    dump: Path | None
    seed: int | None
    data: Path | None
    pack: bool | None
    truncate: bool | None
    shuffle: bool | None
    token_dtype: Literal["uint16", "uint32"] | None
    lr: float | None
    warmup_steps: int | None
    lr_decay: Literal["constant", "linear", "cosine"] | None
    min_lr: float | None
    total_steps: int | None
    adam_beta1: float | None
    adam_beta2: float | None
    adam_eps: float | None
    weight_decay: float | None
    decay_vectors: bool | None
    clip_grad_norm: float | None
    dropout: bool | None
    balancing_loss: float | None
    epochs: float | None
    loss_scale: float | None
    eval_data: Path | None
    eval_every: int | None
    eval_batches: int | None
    metrics: Path | None
    save: Path | None
    save_every: int | None
    overwrite: bool | None
    resume: Path | None
    restart_data: bool | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    stop_token: int | str | Sequence[int | str] | None


_KEYWORDS = {"cluster", "tokens", "to"}.union(
    *(
        kind.__annotations__
        for kind in (PlanOptions, CalibrateOptions, TuneOptions, SimulateOptions, RunOptions)
    )
)


def _words(name: str, value: object) -> list[str]:
    if isinstance(value, bool):
        return ["on" if value else "off"]
    if isinstance(value, str | os.PathLike):
        return [os.fspath(value)]
    if isinstance(value, Mapping):
        return [f"{key}={each}" for key, each in value.items()]
    if isinstance(value, Iterable):
        words = [str(each) for each in value]
        return [",".join(words)] if name == "sweep" else words
    if name in ("max_first_token", "max_token_time", "step_time"):
        return [f"{value}s"]
    return [str(int(value) if isinstance(value, float) and value.is_integer() else value)]


def flags(function: str, options: Mapping[str, object], kind: type) -> list[tuple[str, str]]:
    """Turns keywords into the names and texts that the option tables read. None is left out."""
    for name in sorted(options.keys() - kind.__annotations__.keys()):
        near = difflib.get_close_matches(name, kind.__annotations__, n=1)
        remedy = f"did you mean '{near[0]}'?" if near else f"see `tp-plan {function} --help`"
        raise TypeError(f"{function}() has no option '{name}'; {remedy}")
    stated = {name: value for name, value in options.items() if value is not None}
    return [(name, word) for name, value in stated.items() for word in _words(name, value)]


def in_keywords(error: InputError) -> InputError:
    """The same refusal, with flags spelt as a Python caller writes them."""

    def keyword(flag: re.Match[str]) -> str:
        name = flag[1].replace("-", "_")
        return name if name in _KEYWORDS else flag[0]

    return InputError(re.sub(r"(?<![\w-])--([a-z][a-z0-9-]*)", keyword, str(error)))
