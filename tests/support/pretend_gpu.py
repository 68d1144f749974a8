"""GPUs for a machine that has none. Values stay on the CPU, and a device is a label on a tensor's storage.

The labels are enforced as a GPU's are: tensors of one operation must share a device, and only those on the CPU convert
to NumPy. Nothing is known of kernels, streams, pinned memory, NCCL or speed, and child processes are not reached.
"""

import contextlib
import threading
import time
from collections import Counter
from types import SimpleNamespace
from unittest import mock

import torch
from lightning_fabric.accelerators import mps as fabric_mps
from pytorch_lightning.accelerators import MPSAccelerator
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

CPU = torch.device("cpu")
MAY_MIX = {"copy_", "view_as", "expand_as", "reshape_as", "_has_compatible_shallow_copy_type", "__set__", "__get__"}


def place(tensor):
    with torch._C.DisableTorchFunction():
        return CPU if tensor.is_mkldnn or tensor.is_sparse else getattr(tensor.untyped_storage(), "place", CPU)


def label(tensor, device):
    if device != CPU:
        with torch._C.DisableTorchFunction():
            if device.type == "mps" and tensor.dtype == torch.float64:
                raise TypeError("Cannot convert a MPS Tensor to float64 dtype")
            tensor.untyped_storage().place = device
    return tensor


def indexed(device):
    device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    return torch.device(device.type, device.index or 0) if device.type in ("cuda", "mps") else device


class Labels(TorchFunctionMode):
    """Keeps the labels, and counts in `operations` how often each function ran on each GPU."""

    def __init__(self, operations):
        super().__init__()
        self.operations = operations

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), getattr(function, "__name__", "")
        if name == "__get__":
            return self._attribute(function, args[0])
        if function in (Tensor.to, Tensor.cpu, Tensor.cuda):
            return self._move(function, args[0], args[1:], kwargs)
        if function is Tensor.pin_memory:
            return args[0]
        if function is Tensor.__deepcopy__:
            return label(function(*args), place(args[0]))
        if function is torch.autograd.grad:
            pairs = zip(function(*args, **kwargs), tree_leaves(args[1]), strict=True)
            return tuple(label(gradient, place(weight)) for gradient, weight in pairs)
        if function is torch._C._nn._parse_to or name == "device":
            return function(*args, **kwargs)

        device = self._common_device(name, args, kwargs)
        if device != CPU and name in ("numpy", "__array__") and not kwargs.get("force"):
            raise TypeError(f"can't convert {device} device type tensor to numpy")
        if device != CPU and "mkldnn" in str(function):
            raise RuntimeError(f"{function} has no kernel for a GPU")
        if kwargs.get("device") is not None and (device := indexed(kwargs["device"])).type in ("cuda", "mps"):
            kwargs["device"] = CPU
        if device.type not in ("cuda", "mps"):
            return function(*args, **kwargs)
        if kwargs.get("generator") is not None:
            raise RuntimeError(f"Expected a '{device.type}' device type for generator")
        self.operations[name, str(device)] += 1
        result = function(*args, **kwargs)
        for one in tree_leaves(result):
            if isinstance(one, Tensor):
                label(one, device)
        return result

    def _common_device(self, name, args, kwargs):
        if name in MAY_MIX or (name in ("__getitem__", "__setitem__") and place(args[0]) != CPU):
            return place(args[0])  # indices may be on the CPU
        tensors = [one for one in tree_leaves((args, kwargs)) if isinstance(one, Tensor)]
        places = {place(one) for one in tensors if one.ndim or place(one) != CPU}  # so may a single number
        if len(places) > 1:
            raise RuntimeError(f"{name}: expected all tensors to be on the same device, but found {places}")
        return next(iter(places), CPU)

    def _attribute(self, getter, tensor):
        field, value, own = getattr(getter.__self__, "__name__", ""), getter(tensor), place(tensor)
        if own != CPU and field in ("device", "is_cuda", "is_cpu"):
            return {"device": own, "is_cuda": own.type == "cuda", "is_cpu": False}[field]
        return label(value, own) if field == "grad" and value is not None else value

    def _move(self, function, tensor, args, kwargs):
        copy, like = kwargs.pop("copy", False), args[0] if args and isinstance(args[0], Tensor) else None
        if function is Tensor.to:
            device, dtype, _, layout = torch._C._nn._parse_to(*args, **kwargs)
            device = place(like) if like is not None else device
        else:
            device, dtype, layout = "cpu" if function is Tensor.cpu else (args or ["cuda"])[0], None, None
        device = place(tensor) if device is None else indexed(device)
        return label(tensor.to(dtype=dtype, copy=copy or device != place(tensor), memory_format=layout), device)


class Event:
    def __init__(self, **_): ...

    def record(self):
        self.at = time.perf_counter()

    def synchronize(self): ...

    def elapsed_time(self, end):
        return 1000 * (end.at - self.at)


def pretend_gpus(count=1, gigabytes=80):
    """Within the block CUDA has `count` GPUs. It yields a Counter of the operations on them, by name and device."""
    answers = {
        "is_available": True,
        "device_count": count,
        "current_device": 0,
        "get_device_capability": (9, 0),
        "get_arch_list": ["sm_90"],
        "get_device_name": "Pretend H100",
        "get_device_properties": SimpleNamespace(total_memory=gigabytes * 10**9, major=9, minor=0),
        "is_bf16_supported": True,
        "get_rng_state_all": [],
        "is_current_stream_capturing": False,
    } | dict.fromkeys(["set_device", "empty_cache", "_lazy_init", "set_rng_state_all"])
    return _pretending(
        *(mock.patch.object(torch.cuda, name, _answering(answer)) for name, answer in answers.items()),
        mock.patch.object(torch.cuda, "Event", Event),
        mock.patch.object(torch._C, "_cuda_clearCublasWorkspaces", _answering(None), create=True),
    )


def pretend_apple_gpu():
    """Like `pretend_gpus`, for Apple's GPU, which also has no float64."""
    owners = (torch.backends.mps, MPSAccelerator, fabric_mps.MPSAccelerator)
    return _pretending(
        *(mock.patch.object(owner, "is_available", _answering(True)) for owner in owners),
        mock.patch.object(torch.cuda, "is_available", _answering(False)),
    )


def _answering(answer):
    return lambda *_, **__: answer


@contextlib.contextmanager
def _pretending(*patches):
    run, autocast, operations = threading.Thread.run, torch.autocast.__init__, Counter()

    def autocast_on_cpu(self, device_type, *args, **kwargs):
        autocast(self, "cpu", *args, **kwargs)

    def run_with_labels(thread):
        with Labels(operations):
            run(thread)

    with contextlib.ExitStack() as stack:
        for patch in patches:
            stack.enter_context(patch)
        stack.enter_context(mock.patch.object(threading.Thread, "run", run_with_labels))
        stack.enter_context(mock.patch.object(torch.accelerator, "is_available", _answering(False)))
        stack.enter_context(mock.patch.object(torch.accelerator, "current_accelerator", _answering(None)))
        stack.enter_context(mock.patch.object(torch.autocast, "__init__", autocast_on_cpu))
        stack.enter_context(Labels(operations))
        yield operations
