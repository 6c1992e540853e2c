"""Adapters on experts, Muon, a chunked loss and offload against PyTorch."""

import pytest
import torch
from reference import (
    SIZES,
    check_pinned,
    load,
    random_tokens,
    save_random,
    small_llama,
    train_in_pytorch,
)
from safetensors.torch import load_file, save_file
from torch.nn.utils.parametrize import register_parametrization
from transformers import Qwen3MoeConfig

TOKENS = random_tokens(131, 48, 48, 31, 48)
EXPERTS = Qwen3MoeConfig(
    **SIZES, moe_intermediate_size=19, num_experts=7, num_experts_per_tok=3, head_dim=12
)


class Adapted(torch.nn.Module):
    """W + scale·B·A for a stack of experts, with A and B in the shapes of PEFT's files."""

    def __init__(self, shape, rank, scale):
        super().__init__()
        experts, outputs, inputs = shape
        self.lora_A = torch.nn.Linear(inputs, experts * rank, bias=False).double()
        self.lora_B = torch.nn.Linear(rank * experts, outputs, bias=False).double()
        self.scale = scale

    def forward(self, weight):
        a = self.lora_A.weight.unflatten(0, (len(weight), -1))
        b = self.lora_B.weight.unflatten(1, (-1, len(weight)))
        return weight + self.scale * torch.einsum("ore,eri->eoi", b, a)


@pytest.fixture(scope="module")
def adapted(tmp_path_factory):
    folder = save_random(EXPERTS, tmp_path_factory.mktemp("experts"))
    model = load(folder).requires_grad_(False)
    adapters = {}
    for number, layer in enumerate(model.model.layers):
        for name in ("gate_up_proj", "down_proj"):
            adapter = Adapted(getattr(layer.mlp.experts, name).shape, rank=3, scale=2)
            register_parametrization(layer.mlp.experts, name, adapter)
            adapters |= adapter.named_parameters(f"model.layers.{number}.mlp.experts.{name}")
    weights = {name: each.detach().float() for name, each in adapters.items()}
    save_file(load_file(folder / "model.safetensors") | weights, folder / "model.safetensors")

    def gradients(_):
        return {name: each.grad.clone() for name, each in adapters.items()}

    return train_in_pytorch(folder, TOKENS, lr=1e-3, model=model, gradients=gradients)


@pytest.mark.parametrize(
    ("ranks", "pins"), [(1, {}), (4, {"dp": 4, "ep": 2, "zero": 3, "recompute": "full"})]
)
def test_adapters_on_experts(adapted, tmp_path, ranks, pins):
    flags = ["--lora-rank", 3, "--lora-alpha", 6, "--lora-on", "experts"]
    check_pinned(adapted, tmp_path, ranks, pins, *flags)


class MuonAndAdamW:
    """PyTorch's Muon for the layers' matrices, and its AdamW for all else."""

    def __init__(self, model, lr):
        matrices = [p for p in model.model.layers.parameters() if p.ndim == 2]
        others = [p for p in model.parameters() if all(p is not each for each in matrices)]
        self.both = [
            torch.optim.Muon(matrices, lr, weight_decay=0.01, adjust_lr_fn="match_rms_adamw"),
            torch.optim.AdamW(others, lr),
        ]

    def zero_grad(self):
        for optimizer in self.both:
            optimizer.zero_grad()

    def step(self):
        for optimizer in self.both:
            optimizer.step()


@pytest.mark.parametrize(("ranks", "pins"), [(1, {}), (4, {"tp": 2, "dp": 2, "zero": 2})])
def test_muon(tmp_path, monkeypatch, ranks, pins):
    # PyTorch orthogonalises in bf16 whatever the model's type, which a run in fp32 does not.
    monkeypatch.setattr(torch.Tensor, "bfloat16", torch.Tensor.clone)
    folder = save_random(small_llama(), tmp_path / "model")
    model = load(folder)
    reference = train_in_pytorch(
        folder, TOKENS, 1e-2, 0.1, model, lambda _, lr: MuonAndAdamW(model, lr)
    )
    check_pinned(reference, tmp_path, ranks, pins, "--optimizer", "muon")


def test_chunked_loss_and_offload(tmp_path):
    folder = save_random(small_llama(tie_word_embeddings=True), tmp_path / "model")
    reference = train_in_pytorch(folder, TOKENS, lr=1e-3)
    flags = ["--chunked-loss", "on", "--offload", "all", "--offload-activations", "on"]
    check_pinned(reference, tmp_path, 4, {"tp": 2, "cp": 2, "recompute": "full"}, *flags)
