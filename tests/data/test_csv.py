import subprocess
import sys

import numpy as np
import polars as pl
import pytest
import torch

from bcdl.data import csv, table
from bcdl.data.columns import matrix
from bcdl.data.inputs import read_inputs
from bcdl.errors import BcdlError
from bcdl.graph.program import Column, Signature

ROWS = [
    [f"{i * 7 % 11}.25", str(1200 + i * 37 % 13), ("red", "dark blue")[i % 2], "ab"[i // 15]]
    for i in range(30)
]
HEADER = ["size", "mass", "colour", "kind"]
INPUTS = [[float(s), float(m), c != "red", c == "red"] for s, m, c, _ in ROWS]
COLUMNS = (Column("size"), Column("mass"), Column("colour", ("dark blue", "red")))


def text(rows=ROWS, header=HEADER, separator=",", end="\n"):
    return "".join(separator.join(row) + end for row in [header, *rows])


def changed(row, column, value, rows=ROWS):
    rows = [list(cells) for cells in rows]
    rows[row][column] = value
    return rows


def added(name, values):
    return text([[str(v), *row] for v, row in zip(values, ROWS, strict=True)], [name, *HEADER])


@pytest.fixture
def load(tmp_path):
    def load(content, target="kind", **keys):
        path = tmp_path / "t.csv"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return csv.load(path, target, **keys)

    return load


SPELLINGS = {
    "clean": text(),
    "tabs": text(separator="\t"),
    "decimal commas": text(separator=";").replace(".", ","),
    "quoted decimal commas": text([[f'"{r[0]}"'.replace(".", ","), *r[1:]] for r in ROWS]),
    "thousands": text([[r[0], f'"1,{r[1][1:]}.0"', *r[2:]] for r in ROWS]),
    "excel": "\ufeffsep=;\r\n" + text(separator=";", end=";;\r\n") + ";;;;;\r\n",
    "old mac": text(end="\r"),
    "title": "kind\nMeasured in May, by hand\n\n" + text(),
    "blank rows": "\n" + text(end="\n \n,,,\n"),
    "padded": text(separator=" , "),
    "quoted": text([[f'"{c}"' for c in row] for row in ROWS], separator=", "),
    "wrapped": text().replace("dark blue", '"dark\nblue"'),
    "capitals": text().replace("kind", "KIND"),
    "index": added("", range(30)),
    "index read back": added("Unnamed: 0", range(0, 300, 10)),
    "row number": added("n", range(1, 31)),
    "id": added("PatientId", range(5, 3000, 100)),
    "free text": added("remark", [f"seen by {i}" for i in range(30)]),
    "dotted dates": added("day", [f"{i + 1:02}.1.2024" for i in range(30)]),
    "empty column": added("remark", [""] * 30),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_a_table_reads_alike_however_it_was_saved(load, tmp_path, spelling):
    data = load(SPELLINGS[spelling])
    assert data.signature == Signature((4,), columns=COLUMNS)
    assert data.train.inputs.tolist() == INPUTS
    assert (data.task.names, data.train.targets.tolist()) == (("a", "b"), [0] * 15 + [1] * 15)
    assert [np.bincount(s.labels).tolist() for s in (data.test, data.val)] == [[3, 3], [3, 2]]
    [(_, examples)] = read_inputs(tmp_path / "t.csv", data.signature)
    assert examples.tolist() == INPUTS
    assert data.fingerprint == load(text()).fingerprint


@pytest.mark.parametrize(
    ("content", "keys", "message"),
    [
        ("Title\n\n" + text(changed(4, 1, "")), {}, "line 8, column 'mass': the value is missing"),
        (text(changed(4, 0, "?", changed(1, 2, '"a\nb"'))), {}, r"line 7, column 'size': '\?'"),
        *[
            (text(changed(4, 1, cell)), {}, "line 6, column 'mass'")
            for cell in ("n/a", "NaN", "inf", '"1,234"', "12 kg", "l2", "1e99", "yes")
        ],
        (text(changed(4, 3, "N/A")), {}, "line 6.*missing class"),
        (text(changed(4, 2, "")), {}, "line 6, column 'colour'"),
        (text([[f"${r[0]}", *r[1:]] for r in ROWS]), {}, "no plain number"),
        (text([[f"1.{r[1][1:]}", r[3]] for r in ROWS], ["a", "kind"], ";"), {}, "data.decimal"),
        (text(changed(4, 2, "red, dark")), {}, "line 6: 'a' stands in column 5"),
        (text(changed(99, 2, "red, dark", ROWS * 4)), {}, "line 101: there are 5 cells"),
        (text(changed(4, 2, '"red')), {}, "line 6 or below: a double quote"),
        (text() + "Total,1,x,b\n", {}, "line 32: this row holds totals"),
        (text() + text(), {}, "line 32"),
        (text(header=["size", "size", "colour", "kind"]), {}, "2 columns called 'size'"),
        (text(), {"target": "kinds"}, "Did you mean kind"),
        (text(), {"target": None}, "data.target=COLUMN, from: 'kind'"),
        (text(), {"ignore": ["sise"]}, "Did you mean size"),
        (text(), {"features": ["size", "kind"]}, "only one of"),
        (text(), {"task": "regression"}, "line 2, column 'kind'"),
        (text(ROWS[1:], ROWS[0]), {}, "A row must name the columns"),
        ("5.1,3.5,4.4,0\n4.9,3.0,1.4,1\n", {"target": 0}, "values, not names"),
        (text([]), {}, "no rows"),
        ("", {}, "is empty"),
        (text().encode("utf-16"), {}, "not UTF-8"),
    ],
)
def test_a_fault_is_named_with_its_place(load, content, keys, message):
    with pytest.raises(BcdlError, match=message):
        load(content, **keys)


@pytest.mark.parametrize(("decimal", "first"), [("point", 1.2), ("comma", 1200)])
def test_the_decimal_mark_can_be_given(load, decimal, first):
    content = text([[f"1.{r[1][1:]}", r[3]] for r in ROWS], ["a", "kind"], ";")
    assert load(content, decimal=decimal).train.inputs[0, 0] == pytest.approx(first)


def test_another_column_settles_the_decimal_mark(load):
    rows = [[r[0].replace(".", ","), f"1,{r[1][1:]}"] for r in ROWS]
    assert load(text(rows, ["x", "y"], ";"), "y").train.targets[0] == pytest.approx(1.2)


def test_columns_can_be_chosen_and_named_by_numbers(load):
    content = text(header=["0", "1", "2", "3"])
    assert load(content, 3, features=[1, 0]).signature.feature_names == ("1", "0")
    names = load(content, 3, ignore=[0, 2], categorical=1).signature.feature_names
    assert names[:2] == ("1=1200", "1=1201")
    numbered = added("n", range(30))
    assert "'n' is left out" in load(numbered).notes[0]
    assert load(numbered, features="n").signature.feature_names == ("n",)


def test_flags_are_one_input_or_a_label_each(load):
    content = added("ripe", ["TRUE", "false", "Yes"] * 10)
    assert load(content).train.inputs[:3, 0].tolist() == [1, 0, 1]
    rows = [[r[0], "01"[i % 2], ("no", "yes")[i % 3 > 0]] for i, r in enumerate(ROWS)]
    data = load(text(rows, ["x", "p", "q"]), ["p", "q"])
    assert (data.task.kind, data.task.names, data.outputs) == ("multilabel", ("p", "q"), 2)


def test_quantities_keep_their_units_and_names(load):
    data = load(text(), ["size", "mass"])
    assert (data.task.kind, data.task.names) == ("regression", ("size", "mass"))
    assert data.train.targets.tolist() == [row[:2] for row in INPUTS]
    binary = load(text(), task="binary")
    assert (binary.outputs, binary.task.names) == (1, ("a", "b"))
    variants = (binary, load(text()), load(text().replace("size", "side")))
    assert len({data.fingerprint for data in variants}) == 3


def test_a_folder_holds_the_splits(tmp_path):
    (tmp_path / "train.csv").write_text(text())
    rows = [row[::-1] for row in changed(0, 2, "green")[:3]]
    (tmp_path / "Test.tsv").write_text(text(rows, HEADER[::-1], "\t"))
    data = csv.load(tmp_path, "kind")
    assert data.test.inputs.tolist() == [[*INPUTS[0][:2], 0, 0], *INPUTS[1:3]]
    assert "did not see: 'green'" in data.notes[0]
    with pytest.raises(BcdlError, match="train and test data share these groups"):
        csv.load(tmp_path, "kind", group="mass")


def test_groups_stay_whole_and_rare_classes_are_shared_out(load):
    group = np.repeat(range(20), 40)
    rare = (group < 5) & (np.arange(800) % 2 == 0)
    lone = (group == 7) & (np.arange(800) % 4 == 0)
    rows = [[str(g), str(i % 7), "abc"[rare[i] + 2 * lone[i]]] for i, g in enumerate(group)]
    data = load(text(rows, ["who", "x", "kind"]), group="who")
    assert data.signature.feature_names == ("x",)
    held = [set(group[split.rows]) for split in (data.train, data.val, data.test)]
    assert sum(map(len, held)) == 20
    assert (data.train.labels == 2).sum() == 10
    assert [(split.labels == 1).sum() for split in (data.val, data.test)] == [20, 20]
    with pytest.raises(BcdlError, match="Add groups"):
        load(text(), group="colour")


def test_differences_that_float32_loses_are_refused(load):
    with pytest.raises(BcdlError, match=r"float32.*'northing'"):
        load(added("northing", 5.7e8 + np.arange(30) % 7 + 0.5))
    assert not load(added("pascals", 101_325 + np.arange(30) % 7 * 10.1)).notes


@pytest.mark.parametrize("limit", ["MAX_BYTES", "MAX_COLUMNS", "MAX_CELLS"])
def test_a_table_past_a_limit_is_refused(load, monkeypatch, limit):
    monkeypatch.setattr(table, limit, 3)
    with pytest.raises(BcdlError, match="limit"):
        load(text())


def test_prediction_goes_by_name_and_says_which_line(tmp_path):
    path, signature = tmp_path / "new.csv", Signature((4,), columns=COLUMNS)
    path.write_text("colour,note,mass,size\n\nred,,2,1\npink,x,4,3\n")
    said = []
    [(names, examples)] = read_inputs(path, signature, said.append)
    assert names == [f"{path}:3", f"{path}:4"]
    assert examples.tolist() == [[1, 2, 0, 1], [3, 4, 0, 0]]
    assert "'pink'" in said[0]
    path.write_text("colour,size\nred,1\n")
    with pytest.raises(BcdlError, match="no column 'mass'"):
        list(read_inputs(path, signature))


@pytest.mark.parametrize("wrap", [dict, pl.DataFrame])
def test_columns_in_memory_become_inputs(wrap):
    columns = (Column("on"), Column("gear", ("1", "2")))
    given = {"gear": [2.0, 1.0], "other": ["a", "b"], "on": [True, False]}
    assert matrix(columns, wrap(given)).tolist() == [[1, 0, 1], [0, 1, 0]]
    for name in ("on", "gear"):
        with pytest.raises(BcdlError, match=f"Row 1 of column '{name}' is missing"):
            matrix(columns, wrap(given | {name: [1.0, None]}))


def test_splits_of_one_table_share_one_copy_on_a_device(load):
    data = load(text()).to(torch.device("meta"))
    assert data.train.inputs is data.val.inputs is data.test.inputs
    assert data.test.inputs.is_meta
    assert (len(data.train), len(data.val), len(data.test)) == (19, 5, 6)


def test_tables_need_no_torch_and_other_inputs_no_polars():
    code = (
        "import sys, bcdl.data.inputs, bcdl.data.usual; assert 'polars' not in sys.modules; "
        "import bcdl.data.numbers; assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
