import pytest
import vllm.platforms
from vllm.platforms.cpu import CpuPlatform

# Without a GPU it finds no platform, and cannot build its parser.
vllm.platforms._current_platform = CpuPlatform()

from vllm.config import ModelConfig, ParallelConfig  # noqa: E402
from vllm.distributed.utils import get_pp_indices  # noqa: E402
from vllm.entrypoints.cli.serve import ServeSubcommand  # noqa: E402
from vllm.utils.argparse_utils import FlexibleArgumentParser  # noqa: E402

JOBS = [
    "qwen2.5-72b --cluster h100:6 --max-token-time 30ms",
    "llama-3-70b --cluster h100:6 --pp 3 --batch 32 --kv-dtype fp8",
    "llama-3.1-405b --cluster h100:16 --tp 8 --batch 8 --dtype fp8",
    "llama-3-8b --cluster a100:4 --dp 4 --batch 64 --lora-rank 12",
    "mixtral-8x7b --cluster h100:8 --tp 2 --pp 1 --ep 8 --batch 64",
    "qwen3-30b-a3b --cluster h100:4 --tp 2 --pp 1 --ep 2 --batch 16",
]


def parse(words):
    parser, serve = FlexibleArgumentParser(), ServeSubcommand()
    serve.subparser_init(parser.add_subparsers(dest="subparser"))
    arguments = parser.parse_args(words)
    serve.validate(arguments)
    return arguments


@pytest.mark.parametrize("job", JOBS)
def test_vllm_takes_the_command(export, monkeypatch, job):
    exported = export("vllm", job + " --task infer", "serve.sh")
    words, environment = exported.run_script("vllm")
    arguments, layout = parse(words), exported.layout
    assert arguments.tensor_parallel_size == layout["tp"]
    assert arguments.pipeline_parallel_size == layout["pp"]
    assert arguments.enable_expert_parallel == (layout["ep"] > 1)
    assert arguments.max_num_seqs * layout["dp"] >= exported.workload["batch"]
    assert not arguments.headless

    model = ModelConfig(
        exported.save_config(),
        skip_tokenizer_init=True,
        dtype=arguments.dtype,
        max_model_len=arguments.max_model_len,
    )
    model.verify_with_parallel_config(
        ParallelConfig(
            tensor_parallel_size=arguments.tensor_parallel_size,
            pipeline_parallel_size=arguments.pipeline_parallel_size,
            enable_expert_parallel=arguments.enable_expert_parallel,
            distributed_executor_backend="mp",
        )
    )

    if layout["pp"] > 1:
        monkeypatch.setenv("VLLM_PP_LAYER_PARTITION", environment["VLLM_PP_LAYER_PARTITION"])
        first, end = get_pp_indices(exported.config["num_hidden_layers"], 0, layout["pp"])
        assert end - first == layout["chunks"][0]["layers"] - 1


def test_later_nodes_are_headless(export):
    exported = export("vllm", "llama-3.1-405b --cluster h100:16 --task infer --batch 4", "serve.sh")
    arguments = parse(exported.run_script("vllm", NODE_RANK="1", MASTER_ADDR="head")[0])
    assert (arguments.nnodes, arguments.node_rank, arguments.master_addr) == (2, 1, "head")
    assert arguments.headless
