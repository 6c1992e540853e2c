import copy
import json
import logging
import multiprocessing
import warnings
from collections import Counter
from pathlib import Path

import modules
import pytest
import torch
from torch import distributed
from torch.distributed import checkpoint
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_state_dict,
    set_model_state_dict,
    set_state_dict,
)
from torch.distributed.tensor.debug import CommDebugMode
from torch.utils import _pytree as pytree

import tp_plan

SAMPLE = Path(__file__).parents[1] / "formats/v10/pytorch.json"
KINDS = {"allgather": "all_gather", "allreduce": "all_reduce", "reducescatter": "reduce_scatter"}
CHOICES = [{"zero": 3}, {"zero": 2, "recompute": "full"}, {"zero": 0}]
FEW_KEYS = {"strategy": {"attention": "head"}}
JOBS = [
    *((name, CHOICES[i % 3]) for i, name in enumerate([*modules.PUBLISHED, *modules.PLAIN])),
    ("t5", {"zero": 3, "recompute": "full"}),
    ("llama", {"zero": 3, "recompute": "full", **FEW_KEYS}),
    ("nano_gpt", {"zero": 3, "strategy": {"words": "vocabulary", "head.words": "vocabulary"}}),
    ("nano_gpt", {"dp": 4, "tp": 1, "zero": 3, "zero_group": 2, "micro_batch": 1}),
    ("nano_gpt", {"dp": 1, "tp": 4, "micro_batch": 2}),
    # It has no sequence parallelism, ZeRO 1 or selective checkpointing, and takes the nearest.
    (
        "nano_gpt",
        {"target": "native", "zero": 1, "recompute": "selective", "sequence_parallel": True},
    ),
]


def counted(work):
    mode = CommDebugMode()
    # This hook of its fails on any module that is called twice, and has no part in the counts.
    mode.advanced_module_tracker._fw_set_module_hook = lambda *_: None
    with mode:
        result = work()
    counts = Counter()
    for name, count in mode.get_comm_counts().items():
        counts[next(v for k, v in KINDS.items() if k in str(name).replace("_", ""))] += count
    return result, counts


def own_samples(config, arguments, micro_batch):
    replica = distributed.get_rank() // config["tp"]
    parts = config["dp"] * config["micro_batches"]

    def own(x):
        is_batch = len(x) == modules.BATCH
        return x.chunk(parts)[replica * config["micro_batches"] + micro_batch] if is_batch else x

    return pytree.tree_map_only(torch.Tensor, own, arguments)


def hold_against_unsplit(name, config):
    whole, *arguments = modules.make(name)
    split = copy.deepcopy(whole)
    if distributed.get_rank() > 0:  # the first rank's weights count
        torch.nn.init.normal_(next(split.parameters()))
    assert tp_plan.parallelize(split, config) is split
    expected = modules.loss_of(whole, *arguments)[0]
    expected.backward()
    planned = Counter(config["collectives"])
    planned["all_reduce"] += sum(each.ndim == 0 for each in whole.parameters())
    total = torch.zeros(())
    for micro_batch in range(config["micro_batches"]):

        def step(own=own_samples(config, arguments, micro_batch)):  # noqa: B008
            loss = modules.loss_of(split, *own)[0] / config["micro_batches"]
            loss.backward()
            return loss.detach()

        loss, counts = counted(step)
        assert counts == planned
        total += loss
    distributed.all_reduce(total)
    torch.testing.assert_close(total / 4, expected.detach(), rtol=1e-5, atol=1e-6)
    pairs = list(zip(split.parameters(), whole.parameters(), strict=True))
    for own, other in pairs:
        torch.testing.assert_close(own.grad.full_tensor(), other.grad, rtol=1e-4, atol=1e-6)
    if name not in ("nano_gpt", "learned_queries"):
        return
    held = sum(own.to_local().numel() for own, _ in pairs) / sum(x.numel() for _, x in pairs)
    assert held < 0.8 / config["zero_group"] ** 0.5
    norms = [torch.nn.utils.clip_grad_norm_(each.parameters(), 0.1) for each in (split, whole)]
    torch.testing.assert_close(norms[0].full_tensor(), norms[1], rtol=1e-4, atol=0)
    for each in (split, whole):
        torch.optim.AdamW(each.parameters(), eps=1e-4, foreach=True).step()
    for own, other in pairs:
        torch.testing.assert_close(own.full_tensor(), other, rtol=1e-5, atol=1e-5)


def check_dropout_and_bf16(config):
    module, *arguments = modules.make("encoder_decoder")
    torch.manual_seed(distributed.get_rank())
    tp_plan.parallelize(module.train(), config)

    def step():
        loss, output = modules.loss_of(module, *arguments)
        loss.backward()
        return output

    output, counts = counted(step)
    assert counts == config["collectives"] and output.dtype == torch.bfloat16
    outputs = [torch.empty_like(output) for _ in range(4)]
    distributed.all_gather(outputs, output.detach())
    assert outputs[0].equal(outputs[1]) and not outputs[0].equal(outputs[2])
    assert all(each.grad.dtype == torch.float32 for each in module.parameters())


def check_checkpoints(config, folder):
    """The sample splits fused weights, of which a rank holds several pieces."""

    def made(is_split):
        module = modules.Gpt()
        module = tp_plan.parallelize(module, config) if is_split else module
        return module, torch.optim.AdamW(module.parameters())

    def whole_state(pair):
        return get_state_dict(*pair, options=StateDictOptions(full_state_dict=True))

    saved = made(True)
    modules.loss_of(saved[0], *modules.make("nano_gpt")[1:])[0].backward()
    saved[1].step()
    checkpoint.save(dict(enumerate(get_state_dict(*saved))), checkpoint_id=folder)
    weights, moments = whole_state(saved)
    for is_split in (True, False):
        loaded = made(is_split)
        state = get_state_dict(*loaded)
        checkpoint.load(dict(enumerate(state)), checkpoint_id=folder)
        set_state_dict(*loaded, model_state_dict=state[0], optim_state_dict=state[1])
        found = whole_state(loaded)
        torch.testing.assert_close((found[0], found[1]["state"]), (weights, moments["state"]))
    loaded = made(True)
    options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    first = dict(weights) if distributed.get_rank() == 0 else {}
    set_model_state_dict(loaded[0], first, options=options)
    torch.testing.assert_close(whole_state(loaded)[0], weights)


def rank_main(rank, store, jobs, dropping):
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    distributed.init_process_group("gloo", f"file://{store}", rank=rank, world_size=4)
    for name, config in jobs:
        try:
            hold_against_unsplit(name, config)
        except Exception as error:
            raise AssertionError(f"{name}: {config}") from error
    check_dropout_and_bf16(dropping)
    check_checkpoints(SAMPLE, store.with_name("checkpoint"))
    distributed.destroy_process_group()


def exported(traced, options):
    usual = {"dp": 2, "tp": 2, "micro_batch": 2, "global_batch": 4, "target": "pytorch"}
    return tp_plan.export(tp_plan.plan(traced, "cpu:4", **usual | options), "pytorch")["config"]


def test_a_split_module_gives_the_unsplit_gradients_with_the_planned_collectives(tmp_path):
    traced = {name: tp_plan.trace(*modules.make(name)) for name in dict(JOBS)}
    jobs = [(name, exported(traced[name], options)) for name, options in JOBS]
    assert (jobs[-1][1]["zero"], jobs[-1][1]["layers"][0]["recompute"]) == (2, True)
    assert all(config["parameters"] for _, config in jobs if config["tp"] > 1)
    jobs.append(("nano_gpt", json.loads(SAMPLE.read_text())))
    module, *arguments = modules.make("encoder_decoder")
    dropping = exported(tp_plan.trace(module.train(), *arguments), {"dtype": "bf16", **CHOICES[1]})
    multiprocessing.set_forkserver_preload(["modules", "diffusers.models.transformers", __name__])
    torch.multiprocessing.start_processes(
        rank_main, (tmp_path / "store", jobs, dropping), nprocs=4, start_method="forkserver"
    )


def test_a_plan_that_does_not_suit_the_module_is_refused():
    config = json.loads(SAMPLE.read_text())
    module, args, _ = modules.make("nano_gpt")
    traced = tp_plan.trace(module, args)
    for model, plan, message in [
        (module, config, "the number of processes is 1\n  start 4"),
        (modules.Gpt(kv_heads=2), config, "the plan is for a Gpt of"),
        (torch.nn.Sequential(module), config, "the module has no blocks.0"),
        (module, config | {"layers": None}, "layers: has the wrong type"),
        (module, tp_plan.plan(traced, "cpu:2", pp=2), "it has no pp(.|\n)*--target pytorch"),
    ]:
        with pytest.raises(tp_plan.InputError, match=message):
            tp_plan.parallelize(model, plan)
    with pytest.raises(tp_plan.InputError, match="was not traced"):
        tp_plan.plan("gpt2", "h100:2", target="pytorch")
