"""The scripts for SGLang, against its own parsers, defaults and checks."""

from statistics import mean

import pytest
from sglang_worker import resolve, stand_in_for_gpu

# The capability, and the MiB that nvidia-smi shows.
GPUS = {
    "l4": ((8, 9), 23034),
    "h100": ((9, 0), 81559),
    "h200": ((9, 0), 143771),
    "b200": ((10, 0), 183359),
}
IN_NVFP4 = {"quant_method": "modelopt", "quant_algo": "NVFP4"}
LOAD = "--task serve --concurrency 64"


def on(gpu):
    return (stand_in_for_gpu, *GPUS[gpu])


def resolved(isolated, gpu, server):
    assert server.words[0] == "serve"
    return isolated(on(gpu), resolve, server.words[1:], server.environment)


def router_settings(router):
    from sglang_router.launch_router import parse_router_args

    assert router.words[:2] == ["-m", "sglang_router.launch_router"]
    return parse_router_args(router.words[2:])


@pytest.mark.parametrize(
    ("gpu", "job"),
    [
        ("l4", "llama-3.2-3b --cluster l4:1"),
        ("b200", "llama-3.1-70b --cluster b200:2 --tp 2 --dtype nvfp4 --kv-dtype fp8"),
        ("b200", "gpt-oss-120b --cluster b200:2 --tp 2"),
        ("h200", "llama-3.1-70b --cluster h200:4 --tp 2 --pp 2 --dtype fp8"),
        ("h200", "llama-3.1-8b --cluster h200:1 --lora-rank 16 --shared-prefix 0.5"),
        ("h200", "qwen3-235b-a22b --cluster h200:8 --dp 2 --tp 4 --ep 4 --expert-tp 2"),
        ("h200", "deepseek-v3 --cluster h200:8 --dp 8 --tp 1 --ep 8"),
        ("h200", "deepseek-v3 --cluster h200:8 --tp 8 --draft-tokens 2 --acceptance 0.8"),
        ("h200", "sample:deepseek-ai--DeepSeek-V3.2 --cluster h200:8 --tp 8"),
        ("h200", "qwen3.5-35b-a3b --cluster h200:1"),
        ("h200", "gemma-3-27b --cluster h200:1"),
    ],
)
def test_a_server_has_what_was_priced(export, isolated, gpu, job):
    exported = export("sglang", f"{job} {LOAD} --disaggregate off", "serve.sh")
    (server,) = exported.started(MODEL=exported.save_config())
    own, layout, limits = resolved(isolated, gpu, server), exported.layout, exported.settings
    assert own["tp_size"] == layout["tp"] * layout["dp"]
    assert (own["pp_size"], own["attn_dp_size"]) == (layout["pp"], layout["dp"])
    assert own["ep_size"] == layout["ep"]
    assert own["moe_a2a_backend"] == "none"
    assert own["chunked_prefill_size"] == limits["max_batched_tokens"]
    assert own["max_running_requests"] == limits["max_sequences"] * layout["dp"]
    assert own["cuda_graph_config"]["decode"]["max_bs"] == limits["max_sequences"]
    assert own["mem_fraction_static"] == limits["memory_share"]
    assert not own["enable_mixed_chunk"]
    assert own["disable_overlap_schedule"] == (layout["pp"] > 1)
    assert own["disable_radix_cache"] == ("--shared-prefix" not in job)
    assert own["kv_cache_dtype"].startswith(
        "fp8" if exported.workload["kv_dtype"] == "fp8" else "b"
    )
    assert own["speculative_num_steps"] == (2 if "--draft-tokens" in job else None)


def test_separate_pools_on_several_nodes(export, isolated):
    pools = "--prefill tp=8,replicas=1 --decode dp=16,tp=1,ep=16,replicas=1"
    exported = export("sglang", f"deepseek-v3 --cluster h200:24 {LOAD} {pools}", "serve.sh")
    nodes = [
        exported.started(MODEL=exported.save_config(), NODES="a,b,c", NODE_RANK=str(rank))
        for rank in range(3)
    ]
    (router, first), (second,), (prefill,) = nodes
    for rank, server in enumerate((first, second)):
        own = resolved(isolated, "h200", server)
        assert own["disaggregation_mode"] == "decode"
        assert (own["moe_a2a_backend"], own["deepep_mode"]) == ("deepep", "low_latency")
        assert (own["nnodes"], own["node_rank"], own["dist_init_addr"]) == (2, rank, "a:29500")
    own, routed = resolved(isolated, "h200", prefill), router_settings(router)
    assert own["disaggregation_mode"] == "prefill"
    assert routed.pd_disaggregation
    assert routed.policy == "round_robin"
    url = f"http://{own['host']}:{own['port']}"
    assert routed.prefill_urls == [(url, own["disaggregation_bootstrap_port"])]
    assert routed.decode_urls == [f"http://a:{first.value('--port')}"]


@pytest.mark.parametrize(
    ("gpu", "job", "mode", "runner"),
    [
        ("h200", "deepseek-v3 --draft-tokens 2 --acceptance 0.8", "auto", "deep_gemm"),
        ("h200", "qwen3-235b-a22b", "auto", "deep_gemm"),
        ("b200", "deepseek-v3", "auto", "deep_gemm"),
        ("b200", "deepseek-v3 --dtype nvfp4", "low_latency", "flashinfer_cutedsl"),
    ],
)
def test_wide_experts_exchange_tokens_by_deepep(export, isolated, gpu, job, mode, runner):
    layout = f"--cluster {gpu}:16 --dp 16 --tp 1 --ep 16 --disaggregate off"
    exported = export("sglang", f"{job} {layout} {LOAD}", "serve.sh")
    if "nvfp4" in job:
        exported.config["quantization_config"] = IN_NVFP4
    (server,) = exported.started(MODEL=exported.save_config(), NODES="a,b", NODE_RANK="0")
    own = resolved(isolated, gpu, server)
    assert own["moe_a2a_backend"] == "deepep"
    assert (own["deepep_mode"], own["moe_runner_backend"]) == (mode, runner)
    graphs = own["cuda_graph_config"]["decode"]
    assert graphs["backend"] != "disabled"
    tokens = graphs["max_bs"] * (own["speculative_num_draft_tokens"] or 1)
    if mode == "low_latency":
        tokens = max(tokens, own["chunked_prefill_size"])
    room = int(server.environment["SGLANG_DEEPEP_NUM_MAX_DISPATCH_TOKENS_PER_RANK"])
    assert tokens <= room <= 1024


def test_a_static_batch_gets_its_replicas_and_a_router(export, isolated):
    job = "llama-3.1-70b --cluster h200:4 --task infer --dp 2 --tp 2 --batch 64"
    exported = export("sglang", job, "serve.sh")
    router, *servers = exported.started(MODEL=exported.save_config())
    assert len(router_settings(router).worker_urls) == len(servers) == 2
    own = resolved(isolated, "h200", servers[1])
    assert own["tp_size"] == 2
    assert own["max_running_requests"] >= 32


@pytest.mark.parametrize(
    ("gpu", "model", "tp", "dp"),
    [
        ("h200", "deepseek-v3", 8, 1),
        ("h200", "deepseek-v3", 1, 8),
        ("h100", "llama-3.1-70b", 4, 1),
        ("l4", "llama-3.2-3b", 1, 1),
        ("b200", "llama-3.1-8b", 1, 1),
    ],
)
def test_the_usual_limits_are_its_defaults(export, isolated, gpu, model, tp, dp):
    """The launch of a small static batch keeps the usual budget and share."""
    layout = f"--tp {tp} --dp {dp} --pp 1" + (f" --ep {tp * dp}" if "deepseek" in model else "")
    job = f"{model} --cluster {gpu}:{tp * dp} --task infer --batch {dp} {layout}"
    exported = export("sglang", job, "serve.sh")
    folder = exported.save_config()
    (server,) = exported.started(MODEL=folder)
    words = f"--model-path {folder} --tp-size {tp * dp} --attn-dp-size {dp}".split()
    own = isolated(on(gpu), resolve, words, {})
    assert int(server.value("--chunked-prefill-size")) == own["chunked_prefill_size"] * dp
    share = float(server.value("--mem-fraction-static"))
    assert share == pytest.approx(own["mem_fraction_static"], abs=0.01)


def test_the_benchmark_spreads_lengths_around_their_means(export):
    load = "--input-len 200 --output-len 20 --length-spread 0.5 --concurrency 4 --requests 400"
    exported = export("sglang", f"llama-3.2-1b --cluster h100:1 --task serve {load}", "serve.sh")
    _warm_up, *asked = exported.benchmark()
    assert len(asked) == 400
    assert all(each.ignores_end for each in asked)
    for lengths, planned in (
        ([len(each.prompt) for each in asked], 200),
        ([each.output_len for each in asked], 20),
    ):
        assert mean(lengths) == pytest.approx(planned, rel=0.05)
        assert min(lengths) == pytest.approx(planned * 0.5, rel=0.11)
        assert max(lengths) == pytest.approx(planned * 1.5, rel=0.05)
    assert exported.compare()
