"""Runs two steps of an exported recipe in torchtitan's own engine, as one rank of a fake process
group."""

import os
import runpy
import sys
from unittest import mock

import torch
import torch_remat._placeholder
import torchtitan.tools.utils
from live_bytes import LiveBytes, attend

torchtitan.tools.utils.device_type, torchtitan.tools.utils.device_module = "cpu", torch.cpu

from torchtitan import training_engine  # noqa: E402
from torchtitan.components.data.types import TokenizedTrainingMicrobatch  # noqa: E402
from torchtitan.experiments.transformers_modeling_backend import model as backend  # noqa: E402
from torchtitan.models.common.moe.token_dispatcher import AllToAllTokenDispatcher  # noqa: E402


class ElasticBuffer(mock.Mock):
    """DeepEP's, as far as an engine that is only set up needs it."""

    @staticmethod
    def get_buffer_size_hint(*_: object, **__: object) -> int:
        return 1

    def __init__(self, *_: object, **__: object) -> None:
        super().__init__()
        self.num_bytes = 1


def micro_batch(tokens):
    ids = torch.zeros(tokens, dtype=torch.int64)
    return TokenizedTrainingMicrobatch(
        input=ids,
        labels=ids.clone(),
        positions=ids.clone(),
        padding_mask=ids.bool(),
        loss_token_counts=torch.tensor(tokens),
        routing_token_counts=torch.tensor([tokens]),
    )


def route_evenly():
    """Fake tensors have no values, so every rank gets an even share of the routed tokens."""
    reorder = AllToAllTokenDispatcher._local_reorder
    rows = [0]

    def remember(self, x, *others):
        rows[0] = len(x) * self.top_k
        return reorder(self, x, *others)

    def splits(self, own_counts, counts, ranks):
        even = torch.empty(ranks, dtype=torch.int64)
        return counts.reshape(-1), even, even.clone()

    AllToAllTokenDispatcher._local_reorder = remember
    AllToAllTokenDispatcher._sync_token_count_exchange = splits
    torch._subclasses.FakeTensor.tolist = lambda each: [rows[0] // len(each)] * len(each)


def stand_in_for_gpu(counter):
    """What is compiled or fused on a GPU would run here operator by operator."""
    torch.compile = lambda function, **_: counter.fused(function, "RoPE" in function.__qualname__)
    torch.nn.functional.rms_norm = counter.fused(torch.nn.functional.rms_norm)
    backend.flex_attention_forward = attend
    backend.create_attention_mask = lambda *_, **__: torch.empty(1, 1, 1, 1)
    torch_remat._placeholder._null_storage = counter.placeholder
    torch._C._set_storage_data_ptr_access_error_msg = lambda *_: None
    torch.cpu.empty_cache = lambda: None
    training_engine.build_device_memory_monitor = mock.Mock()
    torchtitan.tools.utils.get_local_device = lambda: torch.device("cpu")


def new_engine(exported, stage, counter):
    os.chdir(exported.save_config())
    os.environ |= {
        "NGPU": str(exported.devices),
        "LOCAL_RANK": "0",
        "FAKE_PP_RANK": str(stage),
        "HF_ASSETS": ".",
    }
    config = runpy.run_path(str(exported.path))["recipe"]()
    config.comm.backend = "fake"
    config.checkpointer = None
    sys.modules["deep_ep"] = mock.MagicMock(ElasticBuffer=ElasticBuffer)
    stand_in_for_gpu(counter)
    route_evenly()
    engine = training_engine.TrainingEngine(
        config,
        model_config=config.model,
        max_num_documents=config.dataloader.max_num_documents,
        output_dir=".",
    )
    engine.parallelism_context.spmd_dense_mesh()  # of real tensors, as it reads their values
    return engine, config


def shard_elements(exported, stage):
    """Of the parameters that the rank keeps between steps."""
    counter = LiveBytes()
    engine, config = new_engine(exported, stage, counter)
    with counter.counting():
        engine.initialize(hf_assets_path=config.hf_assets_path)
        return sum(
            each.to_local().numel() for part in engine.model_parts for each in part.parameters()
        )


def peak_bytes(exported, stage):
    """In the second step, which has the optimizer's state from its start."""
    counter = LiveBytes()
    engine, config = new_engine(exported, stage, counter)
    degrees, training = config.parallelism, config.training
    tokens = training.num_tokens_per_microbatch_per_dp_rank
    replicas = degrees.data_parallel_replicate_degree * degrees.data_parallel_shard_degree
    in_group = degrees.num_pp_microbatches
    groups = training.num_tokens_per_train_step // (tokens * replicas * in_group)
    with counter.counting():
        engine.initialize(hf_assets_path=config.hf_assets_path)
        for _ in range(2):
            counter.reset_peak()
            engine.forward_backward(
                microbatch_groups=[
                    [micro_batch(tokens) for _ in range(in_group)] for _ in range(groups)
                ],
                global_loss_token_counts=tokens,
                global_routing_token_counts=torch.tensor([tokens]),
            )
            engine.optim_step()
    return counter.peak
