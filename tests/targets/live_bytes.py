"""Counts the bytes of live tensors while a framework runs on fake ones, as a GPU's allocator
would count them."""

import contextlib
import weakref
from unittest import mock

import torch
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, unset_fake_temporarily
from torch.distributed import device_mesh, init_device_mesh
from torch.distributed.tensor._sharding_prop import ShardingPropagator
from torch.utils._pytree import tree_leaves

aten = torch.ops.aten


class LiveBytes(FakeTensorMode):
    def __init__(self):
        super().__init__(allow_non_fake_inputs=True)
        self.sizes = {}
        self.live = self.peak = 0
        self.hidden = 0

    def dispatch(self, func, types, args=(), kwargs=None):
        if not self.hidden and func is aten._local_scalar_dense.default and unknown(args[0]):
            # Norms read as 1, and no gradient has overflowed.
            return 1.0 if args[0].is_floating_point() else 0
        with self.uncounted():
            result = super().dispatch(func, types, args, kwargs)
        self.count(result)
        return result

    @contextlib.contextmanager
    def uncounted(self):
        """For what happens inside one kernel."""
        self.hidden += 1
        try:
            yield
        finally:
            self.hidden -= 1

    def is_counted(self, device):
        return device.type != "meta"

    def count(self, tensors):
        if self.hidden:
            return
        for tensor in tree_leaves(tensors):
            if isinstance(tensor, FakeTensor) and self.is_counted(tensor.fake_device):
                storage = tensor.untyped_storage()
                if hasattr(storage, "is_placeholder"):
                    continue
                if id(storage) not in self.sizes:
                    weakref.finalize(storage, self.forget, id(storage))
                self.set_size(id(storage), storage.nbytes())

    def placeholder(self, size, _device):
        """A storage that has a size and takes no memory."""
        storage = torch.UntypedStorage(size, device="meta")
        storage.is_placeholder = True
        return storage

    def set_size(self, key, size):
        self.live += size - self.sizes.get(key, 0)
        self.sizes[key] = size
        self.peak = max(self.peak, self.live)

    def forget(self, key):
        self.live -= self.sizes.pop(key)

    def reset_peak(self):
        self.peak = self.live

    @contextlib.contextmanager
    def counting(self):
        resize = torch.UntypedStorage.resize_
        propagate = ShardingPropagator._propagate_tensor_meta_non_cached

        def resized(storage, size):  # FSDP frees and fills its gathered weights so
            if id(storage) in self.sizes:
                self.set_size(id(storage), size)
            return resize(storage, size)

        with (
            mock.patch.object(torch.UntypedStorage, "resize_", resized),
            # DTensor tries each operator on whole tensors, to learn the shape of its result.
            mock.patch.object(
                ShardingPropagator, "_propagate_tensor_meta_non_cached", self.uncounted()(propagate)
            ),
            # Meshes of ranks need their values.
            mock.patch.object(device_mesh, "init_device_mesh", on_real_tensors(init_device_mesh)),
            self,
        ):
            yield self

    def fused(self, function, is_linear=False):
        """The function as a fused kernel or a compiled region runs it on a GPU: it keeps its
        inputs for backward unless it is linear in them, and its intermediate results never
        reach memory."""
        counter = self

        class Kernel(torch.autograd.Function):
            @staticmethod
            def forward(ctx, call, *tensors):
                ctx.inputs = [(each.shape, each.dtype) for each in tensors]
                ctx.save_for_backward(*([] if is_linear else tensors))
                with counter.uncounted():
                    result = call(*tensors)
                counter.count(result)
                return result

            @staticmethod
            def backward(ctx, *incoming):
                _ = ctx.saved_tensors  # which a checkpoint must recompute
                with counter.uncounted():
                    gradients = [
                        torch.empty(shape, dtype=dtype) if needed else None
                        for (shape, dtype), needed in zip(
                            ctx.inputs, ctx.needs_input_grad[1:], strict=True
                        )
                    ]
                counter.count(gradients)
                return None, *gradients

        def run(*args, **kwargs):
            places = [i for i, each in enumerate(args) if isinstance(each, torch.Tensor)]
            others = {i: each for i, each in enumerate(args) if i not in places}

            def call(*tensors):
                merged = others | dict(zip(places, tensors, strict=True))
                return function(*(merged[i] for i in sorted(merged)), **kwargs)

            return Kernel.apply(call, *(args[i] for i in places))

        return run


def on_real_tensors(function):
    return unset_fake_temporarily()(function)


def unknown(tensor):
    return isinstance(tensor, FakeTensor) and tensor.constant is None


def attend(_module, query, key, value, *_, **__):
    """For transformers, in place of FlashAttention and FlexAttention, which keep what this does."""
    out = torch.nn.functional.scaled_dot_product_attention(
        query, key, value, is_causal=True, enable_gqa=True
    )
    return out.transpose(1, 2).contiguous(), None
