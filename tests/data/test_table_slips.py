"""Tables that would give a wrong model, a flattering figure or a file with people's data in it."""

import tracemalloc

import numpy as np
import polars as pl
import pytest
import yaml
from command_line import read, succeed

from bcdl.data import csv, npz
from bcdl.data.columns import matrix
from bcdl.errors import BcdlError

N = 600
RANDOM = np.random.default_rng(0)
A, B = RANDOM.normal(size=(2, N)).round(3)
PLAIN = {"a": A, "b": B, "y": np.where(A > 0, "ill", "well")}
WHO = RANDOM.integers(24, size=N)
NAMES = [
    f"{a} {b}" for a in ("Ann", "Bo", "Émile", "Dev") for b in ["Li", "Ng", "Oz", "Po", "Wu", "Xi"]
]


@pytest.fixture
def load(tmp_path):
    def load(columns, target="y", separator=",", tail="", **keys):
        text = pl.DataFrame(columns).write_csv(separator=separator)
        (tmp_path / "t.csv").write_text(text + tail, "utf-8")
        return csv.load(tmp_path / "t.csv", target, **keys)

    return load


def splits(data):
    return [part.rows.numpy() for part in (data.train, data.val, data.test)]


def apart(data, groups):
    return sum(len({*groups[rows]}) for rows in splits(data)) == len({*groups})


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("k", [f"p{i}@clinic.example" for i in WHO]),
        ("k", [NAMES[i] for i in WHO]),
        ("k", [f"555-010-{1000 + i}" for i in WHO]),
        ("k", [f"P{i:04}" for i in WHO]),
        ("k", [f"10.0.0.{i}" for i in WHO]),
        ("Last Name", [f"n{chr(97 + i)}" for i in WHO]),
        ("phone", [f"+49 170 555{i:04}" for i in WHO]),
        ("subject", WHO),
        ("DeviceId", WHO * 7),
    ],
)
def test_people_stay_out_of_the_file_and_each_in_one_split(load, name, values):
    data = load({name: values} | PLAIN)
    assert data.signature.feature_names == ("a", "b")
    assert apart(data, WHO)
    assert len(load({name: values} | PLAIN, categorical=name).signature.feature_names) == 26


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("phone", np.where(B > 0, "yes", "no")),
        ("customer_type", np.array(["New Client", "Old Client", "Key Account"])[WHO % 3]),
        ("network", np.array(["3G", "4G", "5G"])[WHO % 3]),
        ("uv_index", WHO),
        ("time", WHO * 2000 + 7),
        ("size", np.sort(B)),
    ],
)
def test_ordinary_columns_stay(load, name, values):
    data = load({name: values} | PLAIN)
    assert (data.signature.columns[0].name, data.notes) == (name, ())


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("k", 1.7e12 + RANDOM.permutation(N) * 5000),
        ("k", np.arange(N) * 0.02),
        ("Time (s)", RANDOM.random(N).cumsum().round(2)),
        ("Order date", 45_000 + WHO),
        ("day", 20_240_101 + WHO),
        ("k", [f"2024-03-{1 + i % 5:02}" for i in WHO]),
        ("k", [f"{1 + i % 12:02}.2024" for i in WHO]),
    ],
)
def test_a_clock_is_no_feature(load, name, values):
    assert load({name: values} | PLAIN).signature.feature_names == ("a", "b")


def recording(runs):
    """In each run the sensor sits a little differently."""
    run = np.arange(N) * runs // N
    x = np.random.default_rng(1).normal(size=(runs, 2))[run] + 0.3 * np.c_[A, B]
    return run, {"a": x[:, 0], "b": x[:, 1], "y": np.array(["sit", "walk", "run"])[run % 3]}


def test_runs_are_held_out_whole(load, tmp_path):
    run, columns = recording(18)
    data = load(columns)
    assert apart(data, run)
    assert {*data.test.labels.tolist()} == {*data.val.labels.tolist()} == {0, 1, 2}
    assert not apart(load(columns, split="rows"), run)
    order = RANDOM.permutation(N)
    shuffled = {k: v[order] for k, v in (columns | {"timestamp": np.arange(N) * 20}).items()}
    assert apart(load(shuffled), run[order])
    np.savez(tmp_path / "a.npz", x=np.c_[columns["a"], columns["b"]], y=columns["y"])
    assert apart(npz.load(tmp_path / "a.npz"), run)


def test_too_few_runs_give_no_test_figure(load):
    run, columns = recording(9)
    with pytest.raises(BcdlError, match=r"flatter.*data\.group"):
        load(columns)
    assert apart(load(columns, split="blocks"), run)
    with pytest.raises(BcdlError, match="only about 1 unbroken"):
        load(recording(3)[1] | {"millis": np.arange(N) * 20})


def test_a_series_is_tested_on_its_end(load):
    train, val, test = splits(load({"a": A.cumsum(), "y": B.cumsum()}))
    assert train.max() < val.min() < val.max() < test.min()


@pytest.mark.parametrize(("target", "key"), [("y", "y"), ("y", "b"), ("a", "a")])
def test_a_table_that_is_merely_sorted_is_split_by_rows(load, target, key):
    columns = pl.DataFrame(PLAIN | {"c": A + B / 10}).sort(key, "c")
    found, wanted = (load(columns, target, split=split) for split in (None, "rows"))
    assert found.test.rows.tolist() == wanted.test.rows.tolist()


@pytest.mark.parametrize("target", [PLAIN["y"], A + B], ids=["classes", "quantity"])
@pytest.mark.parametrize("rows", [np.arange(N) % 200, np.r_[:N, :20]], ids=["thrice", "a few"])
def test_copies_of_a_row_stay_in_one_split(load, tmp_path, target, rows):
    data = load({"a": A[rows], "b": B[rows], "y": target[rows]})
    assert apart(data, rows)
    assert len(data.test) == pytest.approx(len(rows) / 5, abs=2)
    np.savez(tmp_path / "a.npz", x=np.c_[A, B][rows], y=target[rows])
    assert apart(npz.load(tmp_path / "a.npz"), rows)


def test_rows_that_are_alike_by_nature_reach_every_split(load):
    kind = np.arange(N) % 100
    assert not apart(load({"a": kind // 10, "b": kind % 10, "y": PLAIN["y"]}), kind)
    idle = load(PLAIN | {"a": A * (WHO < 12), "b": B * (WHO < 12)})
    assert [np.mean(WHO[rows] < 12) for rows in splits(idle)] == pytest.approx([0.5] * 3, abs=0.15)


def test_spellings_of_one_word_are_one_class_or_category(load, tmp_path):
    said = np.array(["yes", "yes", "Yes", "no", "no", "NO"])[WHO % 6]
    colour = np.array(["red", "red", "RED", "blue"])[WHO % 4]
    data = load({"colour": colour, "y": said})
    assert data.task.names == ("no", "yes")
    assert data.signature.feature_names == ("colour=blue", "colour=red")
    assert matrix(data.signature.columns, {"colour": ["Red"]}).tolist() == [[0, 1]]
    np.savez(tmp_path / "a.npz", x=A, y=said)
    assert npz.load(tmp_path / "a.npz").task.names == ("no", "yes")
    genes = {"gene": np.array(["AA", "Aa", "aa"])[WHO % 3]} | PLAIN
    with pytest.raises(BcdlError, match="both 'AA', 'Aa'"):
        load(genes)
    assert load(genes, categorical="gene").signature.shape == (5,)


@pytest.mark.parametrize("form", ["{}kg", "{}km/h", "{} kilograms", "{}m2", "EUR {}"])
@pytest.mark.parametrize("target", ["y", "k"])
def test_whole_numbers_with_a_unit_are_no_categories(load, form, target):
    with pytest.raises(BcdlError, match=r"line 2, column 'k'.*unit"):
        load({"k": [form.format(40 + i) for i in WHO]} | PLAIN, target)


@pytest.mark.parametrize("label", ["", "Gesamt", "合計"])
def test_a_row_of_sums_is_known_by_its_numbers(load, label):
    columns = {"name": [f"house {i}" for i in range(N)], "area": WHO + 30, "y": A + 9}
    with pytest.raises(BcdlError, match=f"line {N + 2}: this row holds totals"):
        load(columns, tail=f"{label},{(WHO + 30).sum()},{(A + 9).sum():.0f}\n")


@pytest.mark.parametrize(
    ("other", "keys"),
    [("{:02}.2024", {}), ("1.{}", {"ignore": "k"}), ("{}.5", {"categorical": "k"})],
)
def test_only_numbers_in_use_settle_the_decimal_mark(load, other, keys):
    columns = {"k": [other.format(1 + i % 12) for i in WHO], "km": [f"1.{900 + i}" for i in WHO]}
    with pytest.raises(BcdlError, match=r"data\.decimal"):
        load(columns | {"y": PLAIN["y"]}, separator=";", **keys)


@pytest.mark.parametrize("name", ["y", "k"])
def test_a_pasted_paragraph_takes_no_room_in_other_rows(load, name):
    columns = {"k": PLAIN["y"].tolist(), "y": PLAIN["y"].tolist(), "a": A}
    columns[name][5] = "see my note " * 5000
    with pytest.raises(BcdlError, match=f"line 7, column '{name}': this is free text"):
        load(columns)
    tracemalloc.start()
    load(columns, categorical=name)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10_000_000


@pytest.mark.slow
def test_a_run_of_version_2_keeps_its_features_and_splits(load, tmp_path):
    load(recording(9)[1] | {"timestamp": np.arange(N) * 20}, legacy=True)
    data = ["data=csv", f"data.path={tmp_path / 't.csv'}", "data.target=y"]
    run, quick = tmp_path / "run", ["model=none", "train.epochs=1"]
    succeed("train", *data, "+data.legacy=true", *quick, f"out={run}")
    config = yaml.safe_load((run / "config.yaml").read_text()) | {"version": 2}
    del config["data"]["legacy"], config["data"]["split"]
    (run / "config.yaml").write_text(yaml.safe_dump(config))
    succeed("eval", f"run={run}", f"out={run}")
    succeed("train", *data, *quick, f"init={run}", f"out={tmp_path / 'more'}")
    assert read(run / "eval.json")["test_error"] == read(run / "train.json")["test_error"]
    assert "timestamp" in read(tmp_path / "more" / "train.json")["feature_names"]
