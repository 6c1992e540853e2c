"""Stand-ins for Transformer Engine and the other kernel packages, which need a GPU. Their modules
have the real ones' parameters and compute nothing."""

import contextlib
import importlib.abc
import importlib.machinery
import sys
import types

import torch

PACKAGES = {
    "transformer_engine": "2.20.0",
    "transformer_engine_torch": "2.20.0",
    "fused_weight_gradient_mlp_cuda": "0.1",
    "fla": "0.6.0",
    "mamba_ssm": "2.3.0",
    "causal_conv1d": "1.6.0",
    "flash_mla": "1.0.0",
    "cudnn": "1.30.0",
    "deep_ep": "1.2.1",
}


def parameter(*shape, is_split=False):
    made = torch.nn.Parameter(torch.empty(shape, device="meta"))
    made.tensor_model_parallel = is_split
    return made


class Norm(torch.nn.Module):
    has_bias = False

    def __init__(self, normalized_shape=None, hidden_size=None, **_):
        super().__init__()
        self.weight = parameter(normalized_shape or hidden_size)
        self.bias = parameter(len(self.weight)) if self.has_bias else None


class LayerNorm(Norm):
    has_bias = True


class Linear(torch.nn.Module):
    def __init__(self, in_features, out_features, bias, tp_size, parallel_mode, **_):
        super().__init__()
        self.in_features = in_features // (tp_size if parallel_mode == "row" else 1)
        self.out_features = out_features // (tp_size if parallel_mode == "column" else 1)
        self.tp_size, self.parallel_mode, self.use_bias = tp_size, parallel_mode, bias
        self.save_original_input = False
        self.add_matrices()

    def add_matrices(self, suffix=""):
        mode = self.parallel_mode
        weight = parameter(self.out_features, self.in_features, is_split=mode is not None)
        bias = parameter(self.out_features, is_split=mode == "column") if self.use_bias else None
        self.register_parameter(f"weight{suffix}", weight)
        self.register_parameter(f"bias{suffix}", bias)


class LayerNormLinear(Linear):
    def __init__(self, in_features, normalization, **others):
        super().__init__(in_features, **others)
        self.layer_norm_weight = parameter(in_features)
        self.layer_norm_bias = parameter(in_features) if normalization == "LayerNorm" else None


class GroupedLinear(Linear):
    def __init__(self, num_gemms, **others):
        self.num_gemms = num_gemms
        super().__init__(**others)

    def add_matrices(self):
        for expert in range(self.num_gemms):
            super().add_matrices(expert)


class DotProductAttention(torch.nn.Module):
    def __init__(self, num_attention_heads, tp_size, softmax_type="vanilla", **_):
        super().__init__()
        if softmax_type == "learnable":
            self.softmax_offset = torch.nn.Parameter(torch.empty(num_attention_heads // tp_size))

    def set_context_parallel_group(self, *_):
        pass


class GatedNorm(Norm):
    def __init__(self, hidden_size, **_):
        super().__init__(hidden_size)


class Anything(type):
    """A class that has every attribute, so that it can be called, derived from or imported from."""

    def __getattr__(cls, name):
        if name.startswith("__") or name == "BatchedLinear":  # Megatron has its own, too
            raise AttributeError(name)
        setattr(cls, name, double_of(name))
        return getattr(cls, name)


def double_of(name):
    return Anything(name, (), {"__init__": lambda *_, **__: None})


MODULES = {
    "transformer_engine.pytorch": {
        "RMSNorm": Norm,
        "LayerNorm": LayerNorm,
        "Linear": Linear,
        "LayerNormLinear": LayerNormLinear,
        "GroupedLinear": GroupedLinear,
        "DotProductAttention": DotProductAttention,
        "fp8_model_init": lambda **_: contextlib.nullcontext(),
    },
    "transformer_engine.pytorch.cpu_offload": {
        "get_cpu_offload_context": lambda *_, **__: (None, None)
    },
    "mamba_ssm.ops.triton.layernorm_gated": {"RMSNorm": GatedNorm},
}


class Package(types.ModuleType):
    def __getattr__(self, name):
        return Anything.__getattr__(self, name)


class Finder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name, *_):
        if name.split(".")[0] in PACKAGES:
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec):
        return Package(spec.name)

    def exec_module(self, module):
        module.__version__ = PACKAGES[module.__name__.split(".")[0]]
        vars(module).update(MODULES.get(module.__name__, {}))


def install():
    """Call it before anything imports Megatron, in a process of its own."""
    sys.meta_path.insert(0, Finder())
    for name in MODULES:
        importlib.import_module(name)
