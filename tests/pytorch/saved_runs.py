"""Short runs on data, and the loss that a model of transformers has on the same."""

import json

import pytest
import torch
from reference import random_tokens, tp_plan
from torch.nn.functional import cross_entropy

ROWS = random_tokens(131, 17, 9, 12, 2, 17, 16, 5, 11, 17, 8, 3, 14)


def write_lines(path, rows):
    path.write_text("".join(json.dumps({"input_ids": row}) + "\n" for row in rows))
    return path


def make_plan(model, folder, ranks, seq_len, batch, *pins):
    workload = ["--seq-len", seq_len, "--global-batch", batch]
    tp_plan(
        "plan", model, "--cluster", f"cpu:{ranks}", *workload, *pins, "-o", folder / "plan.json"
    )
    return folder / "plan.json"


def loss_of(model, rows):
    width = max(map(len, rows))
    ids = torch.tensor([row + [0] * (width - len(row)) for row in rows])
    labels = torch.tensor([row + [-100] * (width - len(row)) for row in rows])
    logits = model(input_ids=ids[:, :-1]).logits
    return cross_entropy(logits.flatten(0, 1), labels[:, 1:].flatten())


def trained_and_saved(model, folder, *pins, flags=()):
    """Returns the held-out loss after two steps, the second of which is resumed."""
    data, saved = write_lines(folder / "rows.jsonl", ROWS), folder / "saved"
    run = ["run", make_plan(model, folder, 2, 16, 4, "--tp", 2, *pins), "--steps", 1]
    tp_plan(*run, *flags, "--data", data, "--lr", 0.02, "--save", saved)
    stats = tp_plan(*run, "--resume", saved, "--save", saved, "--eval-data", data)
    return pytest.approx(stats["evaluations"][0]["loss"], rel=1e-5)
