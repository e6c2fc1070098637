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

_HOW_TO_SAVE = "Save the weights with torch.save(net.state_dict(), FILE)."
_USUAL_PLACES = ("state_dict.", "model_state_dict.", "model.", "net.")
_AVERAGED = re.compile(r"(?<![a-z])(ema|swa|averaged)(?![a-z])", re.IGNORECASE)
# What a training wrapper keeps beside the net's own entries.
_OF_TRAINING = re.compile(
    r"([a-z]+_)?(loss|criterion|ema|swa|metrics?|optimizer|epoch|step|n_averaged)(?![a-z])"
)

State = dict[str, Tensor]


def load_weights(net: nn.Module, path: str | Path) -> tuple[str, ...]:
    """Loads a state dict, bare or inside a training checkpoint. No code in the file is run.

    Returns notes for the user.
    """
    path = Path(path).expanduser()
    wanted = {k: v for k, v in net.state_dict(keep_vars=True).items() if isinstance(v, Tensor)}
    dictionaries = dict(_dictionaries(_read(path)))
    require(dictionaries, f"{path} holds no state dict. {_HOW_TO_SAVE}")
    place, prefix = _best_place(path, dictionaries, wanted)
    saved = dictionaries[place]
    state = _under(prefix, saved, wanted)
    missing = [key for key in wanted if key not in state and "num_batches_tracked" not in key]
    known = {prefix + _plain(key) for key in wanted}
    unused = [key for key in saved if key not in known]
    extra = [key.removeprefix(prefix) for key in unused if key.startswith(prefix)]
    extra = [key for key in extra if not _OF_TRAINING.match(key)]
    require(
        not missing and not extra,
        f"{path} holds the weights of a different net. The file lacks: {_some(missing)}. "
        f"The net lacks: {_some(extra)}. Choose the net that was trained.",
    )
    for key, value in state.items():
        _check(path, key, value, wanted[key])
    net.load_state_dict(state, strict=False)
    note = f"These entries of {path} are no part of the net, and are not used: {_some(unused)}."
    return (note,) if unused else ()


def _read(path: Path) -> Any:
    require(path.is_file(), f"There is no file {path}. Set init to a saved state dict.")
    try:
        if path.suffix.lower() == ".safetensors":
            return load_file(path)
        with torch.serialization.safe_globals([Namespace]):  # a script's own arguments
            return torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # a damaged pickle can raise nearly anything
        raise BcdlError(
            f"Cannot read {path}: it is damaged, is no torch or .safetensors file, or holds "
            f"pickled objects such as a whole model, which are not safe to open. {_HOW_TO_SAVE}"
        ) from error


def _dictionaries(content: Any, place: str = "", depth: int = 3) -> Iterator[tuple[str, State]]:
    """The tensors of each mapping in a checkpoint, by the keys that lead to it."""
    if not isinstance(content, Mapping) or not depth:
        return
    named = {key: value for key, value in content.items() if isinstance(key, str)}
    if state := {_plain(key): value for key, value in named.items() if isinstance(value, Tensor)}:
        yield place, state
    for key, value in named.items():
        yield from _dictionaries(value, f"{place}{key}.", depth - 1)


def _plain(key: str) -> str:
    """torch.compile puts this into the names below whichever module it wraps."""
    return key.replace("_orig_mod.", "")


def _under(prefix: str, saved: State, wanted: State) -> State:
    """The net's entries that are saved with this prefix. Of tied ones, a file may hold just one."""
    found = {key: saved[prefix + _plain(key)] for key in wanted if prefix + _plain(key) in saved}
    tied = {id(wanted[key]): value for key, value in found.items()}
    return {key: tied[id(own)] for key, own in wanted.items() if id(own) in tied} | found


def _best_place(path: Path, dictionaries: Mapping[str, State], wanted: State) -> tuple[str, str]:
    """The dictionary and the prefix under which most of the net is saved."""
    names = {*map(_plain, wanted)}
    states, merits = {}, {}
    for place, saved in dictionaries.items():
        starts = ((key, dot.end()) for key in saved for dot in re.finditer(r"\.", key))
        for prefix in sorted({""} | {key[:end] for key, end in starts if key[end:] in names}):
            state = states[place, prefix] = _under(prefix, saved, wanted)
            fitting = sum(value.shape == wanted[key].shape for key, value in state.items())
            averaged = bool(_AVERAGED.search(place + prefix))
            merits[place, prefix] = (len(state), fitting, not averaged, place in _USUAL_PLACES)
    best = max(merits.values())
    first, *rivals = (where for where, merit in merits.items() if merit == best)
    for rival in rivals if best[1] == len(states[first]) > 0 else ():
        require(
            all(torch.equal(v, states[rival].get(key, v)) for key, v in states[first].items()),
            f"{path} holds this net more than once, under {''.join(first)!r} and "
            f"{''.join(rival)!r}. Save the one that you want by itself. {_HOW_TO_SAVE}",
        )
    return first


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
