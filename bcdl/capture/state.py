"""A module's state dict as a weights-only file's content."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from bcdl.capture.paged import paged
from bcdl.codec import state as stored
from bcdl.codec.state import DTYPES, Entry, Rounded, State
from bcdl.codec.tensors import check
from bcdl.errors import BcdlError, require
from bcdl.graph.limits import MAX_WEIGHTS
from bcdl.graph.weights import Weights
from bcdl.methods.base import NoisyLayer
from bcdl.methods.products import is_transposed_linear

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
    defers = is_large(model)
    tensors, owners = model.state_dict(keep_vars=True), holders(model)
    entries = {name: entry for entry in _entries(tensors) for name in entry.names}
    layers = {}
    for name, entry in entries.items():
        places = owners.get(id(tensors[name]))
        if name == entry.names[0] and places and _is_matrix(name, tensors[name]):
            layers[name] = _rounded(places[0][0], entry, entries, tensors, defers)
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
    """For a graph. It reads shapes alone, so it can precede any copy."""
    count = sum(matrix.numel() for matrix in _matrices(model))
    require(
        count <= MAX_WEIGHTS,
        f"This model has {count:,} weights, and a file with a graph holds at most "
        f"{MAX_WEIGHTS:,}. Compress it with weights_only.",
    )


def is_large(model: nn.Module) -> bool:
    return sum(matrix.numel() for matrix in _matrices(model)) > stored.LARGE


def pageable(model: nn.Module) -> list[Tensor]:
    """The weights that are not copied, as the model is large. A table with a `max_norm` changes as
    it runs, and a recurrent layer needs the addresses of its weights."""
    own = (m for m in model.modules() if isinstance(m, nn.RNNBase) or getattr(m, "max_norm", None))
    kept = {id(parameter) for module in own for parameter in module.parameters()}
    plain = (x for x in _matrices(model) if type(x) is nn.Parameter and not x.is_meta)
    return [matrix for matrix in plain if id(matrix) not in kept] if is_large(model) else []


def _matrices(model: nn.Module) -> list[Tensor]:
    """The model may be converted."""
    found = {
        id(parameter): parameter
        for module in model.modules()
        for name, parameter in module.named_parameters(recurse=False)
        if name == "weight" or not isinstance(module, NoisyLayer)
        if not nn.parameter.is_lazy(parameter) and _is_matrix(name, parameter)
    }
    return list(found.values())


def holders(model: nn.Module) -> dict[int, list[tuple[nn.Module, str]]]:
    """Where each parameter stands, by its id. Its name in a state dict may say something else."""
    places = defaultdict(list)
    for module in model.modules():
        for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
            places[id(parameter)].append((module, name))
    return places


def tensors_of(state: State, lazily: bool = False) -> Iterator[tuple[Entry, Tensor]]:
    """One at a time, each in its own type. `lazily`, deferred weights are paged."""
    for layer in state.layers.values():
        entry, fetch = layer.weight, partial(weight_of, layer)
        if lazily and layer.weights.is_deferred:
            yield entry, paged(fetch, entry.shape, getattr(torch, entry.dtype), torch.device("cpu"))
        else:
            yield entry, fetch()
        if layer.bias:
            yield layer.bias, torch.tensor(layer.weights.bias).to(getattr(torch, layer.bias.dtype))
    for entry, content in state.exact.items():
        tensor = torch.empty(entry.shape, dtype=getattr(torch, entry.dtype))
        tensor.view(-1).view(torch.uint8).numpy()[:] = np.frombuffer(content, np.uint8)
        yield entry, tensor


def weight_of(layer: Rounded) -> Tensor:
    """As the module holds it, in new memory."""
    weight = torch.from_numpy(layer.weights.real).transpose(0, int(layer.transposed))
    return weight.to(getattr(torch, layer.weight.dtype))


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
    owner: nn.Module,
    entry: Entry,
    entries: Mapping[str, Entry],
    tensors: Mapping[str, Tensor],
    defers: bool,
) -> Rounded:
    path, dot, attribute = entry.names[0].rpartition(".")
    transposed = isinstance(owner, _TRANSPOSED) or is_transposed_linear(owner)
    tensor = tensors[entry.names[0]].detach().transpose(0, int(transposed))
    name = path + dot + attribute.replace("weight", "bias")
    bias = entries.get(name)
    paired = bias and bias.shape == tensor.shape[:1] and len(bias.names) == len(entry.names)
    bias = bias if paired and isinstance(tensors[name], nn.Parameter) else None
    biases = _array(tensors[name]) if bias else np.zeros(0, np.float32)
    if not defers:
        return Rounded(entry, bias, transposed, Weights.of(_array(tensor), biases))
    blank = Weights.of(np.broadcast_to(np.float32(0), tensor.shape), biases)
    return Rounded(entry, bias, transposed, blank.deferred(lambda: tensor.cpu().float().numpy()))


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
