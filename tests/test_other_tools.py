from contextlib import nullcontext
from pathlib import Path
from unittest.mock import create_autospec

import pytest
import torch
import yaml
from command_line import follow, read, refuse, save_data, succeed, tiny

import bcdl


@pytest.fixture
def keys(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tiny(save_data(tmp_path / "data.npz"))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.slow
def test_the_guide_works_as_written(keys):
    pytest.importorskip("lightning")
    pytest.importorskip("optuna")
    follow(
        "other-tools.md",
        *(k for k in keys if not k.startswith(("train.ep", "train.kl"))),
        "tune.epochs=0",
    )
    x = torch.randn(500, 8)
    answers = bcdl.load("lightning.bcdl").predict(x).argmax(1)
    assert (answers == (x[:, 0] > x[:, 1]).numpy()).mean() > 0.9
    best = yaml.safe_load(Path("outputs/search/optimization_results.yaml").read_text())
    jobs = [read(Path(f"outputs/search/{number}/job.json")) for number in range(3)]
    assert best["best_value"] == min(job["objective"] for job in jobs)
    assert len({tuple(job["overrides"]) for job in jobs}) == 3


def test_mlflow_gets_the_config_and_every_epoch(keys, monkeypatch):
    mlflow = pytest.importorskip("mlflow")
    for name in ("start_run", "log_params", "log_metrics"):  # its client needs a server
        monkeypatch.setattr(
            mlflow, name, create_autospec(getattr(mlflow, name), return_value=nullcontext())
        )
    succeed("train", *keys, "mlflow=true", "out=run")
    assert mlflow.log_params.call_args.args[0]["train.lr"] == 0.02
    logged = [(call.args[1], call.args[0]["loss"]) for call in mlflow.log_metrics.call_args_list]
    assert logged == [(e["epoch"], e["loss"]) for e in read(Path("run/train.json"))["epochs"]]


@pytest.mark.parametrize("step", ["start_run", "log_metrics"])
@pytest.mark.slow
def test_mlflow_without_a_store_names_the_variable(keys, monkeypatch, step):
    mlflow = pytest.importorskip("mlflow")
    for name in ("start_run", "log_params", "log_metrics"):
        fault = mlflow.MlflowException("no store") if name == step else None
        double = create_autospec(
            getattr(mlflow, name), return_value=nullcontext(), side_effect=fault
        )
        monkeypatch.setattr(mlflow, name, double)
    assert "MLFLOW_TRACKING_URI" in refuse("train", *keys, "mlflow=true")
