import megatron_worker
import pytest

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


@pytest.mark.parametrize("job", [*JOBS, *FAMILY_JOBS])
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
    assert (started.fp8 and started.fp8_recipe) == {"fp8": "delayed", "mxfp8": "mxfp8"}.get(dtype)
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
        assert planned == pytest.approx(started.stages, rel=0.01)


EXPERTS = "qwen3-30b-a3b --cluster h200:32 --ep 8 --cp 1 --zero 1 --recompute selective"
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
    exported = export("megatron", f"{EXPERTS} --micro-batch 1 {flags}", "launch.sh")
    words, environment = exported.run_script("torchrun")
    setup = (megatron_worker.stand_in_for_gpu,)
    started = isolated(setup, megatron_worker.start, words, environment, exported.devices)
    messages, experts, weights = OVERLAP_JOBS[flags]
    assert started.overlap_p2p_comm == started.overlap_p2p_comm_warmup_flush == messages
    assert started.overlap_moe_expert_parallel_comm == experts
    assert started.delay_wgrad_compute == weights
    assert environment["CUDA_DEVICE_MAX_CONNECTIONS"] == ("32" if experts else "1")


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
