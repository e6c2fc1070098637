"""A program as integer steps, and the numpy twin that runs them."""

from dataclasses import dataclass
from math import prod
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from bcdl.errors import require
from bcdl.export.integer.steps import Step
from bcdl.export.memory import Buffer
from bcdl.graph.limits import working_floats
from bcdl.graph.program import Program
from bcdl.graph.weights import Array

_CHUNK_CELLS = 1 << 21  # batches run in pieces of about this much working memory


class Result(NamedTuple):
    start: int
    size: int
    scales: Array  # one value, or one for each
    left_off: bool  # whether a last softmax or sigmoid was


@dataclass(frozen=True, eq=False)
class Plan:
    """An input cell is `raw * gains + offsets`, rounded. Both hold one value, or one for each."""

    program: Program  # less a last softmax or sigmoid
    steps: list[Step]
    kind: np.dtype[np.integer]  # of the cells that layers make
    input: Buffer
    gains: Array
    offsets: Array
    output: Buffer
    results: list[Result]  # one after another in `output`

    @property
    def output_scales(self) -> Array:
        """One value, or one for each."""
        if len(self.results) == 1:
            return self.results[0].scales
        return np.concatenate([np.resize(y.scales, y.size) for y in self.results])

    @property
    def left_off(self) -> bool:
        return self.results[0].left_off

    @property
    def takes_raw(self) -> bool:
        """Whether the data's own integers are the input, as pixels and audio samples are."""
        return bool(self.program.signature.pixels or self.program.signature.rate)

    def quantize(self, raw: ArrayLike) -> Array:
        """As `model_quantize`, for a batch."""
        batch = np.asarray(raw, np.float32)
        self.program.check_batches([batch.shape])
        with np.errstate(over="ignore", invalid="ignore"):
            cells = batch.reshape(len(batch), self.input.size) * self.gains + self.offsets
        low, high = self.input.limits
        cells = np.fmin(np.fmax(cells, low), high)
        return np.trunc(cells + np.copysign(np.float32(0.5), cells)).astype(self.input.kind)

    def predict_int(self, inputs: ArrayLike) -> Array:
        """As `model_predict_int`, bit for bit, for a batch. Several outputs share one flat row."""
        inputs = np.asarray(inputs)
        require(
            inputs.dtype == self.input.kind,
            f"This model takes {self.input.kind}, not {inputs.dtype}. Call quantize first.",
        )
        self.program.check_batches([inputs.shape])
        inputs = inputs.reshape(len(inputs), self.input.size)
        outputs = np.empty((len(inputs), self.output.size), np.int32)
        chunk = max(1, _CHUNK_CELLS // working_floats(self.program))
        for start in range(0, len(inputs), chunk):
            outputs[start : start + chunk] = self._run(inputs[start : start + chunk])
        several = len(self.results) > 1
        return outputs if several else outputs.reshape(len(inputs), *self.program.output_shape)

    def predict(self, raw: ArrayLike) -> Any:
        """Real outputs for a batch of raw values: logits, where a softmax was left off."""
        cells = self.predict_int(self.quantize(raw)).reshape(-1, self.output.size)
        outputs = tuple(
            (cells[:, y.start : y.start + y.size] * y.scales).reshape(len(cells), *shape)
            for y, shape in zip(self.results, self.program.output_shapes, strict=True)
        )
        return outputs if len(outputs) > 1 else outputs[0]

    def _run(self, inputs: Array) -> Array:
        memory = {self.input: inputs}
        for step in self.steps:
            cells = step.apply(*(memory[source].astype(np.int64) for source in step.sources))
            if step.target not in memory:
                memory[step.target] = np.empty((len(inputs), step.target.size), step.target.kind)
            count = prod(cells.shape) // len(inputs)
            memory[step.target][:, step.places(count)] = cells.reshape(len(inputs), count)
        return memory[self.output]
