"""Lets vLLM lay out a layer's experts for the kernel that it chooses, on the meta device. vLLM does
the padding itself. Only the steps that need a GPU, which quantise or reorder, have stand-ins."""

import contextlib
import os
from types import SimpleNamespace
from unittest import mock

import torch
import vllm_worker

LAYERS = "vllm.model_executor.layers"
UTILS = f"{LAYERS}.quantization.utils"


class WithoutValues(torch.overrides.TorchFunctionMode):
    """Loading compares some scales, which have no values here."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func in (torch.allclose, torch.equal, torch.Tensor.__bool__):
            return True
        if func is torch.Tensor.cuda:
            return args[0]
        return func(*args, **kwargs or {})


def quantised(matrices, per_byte, dtype):
    *rows, columns = matrices.shape
    scales = torch.empty(*rows, columns // 32, dtype=torch.uint8)
    return torch.empty(*rows, columns // per_byte, dtype=dtype), scales


def repacked(b_q_weight, size_k, size_n, num_bits, **_):
    return torch.empty(size_k // 16, size_n * num_bits // 2, dtype=torch.int32)


def as_humming_pads(tensors, shape_n, shape_k, pad_n_to_multiple, pad_k_to_multiple, **others):
    rows = -(-shape_n // pad_n_to_multiple) * pad_n_to_multiple
    columns = -(-shape_k // pad_k_to_multiple) * pad_k_to_multiple
    row_bytes = columns * others["weight_schema"].b_dtype.num_bits // 8
    weight = torch.empty(others["num_experts"], rows, row_bytes, dtype=torch.uint8)
    return mock.Mock(), tensors | {"weight": weight}


STAND_INS = {
    f"{LAYERS}.quantization.online.mxfp8.mxfp8_e4m3_quantize": lambda matrix, **_: quantised(
        matrix, 1, torch.float8_e4m3fn
    ),
    f"{UTILS}.flashinfer_utils._shuffle_mxfp8_moe_weights": lambda *tensors: tensors[:4],
    f"{UTILS}.flashinfer_fp4_moe.prepare_static_weights_for_trtllm_fp4_moe": (
        lambda up, down, up_scales, down_scales, **_: (up, up_scales, down, down_scales)
    ),
    f"{UTILS}.marlin_utils_fp4._nvfp4_compute_scale_factor": lambda *_: 1.0,
    f"{UTILS}.marlin_utils_fp4.nvfp4_marlin_process_scales": lambda scales, **_: (scales, 1.0),
    "torch.cuda._exchange_device": lambda _: 0,
    "torch.cuda._maybe_exchange_device": lambda _: 0,
    "vllm._custom_ops.gptq_marlin_repack": repacked,
    "vllm._custom_ops.scaled_fp8_quant": lambda matrix, *_, **__: (
        matrix.to(torch.float8_e4m3fn),
        torch.ones(()),
    ),
    "humming.ops.convert_weight": lambda *_, **__: torch.tensor(False, device="cpu"),
    f"{LAYERS}.fused_moe.experts.fused_humming_moe.HummingExpertsBase.init_humming_moe": (
        lambda _: None
    ),
    "vllm.utils.humming.prepare_and_transform_humming_tensors": as_humming_pads,
}


def stand_in_for_humming():
    """It would ask the driver about the GPU."""
    major, minor = torch.cuda.get_device_capability()
    gpu = mock.Mock(sm_major=major, sm_minor=minor, sm_version=10 * major + minor, is_ppu=False)
    extension = SimpleNamespace(_DeviceInfo=lambda _: gpu)
    return mock.patch("humming.device._get_device_info_extension", lambda: extension)


def lay_out(layer):
    with contextlib.ExitStack() as patches, WithoutValues():
        for name, stand_in in STAND_INS.items():
            patches.enter_context(mock.patch(name, stand_in))
        layer.quant_method.process_weights_after_loading(layer)


def load(words, environment, folder, bits):
    """Returns the first rank's layers of experts, and the elements by which one is padded."""
    from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts

    with mock.patch.dict(os.environ, environment), stand_in_for_humming():
        config = vllm_worker.engine_config(words, folder)
        model, _, _ = vllm_worker.build_stage(0, config)
        layers = [each for each in model.modules() if isinstance(each, RoutedExperts)]
        layer, sizes = layers[0], layers[0].moe_config
        matrices = sizes.num_local_experts * (3 if sizes.is_act_and_mul else 2)
        plain = sizes.hidden_dim_unpadded * sizes.intermediate_size_per_partition_unpadded
        # The kernels for MXFP4 have their padding from the start, except Humming's.
        mxfp4_kernel = getattr(layer.quant_method, "mxfp4_backend", None)
        if mxfp4_kernel is None or mxfp4_kernel.name == "HUMMING":
            with (
                vllm_worker.first_rank_of(0, config),
                torch.device("meta"),
                vllm_worker.MetaForCuda(),
            ):
                lay_out(layer)
    # Weights that would be quantised to MXFP4 on loading are still in bf16.
    held = sum(
        each.numel() if each.dtype == torch.bfloat16 else each.nbytes * 8 // bits
        for name, each in layer.named_parameters()
        if name.endswith(("13_weight", "2_weight", "_packed", "_qweight"))
    )
    return SimpleNamespace(layers=len(layers), padding=held - matrices * plain)


def rocm_padding(experts, inner, outer, is_gated):
    """The bytes that ROCm's kernels add to a layer in bf16. AITER takes only gated experts."""
    from vllm.model_executor.layers.fused_moe import unquantized_fused_moe_method as method
    from vllm.model_executor.layers.fused_moe.oracle import unquantized

    if is_gated:
        sizes = unquantized.unquantized_round_up_hidden_size_and_intermediate_size(
            unquantized.UnquantizedMoeBackend.AITER, outer, inner
        )
        return 3 * experts * (sizes[0] * sizes[1] - inner * outer) * 2
    loading = mock.Mock(moe_kernel=None, **{"moe.moe_parallel_config.enable_eplb": False})
    matrices = [
        torch.empty(experts, *sides, dtype=torch.bfloat16, device="meta")
        for sides in ((inner, outer), (outer, inner))
    ]
    with (
        mock.patch.object(method.current_platform, "is_rocm", lambda: True),
        mock.patch("torch.accelerator.empty_cache"),
    ):
        pad = method.UnquantizedFusedMoEMethod._maybe_pad_weight
        return sum(pad(loading, each).untyped_storage().nbytes() - each.nbytes for each in matrices)
