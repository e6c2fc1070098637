"""Whole jobs: their files, their folders, and going on after a stop."""

import shlex
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from command_line import call, read, refuse, save_data, save_tones, succeed, tiny

import bcdl
from bcdl.runs.commands import train
from bcdl.runs.config.schema import CONF
from bcdl.runs.store.folders import output_folder

TUNE = "tune.epochs=2"


@pytest.fixture(autouse=True)
def _elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return save_data(tmp_path_factory.mktemp("odd ${a}=[1],é") / "data.npz")


@pytest.fixture(scope="module")
def whole(data):
    """A `bcdl run` that nothing disturbed, started with paths relative to another folder."""
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(data.parent)
        succeed("run", *tiny("data.npz"), TUNE, "seed=3", "out=whole")
    return data.parent / "whole"


@pytest.fixture(scope="module")
def trained(data):
    succeed("train", *tiny(data), "seed=3", f"out={data.parent / 'trained'}")
    return data.parent / "trained"


def content(folder, name="model.bcdl"):
    return Path(folder, name).read_bytes()


def stop_after_one_epoch(patch, number):
    def fit(*args, original=train.fit, **keys):
        yield next(original(*args, **keys))
        signal.raise_signal(number)

    patch.setattr(train, "fit", fit)


def test_the_results_describe_the_file(whole, data):
    summary, arrays = read(whole / "compress.json"), np.load(data)
    predicted = bcdl.load(whole / "model.bcdl").predict(arrays["x_test"]).argmax(1)
    assert summary["bytes"] == len(content(whole))
    assert summary["test_error"] == pytest.approx(100 * np.mean(predicted != arrays["y_test"]))
    assert len(read(whole / "train.json")["epoch_seconds"]) == 3
    record = read(whole / "job.json")
    assert (record["status"], record["seed"], record["device"]) == ("finished", 3, "cpu")
    assert record["objective"] == summary["val_error"]
    assert record["versions"]["torch"] == torch.__version__


def test_train_then_compress_is_run(whole, trained):
    printed = succeed("compress", f"run={trained}", TUNE, "device=cpu", "out=small")
    assert content("small") == content(whole)
    assert "estimates" in printed
    assert "changed" not in printed
    assert Path("small", read(Path("small/job.json"))["run"]).resolve() == trained


def test_a_job_leaves_torch_as_it_found_it(trained):
    threads = torch.get_num_threads()
    succeed("eval", f"run={trained}", f"threads={threads + 1}", "samples=2", "out=e")
    assert read(Path("e/job.json"))["threads"] == threads + 1
    assert torch.get_num_threads() == threads
    assert torch.tensor(1e-40) * 1 > 0


def test_a_bare_command_takes_the_newest_finished_run(trained, data, monkeypatch):
    shutil.copytree(trained, "outputs/z_old")
    succeed("train", *tiny(data), "out=outputs/new")
    stop_after_one_epoch(monkeypatch, signal.SIGINT)
    assert call("train", *tiny(data), "out=outputs/stopped").status == 130
    assert "Run: outputs/new" in succeed("eval")
    assert "bcdl train resume=outputs/stopped" in refuse("compress", "run=outputs/stopped")


def test_the_printed_command_continues_to_the_same_bytes(whole, data):
    with pytest.MonkeyPatch.context() as patch:
        stop_after_one_epoch(patch, signal.SIGTERM)
        result = call("run", *tiny(data), TUNE, "seed=3", "out=my job")
    assert result.status == 143
    assert read(Path("my job/job.json"))["status"] == "interrupted"
    words = shlex.split(result.err.partition("To continue: bcdl")[2])
    assert "leave out train.epochs=9" in refuse(*words, "train.epochs=9")
    succeed(*words)
    assert content("my job") == content(whole)
    assert "already finished" in succeed(*words)


def test_a_job_does_not_resume_on_changed_data(monkeypatch):
    keys = tiny(save_data("data.npz"))
    with monkeypatch.context() as patch:
        stop_after_one_epoch(patch, signal.SIGINT)
        call("train", *keys, "out=stopped")
    save_data("data.npz", seed=1)
    assert "data has changed" in refuse("train", "resume=stopped")


def test_nothing_is_overwritten_unasked(trained, data):
    shutil.copytree(trained, "mine")
    before = {path.name: path.read_bytes() for path in Path("mine").iterdir()}
    succeed("compress", "run=mine", "out=mine", "tune.epochs=0")
    succeed("eval", "run=mine", "out=mine")
    assert "overwrite=true" in refuse("eval", "run=mine", "out=mine")
    succeed("eval", "run=mine", "out=mine", "samples=2", "overwrite=true")
    assert "overwrite=true" in refuse("train", *tiny(data), "out=mine")
    refuse("train", *tiny(data), "out=mine", "overwrite=true", "net.hiden=[1,1]")
    assert "would delete" in refuse("train", *tiny(data), "out=mine", "overwrite=true", "init=mine")
    assert before == {name: content("mine", name) for name in before}

    succeed("train", *tiny(data), "out=mine", "overwrite=true", "train.epochs=1")
    assert len(read(Path("mine/train.json"))["epochs"]) == 1
    assert {path.name for path in Path("mine").iterdir()} == set(before)


def test_eight_jobs_at_once_get_eight_folders():
    def claim(number):
        with output_folder(None, "train") as folder:
            (folder / str(number)).touch()
        return folder

    with ThreadPoolExecutor(8) as pool:
        assert len(set(pool.map(claim, range(8)))) == 8


def test_init_takes_a_run(trained, data):
    succeed("train", *tiny(data), f"init={trained}", "model=none", "train.epochs=0", "out=again")
    for folder, out in ((trained, "a"), ("again", "b")):
        succeed("eval", f"run={folder}", f"out={out}")
    assert read(Path("a/eval.json"))["nll"] == pytest.approx(read(Path("b/eval.json"))["nll"], 1e-4)
    assert "another net" in refuse("train", *tiny(data), f"init={trained}", "net.hidden=[5,5]")


def test_an_unsupported_op_is_named_before_training(data, tmp_path):
    Path("mine.py").write_text(
        "from torch import nn\n"
        "def Net():\n"
        "    return nn.Sequential(nn.Flatten(), nn.Linear(36, 3), nn.Softshrink())\n"
    )
    keys = ("data=npz", f"data.path={data}", "net=custom", "net.source=mine.py:Net")
    message = refuse("run", *keys)
    assert "Softshrink" in message
    assert "weights_only=true" in message
    assert not (tmp_path / "outputs").exists()
    printed = succeed("train", *keys, "train.epochs=1")
    assert printed.index("only a weights-only file") < printed.index("epoch 1")
    assert "bcdl compress weights_only=true" in printed


def test_a_teacher_trains_in_the_job_and_serves_again(trained):
    keys = ["compress", f"run={trained}", TUNE, "tune.distill=0.9", "device=cpu"]
    succeed(
        *keys,
        "+net@teacher.net=lenet300",
        "teacher.net.hidden=[9,9]",
        "teacher.train.epochs=1",
        "out=a",
    )
    succeed(*keys, "teacher.run=a/teacher", "out=b")
    assert content("a") == content("b")
    assert not Path("a/teacher/job.json").exists()


def test_eval_of_a_file(whole, data):
    file = f"file={whole / 'model.bcdl'}"
    succeed("eval", file, "data=npz", f"data.path={data}", "out=e")
    assert read(Path("e/eval.json"))["test_error"] == read(whole / "compress.json")["test_error"]
    assert "shape" in refuse("eval", file, "data=npz", f"data.path={save_data('a.npz', side=7)}")
    other = save_data("b.npz", classes=4)
    assert "class names" in refuse("eval", file, "data=npz", f"data.path={other}")


def test_predict_and_c_need_no_torch(whole, data):
    x = np.load(data)["x_test"][:4]
    np.save("x.npy", x)
    script = """
import sys
sys.modules["torch"] = None
from bcdl.cli import main
assert main(["predict", sys.argv[1], "input=x.npy"]) == 0
assert main(["export", sys.argv[1], "format=c", "out=."]) == 0
"""
    command = [sys.executable, "-c", script, f"file={whole / 'model.bcdl'}"]
    printed = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    expected = torch.from_numpy(bcdl.load(whole / "model.bcdl").predict(x)).softmax(1).max(1)
    _, classes, chances = zip(*(line.split("\t") for line in printed.splitlines()[:4]), strict=True)
    assert list(map(int, classes)) == expected.indices.tolist()
    assert list(map(float, chances)) == pytest.approx(expected.values.tolist(), abs=1e-4)
    assert "flash" in printed
    assert "model.c" in refuse("export", command[-1], "format=c", "out=.")


def test_tensorboard_reads_the_scalars(data):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    succeed("train", *tiny(data), "tensorboard=true", "out=t")
    logged = events.EventAccumulator("t/tensorboard").Reload().Scalars("loss")
    losses = [epoch["loss"] for epoch in read(Path("t/train.json"))["epochs"]]
    assert [scalar.value for scalar in logged] == pytest.approx(losses)


def test_report(whole):
    succeed("report", f"runs={whole}", "out=page")
    assert str(len(content(whole))) in Path("page/results.csv").read_text(encoding="utf-8")
    assert "overwrite=true" in refuse("report", f"runs={whole}", "out=page")


@pytest.mark.cuda
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
def test_a_job_on_the_gpu(data):
    succeed("run", *tiny(data), TUNE, "device=auto", "out=job")
    assert read(Path("job/job.json"))["device"] == "cuda"
    assert read(Path("job/compress.json"))["test_error"] < 20


@pytest.mark.parametrize("name", sorted(path.stem for path in CONF.glob("experiment/*.yaml")))
def test_every_experiment_runs(name):
    small = {"lenet300": "hidden=[8,6]", "mlp": "hidden=[8]", "lenet5": "widths=[2,3,8]"}
    small["vgg"] = small["separable"] = "widths=[4,4,4]"
    values = yaml.safe_load(succeed("run", f"experiment={name}", "--cfg", "job"))
    keys = ["data.limit=32", "train.epochs=1", "tune.epochs=1", "device=cpu"]
    keys += [f"max_{what}=null" for what in ("bytes", "flash", "ram", "macs")]
    keys += ["step=1"]  # which spares calibration and a search
    for prefix, part in (("", values), ("teacher.", values["teacher"])):
        if part["net"]:
            kind = part["net"]["_target_"].rpartition(".")[2].lower()
            keys += [
                f"{prefix}train.epochs=1",
                *([f"{prefix}net.{small[kind]}"] if kind in small else []),
            ]
    sound = "seconds" in values["data"]
    keys += [f"data.path={save_tones(Path('tones'))}"] if sound else []
    if "root" in values["data"]:  # a test downloads nothing
        keys += ["data=mnist"]
    succeed("run", f"experiment={name}", *keys, "out=job")
    assert bcdl.load("job/model.bcdl").input_shape == ((8000,) if sound else (28, 28))


def test_a_file_that_ends_in_a_softmax_gets_no_second_one():
    torch.manual_seed(0)
    x, y = 5 * torch.randn(60, 4), torch.arange(60) % 3
    np.savez("d.npz", x_train=x[:30], y_train=y[:30], x_test=x[30:], y_test=y[30:])
    np.save("x.npy", x[30:])
    net = torch.nn.Sequential(torch.nn.Linear(4, 3), torch.nn.Softmax(1))
    bcdl.compress(net, x[:1], bits=8).save("soft.bcdl")
    chances = bcdl.load("soft.bcdl").predict(x[30:].numpy())

    lines = succeed("predict", "file=soft.bcdl", "input=x.npy").splitlines()
    assert [float(line.split()[-1]) for line in lines] == pytest.approx(chances.max(1), abs=1e-4)
    succeed("eval", "file=soft.bcdl", "data=npz", "data.path=d.npz", "out=e")
    nll = -np.log(chances[np.arange(30), y[30:]]).mean()
    assert read(Path("e/eval.json"))["nll"] == pytest.approx(nll, rel=1e-4)


def test_a_net_that_ends_in_a_softmax_is_not_trained(data):
    Path("soft.py").write_text(
        "from torch import nn\n"
        "def net(): return nn.Sequential(nn.Flatten(), nn.Linear(36, 3), nn.Softmax(1))\n"
    )
    keys = ("data=npz", f"data.path={data}", "net=custom", "net.source=soft.py:net")
    assert "return logits" in refuse("train", *keys)


def test_a_teacher_of_other_data_is_refused_before_training(trained):
    keys = (*tiny(save_data(Path("other.npz"), side=7)), f"teacher.run={trained}")
    assert "Give a teacher" in refuse("run", *keys, "out=job")
    assert not Path("job/checkpoint.pt").exists()


@pytest.mark.parametrize(
    "allocate",
    [lambda: torch.empty(10**16), lambda: np.empty(10**16), lambda: torch.empty(10**18, 99)],
)
@pytest.mark.parametrize("sweep", [[], ["-m"]])
def test_too_little_memory_names_the_key_to_lower(data, monkeypatch, allocate, sweep):
    monkeypatch.setattr(train, "fit", lambda *args, **keys: allocate())
    assert "Lower train.batch_size (now 16)" in refuse("train", *tiny(data), *sweep)


def test_control_characters_never_reach_the_terminal(data):
    names = ["a\tb", "c\nd\x1b[2J", "\u202eمی\u200cرود"]
    escaped = [r"a\tb", r"c\nd\x1b[2J", "\\u202eمی\u200cرود"]
    arrays = dict(np.load(data))
    arrays |= {key: np.array(names)[arrays[key]] for key in ("y_train", "y_test")}
    np.savez("odd.npz", **arrays)
    succeed("run", *tiny("odd.npz"), "tune.epochs=0", "bits=8", "out=odd")
    np.save("x\ty.npy", arrays["x_test"])
    lines = succeed("predict", "file=odd/model.bcdl", "input=x\ty.npy").splitlines()
    assert {line.split("\t")[1] for line in lines} == set(escaped)
    assert escaped[1] in refuse("eval", "run=odd", f"data.path={data}")
    assert "\x1b" not in refuse("predict", "file=\x1b[2J.bcdl")
