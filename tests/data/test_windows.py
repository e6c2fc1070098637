"""Logs whose readings hold their recording's number and their own, so windows show their rows."""

from datetime import datetime, timedelta
from functools import partial

import numpy as np
import polars as pl
import pytest
from command_line import succeed
from programs import Builder

import bcdl
from bcdl.codec.file import encode
from bcdl.data import csv
from bcdl.data.inputs import read_inputs
from bcdl.errors import BcdlError

START = datetime(2024, 5, 1, 9)
CLOCKS = {
    "that restarts": lambda take, n: str(20 * n),
    "that pauses": lambda take, n: str(1_700_000_000_000 + 60_000 * take + 20 * n),
    "in words": lambda take, n: (START + timedelta(minutes=take, seconds=n / 4)).isoformat(
        " ", "milliseconds"
    ),
    "past noon": lambda take, n: (
        (START + timedelta(hours=take, seconds=n - 20))
        .strftime("%m/%d/%Y %I:%M:%S %p")
        .replace("05/01", "05/13")
    ),
    "with the month's name": lambda take, n: f"{13 + take // 6} May 2024 9:{5 * take:02}:{n:02}",
    "of the day": lambda take, n: f"09:{take:02}:{n // 2:02}",
}


def log(path, clock=CLOCKS["that pauses"], takes=12, order=list, kind=None):
    """Recordings of 37 to 48 rows. Those of one class follow each other."""
    kind = kind or (lambda take, n: ["rest", "walk"][2 * take // takes])
    rows = [(take, n) for take in range(takes) for n in range(37 + take)]
    lines = [f"{clock(k, n)},{k}.5,{n}.5,d{k % 6},{kind(k, n)}\n" for k, n in order(rows)]
    path.write_text("time,ax,ay,where,label\n" + "".join(lines))
    return path


def by_turns(rows, devices=6):
    return sorted(rows, key=lambda row: (row[0] // devices, row[1]))


def load(path, **keys):
    return csv.load(path, "label", ["ax", "ay"], **{"window": 10, "stride": 3} | keys)


def takes_and_rows(dataset):
    """For each split, once every window is seen to hold consecutive rows of one recording."""
    found = []
    for split in (dataset.train, dataset.val, dataset.test):
        takes, rows = split.batch(slice(None))[0].numpy().astype(int).swapaxes(0, 1)
        assert (takes == takes[:, :1]).all()
        assert (np.diff(rows) == 1).all()
        found.append({*zip(takes.ravel().tolist(), rows.ravel().tolist(), strict=True)})
    assert sum(map(len, found)) == len(set.union(*found))
    return found


@pytest.mark.parametrize("clock", CLOCKS)
@pytest.mark.parametrize("order", [list, reversed])
def test_a_clock_tells_recordings_apart_and_each_stays_in_one_split(clock, order, tmp_path):
    dataset = load(log(tmp_path / "log.csv", CLOCKS[clock], order=order))
    assert dataset.signature.shape == (2, 10)
    takes = [{take for take, _ in split} for split in takes_and_rows(dataset)]
    assert sum(map(len, takes)) == 12
    splits = dataset.train, dataset.val, dataset.test
    assert sum(map(len, splits)) == sum((27 + take) // 3 + 1 for take in range(12))
    x, y = dataset.test.batch(slice(None))
    assert (y == (x[:, 0, 0] > 6)).all()


def test_devices_may_write_by_turns(tmp_path):
    dataset = load(log(tmp_path / "log.csv", order=by_turns), group="where")
    units = [{take % 6 for take, _ in split} for split in takes_and_rows(dataset)]
    assert sum(map(len, units)) == 6


def test_two_numbered_devices_are_kept_apart_and_are_no_feature(tmp_path):
    path = log(tmp_path / "log.csv", order=partial(by_turns, devices=2))
    table = pl.read_csv(path).drop("where")
    table.with_columns(device_id=pl.col("ax").cast(int) % 2).write_csv(path)
    dataset = csv.load(path, "label", window=10)
    assert dataset.signature.feature_names == ("ax", "ay")
    assert all(takes_and_rows(dataset))


def test_a_file_cuts_by_the_group_and_the_pause_that_it_was_trained_with(tmp_path):
    def in_bursts(take, n):
        return 1_700_000_000_000 + 60_000 * (take // 6) + n // 5 * 100 + n % 5

    path = log(tmp_path / "log.csv", in_bursts, order=by_turns)
    with pytest.raises(BcdlError, match=r"clock 'time' jumps.*data.pause"):
        load(path, group="where")
    b = Builder(load(path, group="where", pause=200).signature)
    b.flatten(0)
    model = bcdl.CompressedModel(encode(b.program()).content)
    ((_, x),) = read_inputs(path, model.program.signature)
    assert len(x) == sum((37 + take) // 10 for take in range(12))
    assert (np.ptp(x[:, 0], axis=1) == 0).all()
    np.testing.assert_array_equal(model.predict(pl.read_csv(path)), x.reshape(len(x), -1))


def test_a_window_has_one_class_or_its_last_quantity(tmp_path):
    changing = log(tmp_path / "a.csv", kind=lambda take, n: "ab"[n // 25])
    x, y = load(changing).train.batch(slice(None))
    assert ((x[:, 1] > 25) == y[:, None]).all()
    dataset = load(log(tmp_path / "b.csv", kind=lambda take, n: take + n / 64))
    takes_and_rows(dataset)
    x, y = dataset.test.batch(slice(None))
    np.testing.assert_allclose(y[:, 0], x[:, 0, -1] - 0.5 + (x[:, 1, -1] - 0.5) / 64)
    assert x[:, 0].min() > 9  # the end is held out


def test_few_recordings_are_cut_only_if_asked(tmp_path):
    path = log(tmp_path / "log.csv", takes=4)
    with pytest.raises(BcdlError, match="too few runs"):
        load(path)
    assert all(takes_and_rows(load(path, window=3, split="blocks")))


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"window": 60}, "No window of 60 rows fits"),
        ({"window": 43}, "of 43 rows fits"),
        ({"window": 1}, "2 or more"),
        ({"stride": 0}, "1 or more"),
        ({"window": None}, "Add data.window"),
        ({"split": "rows"}, "Leave data.split out"),
    ],
)
def test_what_gives_no_windows_is_refused(keys, cause, tmp_path):
    with pytest.raises(BcdlError, match=cause):
        load(log(tmp_path / "log.csv"), **keys)


def test_new_logs_are_cut_as_the_training_log_was(tmp_path):
    signature = load(log(tmp_path / "log.csv")).signature
    ((names, x),) = read_inputs(log(tmp_path / "new.csv", takes=2), signature)
    assert [int(name.rpartition(":")[2]) for name in names] == [11, 21, 31, 48, 58, 68]
    assert x[3].tolist() == [[1.5] * 10, [n + 0.5 for n in range(10)]]


@pytest.mark.slow
def test_from_a_log_to_firmware(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    data = ["data=csv", f"data.path={log(tmp_path / 'log.csv')}", "data.target=label"]
    data += ["data.features=[ax,ay]", "data.window=10", "data.stride=1"]
    net = ["net=conv1d", "net.widths=[4]", "net.remove=null", "train.epochs=20", "tune.epochs=0"]
    succeed("run", *data, *net, "optimize=speed", "out=run")
    assert "optimize=speed" in succeed(
        "export", "file=run/model.bcdl", "format=c", "integer=true", "out=c"
    )
    assert 'input[10 + t]: "ay"' in (tmp_path / "c/model.h").read_text()
    assert "ax" in succeed("inspect", "file=run/model.bcdl")
    said = succeed("predict", "file=run/model.bcdl", "input=log.csv").splitlines()
    assert [line.split("\t")[1] for line in (said[0], said[-1])] == ["rest", "walk"]
    model, rows = bcdl.load("run/model.bcdl"), {"ay": np.arange(25), "ax": np.full(25, 3)}
    windows = np.array([[[3] * 10, range(start, start + 10)] for start in (0, 10)])
    np.testing.assert_array_equal(model.predict(rows), model.predict(windows))
