"""A second device, played by the CPU. It is as strict as CUDA and MPS together: it refuses mixed
devices, float64, numpy and a CPU's generator, and it counts each wait for a result.

A tensor is on it if its storage bears a mark, so views and `.data` behave as on a real device.
"""

from contextlib import contextmanager
from unittest.mock import patch

import torch
import torch._dynamo  # a mode imports it on first use, which the patches below would upset
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

DEVICE = torch.device("mps")
_WAITING = {"_local_scalar_dense", "nonzero", "equal", "masked_select", "_unique2", "bincount"}
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}


def is_there(value):
    plain = type(value) in (Tensor, torch.nn.Parameter)
    with torch._C.DisableTorchFunction():
        return plain and not value.is_sparse and hasattr(value.untyped_storage(), "there")


def _mark(result, there=True):
    with torch._C.DisableTorchFunction():
        for tensor in tree_leaves(result):
            if isinstance(tensor, Tensor) and not tensor.is_meta:
                if there:
                    assert tensor.dtype != torch.float64, "MPS has no float64"
                    tensor.untyped_storage().there = True
                else:
                    vars(tensor.untyped_storage()).pop("there", None)
    return result


class _Kernels(TorchDispatchMode):
    waits = steps = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, op.overloadpacket.__name__
        tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor)]
        there = list(map(is_there, tensors))
        if not any(there):
            return op(*args, **kwargs)
        self.steps += 1
        if name == "copy_":
            self.waits += not all(there)
            return op(*args, **kwargs)
        if name in _INDEXING:  # indices may lie on the CPU, and a mask must be counted
            indices = [index for index in args[1] if index is not None]
            self.waits += any(i.dtype == torch.bool or not is_there(i) for i in indices)
            tensors = [t for t in tensors if not any(t is index for index in indices)]
            assert there[0], "A tensor on the CPU is indexed from the device"
        writes_here = name.endswith("_") and not there[0]
        mixed = writes_here or any(t.dim() and not is_there(t) for t in tensors)
        assert not mixed, f"{op} got tensors on two devices"
        assert kwargs.get("generator") is None, f"{op} got the CPU's generator"
        assert str(op) != "aten.random_.from", "MPS lacks this"
        self.waits += name in _WAITING
        return _mark(op(*args, **kwargs))


class _Placement(TorchFunctionMode):
    def __init__(self, kernels):
        super().__init__()
        self.kernels = kernels

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, function.__name__
        there = bool(args) and is_there(args[0])
        if name == "__get__":
            played = {"device": DEVICE, "is_cpu": False} if there else {}
            attribute = getattr(function.__self__, "__name__", "")
            return played[attribute] if attribute in played else function(*args)
        if name in ("to", "cpu", "type_as"):
            return self._moved(args[0], *(args[1:] if name != "cpu" else ["cpu"]), **kwargs)
        if (
            name == "unravel_index" and there
        ):  # it makes tensors of its own, out of this mode's sight
            return _mark(function(self._moved(args[0], "cpu"), *args[1:], **kwargs))
        assert not (there and name in ("numpy", "__array__")), "numpy cannot read the device"
        self.kernels.waits += there and name == "tolist"
        if name != "_parse_to" and kwargs.get("device") is not None:
            if _names_it(kwargs["device"]):
                assert kwargs.get("generator") is None, f"{name} got the CPU's generator"
                made = function(*args, **kwargs | {"device": "cpu"})
                return _mark(made.clone() if name in ("as_tensor", "asarray") else made)
            return _mark(function(*args, **kwargs), False)
        result = function(*args, **kwargs)
        return _mark(result) if there and name in ("new_tensor", "__deepcopy__") else result

    def _moved(self, tensor, *args, **kwargs):
        copy, layout = kwargs.pop("copy", False), kwargs.pop("memory_format", torch.preserve_format)
        device, dtype, *_ = torch._C._nn._parse_to(*args, **kwargs)
        there = is_there(tensor) if device is None else _names_it(device)
        there = is_there(args[0]) if args and isinstance(args[0], Tensor) else there
        crosses = there != is_there(tensor)
        self.kernels.waits += crosses
        place = device if device and device.type == "meta" else tensor.device
        with _disable_current_modes():
            moved = tensor.to(place, dtype, copy=copy or crosses, memory_format=layout)
        return _mark(moved, there)


def _names_it(device):
    return torch.device(device).type == DEVICE.type


def _on_the_cpu(function):
    def unwatched(*args, **kwargs):
        assert not any(map(is_there, tree_leaves((args, kwargs))))
        with _disable_current_modes(), torch.overrides._pop_mode_temporarily():
            return function(*args, **kwargs)

    return unwatched


@contextmanager
def second_device():
    """Gives an object with `waits`, and `steps`, the number of ops that the device has run."""
    exporting, engine = torch.export.ExportedProgram, torch.autograd._engine_run_backward

    def backward(*args, **kwargs):
        with _Placement(kernels):  # torch has set the mode aside by now
            return engine(*args, **kwargs)

    with (
        patch.object(torch.export, "export", _on_the_cpu(torch.export.export)),
        patch.object(exporting, "run_decompositions", _on_the_cpu(exporting.run_decompositions)),
        patch.object(torch.autograd, "_engine_run_backward", backward),
        patch.object(torch.backends.mps, "is_available", lambda: True),
        _Kernels() as kernels,
        _Placement(kernels),
    ):
        yield kernels
