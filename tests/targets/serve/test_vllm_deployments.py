"""The scripts of plans for serving, against the parsers and the checks of vLLM and its router."""

import json
import os
from types import SimpleNamespace
from typing import Any

import pytest
import vllm_core
from expert_loading import stand_in_for_humming
from vllm_worker import build_stage, engine_config

HOPPER = (vllm_core.prepare, (9, 0))
LOAD = "--task serve --concurrency 64"
POOLS = "--prefill tp=2,replicas=2 --decode tp=4,replicas=3"


def settings(words: list[str], environment: dict[str, str], folder: str) -> SimpleNamespace:
    import vllm.envs

    assert all(key in vllm.envs.environment_variables for key in environment if "VLLM" in key)
    os.environ.update(environment)
    config = engine_config(words, folder)
    drafts, transfer = config.speculative_config, config.kv_transfer_config
    parallel, scheduler = config.parallel_config, config.scheduler_config
    return SimpleNamespace(
        layout={
            "tp": parallel.tensor_parallel_size,
            "pp": parallel.pipeline_parallel_size,
            "dp": parallel.data_parallel_size,
        },
        limits={
            "max_batched_tokens": scheduler.max_num_batched_tokens,
            "max_sequences": scheduler.max_num_seqs,
            "memory_share": config.cache_config.gpu_memory_utilization,
        },
        captured=config.compilation_config.decode_cudagraph_capture_request_sizes[-1],
        overlaps=scheduler.async_scheduling and scheduler.enable_chunked_prefill,
        reuses_prefixes=config.cache_config.enable_prefix_caching,
        exchange=parallel.all2all_backend,
        node=(parallel.nnodes, parallel.node_rank, parallel.master_addr),
        drafts=drafts and (drafts.method, drafts.num_speculative_tokens),
        role=transfer and (transfer.kv_connector, transfer.kv_role),
    )


def resolved(isolated, exported, server):
    return isolated(HOPPER, settings, server.words, server.environment, exported.save_config())


def router_settings(words: list[str]) -> Any:
    from vllm_router.launch_router import parse_router_args

    return parse_router_args(words)


@pytest.mark.parametrize(
    "job",
    [
        "llama-3.1-8b --cluster l40s:1 --kv-dtype fp8",
        "llama-3.1-70b --cluster h100:4 --tp 2 --pp 2 --set max_sequences=700",
        "qwen3-30b-a3b --cluster h100:4 --dp 4 --tp 1 --ep 4 --shared-prefix 0.5",
        "qwen3.5-35b-a3b --cluster h100:2 --tp 2 --pp 1 --draft-tokens 2 --acceptance 0.8",
        "deepseek-v3 --cluster h200:8 --tp 8 --pp 1 --draft-tokens 3 --acceptance 0.7",
    ],
)
def test_a_server_has_what_was_priced(export, isolated, job):
    exported = export("vllm", f"{job} {LOAD} --disaggregate off", "serve.sh")
    (server,) = exported.started()
    own = resolved(isolated, exported, server)
    assert own.layout == {key: exported.layout[key] for key in own.layout}
    assert own.limits == {key: exported.settings[key] for key in own.limits}
    assert own.captured == exported.settings["max_sequences"]
    assert own.overlaps
    assert own.reuses_prefixes == ("--shared-prefix" in job)
    assert own.exchange == "allgather_reducescatter" or exported.layout["ep"] == 1
    words = job.split()
    drafts = int(words[words.index("--draft-tokens") + 1]) if "--draft-tokens" in words else 0
    assert own.drafts == (("mtp", drafts) if drafts else None)


def test_a_model_without_drafting_layers_takes_a_head(export, isolated, tmp_path):
    job = f"llama-3.1-8b --cluster h100:1 {LOAD} --draft-tokens 3 --acceptance 0.7"
    exported = export("vllm", job, "serve.sh")
    head = tmp_path / "a head"
    head.mkdir()
    keys = {"num_hidden_layers": 1, "architectures": ["LlamaForCausalLMEagle3"]}
    (head / "config.json").write_text(json.dumps(exported.config | keys))
    (server,) = exported.started(DRAFT_MODEL=str(head))
    assert resolved(isolated, exported, server).drafts == ("eagle3", 3)


def test_replicas_stand_behind_a_round_robin_router(export):
    job = f"llama-3.1-8b --cluster h100:4 {LOAD} --tp 2 --pp 1 --dp 2 --disaggregate off"
    router, *servers = export("vllm", job, "serve.sh").started(CUDA_VISIBLE_DEVICES="4,5,6,7")
    assert [each.environment["CUDA_VISIBLE_DEVICES"] for each in servers] == ["4,5", "6,7"]
    own = router_settings(router.words)
    assert own.worker_urls == [f"http://127.0.0.1:{each.value('--port')}" for each in servers]
    assert (own.policy, own.host, own.port) == ("round_robin", "127.0.0.1", 8000)


def test_separate_pools_pass_their_caches_over_nixl(export, isolated):
    exported = export("vllm", f"llama-3.1-70b --cluster h200:16 {LOAD} {POOLS}", "serve.sh")
    router, *servers = exported.started(NODES="a,b", NODE_RANK="0")
    servers += exported.started(NODES="a,b", NODE_RANK="1")
    urls: dict[str, list[str]] = {"kv_producer": [], "kv_consumer": []}
    for server in servers:
        own = resolved(isolated, exported, server)
        connector, role = own.role
        assert connector == "NixlConnector"
        assert own.layout["tp"] == (2 if role == "kv_producer" else 4)
        urls[role].append(f"http://{server.value('--host')}:{server.value('--port')}")
    own = router_settings(router.words)
    assert own.vllm_pd_disaggregation
    assert [url for url, _ in own.prefill_urls] == urls["kv_producer"]
    assert own.decode_urls == urls["kv_consumer"]
    channel = ("VLLM_NIXL_SIDE_CHANNEL_HOST", "VLLM_NIXL_SIDE_CHANNEL_PORT")
    assert len({tuple(each.environment[key] for key in channel) for each in servers}) == 5


def test_data_parallel_attention_spans_nodes(export, isolated):
    job = f"deepseek-v3 --cluster h200:16 {LOAD} --dp 16 --tp 1 --ep 16 --disaggregate off"
    exported = export("vllm", job, "serve.sh")
    for rank in range(2):
        (server,) = exported.started(NODES="a,b", NODE_RANK=str(rank))
        assert resolved(isolated, exported, server).node == (2, rank, "a")
        assert ("--headless" in server.words) == (rank == 1)


def expert_kernels(words: list[str], environment: dict[str, str], folder: str) -> set[Any]:
    """vLLM builds a layer of experts only if a kernel can read what the exchange writes."""
    from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts

    os.environ.update(environment)
    with stand_in_for_humming():
        model, _, _ = build_stage(0, engine_config(words, folder))
    configs = [each.moe_config for each in model.modules() if isinstance(each, RoutedExperts)]
    return {(each.use_deepep_v2_kernels, each.hidden_dim) for each in configs}


@pytest.mark.parametrize(
    ("capability", "job", "exchanges"),
    [
        (9, "qwen3-30b-a3b --cluster h200:16", True),
        (9, "qwen3-30b-a3b --cluster h200:16 --dtype fp8", True),
        (9, "deepseek-v3 --cluster h200:16", True),
        (9, "sample:moonshotai--Kimi-K2.5 --cluster h200:16", True),
        (9, "qwen3-30b-a3b --cluster h200:16 --dtype fp16", False),
        (9, "qwen3-30b-a3b --cluster h200:16 --lora-rank 8", False),
        (10, "qwen3-30b-a3b --cluster gb200:16", True),
        (10, "qwen3-30b-a3b --cluster gb200:16 --dtype mxfp8", True),
        (10, "qwen3-30b-a3b --cluster gb200:16 --dtype mxfp4", True),
        (10, "deepseek-v3 --cluster b200:16", True),
    ],
)
def test_wide_experts_have_a_kernel_for_their_exchange(
    export, isolated, capability, job, exchanges
):
    exported = export("vllm", f"{job} {LOAD} --dp 16 --tp 1 --ep 16", "serve.sh")
    nodes = "a,b,c,d" if "gb200" in job else "a,b"
    (server,) = exported.started(NODES=nodes, NODE_RANK="0")
    words, environment = server.words, server.environment
    own = {name: value for name, value in environment.items() if name.startswith("VLLM")}
    setup = (vllm_core.prepare, (capability, 0))
    width = exported.config.get("text_config", exported.config)["hidden_size"]
    assert isolated(setup, expert_kernels, words, own, exported.save_config()) == {
        (exchanges, width)
    }
