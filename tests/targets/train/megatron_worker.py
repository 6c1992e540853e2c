"""Starts a launch of Megatron-LM as far as a machine without a GPU can: it checks the arguments,
and builds one rank's chunks of each stage on the meta device, as the launch's script would."""

import contextlib
import io
import os
import re
import sys
from types import SimpleNamespace
from unittest import mock

import kernel_doubles
import torch
from torch.distributed.run import get_args_parser
from torch.testing._internal.distributed.fake_pg import FakeStore


def stand_in_for_gpu():
    kernel_doubles.install()
    import megatron.training.argument_utils  # noqa: F401
    from megatron.core.extensions import transformer_engine

    transformer_engine._te_autocast_depth = lambda: 0

    hopper = SimpleNamespace(major=9, minor=0)
    torch.cuda.get_device_capability = lambda *_: (hopper.major, hopper.minor)
    torch.cuda.get_device_properties = lambda *_: hopper
    torch.cuda.current_device = lambda: 0
    torch.cuda.is_current_stream_capturing = lambda: False
    torch.cuda.Stream = torch.cuda.Event = mock.Mock


class MetaForCuda(torch.overrides.TorchFunctionMode):
    """Some modules name their device."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func in (torch.Tensor.cuda, torch.Tensor.to):
            return args[0]
        if "device" in kwargs:
            kwargs = kwargs | {"device": "meta"}
        return func(*args, **kwargs)


@contextlib.contextmanager
def rank_of(stage, args):
    """Its peers are those of a fake process group."""
    from megatron.core import parallel_state
    from megatron.core.process_groups_config import ProcessGroupCollection

    stride = args.world_size // args.pipeline_model_parallel_size
    if args.use_tp_pp_dp_mapping:
        stride = args.tensor_model_parallel_size
    torch.distributed.init_process_group(
        "fake", rank=stage * stride, world_size=args.world_size, store=FakeStore()
    )
    try:
        parallel_state.initialize_model_parallel(
            args.tensor_model_parallel_size,
            args.pipeline_model_parallel_size,
            args.virtual_pipeline_model_parallel_size,
            context_parallel_size=args.context_parallel_size,
            expert_model_parallel_size=args.expert_model_parallel_size,
            expert_tensor_parallel_size=args.expert_tensor_parallel_size,
            num_distributed_optimizer_instances=args.num_distributed_optimizer_instances,
            order="tp-cp-ep-pp-dp" if args.use_tp_pp_dp_mapping else "tp-cp-ep-dp-pp",
            create_gloo_process_groups=False,
        )
        yield ProcessGroupCollection.use_mpu_process_groups()
    finally:
        parallel_state.destroy_model_parallel()
        torch.distributed.destroy_process_group()


def stage_chunks(stage, args, model):
    from megatron.core.tensor_parallel.random import CudaRNGStatesTracker

    stages, chunks = args.pipeline_model_parallel_size, args.virtual_pipeline_model_parallel_size
    with (
        rank_of(stage, args) as groups,
        mock.patch.object(CudaRNGStatesTracker, "fork", lambda *_: contextlib.nullcontext()),
        torch.device("meta"),
        MetaForCuda(),
    ):
        builder = model.get_builder_cls()(model)
        return [
            builder.build_model(
                groups,
                pre_process=stage == 0 and chunk == 0,
                post_process=stage == stages - 1 and chunk == (chunks or 1) - 1,
                vp_stage=chunk if chunks else None,
            )
            for chunk in range(chunks or 1)
        ]


def whole_size(name, shard, args):
    """The elements of all ranks' shards, without the vocabulary's padding or a tied copy."""
    if getattr(shard, "shared", False):
        return 0
    if name in ("embedding.word_embeddings.weight", "output_layer.weight"):
        return args.vocab_size * args.hidden_size
    if ".experts." in name:
        return shard.numel() * args.expert_model_parallel_size * args.expert_tensor_parallel_size
    is_split = getattr(shard, "tensor_model_parallel", False)
    return shard.numel() * (args.tensor_model_parallel_size if is_split else 1)


def build(words, environment, devices):
    """Returns Megatron's arguments, its description of the model, and each stage's chunks."""
    from megatron.training import argument_utils, arguments

    torchrun = get_args_parser().parse_args(words)
    describe = {
        "pretrain_gpt.py": argument_utils.gpt_config_from_args,
        "pretrain_hybrid.py": argument_utils.hybrid_config_from_args,
    }[torchrun.training_script]
    folders = environment["PYTHONPATH"].split(":") if "PYTHONPATH" in environment else []
    with (
        mock.patch.object(sys, "path", folders + sys.path),
        mock.patch.dict(os.environ, environment | {"WORLD_SIZE": str(devices)}),
        mock.patch.object(sys, "argv", [torchrun.training_script, *torchrun.training_script_args]),
        mock.patch("torch.cuda.is_available", lambda: True),
    ):
        args = arguments.validate_args(arguments.parse_args())
        model = describe(args, vocab_size_from_tokenizer=False)
        stages = range(args.pipeline_model_parallel_size)
        return args, model, [stage_chunks(stage, args, model) for stage in stages]


def indexed_attention_kernels(words, environment, devices):
    """The kernels that compressed attention with an indexer calls in a forward pass of training."""
    from megatron.core.transformer.experimental_attention_variant import csa

    args, _, stages = build(words, environment, devices)
    attention = next(
        each
        for each in stages[0][0].train().modules()
        if isinstance(each, csa.CompressedSparseAttention) and each.indexer is not None
    )
    tokens, size = 8, args.v_head_dim
    query = torch.zeros(tokens, 1, args.num_attention_heads, size, requires_grad=True)
    key = torch.zeros(tokens, 1, 1, size)
    pools = torch.zeros(tokens // attention.compress_ratio, 1, size)
    kernels = mock.Mock()
    kernels.indexer_topk.return_value = (torch.zeros(1, tokens, 1, dtype=torch.int32), None)
    kernels.fused_csa_indexer_sparse_attn.return_value = (query, None)
    names = ("indexer_topk", "csa_sparse_attn", "fused_csa_indexer_sparse_attn")
    with (
        mock.patch.multiple(csa, **{name: getattr(kernels, name) for name in names}),
        mock.patch.object(csa, "build_flat_topk_idxs", return_value=(None, None)),
        mock.patch.object(attention.compressor, "forward", return_value=pools),
        mock.patch.object(attention.indexer, "forward_before_topk", return_value=(None,) * 3),
    ):
        attention(query, key, key, None, x=key, qr=key)
    return [name for name, _, _ in kernels.mock_calls]


def is_in_gemm(name: str) -> bool:
    """Whether the parameter is a matrix that Transformer Engine multiplies by."""
    return re.search(r"\.linear_\w+\.weight\d*$", name) is not None


def start(words, environment, devices):
    """Returns Megatron's settings, and the parameters of the model and of each stage's rank."""
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        args, model, chunks = build(words, environment, devices)
    modules = [each for own in chunks for chunk in own for each in chunk.modules()]
    dispatchers = [each.token_dispatcher for each in modules if hasattr(each, "token_dispatcher")]
    stages = [[each for chunk in own for each in chunk.named_parameters()] for own in chunks]
    sizes = [(whole_size(*each, args), each[1].requires_grad) for own in stages for each in own]
    settings = vars(args) | vars(model.transformer)
    return SimpleNamespace(
        **{
            key: value
            for key, value in settings.items()
            if isinstance(value, int | float | str | list | None)
        },
        printed=printed.getvalue(),
        dispatchers={type(getattr(each, "_comm_manager", each)).__name__ for each in dispatchers},
        # A layer that cannot overlap turns the setting off as it is built.
        overlaps={chunk.config.tp_comm_overlap for own in chunks for chunk in own},
        parameters=sum(size for size, _ in sizes),
        frozen=sum(size for size, is_trained in sizes if not is_trained),
        matrices=[sum(shard.numel() for name, shard in own if is_in_gemm(name)) for own in stages],
        stages=[sum(shard.numel() for _, shard in own) for own in stages],
    )
