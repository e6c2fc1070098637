"""Every stage's size and error. Nothing here feeds back into a choice."""

from math import ceil, log2
from typing import Any

import numpy as np

from bcdl.capture.module import ProgramModule
from bcdl.compression.pipeline import Outcome
from bcdl.compression.prune import Trained, name_of
from bcdl.data.examples import Examples
from bcdl.graph.ops import Conv, Layer
from bcdl.graph.program import Program
from bcdl.model import CompressedModel
from bcdl.training.metrics import Scores, evaluate, evaluate_file


def summarise(outcome: Outcome, val: Examples, test: Examples) -> dict[str, Any]:
    trained, plain = outcome.trained, outcome.stages
    dense_bytes = 4 * trained.parameters

    def estimated(name: str, program: Program, size: int) -> dict[str, Any]:
        module = ProgramModule(program).to(val.device)
        scores = (evaluate(module, examples.as_stored()) for examples in (val, test))
        return _stage(name, program, size, True, *scores)

    def measured(name: str, file: CompressedModel) -> dict[str, Any]:
        scores = [evaluate_file(file, examples) for examples in (val, test)]
        stage = _stage(name, file.program, file.nbytes, False, *scores)
        if file is outcome.best:
            final.update(stage, calibration=scores[1].calibration)
        return stage

    final: dict[str, Any] = {}
    shrunk = plain.quantizer.program
    stages = [
        estimated("dense", trained.dense, dense_bytes),
        estimated("pruned", plain.pruned, dense_bytes),
        estimated("shrunk", shrunk, _packed_bytes(shrunk)),
        estimated("quantised", plain.quantised, _packed_bytes(plain.quantised)),
        measured("coded", outcome.plain),
        *([measured("tuned", outcome.tuned)] if outcome.tuned else []),
    ]
    dense = {name_of(layer): layer for layer in trained.dense.layers.values()}
    layers = zip(outcome.final.layers.values(), outcome.layer_bytes, strict=True)
    return {
        **{key: final[key] for key in ("bytes", "test_error", "val_error", "macs")},
        "dense_bytes": dense_bytes,
        "dense_macs": trained.dense.macs,
        "threshold": plain.threshold,
        "step": plain.factor,
        "notes": outcome.notes,
        "estimated_rates": estimated_rates(trained, shrunk),
        "calibration": final["calibration"],
        "stages": stages,
        "layers": [_layer(layer, dense[name_of(layer)], size) for layer, size in layers],
    }


def estimated_rates(trained: Trained, shrunk: Program) -> dict[str, float]:
    """The paper's three compression rates. They count no biases, indices or headers."""
    total = sum(layer.weights.values.size for layer in trained.dense.layers.values())
    kept = bits = 0
    for layer in shrunk.layers.values():
        count, variances = (
            np.count_nonzero(layer.weights.values),
            trained.surviving_variances(layer),
        )
        width = 32
        if variances is not None:
            # A significand whose round-off is below the mean variance, 3 exponent bits, a sign.
            width = min(max(ceil(-log2(max(float(variances.mean()), 1e-30))), 1), 23) + 4
        kept, bits = kept + int(count), bits + int(count) * width
    return {
        "pruning": total / kept,
        "fast": 32 * total / bits,
        "maximum": 32 * total / (5 * kept + 1024 * len(shrunk.layers)),
    }


def _stage(
    name: str, program: Program, size: int, estimate: bool, val: Scores, test: Scores
) -> dict[str, Any]:
    return {
        "name": name,
        "bytes": size,
        "estimate": estimate,
        "macs": program.macs,
        "val_error": val.error,
        "test_error": test.error,
        "units": [_units(layer) for layer in program.layers.values()],
        "bits": [layer.weights.bits for layer in program.layers.values()],
    }


def _layer(layer: Layer, dense: Layer, size: int) -> dict[str, Any]:
    assert layer.origin
    return {
        "name": layer.origin.name,
        "shape": list(layer.weights.values.shape),
        "dense_shape": list(dense.weights.values.shape),
        "units": _units(layer),
        "dense_units": dense.weights.values.shape[0 if isinstance(dense, Conv) else 1],
        "nonzero": int(np.count_nonzero(layer.weights.values)),
        "bits": layer.weights.bits,
        "bytes": size,
        "rows": layer.origin.rows.tolist(),
        "columns": layer.origin.columns.tolist(),
    }


def _units(layer: Layer) -> int:
    """As the paper counts: a convolution's filters, and a dense layer's inputs."""
    values = layer.weights.values
    return int(values.reshape(len(values), -1).any(1 if isinstance(layer, Conv) else 0).sum())


def _packed_bytes(program: Program) -> int:
    """Weights at their fixed width, and biases as float32."""
    weights = [layer.weights for layer in program.layers.values()]
    return sum(ceil(w.values.size * w.bits / 8) + 4 * len(w.bias) for w in weights)
