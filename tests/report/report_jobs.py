"""Job folders as the commands write them, with made-up numbers."""

import itertools
import json
import os

import numpy as np
import yaml
from programs import Builder

from bcdl.codec import file
from bcdl.graph.program import Signature

CALIBRATION = [
    {"confidence": 0, "accuracy": 0, "count": 0},
    {"confidence": 0.6, "accuracy": 0.5, "count": 10},
    {"confidence": 0.99, "accuracy": 0.98, "count": 90},
]
KEPT_PIXELS, KEPT_UNITS = [1, 5, 6, 10], [0, 2]
_clock = itertools.count()


def write_json(path, **content):
    path.write_text(json.dumps({"version": 1, **content}))


def amend(path, **content):
    write_json(path, **json.loads(path.read_text()) | {"version": 2} | content)


def job(folder, command, *, prefix="", run=None, seed=0, config=None, choices=None, **record):
    folder.mkdir(parents=True, exist_ok=True)
    choices = {"model": "sparse_vd", "net": "lenet300", "data": "mnist"} | (choices or {})
    keys = {group: {"_target_": f"absent.{name}"} for group, name in choices.items()}
    keys |= {"train": {"epochs": 2}, "seed": seed, "run": run and str(run)}
    if "file" in (config or {}):
        keys = {"data": keys["data"]}
    if command in ("run", "compress"):
        keys |= {"max_bytes": None, "tune": {"epochs": 8}}
    (folder / f"{prefix}config.yaml").write_text(yaml.safe_dump(keys | (config or {})))
    record = {"status": "finished", "overrides": [], "data_hash": "abc"} | record
    write_json(
        folder / f"{prefix}job.json",
        command=command,
        choices=choices,
        run=run and os.path.relpath(run, folder),
        seed=seed,
        started=f"2026-01-01T00:00:00.{next(_clock):06}",
        **record,
    )
    return folder


def trained(folder, error=2.0, names=("a", "b"), layer="fc1"):
    epoch = {"loss": 0.3, "kl": 50.0, "val_error": error, "units": {layer: 12}, "seconds": 1}
    epoch |= {"epoch": 1, "val_nll": 0.1}
    write_json(
        folder / "train.json",
        test_error=error,
        val_error=error + 1,
        epoch_seconds=[1, 2],
        epochs=[epoch, epoch],
        calibration=CALIBRATION,
        input_shape=[1, 3, 4],
        threshold=3.0,
        class_names=names,
        pixels=True,
        data_hash="abc",
    )
    score = np.where(np.isin(np.arange(12), KEPT_PIXELS), -2, np.inf)[None]
    arrays = {f"{layer}/mean": np.ones((3, 12), np.float16), f"{layer}/score": score}
    np.savez(folder / "posterior.npz", **arrays)
    return folder


def evaluated(folder, error=2.0):
    write_json(
        folder / "eval.json",
        test_error=error,
        val_error=error,
        nll=0.1,
        ece=0.02,
        calibration=CALIBRATION,
    )
    return folder


def small_program():
    builder = Builder(Signature((len(KEPT_PIXELS),)))
    builder.dense(0, len(KEPT_UNITS), density=1)
    return builder.program()


def compressed(folder, size=1000, error=2.5, layer="fc1"):
    (folder / "model.bcdl").write_bytes(file.encode(small_program()).content)
    numbers = {"bytes": size, "macs": 8, "test_error": error, "val_error": error}
    description = {"name": layer, "dense_shape": [3, 12], "units": 4, "dense_units": 12}
    description["shape"] = [len(KEPT_UNITS), len(KEPT_PIXELS)]
    write_json(
        folder / "compress.json",
        **numbers,
        dense_bytes=100_000,
        dense_macs=36,
        threshold=1.5,
        notes=[],
        calibration=CALIBRATION,
        stages=[{"name": "coded", "estimate": False, **numbers}],
        layers=[
            description
            | {"nonzero": 8, "bits": 6, "bytes": 9, "rows": KEPT_UNITS, "columns": KEPT_PIXELS}
        ],
    )
    return folder


def run(folder, size=1000, error=2.5, names=("a", "b"), layer="fc1", **keys):
    job(folder, "run", **keys)
    return compressed(evaluated(trained(folder, names=names, layer=layer)), size, error, layer)


def recalls(**recall):
    missed = 100 - sum(recall.values()) / len(recall)
    return {"error": 2.5, "balanced_error": missed, "recall": recall}


def regression(folder, names=("height", "mass"), **keys):
    run(folder, names=names, choices={"data": "csv", "net": "mlp"}, **keys)
    for name, r2 in (("train", 0.9), ("eval", 0.9), ("compress", 0.8)):
        rmse, fits = (
            dict(zip(names, values, strict=True)) for values in ((0.00123, 5432.1), (r2, r2 - 0.2))
        )
        metrics = {"error": 110 - 100 * r2, "rmse": rmse, "r2": fits}
        amend(
            folder / f"{name}.json",
            task="regression",
            test_metrics=metrics,
            test_error=metrics["error"],
            calibration=[],
        )
    return folder


def weights_only(folder, **figures):
    """From `bcdl compress init=FILE`, so with no training."""
    job(folder, "compress", config={"init": "net.pt"}, choices={"model": None, "net": "custom"})
    layer = {"name": "wte.weight", "shape": [50, 8], "nonzero": 300, "bits": 5, "bytes": 170}
    stage = {"name": "coded", "bytes": 400, "estimate": False}
    write_json(
        folder / "compress.json",
        version=2,
        bytes=400,
        dense_bytes=1600,
        stages=[stage],
        layers=[layer],
        **figures,
    )
    return folder
