"""GPT-2 and Llama as one would write them for speed in eager PyTorch, and their split by DTensor.

It has the fused attention, norms and GELU, so it is a harder rival than transformers' own models.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn import functional


def linear(weight: Tensor, bias: Tensor | None = None) -> nn.Linear:
    layer = nn.Linear(weight.shape[1], weight.shape[0], bias is not None, device="meta")
    layer.weight = nn.Parameter(weight.detach().contiguous())
    if bias is not None:
        layer.bias = nn.Parameter(bias.detach().clone())
    return layer


def rms_norm(source: Any) -> nn.RMSNorm:
    norm = nn.RMSNorm(source.weight.shape, source.variance_epsilon)
    norm.weight = source.weight
    return norm


class Block(nn.Module):
    """Takes its weights from a layer of transformers."""

    def __init__(self, layer: Any, head_size: int) -> None:
        super().__init__()
        self.head_size = head_size
        self.gate = None
        if hasattr(layer, "ln_1"):
            self.norm_1, self.norm_2 = layer.ln_1, layer.ln_2
            fused = layer.attn.c_attn
            self.q, self.k, self.v = map(linear, fused.weight.T.chunk(3), fused.bias.chunk(3))
            self.out, self.up, self.down = (
                linear(each.weight.T, each.bias)
                for each in (layer.attn.c_proj, layer.mlp.c_fc, layer.mlp.c_proj)
            )
        else:
            self.norm_1 = rms_norm(layer.input_layernorm)
            self.norm_2 = rms_norm(layer.post_attention_layernorm)
            attention, mlp = layer.self_attn, layer.mlp
            self.q, self.k, self.v = attention.q_proj, attention.k_proj, attention.v_proj
            self.out, self.up, self.down = attention.o_proj, mlp.up_proj, mlp.down_proj
            self.gate = mlp.gate_proj

    def forward(self, x: Tensor, angles: tuple[Tensor, Tensor] | None) -> Tensor:
        normal = self.norm_1(x)
        q, k, v = (
            each(normal).unflatten(-1, (-1, self.head_size)).transpose(1, 2)
            for each in (self.q, self.k, self.v)
        )
        if angles is not None:
            q, k = turn(q, *angles), turn(k, *angles)
        mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        normal = self.norm_2(x)
        if self.gate is None:
            hidden = functional.gelu(self.up(normal), approximate="tanh")
        else:
            hidden = functional.silu(self.gate(normal)) * self.up(normal)
        result: Tensor = x + self.down(hidden)
        return result


def turn(x: Tensor, cosines: Tensor, sines: Tensor) -> Tensor:
    first, second = x.chunk(2, -1)
    return x * cosines + torch.cat((-second, first), -1) * sines


class Decoder(nn.Module):
    def __init__(self, source: Any) -> None:
        super().__init__()
        body, config = source.base_model, source.config
        is_gpt2 = config.model_type == "gpt2"
        head_size = config.hidden_size // config.num_attention_heads
        self.tokens, self.head = source.get_input_embeddings(), source.lm_head
        self.positions = body.wpe if is_gpt2 else body.rotary_emb
        self.blocks = nn.ModuleList(
            Block(layer, head_size) for layer in (body.h if is_gpt2 else body.layers)
        )
        self.norm = body.ln_f if is_gpt2 else rms_norm(body.norm)

    def forward(self, ids: Tensor) -> Tensor:
        """The mean loss of predicting each next token."""
        x, places, angles = self.tokens(ids), torch.arange(ids.shape[1])[None], None
        if isinstance(self.positions, nn.Embedding):
            x = x + self.positions(places)
        else:
            angles = self.positions(x, places)
        for block in self.blocks:
            x = block(x, angles)
        labels = functional.pad(ids[:, 1:], (0, 1), value=-100)
        return functional.cross_entropy(self.head(self.norm(x).flatten(0, 1)), labels.flatten())

    def split(self, mesh: DeviceMesh) -> None:
        """As Megatron-LM does, vocabulary included, so the loss needs `loss_parallel`."""
        is_tied = self.head.weight is self.tokens.weight
        for block in self.blocks:
            columns = ["q", "k", "v", "up"] + ["gate"] * (block.gate is not None)
            plan: dict[str, Any] = {name: ColwiseParallel() for name in columns}
            plan |= {"out": RowwiseParallel(), "down": RowwiseParallel()}
            parallelize_module(block, mesh, plan)
        parallelize_module(self.tokens, mesh, RowwiseParallel(input_layouts=Replicate()))
        parallelize_module(self.head, mesh, ColwiseParallel(use_local_output=False))
        if is_tied:
            self.head.weight = self.tokens.weight
