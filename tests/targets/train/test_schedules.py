"""The order of each stage's passes, against that of the frameworks' own schedules."""

import re
from types import SimpleNamespace

import pytest
from conftest import command
from torch.distributed.pipelining import schedules

LETTERS = {"forward": "F", "backward": "I", "weight_gradient": "W"}
V_SCHEDULES = {
    "zero-bubble-v": schedules.ScheduleZBVZeroBubble,
    "dualpipe-v": schedules.ScheduleDualPipeV,
}


def planned_pieces(folder, flags):
    """For each stage, its pieces of work: lists of the passes that the Program ties together."""
    plan, program = str(folder / "plan.json"), folder / "program.txt"
    command("plan", *flags.split(), "-o", plan)
    command("simulate", plan, "--program", str(program))
    stages = []
    for text in re.split(r"^stage \d+:$", program.read_text(), flags=re.M)[1:]:
        tasks = {
            task: (LETTERS[phase], int(chunk))
            for task, phase, chunk in re.findall(r"task (\d+), (\w+) of chunk (\d+)", text)
            if phase in LETTERS
        }
        pieces = [[]]
        for task, batch, tie in re.findall(r"(\d+)\((\d+)\)( [&+])?", text.split("schedule:")[1]):
            if task in tasks:
                pieces[-1].append((*tasks[task], int(batch)))
                pieces += [] if tie else [[]]
        stages.append(pieces[:-1])
    return stages


def passes_of(action):
    """PyTorch's B is a backward pass with its weight gradients."""
    return [
        (letter, each.stage_index, each.microbatch_index)
        for each in action.sub_actions or [action]
        for letter in each.computation_type.value.replace("B", "IW")
    ]


@pytest.mark.parametrize("name", V_SCHEDULES)
@pytest.mark.parametrize(("pp", "count"), [(2, 4), (2, 7), (3, 6), (4, 8), (4, 13), (5, 24)])
def test_a_v_has_the_order_of_pytorch(tmp_path, name, pp, count):
    check_v(tmp_path, name, pp, count)


@pytest.mark.parametrize(("pp", "count"), [(2, 2), (4, 4), (4, 6), (5, 7)])
def test_a_v_that_is_never_full_has_the_order_of_pytorch(tmp_path, pp, count):
    check_v(tmp_path, "zero-bubble-v", pp, count)


def check_v(folder, name, pp, count):
    planned = planned_pieces(
        folder,
        f"llama-3-8b --target torchtitan --cluster h200:{pp} --pp {pp} --schedule {name}"
        f" --micro-batch 1 --global-batch {count} --seq-len 1024",
    )
    sizes = SimpleNamespace(pp_group_size=pp, num_stages=2 * pp, _n_microbatches=count)
    assert len(planned) == pp
    for stage, pieces in enumerate(planned):
        actions = V_SCHEDULES[name]._calculate_single_rank_operations(sizes, stage)
        assert pieces == [passes_of(action) for action in actions if action]


@pytest.mark.parametrize("overlap", ["on", "off"])
@pytest.mark.parametrize(("pp", "chunks", "count"), [(2, 4, 8), (4, 3, 12), (4, 2, 4)])
def test_interleaving_has_the_order_of_megatron(tmp_path, overlap, pp, chunks, count):
    from megatron.core.pipeline_parallel.schedules import (
        get_pp_rank_microbatches,
        get_schedule_table,
    )

    planned = planned_pieces(
        tmp_path,
        f"qwen3-30b-a3b --target megatron --cluster h200:{8 * pp} --dp 8 --pp {pp} --ep 8"
        f" --virtual-stages {chunks} --micro-batch 1 --global-batch {8 * count}"
        f" --set expert_overlap={overlap}",
    )
    table = get_schedule_table(count, chunks, pp)
    assert len(planned) == pp
    for stage, pieces in enumerate(planned):
        link = SimpleNamespace(
            pp_group=SimpleNamespace(size=lambda: pp, rank=lambda stage=stage: stage),
            virtual_pipeline_model_parallel_size=chunks,
        )
        _, _, ahead, steady = get_pp_rank_microbatches(
            count, chunks, pp, False, overlap == "on", link
        )
        forward = [("F", own * pp + stage, batch) for batch, own in table]
        backward = [("I", (chunks - 1 - own) * pp + stage, batch) for batch, own in table]
        middle = [list(pair) for pair in zip(forward[ahead:], backward, strict=False)]
        if overlap == "off":
            middle = [[each] for pair in middle for each in pair]
        ends = [[each] for each in forward[:ahead]], [[each] for each in backward[steady:]]
        assert pieces == ends[0] + middle + ends[1]
