"""Two devices, "gpu:0" and "gpu:1", that compute with the CPU's kernels and keep CUDA's rules.

Importing this module makes them torch's accelerator for the rest of the process, so import it only in a subprocess,
and before transformers. `test_accelerator.py` runs the files `accelerator/check_*.py` in one:

    from tests.devices import stand_in

    model = wb.load(tiny_model("llama"), device="gpu")
    with stand_in.host_waits() as waits:  # a Counter, by operation and line
        wb.capture(model, ids, "post_mlp")
    with stand_in.without_float64():  # as on Apple's MPS
        ...
    stand_in.memory[0].capacity = 50_000_000  # beyond it comes torch.OutOfMemoryError

As on CUDA, an operation refuses tensors of different devices, and each device has its own random numbers and memory.
`torch.accelerator` reports that memory. There are no streams, pinned memory, autocast or fused attention kernels, and
nothing runs asynchronously: a host wait is only counted, where CUDA would have one.

A tensor here is host memory under another device label, on torch's PrivateUse1 back end.
"""

import ctypes
import os
import sys
import threading
import traceback
import weakref
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor
from torch.utils import backend_registration

NAME, COUNT = "gpu", 2
_CPU = torch.device("cpu")
_CPU_KERNEL = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
aten = torch.ops.aten

# What a test can ask for.

_counters = []
_refused_dtypes = set()


@contextmanager
def host_waits(inside=None):
    """Count the times that any thread would wait for the device, by the operation and the line that asked for it.

    With a class of module as `inside`, only those during a call of such a module count, its hooks included.
    """
    _counters.append((waits := Counter(), inside))
    try:
        yield waits
    finally:
        _counters.pop()


@contextmanager
def without_float64():
    _refused_dtypes.add(torch.float64)
    try:
        yield
    finally:
        _refused_dtypes.clear()


def _wait(operation):
    if not _counters:
        return
    frame = sys._getframe()
    while frame.f_back and _passes_calls_on(frame):
        frame = frame.f_back
    place = "/".join(Path(frame.f_code.co_filename).parts[-2:])
    calls = [each for each, _ in traceback.walk_stack(frame) if each.f_code.co_name == "_call_impl"]
    for waits, inside in _counters:
        if inside is None or any(isinstance(call.f_locals["self"], inside) for call in calls):
            waits[f"{operation} at {place}:{frame.f_lineno}"] += 1


def _passes_calls_on(frame):
    is_torch = frame.f_globals.get("__name__", "").startswith(("torch", __name__))
    return is_torch or frame.f_code.co_name == "__torch_function__"


@dataclass
class Memory:
    capacity: int = 16 << 30
    used: int = 0
    peak: int = 0

    def hold(self, storage):
        size = storage.nbytes()
        if self.used + size > self.capacity:
            raise torch.OutOfMemoryError(f"Out of memory: {size} more bytes do not fit in {self.capacity}.")
        self.used += size
        self.peak = max(self.peak, self.used)
        weakref.finalize(storage, self._free, size).atexit = False

    def _free(self, size):
        self.used -= size


memory = [Memory() for _ in range(COUNT)]


def _index(device=None):
    return device if isinstance(device, int) else torch.device(device or NAME).index or 0


# The same memory under another label.


class _Header(ctypes.Structure):
    """The start of DLPack's DLTensor."""

    _fields_ = (("data", ctypes.c_void_p), ("device_type", ctypes.c_int32), ("device_id", ctypes.c_int32))


_header_of = ctypes.PYFUNCTYPE(ctypes.POINTER(_Header), ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
_DLPACK_CPU, _DLPACK_EXTENSION = 1, 12


def _labelled(tensor, device_type, index):
    capsule = torch._C._to_dlpack(tensor)
    header = _header_of(capsule, b"dltensor").contents
    header.device_type, header.device_id = device_type, index
    return torch._C._from_dlpack(capsule)


def _on_host(tensor):
    return tensor if tensor.is_cpu else _labelled(tensor, _DLPACK_CPU, 0)


def _on_device(new, index):
    if new.dtype in _refused_dtypes:
        raise TypeError(f"This device does not support {new.dtype}.")
    memory[index].hold(new.untyped_storage())
    return _labelled(new, _DLPACK_EXTENSION, index)


# Random numbers. A device draws what the CPU would after the same seed, so sampled results can be compared.

_generators = [torch.Generator().manual_seed(index) for index in range(COUNT)]
_drawing = threading.RLock()
_HostGenerator = torch.Generator


class _AnyGenerator(type(_HostGenerator)):
    def __instancecheck__(cls, instance):
        return isinstance(instance, _HostGenerator)


class _Generator(_HostGenerator, metaclass=_AnyGenerator):
    """torch cannot make a generator for a back end in Python, so this is the CPU's under the device's name."""

    def __new__(cls, device="cpu"):
        if torch.device(device).type != NAME:
            return _HostGenerator(device)
        return super().__new__(cls)

    def __init__(self, device="cpu"):
        self._device = torch.device(device)

    device = property(lambda self: self._device)


@contextmanager
def _drawing_on(index):
    with _drawing:
        of_the_host = torch.get_rng_state()
        torch.set_rng_state(_generators[index].get_state())
        try:
            yield
        finally:
            _generators[index].set_state(torch.get_rng_state())
            torch.set_rng_state(of_the_host)


# Kernels.

# These only rewrite sizes and strides, so the CPU's kernel serves any device as it is.
_ONLY_LAYOUT = {
    "as_strided",
    "view",
    "_reshape_alias",
    "unfold",
    "view_as_real",
    "view_as_complex",
    "set_",
    "is_set_to",
}
# The host needs their result, or the size of it.
_READ_BACK = {"_local_scalar_dense", "equal", "nonzero", "masked_select", "bincount", "histc"}
_READ_BACK |= {"_unique", "_unique2", "unique_dim", "unique_consecutive", "unique_dim_consecutive"}
_INDEXED = {"index", "_index_put_impl_"}


def _each_tensor(function, value):
    if isinstance(value, Tensor):
        return function(value)
    return type(value)(_each_tensor(function, part) for part in value) if type(value) in (list, tuple) else value


def _indices_on(device, indices):
    """Indices may come from the host, which waits for their copy. It also waits to learn what a mask selects."""
    for index in indices:
        if index is not None and (index.is_cpu or index.dtype == torch.bool):
            _wait("index")
    if device.type == "cpu":
        raise RuntimeError("indices should be either on cpu or on the same device as the indexed tensor (cpu)")
    return [x if x is None or not x.is_cpu else _on_device(x.clone(), device.index) for x in indices]


def _kernel(operation, name):
    """Run an operation of the CPU on the memory of the device's tensors."""
    schema = operation._schema.arguments
    outputs = [argument.name for argument in schema if argument.is_out]
    # A number that torch had wrapped as a tensor reaches Python as the number again.
    takes_numbers = torch._C._should_allow_numbers_as_tensors(name)
    tensors_at = [] if takes_numbers else [at for at, argument in enumerate(schema) if str(argument.type) == "Tensor"]
    draws = torch.Tag.nondeterministic_seeded in operation.tags

    def run(*args, **kwargs):
        args, devices, originals = list(args), set(), {}
        if name in _INDEXED:
            args[1] = _indices_on(args[0].device, args[1])
        if name in _READ_BACK or (name == "repeat_interleave" and kwargs.get("output_size") is None):
            _wait(name)
        for at in tensors_at:
            if at < len(args) and isinstance(args[at], int | float):
                args[at] = torch.tensor(args[at], device=_CPU)

        def lowered(tensor):
            if tensor.ndim or not tensor.is_cpu:  # a number on the host goes with any device
                devices.add(tensor.device)
            originals[id(low := _on_host(tensor))] = tensor
            return low

        low_args = _each_tensor(lowered, args)
        low_kwargs = {key: _each_tensor(lowered, value) for key, value in kwargs.items()}
        if name.endswith("_") and isinstance(args[0], Tensor):
            devices.add(args[0].device)
        if len(devices) > 1:
            found = " and ".join(sorted(map(str, devices)))
            raise RuntimeError(f"Expected all tensors to be on the same device, but {operation} got {found}.")
        index = _index(kwargs.get("device") or devices.pop())
        if "device" in kwargs:
            low_kwargs["device"] = _CPU
        unsized = [key for key in outputs if not kwargs[key].numel()]
        for key in unsized:  # memory under a label cannot grow
            low_kwargs[key] = torch.empty(0, dtype=kwargs[key].dtype, device=_CPU)
            originals[id(low_kwargs[key])] = kwargs[key]
        if draws and kwargs.get("generator") is None:
            with _drawing_on(index):
                result = operation(*low_args, **low_kwargs)
        else:
            result = operation(*low_args, **low_kwargs)
        for key in unsized:
            _point_at(kwargs[key], _on_device(low_kwargs[key], index))
        return _each_tensor(lambda x: originals[id(x)] if id(x) in originals else _on_device(x, index), result)

    return run


def _point_at(tensor, values):
    return aten.set_.source_Tensor.redispatch(_CPU_KERNEL, tensor, values)


def _resize(tensor, size, memory_format=None):
    if tuple(size) == tensor.shape:
        return tensor
    resized = _on_host(tensor).flatten().clone().resize_(size)
    return _point_at(tensor, _on_device(resized, tensor.device.index))


def _copy(target, source, non_blocking=False):
    source = torch.as_tensor(source)
    if target.is_meta or not target.numel():
        return target
    if source.is_meta:
        raise NotImplementedError("Cannot copy out of meta tensor; no data!")
    # A copy to the host that does not block would need pinned memory, and a wait of its own before it is read.
    if target.is_cpu or (source.is_cpu and not non_blocking):
        _wait("copy to the host" if target.is_cpu else "copy to the device")
    _on_host(target).copy_(_on_host(source))
    return target


def _to_copy(source, *, dtype=None, device=None, non_blocking=False, memory_format=None, **_):
    target = torch.empty_like(source, dtype=dtype, device=device, memory_format=memory_format or torch.preserve_format)
    return _copy(target, source, non_blocking)


def _unseen(kernel):
    """What a real kernel does inside is hidden from `__torch_function__`."""

    def run(*args, **kwargs):
        with torch._C.DisableTorchFunction():
            return kernel(*args, **kwargs)

    return run


def _kernels():
    has = torch._C._dispatch_has_kernel_for_dispatch_key
    for qualified in torch._C._dispatch_get_all_op_names():
        space, _, full = qualified.partition("::")
        name, _, overload = full.partition(".")
        is_native = has(qualified, "CPU") and not has(qualified, "CompositeImplicitAutograd")
        if space == "aten" and (is_native or full in ("convolution", "convolution_backward")):
            operation = getattr(getattr(aten, name), overload or "default")
            if name in _ONLY_LAYOUT:
                yield full, lambda *args, _op=operation, **kwargs: _op.redispatch(_CPU_KERNEL, *args, **kwargs)
            elif name != "_fused_sdp_choice":  # so attention is computed from its definition
                yield full, _kernel(operation, name)
    count = _kernel(aten.histc.default, "histc")  # CUDA's takes integers too, and mixtures of experts rely on that
    yield "histc", lambda x, *args: count(x.float(), *args).to(x.dtype)
    yield "resize_", _resize
    yield "copy_", _copy
    yield "_to_copy", _to_copy
    yield "_copy_from", lambda source, target, non_blocking=False: _copy(target, source, non_blocking)


# What torch asks of a device, besides kernels.


class _DeviceModule(backend_registration._DummyBackendModule):
    """`torch.gpu`."""

    def device_count(self):
        return COUNT

    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]

    def manual_seed_all(self, seed):
        for generator in _generators:
            generator.manual_seed(seed)

    def get_rng_state(self, device=None):
        return _generators[_index(device)].get_state()

    def set_rng_state(self, state, device=None):
        _generators[_index(device)].set_state(state)

    def synchronize(self, device=None):
        _wait(f"synchronize {NAME}:{_index(device)}")


def _memory_stats(device=None):
    held = memory[_index(device)]
    figures = {"current": held.used, "peak": held.peak}
    return {f"{kind}_bytes.all.{when}": size for kind in ("allocated", "reserved") for when, size in figures.items()}


def _reset_peak(device=None):
    held = memory[_index(device)]
    held.peak = held.used


def _memory_info(device=None):
    held = memory[_index(device)]
    return held.capacity - held.used, held.capacity


def _clone_storage(storage, clone=torch.UntypedStorage.clone):
    """For `copy.deepcopy`. A back end in Python has no allocator to ask for bare storage."""
    if storage.device.type != NAME:
        return clone(storage)
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage).clone().untyped_storage()


def _backward_on_this_thread(*args, run=torch.autograd._engine_run_backward, **kwargs):
    """Autograd keeps a thread for each device, and takes a back end in Python to have only one."""
    with torch.autograd.set_multithreading_enabled(False):
        return run(*args, **kwargs)


def _install():
    os.environ["USE_HUB_KERNELS"] = "0"  # `from_pretrained` would look for this device's kernels on the hub
    backend_registration._setup_privateuseone_for_python_backend(NAME, module := _DeviceModule())
    library = torch.library.Library("aten", "IMPL")
    for name, kernel in dict(_kernels()).items():
        library.impl(name, _unseen(kernel), "PrivateUse1")
    torch.autograd._engine_run_backward = _backward_on_this_thread
    torch.Generator = _Generator
    torch.UntypedStorage.clone = _clone_storage
    torch.accelerator.synchronize = module.synchronize
    for owner in (torch.accelerator, torch.accelerator.memory):
        owner.memory_stats, owner.reset_peak_memory_stats = _memory_stats, _reset_peak
        owner.get_memory_info, owner.empty_cache = _memory_info, lambda: None
    return library


_library = _install()  # the kernels hold for as long as it lives
