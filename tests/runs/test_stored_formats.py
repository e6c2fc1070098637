"""What earlier releases stored must open and predict the same. Never regenerate a fixture."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from command_line import read, slow, succeed
from programs import listed
from torch import nn

import bcdl
from bcdl.capture.state import tensors_of
from bcdl.runs.commands import build

FIXTURES = Path(__file__).parents[1] / "fixtures"
VERSIONS = sorted(FIXTURES.iterdir())
FILES = sorted(path.relative_to(FIXTURES) for path in FIXTURES.rglob("*.bcdl"))


@pytest.fixture(params=[*map(slow, VERSIONS[:-1]), VERSIONS[-1]], ids=lambda version: version.name)
def version(request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return request.param


@pytest.fixture
def run(version):
    return Path(shutil.copytree(version / "run", "run"))


@pytest.mark.parametrize("file", FILES, ids=str)
def test_a_stored_file_gives_the_same(file):
    version, name = file.with_suffix("").as_posix().split("/", 1)
    with np.load(FIXTURES / version / "expected.npz") as held:
        expected = {key.split("/")[-1]: held[key] for key in held if key.startswith(f"{name}/")}
    model = bcdl.load(FIXTURES / file)
    if model.weights_only:
        found = {
            key: t.double().numpy() for entry, t in tensors_of(model.state) for key in entry.names
        }
    else:
        inputs = [expected.pop(key) for key in sorted(expected) if key.startswith("input")]
        found = dict(zip(sorted(expected), listed(model.predict(*inputs)), strict=True))
    assert found.keys() == expected.keys()
    for key, values in found.items():
        np.testing.assert_allclose(values, expected[key], rtol=1e-4, atol=1e-4)


def test_a_stored_table_keeps_its_task_and_columns():
    model = bcdl.load(FIXTURES / "v2" / "table.bcdl")
    assert (model.task.kind, model.class_names) == ("regression", ("price",))
    prices = model.predict({"région": ["nord", "île"], "area": [50, 100]})
    assert prices.ravel() == pytest.approx([3 * 50 + 40, 3 * 100], rel=0.05)  # as its data was made


def test_a_stored_run_evaluates_the_same(run):
    assert "changed" not in succeed("eval", f"run={run}", "out=again")
    now, then = read(Path("again/eval.json")), read(run / "eval.json")
    assert now["test_error"] == then["test_error"]
    assert now["nll"] == pytest.approx(then["nll"], rel=1e-4)


@pytest.mark.slow
def test_a_stored_run_resumes(run):
    then = read(run / "compress.json")
    for name in ("train.json", "eval.json", "compress.json", "model.bcdl", "plain.bcdl"):
        (run / name).unlink()
    (run / "job.json").write_text(json.dumps({**read(run / "job.json"), "status": "interrupted"}))
    succeed("run", f"resume={run}")
    now = read(run / "compress.json")
    assert now["test_error"] == pytest.approx(then["test_error"], abs=0.5)
    assert now["bytes"] == pytest.approx(then["bytes"], rel=0.02)


@pytest.mark.slow
def test_a_stored_run_is_reported(run):
    succeed("report", f"runs={run}", "out=report")
    assert f",{(run / 'model.bcdl').stat().st_size}," in Path("report/results.csv").read_text(
        "utf-8"
    )


def resumed(version, name, command):
    """A job that Ctrl-C stopped, and what its own release made of it on resuming."""
    folder = Path(shutil.copytree(version / name, name))
    succeed(command, f"resume={folder}")
    return folder, read(version / "resumed.json")[name]


def test_a_job_stopped_in_training_resumes(version):
    folder, then = resumed(version, "mid_training", "train")
    now = read(folder / "train.json")
    losses = [epoch["loss"] for epoch in now["epochs"]]
    assert losses[:3] == then["losses"][:3]
    assert losses == pytest.approx(then["losses"], rel=0.05)
    assert now["test_error"] == pytest.approx(then["test_error"], abs=1)


def test_a_job_stopped_in_tuning_resumes(version):
    folder, then = resumed(version, "mid_tuning", "run")
    now = read(folder / "compress.json")
    assert now["bytes"] == pytest.approx(then["bytes"], rel=0.05)
    assert now["test_error"] == pytest.approx(then["test_error"], abs=1)


@pytest.mark.slow
def test_a_net_is_rebuilt_as_the_release_that_trained_it_built_it(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    watched, watch = [], build.Usage.of
    monkeypatch.setattr(build.Usage, "of", lambda *args: watched.append(args) or watch(*args))
    net = ("net=lenet5", "net.widths=[4,6,16]", "data.limit=9", "train.epochs=0")
    succeed("train", *net, f"init={FIXTURES / 'v1' / 'run'}", "out=new")
    succeed("eval", "run=new")
    assert len(watched) == 2  # the new run and its evaluation, and not the run of version 1


def test_a_stored_narrow_file_loads_into_its_stock_model():
    stock = nn.Sequential(nn.Linear(8, 512), nn.ReLU(), nn.Linear(512, 3))
    assert bcdl.load(FIXTURES / "v3" / "narrowed.bcdl").load_into(stock)[0].out_features == 256


def test_a_stored_file_runs_in_onnx_runtime():
    inputs = dict(np.load(FIXTURES / "v3" / "onnx.npz"))
    expected = inputs.pop("output")
    (found,) = bcdl.load(FIXTURES / "v3" / "onnx.bcdl").to_onnxruntime().run(None, inputs)
    np.testing.assert_allclose(found, expected, atol=0.02)  # CPUs round activations differently


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "made"), [("gguf", "model.gguf"), ("transformers", "config.json")]
)
def test_a_stored_language_model_is_exported(kind, made, tmp_path):
    file = FIXTURES / "v3" / "gguf.bcdl"
    succeed("export", f"file={file}", f"format={kind}", f"out={tmp_path / 'out'}")
    assert (tmp_path / "out" / made).stat().st_size
