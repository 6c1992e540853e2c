from typing import Any

import megatron_worker
import pytest
from conftest import command

JOBS = [
    "llama-3-70b --cluster h100:64",
    "llama-3.1-405b --cluster h100:1024 --tp 8 --pp 16 --virtual-stages 2",
    "llama-3-8b --cluster h100:16 --tp 2 --pp 2 --cp 2 --virtual-stages 4 --recompute selective",
    "llama-3-8b --cluster h100:8 --tp 1 --pp 1 --zero 3 --recompute full",
    "llama-3-8b --cluster h100:12 --tp 4 --pp 3 --sequence-parallel on --tp-overlap on --dtype fp8",
    "gpt2 --cluster v100:8 --tp 2 --optimizer sgd",
    "qwen2.5-7b --cluster a100:8",
    "qwen3-8b --cluster h100:8 --cp 2 --cp-exchange all-to-all",
    "mistral-7b-v0.1 --cluster h100:8",
    "nemotron-4-340b --cluster h100:768",
    "mixtral-8x7b --cluster h100:32",
    "mixtral-8x7b --cluster h100:64 --tp 2 --ep 4 --expert-tp 2 --expert-capacity 1.5",
    "qwen3-30b-a3b --cluster h100:32 --ep 8",
    "deepseek-v2-lite --cluster h100:16",
    "deepseek-v3 --cluster h100:1024 --pp 16 --ep 64 --tp 1",
    "gpt-oss-20b --cluster h100:16",
    "llama-3-8b --cluster b200:8 --tp 2 --dtype nvfp4",
    "qwen3-30b-a3b --cluster gb300:16 --ep 8 --dtype mxfp8",
    "llama-3-8b --cluster mi300x:8 --tp 1 --cp 1",
    "llama-3-70b --cluster mi355x:16 --tp 8 --dtype fp8",
]
EXPERTS = "qwen3-30b-a3b --cluster h100:32 --tp 1 --pp 1 --cp 1 --ep 8 --zero 1 --recompute none"
DENSE = "llama-3-8b --cluster h100:16 --tp 2 --pp 1 --cp 1 --sequence-parallel on --zero 1"
# Each job has what must be in effect for it.
SETTING_JOBS = {
    EXPERTS: {"moe_dispatcher": "deepep", "cuda_graphs": True, "fused_permutation": True},
    f"{EXPERTS} --set moe_dispatcher=hybridep": {"moe_dispatcher": "hybridep"},
    f"{EXPERTS} --set moe_dispatcher=all-gather": {"moe_dispatcher": "all-gather"},
    f"{EXPERTS} --set moe_dispatcher=all-to-all --expert-capacity 1.5": {"cuda_graphs": True},
    f"{EXPERTS} --set fused_permutation=false --zero-group 16": {"fused_permutation": False},
    "qwen3-30b-a3b --cluster gb200:32 --ep 32": {"moe_dispatcher": "hybridep"},
    "qwen3-30b-a3b --cluster h100:32 --dtype fp8 --set fp8_recipe=delayed --recompute selective": {
        "fp8_recipe": "delayed"
    },
    "qwen3-30b-a3b --cluster h100:32 --ep 8 --recompute selective --set recompute_experts=true": {
        "recompute_experts": True,
        "cuda_graphs": False,
    },
    "gpt-oss-20b --cluster h100:16 --tp 1 --pp 1 --ep 8 --zero 1 --recompute none": {
        "cuda_graphs": True
    },
    "deepseek-v2-lite --cluster h100:16 --tp 2 --ep 8 --zero 1 --recompute none": {
        "tp_overlap": False,
        "cuda_graphs": True,
    },
    "nemotron-3-nano --cluster h200:32 --tp 2 --ep 8 --zero 1 --recompute none": {
        "cuda_graphs": True
    },
    f"{DENSE} --recompute none": {"cuda_graphs": True, "tp_overlap": True},
    f"{DENSE} --recompute full --zero-group 4": {"cuda_graphs": False},
    f"{DENSE} --set cuda_graphs=false --set fused_cross_entropy=false --set tp_overlap=false": {
        "cuda_graphs": False,
        "fused_cross_entropy": False,
        "tp_overlap": False,
    },
    f"{DENSE} --dtype fp8 --set fp8_recipe=blockwise": {"fp8_weights": True},
    f"{DENSE} --dtype fp8 --set fp8_weights=false": {"fp8_weights": False},
    "llama-3-8b --cluster h100:8 --tp 8 --dtype fp8": {"fp8_weights": True},
    "llama-3-8b --cluster h100:16 --tp 1 --pp 1 --cp 1 --zero 3 --zero-group 8": {},
}
QUANTISED_BITS = {"fp8": 8, "mxfp8": 8.25, "nvfp4": 4.5}
DISPATCHERS = {
    "all-to-all": "MoEAlltoAllTokenDispatcher",
    "all-gather": "MoEAllGatherTokenDispatcher",
    "deepep": "_DeepepManager",
    "hybridep": "_HybridEPManager",
}
# Each job has the settings that leave no trace in the parameters' shapes.
FAMILY_JOBS = {
    "type:smollm3 --cluster h100:8 --tp 2": {"no_rope_freq": [0, 0, 0, 1] * 9},
    "sample:Qwen--Qwen3-VL-32B-Instruct --cluster h100:32": {"rotary_base": 5_000_000},
    "sample:moonshotai--Kimi-K2.5 --cluster h200:512 --tp 1 --pp 8 --ep 64 --cp 1": {
        "rotary_scaling_factor": 64,
        "original_max_position_embeddings": 4096,
    },
    "glm-4.7 --cluster h200:256 --tp 2 --pp 8 --ep 16 --cp 1 --mtp 1": {
        "rotary_percent": 0.5,
        "mtp_loss_scaling_factor": 0.1,
    },
    "type:glm4_moe_lite --cluster h100:16 --tp 1 --pp 2 --cp 1": {"rope_type": "rope"},
    "type:hy_v3 --cluster h200:128 --tp 2 --pp 4 --ep 32 --cp 1": {
        "moe_router_score_function": "sigmoid",
        "moe_router_topk_scaling_factor": 2.826,
    },
    "deepseek-v3 --cluster h100:1024 --pp 16 --ep 64 --tp 1 --virtual-stages 2 --mtp 1": {},
    "qwen3-next-80b-a3b --cluster h100:64 --tp 1 --pp 2 --cp 2 --ep 16": {
        "linear_attention_freq": [1, 1, 1, 0] * 12,
        "layernorm_zero_centered_gamma": True,
        "rotary_percent": 0.25,
    },
    "qwen3.5-27b --cluster h100:32 --tp 8 --pp 2 --cp 2 --mtp 1 --recompute selective": {},
    "qwen3.5-397b-a17b --cluster h200:256 --tp 2 --pp 4 --ep 32 --cp 1 --dtype fp8": {},
    "nemotron-3-nano --cluster h100:32 --tp 4 --cp 4 --pp 1 --recompute full": {
        "position_embedding_type": "none",
        "squared_relu": True,
    },
    "nemotron-3-super --cluster h100:128 --tp 2 --pp 2 --virtual-stages 2 --ep 16 --mtp 1": {},
    "deepseek-v3.2 --cluster h200:512 --tp 2 --pp 8 --ep 64 --cp 2": {
        "dsa_indexer_topk": 2048,
        "dsa_indexer_rope_interleaved": False,
        "dsa_kernel_backend": "cudnn",
    },
    "glm-5.2 --cluster b200:512 --tp 1 --pp 8 --ep 64 --cp 1 --mtp 1": {
        "dsa_indexer_rope_interleaved": True,
        "dsa_indexer_topk_freq": 4,
    },
    "deepseek-v4-flash --cluster h200:256 --pp 4 --ep 64 --recompute full": {
        "moe_num_hash_layers": 3,
        "moe_router_score_function": "sqrtsoftplus",
        "activation_func_clamp_value": 10,
        "csa_window_size": 128,
        "csa_compress_rotary_base": 160_000,
        "rotary_base": 10_000,
        "original_max_position_embeddings": 65536,
        "recompute_num_layers": 2,
    },
}


def check_settings(exported: Any, started: Any, environment: dict[str, str]) -> None:
    """What the plan was priced at is what Megatron has built."""
    settings, layout = exported.settings, exported.layout
    assert started.cross_entropy_loss_fusion == settings["fused_cross_entropy"]
    assert (started.cuda_graph_impl == "transformer_engine") == settings["cuda_graphs"]
    assert started.overlaps == {settings.get("tp_overlap", False)}
    assert started.moe_permute_fusion == settings.get("fused_permutation", False)
    assert started.fp8_param_gather == settings.get("fp8_weights", False)
    dtype = exported.workload["dtype"]
    recipe = "mxfp8" if dtype == "mxfp8" else settings.get("fp8_recipe")
    assert (started.fp8 and started.fp8_recipe) == recipe
    if started.num_moe_experts:
        dispatcher = settings.get("moe_dispatcher", "all-to-all")
        assert started.dispatchers == {DISPATCHERS[dispatcher]}
        assert started.moe_router_dtype == "fp32"
        recomputes = started.recompute_granularity and "moe" in started.recompute_modules
        assert bool(recomputes) == settings.get("recompute_experts", False)
        installs = " ".join(exported.launch["installs"])
        assert ("DeepEP" in installs) == (dispatcher in ("deepep", "hybridep"))
        assert ("USE_MNNVL" in environment) == (dispatcher == "hybridep")
    if layout["zero"] > 0:
        copies = started.num_distributed_optimizer_instances
        assert copies * layout["zero_shards"] == layout["dp"] * layout["cp"]


def check_log_is_read(exported: Any, started: Any, job: str) -> None:
    """The arguments as Megatron has printed them agree with the plan, and describe its job."""
    lines = (f" iteration {n}/ 3 | elapsed time per iteration (ms): 9e+5 |\n" for n in (1, 2, 3))
    compared = exported.compare(started.printed + "".join(lines))
    assert compared["measured_s"] == 900
    assert {"hidden size", "global batch", "tp", "recompute"} <= set(compared["log"]["checked"])
    assert not compared["log"]["caveats"]
    if job in FAMILY_JOBS or "nemotron-3" in job:
        return
    words = job.split()
    log, cluster = str(exported.path.parent / "train.log"), words[words.index("--cluster") + 1]
    alone = command("compare", log, "--cluster", cluster)
    for key in ("dp", "tp", "pp", "cp", "ep", "zero", "micro_batches", "virtual_stages"):
        assert alone["runs"][0]["layout"][key] == exported.layout[key], key
    # A measured run is priced with balanced experts.
    if not started.num_moe_experts:
        assert alone["runs"][0]["step_time_s"] == pytest.approx(exported.step_time_s, rel=0.02)


@pytest.mark.parametrize("job", [*JOBS, *SETTING_JOBS, *FAMILY_JOBS])
def test_megatron_takes_the_command(export, isolated, job):
    exported = export("megatron", job, "launch.sh")
    words, environment = exported.run_script("torchrun")
    setup = (megatron_worker.stand_in_for_gpu,)
    started = isolated(setup, megatron_worker.start, words, environment, exported.devices)
    layout = exported.layout
    assert started.data_parallel_size == layout["dp"]
    assert started.tensor_model_parallel_size == layout["tp"]
    assert started.pipeline_model_parallel_size == layout["pp"]
    assert started.context_parallel_size == layout["cp"]
    assert started.expert_model_parallel_size == layout["ep"]
    assert (started.virtual_pipeline_model_parallel_size or 1) == layout["virtual_stages"]
    assert started.sequence_parallel == layout["sequence_parallel"]
    dtype = exported.workload["dtype"]
    assert (started.fp4 and started.fp4_recipe) == ("nvfp4" if dtype == "nvfp4" else None)
    assert SETTING_JOBS.get(job, {}).items() <= exported.settings.items()
    check_settings(exported, started, environment)
    check_log_is_read(exported, started, job)
    assert not started.create_attention_mask_in_dataloader
    assert not started.num_moe_experts or started.moe_aux_loss_coeff > 0
    for setting, value in FAMILY_JOBS.get(job, {}).items():
        assert getattr(started, setting) == value, setting

    # Megatron adds a norm before latent attention's queries, if they are not compressed.
    has_extra_norm = started.multi_latent_attention and not started.q_lora_rank
    extra = started.num_layers * started.hidden_size if has_extra_norm else 0
    assert started.parameters == exported.parameters + extra
    # The plan trains all but the indexers, and has no loss for them.
    assert not started.dsa_indexer_loss_coeff
    untrained = exported.parameters - exported.inspected["trained_parameters"]
    assert started.frozen == (untrained if started.dsa_indexer_n_heads else 0)
    if layout["zero"] < 3:
        planned = [stage["bytes_by_kind"]["weights"] / 2 for stage in exported.stages]
        planned[0] -= exported.inspected["tower_parameters"] / layout["tp"]  # which are not built
        # Where tp exceeds the KV heads, the plan copies their matrices and Megatron splits them.
        # Beside 16-bit matrices, Transformer Engine keeps quantised ones by rows and by columns.
        bits = 0 if started.fp8_param_gather else QUANTISED_BITS.get(dtype, 0)
        pairs = zip(started.stages, started.matrices, strict=True)
        held = [elements + matrices * 2 * bits / 16 for elements, matrices in pairs]
        assert planned == pytest.approx(held, rel=0.01)


OVERLAPPED = "qwen3-30b-a3b --cluster h200:32 --ep 8 --cp 1 --zero 1 --recompute selective"
# Whether messages between stages, the experts' exchange and the weight gradients are overlapped.
OVERLAP_JOBS = {
    "--tp 1 --pp 1": (False, True, True),
    "--tp 1 --pp 4 --schedule 1f1b": (False, False, False),
    "--tp 2 --pp 2 --virtual-stages 4 --tp-overlap off": (True, True, True),
    "--tp 2 --pp 2 --virtual-stages 4 --tp-overlap on": (True, True, False),
    "--tp 1 --pp 4 --virtual-stages 2 --set expert_overlap=off": (True, False, False),
    "--tp 1 --pp 4 --virtual-stages 2 --set pipeline_overlap=off": (False, True, True),
}


@pytest.mark.parametrize("flags", OVERLAP_JOBS)
def test_megatron_overlaps_what_is_priced(export, isolated, flags):
    exported = export("megatron", f"{OVERLAPPED} --micro-batch 1 {flags}", "launch.sh")
    words, environment = exported.run_script("torchrun")
    setup = (megatron_worker.stand_in_for_gpu,)
    started = isolated(setup, megatron_worker.start, words, environment, exported.devices)
    messages, experts, weights = OVERLAP_JOBS[flags]
    assert started.overlap_p2p_comm == started.overlap_p2p_comm_warmup_flush == messages
    assert started.overlap_moe_expert_parallel_comm == experts
    assert started.delay_wgrad_compute == weights
    assert environment["CUDA_DEVICE_MAX_CONNECTIONS"] == ("32" if experts else "1")


def test_what_megatron_forbids_is_refused(export: Any) -> None:
    dense = export("megatron", DENSE, "launch.sh")
    assert dense.refuses("--dtype fp8 --set fp8_recipe=rowwise", "megatron has only delayed")
    assert dense.refuses("--optimizer sgd", "its distributed optimizer has no SGD")
    experts = export("megatron", EXPERTS, "launch.sh")
    assert experts.refuses("--zero-group 4", "does not divide tp times ZeRO's 4 shards")


def test_frozen_indexers_save_nothing_for_a_loss(export, isolated):
    job = "deepseek-v4-flash --cluster h200:256 --pp 4 --ep 64"
    exported = export("megatron", job, "launch.sh")
    words, environment = exported.run_script("torchrun")
    setup = (megatron_worker.stand_in_for_gpu,)
    kernels = isolated(
        setup, megatron_worker.indexed_attention_kernels, words, environment, exported.devices
    )
    assert kernels == ["indexer_topk", "csa_sparse_attn"]
    assert "fast-hadamard-transform" in " ".join(exported.launch["installs"])
