"""A job whose file is much worse fails, replaces nothing, and loses no work."""

import csv
import math
import re
import shlex
from dataclasses import replace
from pathlib import Path

import pytest
from command_line import call, read, refuse, save_data, slow, succeed, tiny

import bcdl
from bcdl.cli import sweep
from bcdl.report.frontier import Point, frontier
from bcdl.runs.commands import compress, run, train
from bcdl.runs.store.records import CompressRecord

GOOD, BAD = "bits=8", "bits=7"


@pytest.fixture
def keys(tmp_path, monkeypatch):
    """With these keys a job is quick, and with BAD too its file is called worse."""

    def step(job, *args, original=compress.compress):
        error = original(job, *args)
        if job.config.bits == 8:
            return error
        record = CompressRecord.read(job.folder / "compress.json")
        record.check = replace(record.check, verdict="worse")
        record.write(job.folder / "compress.json")
        file = (job.folder / "model.bcdl").rename(job.folder / "worse.bcdl")
        raise bcdl.WorseError("The file is much worse.", bcdl.load(file))

    monkeypatch.chdir(tmp_path)
    for module in (compress, run):
        monkeypatch.setattr(module, "compress", step)
    return [*tiny(save_data("data.npz")), "model=none", "tune.epochs=0"]


def files(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir() if path.is_file()}


def accept(message, monkeypatch):
    """Runs the command that the message gives, which may neither train nor compress."""
    monkeypatch.setattr(train, "fit", None)
    monkeypatch.setattr(run, "compress", None)
    monkeypatch.setattr(compress, "compress", None)
    succeed(*shlex.split(re.search(r"To accept .*: bcdl (.*)", message)[1]))


@pytest.mark.parametrize("command", ["run", slow("compress")])
def test_the_earlier_result_stays_until_the_file_is_accepted(keys, monkeypatch, command):
    succeed("run", *keys, GOOD, "out=my job")
    before = files("my job")
    own = keys if command == "run" else ["run=my job", "tune.epochs=0"]
    message = refuse(command, *own, BAD, "out=my job", "overwrite=true")
    assert files("my job") == before
    kept = Path(re.search(r"kept as (.*worse\.bcdl)", message)[1]).read_bytes()
    assert "much worse" in refuse(command, "resume=my job")
    accept(message, monkeypatch)
    assert files("my job")["model.bcdl"] == kept != before["model.bcdl"]
    assert not [*Path("my job").rglob("worse.bcdl"), *Path("my job").glob(".next*")]


@pytest.mark.slow
def test_the_training_of_such_a_job_serves_again(keys):
    refuse("run", *keys, BAD)
    [folder] = Path("outputs").iterdir()
    assert read(folder / "job.json")["status"] == "worse"
    assert not (folder / "model.bcdl").exists()
    succeed("compress", "tune.epochs=0", GOOD, f"out={folder}", "overwrite=true")
    assert {path.name for path in folder.glob("[mw]*.bcdl")} == {"model.bcdl"}


@pytest.mark.slow
def test_a_sweep_goes_on_and_its_report_marks_the_point(keys, monkeypatch):
    returned = []

    def recorded(task, composed, original=sweep.Task.__call__):
        returned.append(original(task, composed))
        return returned[-1]

    monkeypatch.setattr(sweep.Task, "__call__", recorded)
    result = call("run", "-m", *keys, "bits=7,8", "out=s")
    assert result.status == 1
    assert re.search(r"bits=7 +worse +[\d.]+%", result.out)
    assert returned == [math.inf, read(Path("s/1/compress.json"))["val_error"]]

    succeed("report", "runs=s", "out=page")
    with Path("page/results.csv").open(encoding="utf-8-sig") as table:
        assert [row["status"] for row in csv.DictReader(table)] == ["worse", "finished"]
    page = Path("page/report.html").read_text("utf-8")
    rows = re.findall(r"<tr( class=\"frontier\")?>\s*<td class=\"n quiet\">(.*?)</tr>", page, re.S)
    assert [(bool(edge), "worse" in cells) for edge, cells in rows] == [
        (False, True),
        (True, False),
    ]
    assert "cannot be shown" not in page
    assert Path("page/results_summary.tex").read_text().count("(worse)") == 1

    accept(result.err, monkeypatch)
    assert read(Path("s/0/job.json"))["status"] == "finished"
    assert Path("s/0/model.bcdl").exists()


def test_a_worse_file_is_on_no_frontier():
    good = Point("good", 2000, 2.0)
    assert frontier([Point("tiny", 100, 70.0, worse=True), good]) == [good]
