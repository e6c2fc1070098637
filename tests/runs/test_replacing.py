"""overwrite=true loses nothing, wherever it is cut off, and a live job's folder is its own."""

import itertools
import os
import shutil
from pathlib import Path

import pytest
from command_line import call, read, refuse, save_data, slow, succeed, tiny

from bcdl.errors import BcdlError
from bcdl.export import c
from bcdl.runs.commands import train
from bcdl.runs.store import replacing
from bcdl.runs.store.records import JobRecord
from bcdl.runs.store.replacing import locked

QUICK = ("tune.epochs=0", "bits=8")


class Killed(BaseException):
    pass


@pytest.fixture(scope="module")
def earlier(tmp_path_factory):
    folder = tmp_path_factory.mktemp("earlier")
    keys = [*tiny(save_data(folder / "data.npz")), "train.epochs=1"]
    succeed("run", *keys, *QUICK, f"out={folder / 'mine'}")
    succeed("train", "-m", *keys, "seed=0,1", f"out={folder / 'sweep'}")
    return folder, keys


@pytest.fixture
def keys(earlier, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(earlier[0], tmp_path / "here"))
    return [*earlier[1], "overwrite=true"]


def files(folder, hidden=False):
    names = (path.relative_to(folder) for path in replacing.files_in([Path(folder)]))
    return {
        name.as_posix(): (folder / name).read_bytes()
        for name in names
        if hidden or not name.parts[0].startswith(".")
    }


def listing(folder):
    return sorted(path.name for path in Path(folder).iterdir())


def stop_training(patch, seed):
    def fit(*args, original=train.fit, **options):
        yield from original(*args, **options)
        if options["seed"] == seed:
            raise KeyboardInterrupt

    patch.setattr(train, "fit", fit)


def test_a_failed_job_leaves_no_trace(keys):
    before = files("mine")
    message = refuse(
        "compress", "run=mine", "out=mine", "overwrite=true", "max_bytes=5", *QUICK[:1]
    )
    assert "earlier results in mine are unchanged" in message
    assert files("mine", hidden=True) == before


@pytest.mark.slow
def test_a_stopped_job_replaces_nothing_until_it_is_resumed(keys, monkeypatch):
    before = files("mine")
    with monkeypatch.context() as patch:
        stop_training(patch, 5)
        assert "bcdl train resume=mine\n" in call("train", *keys, "seed=5", "out=mine").err
    refuse("train", *keys, "net.hiden=1", "out=mine")
    assert files("mine") == before
    succeed("eval", "run=mine", "out=meanwhile")
    assert read(Path("meanwhile/eval.json"))["nll"] == read(Path("mine/eval.json"))["nll"]

    succeed("train", "resume=mine")
    succeed("train", *keys, "seed=5", "out=fresh")
    assert listing("mine") == listing("fresh")
    assert files("mine")["posterior.npz"] == files("fresh")["posterior.npz"]
    shutil.rmtree("sweep")
    succeed("report", "runs=.", "out=page")
    assert "outdated" in Path("page/results.csv").read_text("utf-8")


@pytest.mark.slow
def test_a_sweep_is_replaced_as_a_whole(keys, monkeypatch):
    before = files("sweep")
    with monkeypatch.context() as patch:
        stop_training(patch, 8)
        assert "resume=sweep\n" in call("train", "-m", *keys, "seed=7,8", "out=sweep").err
    assert "unchanged" in refuse("train", "-m", *keys, "net.hiden=1", "out=sweep")
    assert files("sweep") == before
    succeed("train", "resume=sweep")
    assert listing("sweep") == ["0", "1", "multirun.yaml", "sweep.json"]
    assert [read(Path(f"sweep/{n}/job.json"))["seed"] for n in (0, 1)] == [7, 8]

    succeed("eval", "-m", "run=mine", "out=sweep", "overwrite=true")
    assert listing("sweep") == ["0", "multirun.yaml", "sweep.json"]
    assert read(Path("sweep/0/job.json"))["run"] == str(Path("../../mine"))
    assert not Path("sweep/0/train.json").exists()


def test_a_swap_may_be_cut_off_at_any_step(tmp_path, monkeypatch):
    old, new = {"a": b"1", "b": b"1", "deep/c": b"1"}, {"a": b"2", "other/d": b"2"}
    outcomes = []
    for last in itertools.count():
        folder, steps = tmp_path / str(last), itertools.count()
        folder.mkdir()
        draft = replacing.new_draft(folder, "run")
        for place, contents in ((folder, old), (draft, new)):
            for name, content in contents.items():
                (place / name).parent.mkdir(exist_ok=True)
                (place / name).write_bytes(content)
        with monkeypatch.context() as patch:
            for name in ("rename", "replace", "unlink", "rmdir", "mkdir"):
                real = getattr(os, name)

                def step(*args, real=real, steps=steps, last=last, **options):
                    if next(steps) >= last:
                        raise Killed
                    return real(*args, **options)

                patch.setattr(os, name, step)
            try:
                replacing.publish(draft, [folder / name for name in old])
                break
            except Killed:
                pass
        replacing.settle(folder)
        outcomes.append(files(folder))
        if draft.exists():  # as resuming does
            replacing.publish(draft, [folder / name for name in old])
        assert files(folder, hidden=True) == new
    first = outcomes.index(new)
    assert first > 0
    assert outcomes == [old] * first + [new] * (last - first)


@pytest.mark.parametrize(
    "words", ["train resume=mine", slow("eval run=mine"), slow("report runs=mine")]
)
def test_the_next_command_completes_a_swap(keys, monkeypatch, words):
    with monkeypatch.context() as patch:
        patch.setattr(replacing, "_move_in", lambda folder, writer: None)
        succeed("train", *keys, "seed=5", "out=mine")
    Path("mine/.job.ready/config.yaml").replace("mine/config.yaml")
    succeed(*words.split())
    assert read(Path("mine/job.json"))["seed"] == 5
    assert files("mine", hidden=True).keys() == files("sweep/0").keys()


def test_a_swap_follows_no_link_out_of_its_folder(keys):
    before = files("sweep")
    Path("mine/.job.ready").symlink_to(Path("sweep").resolve())
    with pytest.raises(BcdlError, match="link"):
        replacing.settle(Path("mine"))
    assert files("sweep") == before


def test_a_failed_export_keeps_both_files(keys, monkeypatch):
    words = ("export", "file=mine/model.bcdl", "format=c", "out=firmware", "overwrite=true")
    assert "Wrote firmware/model.h" in succeed(*words)
    before = files("firmware")

    def write(program, folder, **options):
        (folder / "model.c").write_text("half")
        raise OSError("The disk is full.")

    monkeypatch.setattr(c, "write", write)
    refuse(*words)
    assert files("firmware", hidden=True) == before


def test_a_live_job_keeps_writers_out_and_lets_readers_in(keys):
    before = files("mine"), files("sweep")
    with locked(Path("mine"), "job"), locked(Path("sweep/1"), "job"):
        for words in (
            ("train", *keys, "out=mine"),
            ("run", "resume=mine"),
            ("train", "-m", *keys, "out=sweep"),
            ("train", "resume=sweep"),
        ):
            assert "still running" in refuse(*words)
        succeed("eval", "run=mine")
    assert files("mine", hidden=True) == before[0]
    assert files("sweep")["1/job.json"] == before[1]["1/job.json"]


def test_a_read_only_run_needs_no_lock(keys, monkeypatch):
    monkeypatch.setattr(os, "access", lambda path, mode: False)  # root may write anywhere
    changed = Path("mine").stat().st_mtime_ns
    assert "already finished" in succeed("run", "resume=mine")
    succeed("eval", "run=mine")
    assert Path("mine").stat().st_mtime_ns == changed


def test_a_resumed_run_does_not_replace_a_later_compression(keys):
    record = JobRecord.read(Path("mine/job.json"))
    record.model_copy(update={"status": "interrupted"}).write(Path("mine/job.json"))
    succeed("compress", "run=mine", "out=mine", "overwrite=true", *QUICK)
    assert "would replace its results" in refuse("run", "resume=mine")
