"""A GPU without one: fake tensors on the device "cuda", so that PyTorch takes CUDA's autocast and
kernels, and tensors on the host stay apart."""

import contextlib
import ctypes
from pathlib import Path
from types import SimpleNamespace

import torch
from live_bytes import LiveBytes
from torch._subclasses import fake_tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch.distributed.fsdp._fully_shard import _fsdp_collectives
from torch.utils._pytree import tree_leaves, tree_map

aten = torch.ops.aten
CPU = torch.device("cpu")
MOST_KNOWN_ELEMENTS = 2**21
# The results of these, or their shapes, depend on values.
READERS = {
    aten._local_scalar_dense.default,
    aten.nonzero.default,
    aten.equal.default,
    aten.repeat_interleave.Tensor,
}


def value_of(each):
    if isinstance(each, FakeTensor):
        return each.known
    return CPU if isinstance(each, torch.device) else each


def is_integral(tensor):
    return isinstance(tensor, torch.Tensor) and not tensor.is_floating_point()


class FakeGpu(LiveBytes):
    """Ids, labels and masks keep their values, as the libraries choose their paths by them. On the
    host they are real tensors, and on the GPU they have a real twin called `known`."""

    avoid_device_init = True

    def __init__(self):
        super().__init__()
        self.kernels = {}  # stand-ins for operators that hold scratch memory, or need a GPU

    def is_counted(self, device):
        return device.type == "cuda"

    def may_turn_const(self, _tensor):
        return False  # PyTorch would compute with such constants on the real GPU

    def dispatch(self, func, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        if self.hidden or func.namespace == "prim":
            return super().dispatch(func, types, args, kwargs)
        if kwargs.get("pin_memory"):
            kwargs["pin_memory"] = False
        if func in self.kernels:
            with self:
                return self.kernels[func](*args, **kwargs)
        tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
        fakes = [each for each in tensors if isinstance(each, FakeTensor)]
        if tensors and not fakes and (kwargs.get("device") or CPU) == CPU:
            return func(*args, **kwargs)
        is_known = all(hasattr(each, "known") for each in fakes)
        if is_known and func in READERS:
            return self.as_known(func(*tree_map(value_of, args), **kwargs))
        if func is aten.masked_select.default:
            with self:
                return args[0].new_empty(int(args[1].known.expand(args[0].shape).sum()))
        if func is aten.index.Tensor:
            args = (args[0], [place for each in args[1] for place in self.places(each)])
        result = super().dispatch(func, types, args, kwargs)
        if (
            is_known
            and func.is_view
            and isinstance(result, list | tuple)
            and all(map(is_integral, result))
        ):
            for part, value in zip(result, func(*tree_map(value_of, args), **kwargs), strict=True):
                part.known = value
        if not is_integral(result):
            return result
        if not is_known or result.numel() > MOST_KNOWN_ELEMENTS:
            vars(result).pop("known", None)
        elif isinstance(result, FakeTensor) and result.fake_device.type != "meta":
            value = func(*tree_map(value_of, args), **tree_map(value_of, kwargs))
            if result.fake_device == CPU and not func.is_view and not func._schema.is_mutable:
                return value
            if "empty" not in func.__name__:
                result.known = value
        return result

    def places(self, index):
        """A mask as the indices that it selects."""
        if index is None or index.dtype != torch.bool:
            return [index]
        return [self.as_known(each) for each in value_of(index).nonzero(as_tuple=True)]

    def as_known(self, value):
        if not isinstance(value, torch.Tensor):
            return value
        with self:
            return aten._to_copy.default(value, device=Idle.device)


class Idle(contextlib.nullcontext):
    """A stream or an event. All work is done as soon as it is issued."""

    device = torch.device("cuda", 0)

    def __init__(self, *_, **__):
        super().__init__()

    def record_event(self, *_):
        return Idle()

    def query(self):
        return True

    def is_capturing(self):
        return False

    def wait(self, *_):
        pass

    record = synchronize = wait_event = wait_stream = wait


def claim_primary_context():
    """Autograd asks the driver whether the GPU has a context, through the fifth virtual function of
    ATen's CUDAHooks. Nothing in Python can answer, so this replaces that entry of the table."""
    library = ctypes.CDLL(str(Path(torch.__file__).parent / "lib/libtorch_cpu.so"))
    table_pointer = ctypes.POINTER(ctypes.c_void_p)
    get_hooks = library._ZN2at6detail12getCUDAHooksEv
    get_hooks.restype = ctypes.POINTER(table_pointer)
    hooks = get_hooks()
    table = (ctypes.c_void_p * 128)(*hooks[0][:128])
    answer = ctypes.CFUNCTYPE(ctypes.c_bool)(lambda: True)
    table[4] = ctypes.cast(answer, ctypes.c_void_p)
    hooks[0] = ctypes.cast(table, table_pointer)
    claim_primary_context.kept = table, answer


def let_fake_parameters_move():
    def set_data(tensor, other):
        torch._C.TensorBase.data.__set__(tensor, other)
        tensor.fake_device = other.device

    def apply(module, convert, recurse=True):
        for each in module.modules() if recurse else [module]:
            for name, parameter in each.named_parameters(recurse=False):
                with torch.no_grad():
                    moved = convert(parameter)
                if moved.is_meta == parameter.is_meta:
                    parameter.data = moved
                else:
                    each._parameters[name] = torch.nn.Parameter(moved, parameter.requires_grad)
            for name, buffer in each.named_buffers(recurse=False):
                each._buffers[name] = convert(buffer)
        return module

    FakeTensor.data = property(torch._C.TensorBase.data.__get__, set_data)
    FakeTensor.pin_memory = FakeTensor.record_stream = lambda tensor, *_, **__: tensor
    FakeTensor.is_pinned = lambda *_, **__: True
    # accelerate tells parameters apart by their addresses.
    FakeTensor.data_ptr = lambda tensor: tensor.untyped_storage()._cdata + tensor.storage_offset()
    torch.nn.Module._apply = apply


def install_gpu():
    """Makes this process see an H100. That cannot be undone."""
    torch._C._ensureCUDADeviceGuardSet()
    claim_primary_context()
    let_fake_parameters_move()
    torch.autograd.set_multithreading_enabled(False)
    fake_tensor.init_gpu_context = lambda _: None
    size = 80 * 2**30
    answers = {
        "is_available": True,
        "is_bf16_supported": True,
        "is_current_stream_capturing": False,
        "device_count": 1,
        "current_device": 0,
        "current_device_index": 0,
        "get_device_name": "NVIDIA H100",
        "get_device_capability": (9, 0),
        "get_device_properties": SimpleNamespace(
            major=9, minor=0, total_memory=size, memory_clock_rate=2619000, memory_bus_width=5120
        ),
        "mem_get_info": (size, size),
        "get_rng_state": torch.get_rng_state(),
    }
    idle = "_lazy_init set_device set_device_index synchronize empty_cache set_rng_state"
    answers |= dict.fromkeys([*idle.split(), "reset_peak_memory_stats"])
    for module in (torch.cuda, torch.accelerator):
        for name, answer in answers.items():
            if hasattr(module, name):
                setattr(module, name, lambda *_, answer=answer, **__: answer)
        module.current_stream = Idle
    for name in ("Stream", "Event", "stream", "default_stream", "device"):
        setattr(torch.cuda, name, Idle)
    torch._C._get_accelerator = lambda *_, **__: torch.device("cuda")
    _fsdp_collectives.record_grad_output_stream = lambda *_: None
    torch.Stream = torch.Event = Idle
