"""A module's state dict as a weights-only file's content, and back."""

from collections import defaultdict
from collections.abc import Iterator, Mapping

import numpy as np
import torch
from torch import Tensor, nn

from bcdl.codec.state import DTYPES, FLOATS, Entry, Rounded, State
from bcdl.errors import require
from bcdl.graph.weights import FloatWeights

_SIGNIFICANT_BITS = 11  # of a parameter that is no matrix: as many as float16 has
_TRANSPOSED = (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)


def state_of(model: nn.Module) -> State:
    """Weight matrices and their biases are set up for rounding. Other parameters keep their
    leading bits, and buffers every bit. The state shares the model's memory where it can."""
    require(
        not any(isinstance(m, torch.jit.ScriptModule) and m.state_dict() for m in model.modules()),
        "TorchScript hides a module's weights. Compress the module that it was scripted from.",
    )
    tensors, owners = model.state_dict(keep_vars=True), holders(model)
    entries = {name: entry for entry in _entries(tensors) for name in entry.names}
    layers = {}
    for name, entry in entries.items():
        places = owners.get(id(tensors[name]))
        if name == entry.names[0] and places and _is_matrix(name, tensors[name]):
            layers[name] = _rounded(places[0][0], entry, entries, tensors)
    require(layers, "This model has no weight matrix, filter or embedding to compress.")
    rounded = set(State(layers, {}).entries)
    rest = (entry for entry in dict.fromkeys(entries.values()) if entry not in rounded)
    return State(layers, {entry: _bytes(tensors[entry.names[0]]) for entry in rest})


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
        yield (
            layer.weight,
            _typed(weight.transpose(0, 1) if layer.transposed else weight, layer.weight),
        )
        if layer.bias:
            yield layer.bias, _typed(torch.tensor(layer.weights.bias), layer.bias)
    for entry, content in state.exact.items():
        tensor = torch.empty(entry.shape, dtype=getattr(torch, entry.dtype))
        tensor.view(-1).view(torch.uint8).numpy()[:] = np.frombuffer(content, np.uint8)
        yield entry, tensor


def load_into(state: State, model: nn.Module) -> None:
    """Changes nothing unless every tensor fits."""
    held = model.state_dict(keep_vars=True)
    entries = {name: entry for entry in state.entries for name in entry.names}
    remedy = "Build the model as it was when it was compressed."
    tied: dict[int, str] = {}
    for name, tensor in held.items():
        require(name in entries, f"The model has {name}, which the file lacks. {remedy}")
        entry, kind = entries[name], _dtype(tensor)
        require(
            nn.parameter.is_lazy(tensor) or entry.shape == tensor.shape,
            f"{name} has the shape {entry.shape} in the file, but {_shape(tensor)} in the model. "
            + remedy,
        )
        require(
            kind == entry.dtype or {kind, entry.dtype} <= {*FLOATS},
            f"{name} holds {entry.dtype} in the file, but {kind} in the model. {remedy}",
        )
        require(
            not tensor.is_meta,
            f"{name} is on the meta device, which holds no numbers. Call model.to_empty first.",
        )
        twin = tied.setdefault(id(tensor), name)
        require(
            twin in entry.names,
            f"The model ties {name} to {twin}, but the file holds them apart. {remedy}",
        )
    missing = next((name for name in entries if name not in held), None)
    require(missing is None, f"The file has {missing}, which the model lacks. {remedy}")
    loaded = type(held)((name, t) for entry, t in tensors_of(state) for name in entry.names)
    for name, tensor in loaded.items():
        if tensor.is_floating_point() and tensor.dtype != held[name].dtype:
            # A mask of the lowest float means the same as one of minus infinity.
            usual = tensor.abs() < torch.finfo(tensor.dtype).max
            require(
                tensor[usual].to(held[name].dtype).isfinite().all(),
                f"{name} holds numbers too large for the model's {_dtype(held[name])}. "
                f"Load it into a model of {_dtype(tensor)}.",
            )
    loaded._metadata = getattr(held, "_metadata", None)  # type: ignore[attr-defined]  # versions
    model.load_state_dict(loaded)


def _entries(tensors: Mapping[str, Tensor]) -> list[Entry]:
    tied = defaultdict(list)
    for name, tensor in tensors.items():
        storable = isinstance(tensor, Tensor) and tensor.layout == torch.strided
        require(
            storable and _dtype(tensor) in DTYPES,
            f"A file holds dense tensors of numbers, and the state dict's {name} is none. "
            "Compress the model as it was before it was quantised or made sparse.",
        )
        require(
            not (nn.parameter.is_lazy(tensor) or tensor.is_meta),
            f"{name} holds no numbers yet. Load the model's weights, or run it once.",
        )
        place = tensor.data_ptr() if tensor.numel() else name
        tied[place, tensor.stride(), _dtype(tensor), _shape(tensor)].append(name)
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
    weight = _array(tensors[entry.names[0]])
    weight = np.ascontiguousarray(weight.swapaxes(0, 1)) if transposed else weight
    name = path + dot + attribute.replace("weight", "bias")
    bias = entries.get(name)
    paired = bias and bias.shape == weight.shape[:1] and len(bias.names) == len(entry.names)
    if paired and isinstance(tensors[name], nn.Parameter):
        return Rounded(entry, bias, transposed, FloatWeights.of(weight, _array(tensors[name])))
    return Rounded(entry, None, transposed, FloatWeights.of(weight, np.zeros(0, np.float32)))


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


def _typed(tensor: Tensor, entry: Entry) -> Tensor:
    return tensor.to(getattr(torch, entry.dtype))


def _dtype(tensor: Tensor) -> str:
    return str(getattr(tensor, "dtype", type(tensor).__name__)).removeprefix("torch.")


def _shape(tensor: Tensor) -> tuple[int, ...]:
    return () if nn.parameter.is_lazy(tensor) else tuple(tensor.shape)
