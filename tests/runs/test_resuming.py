"""Going on after a stop, and finding the run to go on from."""

import shlex
import shutil
import signal
from pathlib import Path

import pytest
from command_line import call, read, refuse, save_data, succeed, tiny
from stored_jobs import TUNE, content, stop_after_one_epoch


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
