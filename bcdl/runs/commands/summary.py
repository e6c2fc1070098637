"""Every stage's size and error, as compress.json. Nothing here feeds back into a choice."""

from math import ceil, log2

import numpy as np

from bcdl.compression.choice import Candidate
from bcdl.compression.pipeline import Outcome
from bcdl.compression.prune import Trained
from bcdl.compression.subject import Key, Subject
from bcdl.data.dataset import Dataset
from bcdl.graph.weights import Weights
from bcdl.runs.store.records import CompressRecord, LayerRecord, StageRecord
from bcdl.tasks.scores import Scores
from bcdl.training.metrics import evaluate, evaluate_file

# The paper's estimates: a float's sign and exponent, its longest significand, and the bits of an
# index into a codebook of 32 floats.
_SIGN_AND_EXPONENT, _SIGNIFICAND, _INDEX_BITS = 4, 23, 5


def summarise(outcome: Outcome, dataset: Dataset) -> CompressRecord:
    dense, pruned, graph = outcome.trained.dense, outcome.pruned, not outcome.best.weights_only
    task, splits, dense_bytes = dense.task, (dataset.val, dataset.test), 4 * outcome.parameters
    assert task
    scores: dict[str, list[Scores]] = {}

    def stage(name: str, subject: Subject, size: int, real: Candidate | None = None) -> StageRecord:
        if real and graph:
            val, test = (evaluate_file(real.file, split, task) for split in splits)
        else:
            runner = subject.runner(dataset.val.device)
            val, test = (evaluate(runner.module, subject.view(split), task) for split in splits)
        scores[name] = [val, test]
        return StageRecord(
            name=name,
            bytes=size,
            estimate=real is None,
            macs=subject.macs if graph else None,
            val_error=val.error,
            test_error=test.error,
            units=[_units(weights) for weights in subject.weights.values()],
            bits=[weights.bits for weights in subject.weights.values()],
        )

    shrunk, plain = pruned.quantizer.subject, outcome.candidates["plain"].made
    files = {name.replace("plain", "coded"): each for name, each in outcome.candidates.items()}
    stages = [
        stage("dense", dense, dense_bytes),
        stage("pruned", pruned.subject, dense_bytes),
        *([stage("shrunk", shrunk, _packed_bytes(shrunk))] if graph else []),
        stage("quantised", plain, _packed_bytes(plain)),
        *(stage(name, each.decoded, each.file.nbytes, each) for name, each in files.items()),
    ]
    val, test = scores[outcome.chosen.replace("plain", "coded")]
    final = outcome.candidates[outcome.chosen].made
    shapes = {dense.origin(key).name: w.values.shape for key, w in dense.weights.items()}
    layers = zip(final.weights, outcome.best.layer_bytes, strict=True)
    return CompressRecord.of(
        task,
        val,
        test,
        bytes=outcome.best.nbytes,
        dense_bytes=dense_bytes,
        macs=final.macs if graph else None,
        dense_macs=dense.macs if graph else None,
        dense_test_metrics=scores["dense"][1].metrics,
        threshold=pruned.threshold,
        step=outcome.step,
        chosen=outcome.chosen,
        check=outcome.check,
        notes=outcome.notes,
        estimated_rates=estimated_rates(outcome.trained, shrunk),
        estimated_bits=[_float_bits(outcome.trained, shrunk, key) for key in shrunk.weights],
        stages=stages,
        layers=[_layer(final, key, shapes[final.origin(key).name], size) for key, size in layers],
    )


def estimated_rates(trained: Trained, shrunk: Subject) -> dict[str, float]:
    """The paper's three compression rates. They count no biases, indices or headers."""
    total = sum(weights.values.size for weights in trained.dense.weights.values())
    kept = bits = 0
    for key, weights in shrunk.weights.items():
        count = int(np.count_nonzero(weights.values))
        kept, bits = kept + count, bits + count * _float_bits(trained, shrunk, key)
    codebooks = 32 * 2**_INDEX_BITS * len(shrunk.weights)
    return {
        "pruning": total / kept,
        "fast": 32 * total / bits,
        "maximum": 32 * total / (_INDEX_BITS * kept + codebooks),
    }


def _float_bits(trained: Trained, shrunk: Subject, key: Key) -> int:
    """With a significand whose round-off is below the layer's mean variance."""
    if (variances := trained.surviving_variances(shrunk, key)) is None:
        return 32
    significand = ceil(-log2(max(float(variances.mean()), 1e-30)))
    return min(max(significand, 1), _SIGNIFICAND) + _SIGN_AND_EXPONENT


def _layer(subject: Subject, key: Key, dense_shape: tuple[int, ...], size: int) -> LayerRecord:
    weights, (name, rows, columns) = subject.weights[key], subject.origin(key)
    return LayerRecord(
        name=name,
        shape=list(weights.values.shape),
        dense_shape=list(dense_shape),
        units=_units(weights),
        dense_units=dense_shape[len(dense_shape) == 2],
        nonzero=int(np.count_nonzero(weights.values)),
        bits=weights.bits,
        bytes=size,
        tile=subject.grid(key).tiles_of(weights.values).side,
        rows=rows.tolist(),
        columns=columns.tolist(),
    )


def _units(weights: Weights) -> int:
    """As the paper counts: a convolution's filters, and a dense layer's inputs."""
    values = weights.values
    return int(values.reshape(len(values), -1).any(1 if values.ndim > 2 else 0).sum())


def _packed_bytes(subject: Subject) -> int:
    """Weights at their fixed width, and biases as float32."""
    return sum(ceil(w.values.size * w.bits / 8) + 4 * len(w.bias) for w in subject.weights.values())
