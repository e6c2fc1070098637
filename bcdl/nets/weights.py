"""Starting from weights that were trained elsewhere."""

import re
from argparse import Namespace
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from bcdl.errors import BcdlError, require
from bcdl.foreign import other_kind
from bcdl.torch_internals import COMPILED

_HOW_TO_SAVE = "Save the weights with torch.save(net.state_dict(), FILE)."
_WHAT_INIT_TAKES = "init takes a torch state dict, or a file named .tflite or .onnx."
_USUAL_PLACES = ("state_dict.", "model_state_dict.", "model.", "net.")
_AVERAGED = re.compile(r"(?<![a-z])(ema|swa|averaged)(?![a-z])", re.IGNORECASE)
# What a training wrapper keeps beside the net's own entries.
_OF_TRAINING = re.compile(
    r"([a-z]+_)?(loss|criterion|ema|swa|metrics?|optimizer|epoch|step|n_averaged)(?![a-z])"
)

State = dict[str, Tensor]


def load_weights(net: nn.Module, path: str | Path) -> str:
    """Loads a state dict, bare or inside a training checkpoint, and returns where in the file it
    lay. No code in the file is run."""
    path = Path(path).expanduser()
    own = {k: v for k, v in net.state_dict(keep_vars=True).items() if isinstance(v, Tensor)}
    where, state = _state_in(path, own)
    tied = {id(own[key]) for key in state if key in own}  # a file may hold just one of them
    missing = [k for k in own if id(own[k]) not in tied and "num_batches_tracked" not in k]
    extra = [key for key in state if key not in own and not _OF_TRAINING.match(key)]
    require(
        not missing and not extra,
        f"{path} holds the weights of a different net. The file lacks: {_some(missing)}. "
        f"The net lacks: {_some(extra)}. Choose the net that was trained.",
    )
    for key in filter(own.__contains__, state):
        _check(path, key, state[key], own[key])
    net.load_state_dict(state, strict=False)
    return where.rstrip(".")


def _read(path: Path) -> Any:
    require(path.is_file(), f"There is no file {path}. Set init to a saved state dict.")
    try:
        if path.suffix.lower() == ".safetensors":
            return load_file(path)
        with torch.serialization.safe_globals([Namespace]):  # a script's own arguments
            return torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # a damaged pickle can raise nearly anything
        kind = other_kind(path, ".pt")
        require(not kind, f"{path} is {kind}. {_WHAT_INIT_TAKES} {_HOW_TO_SAVE}")
        raise BcdlError(
            f"Cannot read {path}: it is damaged, is no torch or .safetensors file, or holds "
            f"pickled objects such as a whole model, which are not safe to open. {_HOW_TO_SAVE}"
        ) from error


def _dictionaries(content: Any, place: str = "", depth: int = 3) -> Iterator[tuple[str, State]]:
    """The tensors of each mapping in a checkpoint, by the keys that lead to it."""
    if isinstance(content, Mapping) and depth:
        if state := {_plain(k): v for k, v in content.items() if isinstance(v, Tensor)}:
            yield place, state
        for key, value in content.items():
            yield from _dictionaries(value, f"{place}{key}.", depth - 1)


def _plain(key: object) -> str:
    """torch.compile puts this into the names below whichever module it wraps."""
    return str(key).replace(f"{COMPILED}.", "")


def _state_in(path: Path, own: State) -> tuple[str, State]:
    """The entries of the dictionary and prefix under which most of the net is saved."""
    names, found = {_plain(key): key for key in own}, []
    for place, saved in _dictionaries(_read(path)):
        starts = ((key, dot.end()) for key in saved for dot in re.finditer(r"\.", key))
        for prefix in sorted({""} | {key[:end] for key, end in starts if key[end:] in names}):
            under = ((k.removeprefix(prefix), v) for k, v in saved.items() if k.startswith(prefix))
            state = {names.get(key, key): value for key, value in under}
            fits = [value.shape == own[key].shape for key, value in state.items() if key in own]
            trained = not _AVERAGED.search(place + prefix)
            merit = (len(fits), sum(fits), trained, place in _USUAL_PLACES)
            found.append((merit, place + prefix, state))
    require(found, f"{path} holds no state dict. {_HOW_TO_SAVE}")
    best, where, state = max(found, key=lambda each: each[0])
    rivals = [each for each in found if each[0] == best and each[1] != where]
    for _, elsewhere, rival in rivals if best[0] == best[1] else ():
        require(
            all(state[key].equal(rival[key]) for key in own.keys() & state.keys() & rival.keys()),
            f"{path} holds this net more than once, under {where!r} and {elsewhere!r}. "
            f"Save the one that you want by itself. {_HOW_TO_SAVE}",
        )
    return where, state


def _check(path: Path, key: str, value: Tensor, own: Tensor) -> None:
    require(
        value.shape == own.shape,
        f"{key} has the shape {tuple(value.shape)} in {path}, but {tuple(own.shape)} in the net. "
        "The net's widths and the data's size, channels and classes must be those it was "
        "trained with.",
    )
    value = value.to(own.dtype)
    sound = value.isfinite()
    if not isinstance(own, nn.Parameter):  # an attention mask holds minus infinity
        sound |= (value == -torch.inf) | (value == own.to(value.device))
    require(sound.all(), f"{key} in {path} holds NaN or infinity. Use an earlier checkpoint.")


def _some(keys: Iterable[str]) -> str:
    names = list(keys)
    rest = f" and {len(names) - 3} more" if len(names) > 3 else ""
    return (", ".join(names[:3]) or "nothing") + rest
