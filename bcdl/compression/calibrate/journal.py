"""What calibration has finished, kept in a folder, so that a killed job resumes."""

import zlib
from collections.abc import Callable, Iterable
from functools import partial
from hashlib import blake2b
from pathlib import Path
from typing import Any

import numpy as np
import torch

from bcdl.capture.calls import map_tensors
from bcdl.compression.calibrate.fisher import Effect
from bcdl.compression.network.base import Key, Runner
from bcdl.compression.quantize.curvature import Curvature
from bcdl.export.footprint import narrowest
from bcdl.graph.weights import Array, Weights
from bcdl.training import checkpoint


class Journal:
    """An entry is named by a hash of all that led to it, so one from other inputs is never read.
    Without a folder, nothing is kept."""

    def __init__(self, folder: Path | None, history: str = "") -> None:
        self.folder, self.history = folder, history

    def given(self, arrays: Iterable[Array], *facts: Any) -> "Journal":
        """For the work that follows from these too."""
        sums = [zlib.crc32(np.ascontiguousarray(x).data) for x in (arrays if self.folder else ())]
        history = blake2b(repr((self.history, sums, facts)).encode(), digest_size=16)
        return Journal(self.folder, history.hexdigest())

    def effects(
        self, runner: Runner, measure: Callable[[], dict[Key, Effect]]
    ) -> dict[Key, Effect]:
        entries = {key: self.given((), key) for key in runner.slots}
        if all(entry._path for entry in entries.values()):
            return {key: _effect(entry._read(), runner) for key, entry in entries.items()}
        effects = measure()
        for key, entry in entries.items() if self.folder else ():
            entry._write(map_tensors(torch.clone, _plain(effects[key])))
        return effects

    def weights(self, key: Key, price: float, make: Callable[[], Weights]) -> Weights:
        """The next rounding of a pass."""
        self.history = self.given((), key, price).history
        if self._path:
            state = self._read()
            values, step, bias = (array.numpy() for array in state["arrays"])
            return Weights(values.astype(np.int32), step, bias, *state["others"])
        new = make()
        if self.folder:
            values = narrowest(new.values)
            arrays = [torch.from_numpy(array) for array in (values, new.step, new.bias)]
            self._write({"arrays": arrays, "others": (new.bias_step, new.levels)})
        return new

    @property
    def _path(self) -> Path | None:
        """If the entry exists."""
        path = self.folder / self.history if self.folder else None
        return path if path and path.exists() else None

    def _read(self) -> dict[str, Any]:
        assert self._path
        return checkpoint.load(self._path)

    def _write(self, state: dict[str, Any]) -> None:
        assert self.folder
        self.folder.mkdir(exist_ok=True)
        checkpoint.save(self.folder / self.history, state)


def _plain(effect: Effect) -> dict[str, Any]:
    return vars(effect) | {"rows": [*effect.rows], "columns": [*(effect.columns or ())]}


def _effect(state: dict[str, Any], runner: Runner) -> Effect:
    device = next(runner.module.parameters()).device
    state = map_tensors(partial(torch.Tensor.to, device=device), state)
    del state["version"]
    for side in ("rows", "columns"):
        state[side] = Curvature(*state[side]).stowed(runner.scratch) if state[side] else None
    return Effect(**state)
