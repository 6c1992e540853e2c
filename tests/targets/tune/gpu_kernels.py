"""Stand-ins for what the trainer's libraries run only on a GPU, or only on real values. Each
allocates and saves what the original does."""

import collections
from unittest import mock

import bitsandbytes
import torch
import transformers
import transformers.integrations.flash_attention
import trl.kernels.chunked_logprob
from bitsandbytes.backends.cuda import ops as bitsandbytes_cuda
from deepspeed.ops.op_builder import CPUAdamBuilder
from torch._subclasses.fake_tensor import FakeTensor

aten = torch.ops.aten


def sdpa(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, **_):
    """PyTorch asks the driver which fused kernel to take."""
    if torch.is_autocast_enabled("cuda"):
        query, key, value = (t.to(torch.get_autocast_dtype("cuda")) for t in (query, key, value))
    if attn_mask is None and query.dtype != torch.float32 and value.shape == key.shape:
        return aten._scaled_dot_product_flash_attention(query, key, value, dropout_p, is_causal)[0]
    if attn_mask is not None:
        if attn_mask.dtype == torch.bool:
            attn_mask = query.new_zeros(attn_mask.shape).masked_fill_(~attn_mask, -torch.inf)
        attn_mask = attn_mask.to(query.dtype).expand(*query.shape[:3], key.shape[2])
    efficient = aten._scaled_dot_product_efficient_attention
    return efficient(query, key, value, attn_mask, True, dropout_p, is_causal)[0]


def flash_attention(query, key, value, mask, target_dtype=None, **_):
    assert mask is None, "padding would be cut out first"
    operands = (each.to(target_dtype or each.dtype).transpose(1, 2) for each in (query, key, value))
    return aten._scaled_dot_product_flash_attention(*operands, 0.0, True)[0].transpose(1, 2)


class Replicas(torch.nn.Module):
    """DistributedDataParallel's reducer reads values. Its buckets last, and have room for every
    gradient."""

    def __init__(self, module, gradient_as_bucket_view=False, **_):
        super().__init__()
        assert not gradient_as_bucket_view
        self.module = module
        self.buckets = [torch.empty_like(p) for p in module.parameters() if p.requires_grad]

    def forward(self, *args, **kwargs):
        return self.module(*args, **kwargs)


def fake_4_bit_parameters():
    """A tensor cannot be both fake and of bitsandbytes' class, so one class takes the methods of
    both."""
    real = bitsandbytes.nn.Params4bit

    class Params4bit(FakeTensor):
        def __new__(cls, data, requires_grad=False, **stated):
            self = data.detach()
            self.__class__ = cls
            usual = {"quant_state": None, "module": None, "bnb_quantized": False, "blocksize": 64}
            vars(self).update(usual | stated, _is_param=True, _fake_device=data.device)
            return self

        def __init__(self, *_, **__):
            pass

        def to(self, *args, **kwargs):
            device = torch._C._nn._parse_to(*args, **kwargs)[0]
            if device is not None and device.type != "meta" and not self.bnb_quantized:
                return self._quantize(device)
            if self.quant_state is not None:
                self.quant_state.to(device)
            return Params4bit(self.data.to(*args, **kwargs), **vars(self))

        _quantize, cpu = real._quantize, real.cpu

    bitsandbytes.nn.Params4bit = bitsandbytes.nn.modules.Params4bit = Params4bit


def install_kernels(gpu):
    torch.nn.functional.scaled_dot_product_attention = sdpa
    transformers.integrations.flash_attention._flash_attention_forward = flash_attention
    transformers.PreTrainedModel._check_and_adjust_attn_implementation = (
        lambda _, attn_implementation, *__, **___: attn_implementation or "sdpa"
    )
    torch.nn.parallel.DistributedDataParallel = Replicas
    # These kernels of Triton work in place.
    in_place = collections.defaultdict(lambda: lambda *_, **__: None)
    trl.kernels.chunked_logprob._forward_kernel = in_place
    trl.kernels.chunked_logprob._backward_kernel = in_place
    CPUAdamBuilder.load = lambda *_, **__: mock.Mock(adam_update=lambda *_: None)
    fake_4_bit_parameters()
    # On a GPU, all but the smallest products widen the matrix first.
    bitsandbytes_cuda._dequantize_blockwise_impl = lambda *_, **__: None
    bitsandbytes_cuda._dequantize_4bit_impl = lambda *_, **__: None
    gpu.kernels[torch.ops.bitsandbytes.gemm_4bit.default] = (
        bitsandbytes_cuda._dequant_linear_fallback
    )
