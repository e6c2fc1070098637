"""Every stage's size and error, as compress.json. Nothing here feeds back into a choice."""

from math import ceil, log2
from typing import Any

import numpy as np

from bcdl.compression.budget import Encoded
from bcdl.compression.job import Job
from bcdl.compression.network.base import Key, Network
from bcdl.compression.pipeline import Result
from bcdl.compression.prune.posteriors import Posteriors
from bcdl.data.dataset import Dataset
from bcdl.graph.weights import Weights
from bcdl.runs.store.records import CompressRecord, LayerRecord, StageRecord
from bcdl.tasks.scores import Scores
from bcdl.training.metrics import evaluate, evaluate_file

# The paper's estimates: a float's sign and exponent, its longest significand, and the bits of an
# index into a codebook of 32 floats.
_SIGN_AND_EXPONENT, _SIGNIFICAND, _INDEX_BITS = 4, 23, 5


def summarise(job: Job, result: Result, dataset: Dataset | None) -> CompressRecord:
    dense, pruned, graph = job.dense, result.networks["pruned"], not result.file.weights_only
    task, dense_bytes = dense.task, 4 * job.parameters
    splits = (dataset.val, dataset.test) if dataset and dataset.labelled else ()
    scores: dict[str, list[Scores]] = {}

    def stage(name: str, network: Network, size: int, real: Encoded | None = None) -> StageRecord:
        if task and splits and real and graph:
            scores[name] = [evaluate_file(real.file, split, task) for split in splits]
        elif task and splits:
            module = network.lean_runner(splits[0].device).module
            scores[name] = [evaluate(module, network.view(split), task) for split in splits]
        val_error, test_error = [each.error for each in scores.get(name, ())] or (None, None)
        return StageRecord(
            name=name,
            bytes=size,
            estimate=real is None,
            macs=network.macs if graph else None,
            val_error=val_error,
            test_error=test_error,
            units=[_units(weights) for weights in network.weights.values()],
            bits=[weights.bits for weights in network.weights.values()],
        )

    shrunk, plain = pruned.shrunk(), result.networks.get("plain")
    files = {name.replace("plain", "coded"): each for name, each in result.files.items()}
    stages = [
        stage("dense", dense, dense_bytes),
        stage("pruned", pruned, dense_bytes - 4 * (_size(dense) - _size(pruned))),
        *([stage("shrunk", shrunk, _packed_bytes(shrunk))] if graph else []),
        *([stage("quantised", plain, _packed_bytes(plain))] if plain else []),
        *(stage(name, each.decoded, each.file.nbytes, each) for name, each in files.items()),
    ]
    final = result.networks[result.chosen]
    shapes = {dense.origin(key).name: w.shape for key, w in dense.weights.items()}
    layers = zip(final.weights, result.file.layer_bytes, strict=True)
    record: dict[str, Any] = {
        "bytes": result.file.nbytes,
        "dense_bytes": dense_bytes,
        "macs": final.macs if graph else None,
        "dense_macs": dense.macs if graph else None,
        "threshold": job.threshold,
        "step": job.step,
        "chosen": result.chosen,
        "check": result.file.check,
        "speed": result.speed,
        "notes": job.notes,
        "estimated_rates": estimated_rates(job.posteriors, dense, shrunk),
        "estimated_bits": [_float_bits(job.posteriors, shrunk, key) for key in shrunk.weights],
        "stages": stages,
        "layers": [_layer(final, k, shapes[final.origin(k).name], size) for k, size in layers],
    }
    if not (task and scores):
        return CompressRecord(task=task.kind if task else "regression", **record)
    val, test = scores[result.chosen.replace("plain", "coded")]
    return CompressRecord.of(
        task, val, test, dense_test_metrics=scores["dense"][1].metrics, **record
    )


def estimated_rates(posteriors: Posteriors, dense: Network, shrunk: Network) -> dict[str, float]:
    """The paper's three compression rates. They count no biases, indices or headers."""
    total, kept, bits = _size(dense), 0, 0
    for key, weights in shrunk.weights.items():
        count = int(np.count_nonzero(weights.values))
        kept, bits = kept + count, bits + count * _float_bits(posteriors, shrunk, key)
    codebooks = 32 * 2**_INDEX_BITS * len(shrunk.weights)
    return {
        "pruning": total / kept,
        "fast": 32 * total / bits,
        "maximum": 32 * total / (_INDEX_BITS * kept + codebooks),
    }


def _size(network: Network) -> int:
    return sum(weights.size for weights in network.weights.values())


def _float_bits(posteriors: Posteriors, shrunk: Network, key: Key) -> int:
    """With a significand whose round-off is below the layer's mean variance."""
    if (variances := posteriors.surviving_variances(shrunk, key)) is None:
        return 32
    significand = ceil(-log2(max(float(variances.mean()), 1e-30)))
    return min(max(significand, 1), _SIGNIFICAND) + _SIGN_AND_EXPONENT


def _layer(network: Network, key: Key, dense_shape: tuple[int, ...], size: int) -> LayerRecord:
    weights, (name, rows, columns) = network.weights[key], network.origin(key)
    return LayerRecord(
        name=name,
        shape=list(weights.shape),
        dense_shape=list(dense_shape),
        units=_units(weights),
        dense_units=dense_shape[len(dense_shape) == 2],
        nonzero=int(np.count_nonzero(weights.values)),
        bits=weights.bits,
        bytes=size,
        tile=network.grid(key).tiles_of(weights.values).side,
        rows=rows.tolist(),
        columns=columns.tolist(),
    )


def _units(weights: Weights) -> int:
    """As the paper counts: a convolution's filters, and a dense layer's inputs."""
    values = weights.values
    return int(values.reshape(len(values), -1).any(1 if values.ndim > 2 else 0).sum())


def _packed_bytes(network: Network) -> int:
    """Weights at their fixed width, and biases as float32."""
    return sum(ceil(w.size * w.bits / 8) + 4 * len(w.bias) for w in network.weights.values())
