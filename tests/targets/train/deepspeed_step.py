"""Runs two steps of a transformers model in DeepSpeed's own engine, set up as the export says, as
one rank of a fake process group."""

import contextlib
import os
import re
import sys

os.environ["DS_ACCELERATOR"] = "cpu"

import deepspeed
import peft
import torch
import transformers.masking_utils
from deepspeed.runtime.zero import partitioned_param_coordinator
from live_bytes import LiveBytes, attend
from torch.testing._internal.distributed.fake_pg import FakeStore


def join_fake_group(devices):
    os.environ |= {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": str(devices)}
    torch.distributed.init_process_group("fake", rank=0, world_size=devices, store=FakeStore())
    sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None
    deepspeed.init_distributed("fake", dist_init_required=False)
    partitioned_param_coordinator.assert_ints_same_as_other_ranks = lambda _: None


def build_model(config, steps):
    attention = re.search(r'attn_implementation="(\w+)"', steps)[1]
    if attention != "sdpa":
        attention = "fused"
        transformers.AttentionInterface.register(attention, attend)
    # Real tensors would show that nothing is padded or packed, and so that no mask is needed.
    transformers.masking_utils.find_packed_sequence_indices = lambda _: None
    transformers.masking_utils.is_tracing = lambda *_: False
    # Modules are made on their device and in their type, and fake parameters cannot be swapped.
    torch.nn.Module._apply = lambda module, *_, **__: module
    torch.set_default_dtype(torch.bfloat16)
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(**config | {"use_cache": False}),
        dtype=torch.bfloat16,
        attn_implementation=attention,
    )
    if "gradient_checkpointing_enable" in steps:
        model.gradient_checkpointing_enable()
    if adapters := re.search(r"LoraConfig\(.*\)", steps):
        model = peft.get_peft_model(
            model, eval(adapters[0], vars(peft)), autocast_adapter_dtype=False
        )
    torch.set_default_dtype(torch.float32)
    return model.train()


def peak_bytes(exported):
    """In the second step, which has the optimizer's state from its start."""
    layout, settings = exported.layout, exported.launch["config"]
    join_fake_group(exported.devices)
    with LiveBytes().counting() as counter:
        is_sharded = layout["zero"] == 3
        with (
            deepspeed.zero.Init(config_dict_or_path=settings)
            if is_sharded
            else contextlib.nullcontext()
        ):
            model = build_model(exported.config, "\n".join(exported.launch["steps"]))
        trained = [each for each in model.parameters() if each.requires_grad]
        optimizer = torch.optim.AdamW(trained, fused=True)
        engine = deepspeed.initialize(model=model, optimizer=optimizer, config=settings)[0]
        # Beside tp, the engine's own train_batch_size counts every rank as a replica.
        samples = engine.train_micro_batch_size_per_gpu() * engine.gradient_accumulation_steps()
        assert samples * engine.dp_world_size == exported.workload["global_batch"]
        if layout["tp"] > 1:
            engine.first_dataloader_check.remove()  # which compares the ranks' values
        ids = torch.zeros(layout["micro_batch"], exported.workload["seq_len"], dtype=torch.int64)
        for _ in range(2):
            counter.reset_peak()
            for _ in range(layout["micro_batches"]):
                engine.backward(engine(input_ids=ids, labels=ids).loss)
                engine.step()
    return counter.peak
