"""A module's state dict as a weights-only file's content."""

from collections import defaultdict
from collections.abc import Iterator, Mapping

import numpy as np
import torch
from torch import Tensor, nn

from bcdl.codec.state import DTYPES, Entry, Rounded, State
from bcdl.codec.tensors import check
from bcdl.errors import BcdlError, require
from bcdl.graph.limits import MAX_WEIGHTS
from bcdl.graph.weights import Weights
from bcdl.methods.base import NoisyLayer

_SIGNIFICANT_BITS = 11  # of a parameter that is no matrix: as many as float16 has
_IN_PARTS = "Compress its parts, such as an encoder and a decoder, to a file each."
_TRANSPOSED = (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)


def state_of(model: nn.Module) -> State:
    """Weight matrices and their biases are set up for rounding. Other parameters keep their
    leading bits, and buffers every bit. The state shares the model's memory where it can."""
    require(
        not any(isinstance(m, torch.jit.ScriptModule) and m.state_dict() for m in model.modules()),
        "TorchScript hides a module's weights. Compress the module that it was scripted from.",
    )
    require_few_enough_weights(model)
    tensors, owners = model.state_dict(keep_vars=True), holders(model)
    entries = {name: entry for entry in _entries(tensors) for name in entry.names}
    layers = {}
    for name, entry in entries.items():
        places = owners.get(id(tensors[name]))
        if name == entry.names[0] and places and _is_matrix(name, tensors[name]):
            layers[name] = _rounded(places[0][0], entry, entries, tensors)
    require(layers, "This model has no weight matrix, filter or embedding to compress.")
    rounded = set(State(layers, {}).entries)
    rest = [entry for entry in dict.fromkeys(entries.values()) if entry not in rounded]
    try:
        check(layers.values(), rest)
    except BcdlError as error:
        raise BcdlError(
            f"This model is too large for a file. It has {error}. {_IN_PARTS}"
        ) from error
    return State(layers, {entry: _bytes(tensors[entry.names[0]]) for entry in rest})


def require_few_enough_weights(model: nn.Module) -> None:
    """Reads shapes alone, so it can precede any copy. The model may be converted."""
    count = sum(
        {
            id(parameter): parameter.numel()
            for module in model.modules()
            for name, parameter in module.named_parameters(recurse=False)
            if name == "weight" or not isinstance(module, NoisyLayer)
            if not nn.parameter.is_lazy(parameter) and _is_matrix(name, parameter)
        }.values()
    )
    require(
        count <= MAX_WEIGHTS,
        f"This model has {count:,} weights, and a file holds at most {MAX_WEIGHTS:,}. {_IN_PARTS}",
    )


def holders(model: nn.Module) -> dict[int, list[tuple[nn.Module, str]]]:
    """Where each parameter stands, by its id. Its name in a state dict may say something else."""
    places = defaultdict(list)
    for module in model.modules():
        for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
            places[id(parameter)].append((module, name))
    return places


def tensors_of(state: State) -> Iterator[tuple[Entry, Tensor]]:
    """One at a time, each in its own type."""
    for layer in state.layers.values():
        weight = torch.from_numpy(layer.weights.real)
        weight = weight.transpose(0, 1) if layer.transposed else weight
        bias = torch.tensor(layer.weights.bias)
        for entry, tensor in zip(layer.entries, (weight, bias), strict=False):
            yield entry, tensor.to(getattr(torch, entry.dtype))
    for entry, content in state.exact.items():
        tensor = torch.empty(entry.shape, dtype=getattr(torch, entry.dtype))
        tensor.view(-1).view(torch.uint8).numpy()[:] = np.frombuffer(content, np.uint8)
        yield entry, tensor


def _entries(tensors: Mapping[str, Tensor]) -> list[Entry]:
    tied = defaultdict(list)
    for name, tensor in tensors.items():
        storable = isinstance(tensor, Tensor) and tensor.layout == torch.strided
        require(
            storable and dtype_of(tensor) in DTYPES,
            f"A file holds dense tensors of numbers, and the state dict's {name} is none. "
            "Compress the model as it was before it was quantised or made sparse.",
        )
        require(
            not (nn.parameter.is_lazy(tensor) or tensor.is_meta),
            f"{name} holds no numbers yet. Load the model's weights, or run it once.",
        )
        place = tensor.data_ptr() if tensor.numel() else name
        tied[place, tensor.stride(), dtype_of(tensor), shape_of(tensor)].append(name)
    return [Entry(tuple(names), dtype, shape) for (*_, dtype, shape), names in tied.items()]


def _is_matrix(name: str, tensor: Tensor) -> bool:
    """A scale of shape (channels, 1, 1) is none, but a layer with one output has one."""
    wide = sum(side > 1 for side in tensor.shape) > 1
    is_weight = name.rpartition(".")[2] == "weight" and tensor.dim() > 1 and tensor.shape[1] > 1
    return bool(tensor.is_floating_point() and tensor.numel() and (wide or is_weight))


def _rounded(
    owner: nn.Module, entry: Entry, entries: Mapping[str, Entry], tensors: Mapping[str, Tensor]
) -> Rounded:
    path, dot, attribute = entry.names[0].rpartition(".")
    # Hugging Face's Conv1D is a dense layer that keeps its weight as (inputs, outputs).
    transposed = isinstance(owner, _TRANSPOSED) or type(owner).__name__ == "Conv1D"
    tensor = tensors[entry.names[0]]
    weight = _array(tensor.transpose(0, 1) if transposed else tensor)
    name = path + dot + attribute.replace("weight", "bias")
    bias = entries.get(name)
    paired = bias and bias.shape == weight.shape[:1] and len(bias.names) == len(entry.names)
    if paired and isinstance(tensors[name], nn.Parameter):
        return Rounded(entry, bias, transposed, Weights.of(weight, _array(tensors[name])))
    return Rounded(entry, None, transposed, Weights.of(weight, np.zeros(0, np.float32)))


def _array(tensor: Tensor) -> np.ndarray:
    return tensor.detach().to("cpu", torch.float32).contiguous().numpy()


def _bytes(tensor: Tensor) -> bytes:
    kept = tensor.detach().cpu()
    if isinstance(tensor, nn.Parameter) and tensor.is_floating_point():
        fraction, exponent = np.frexp(kept.double().numpy())
        # Large values keep the spacing of those near 1: an offset or a frequency needs its units.
        spacing = np.minimum(exponent, 1) - _SIGNIFICANT_BITS
        leading = np.ldexp(np.rint(np.ldexp(fraction, exponent - spacing)), spacing)
        kept = torch.as_tensor(leading).to(tensor.dtype)
    return kept.contiguous().view(-1).view(torch.uint8).numpy().tobytes()


def dtype_of(tensor: Tensor) -> str:
    return str(getattr(tensor, "dtype", type(tensor).__name__)).removeprefix("torch.")


def shape_of(tensor: Tensor) -> tuple[int, ...]:
    return () if nn.parameter.is_lazy(tensor) else tuple(tensor.shape)
