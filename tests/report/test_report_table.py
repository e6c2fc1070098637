import csv
import io
import statistics

import pytest
from report_jobs import (
    amend,
    compressed,
    evaluated,
    job,
    recalls,
    regression,
    run,
    trained,
    weights_only,
    write_json,
)

from bcdl.report.jobs import read_jobs
from bcdl.report.results import group, join
from bcdl.report.tables import as_csv, as_latex, summary_as_csv
from bcdl.report.write import write_report


def table(folder):
    return group(join(read_jobs(folder)[0]))


def lines(folder):
    content = as_csv(table(folder), read_jobs(folder)[1], folder)
    assert content.startswith(b"\xef\xbb\xbf")
    return list(csv.DictReader(io.StringIO(content.decode("utf-8-sig"), newline="")))


def test_seeds_share_a_row_whatever_machine_they_ran_on(tmp_path):
    sizes = [1000, 1200, 1700]
    for seed, size in enumerate(sizes):
        run(tmp_path / str(seed), size, seed=seed, config={"threads": seed + 1})
    (row,) = table(tmp_path)
    assert row.spread("bytes") == pytest.approx((1300, statistics.stdev(sizes), 3))
    assert row.differences == []
    assert [(line["seed"], line["bytes"]) for line in lines(tmp_path)] == [
        ("0", "1000"),
        ("1", "1200"),
        ("2", "1700"),
    ]


def test_rows_are_told_apart_by_what_differs(tmp_path):
    run(tmp_path / "a", config={"model": {"p": 0.2}})
    run(tmp_path / "b", config={"model": {"p": 0.5, "first_layer": {"p": 0.1}}})
    run(tmp_path / "c", config={"model": {"p": 0.9}, "max_bytes": 900}, choices={"model": "other"})
    assert [row.differences for row in table(tmp_path)] == [
        ["model.p=0.2"],
        ["model.first_layer.p=0.1", "model.p=0.5"],
        ["max_bytes=900"],
    ]


def test_changed_data_is_not_averaged_with_the_old(tmp_path):
    run(tmp_path / "a")
    run(tmp_path / "b", seed=1, data_hash="new")
    assert [row.differences for row in table(tmp_path)] == [["data_hash=abc"], ["data_hash=new"]]


def test_a_repeated_seed_counts_once(tmp_path):
    run(tmp_path / "z", 1000)
    run(tmp_path / "a", 2000)
    assert table(tmp_path)[0].spread("bytes") == (2000, None, 1)
    assert [line["status"] for line in lines(tmp_path)] == ["finished", "repeated"]


@pytest.mark.parametrize("shared", [False, True])
def test_separate_jobs_join_into_the_row_of_a_single_run(tmp_path, shared):
    source = trained(job(tmp_path / "train", "train", seed=1))
    for command, finish in (("eval", evaluated), ("compress", compressed)):
        folder, prefix = (source, f"{command}.") if shared else (tmp_path / command, "")
        finish(job(folder, command, prefix=prefix, run=source, seed=1))
    run(tmp_path / "whole")
    (row,) = table(tmp_path)
    assert row.results[0].metrics == row.results[1].metrics
    assert row.results[1].metrics["rate"] == 100


def test_a_sweep_of_compressions_finds_its_run_outside_the_folder(tmp_path):
    source = trained(job(tmp_path / "train", "train"), error=7.0)
    for size in (500, 900):
        folder = tmp_path / "sweep" / str(size)
        compressed(job(folder, "compress", run=source, config={"max_bytes": size}), size)
    found = [
        (line["settings"], line["test_error"], line["trained_in"])
        for line in lines(tmp_path / "sweep")
    ]
    assert found == [("max_bytes=500", "7.0", "./../train"), ("max_bytes=900", "7.0", "./../train")]
    (source / "train.json").unlink()
    assert [line["status"] for line in lines(tmp_path / "sweep")][1:] == ["finished", "unreadable"]


def test_an_evaluation_that_measures_something_else_says_so(tmp_path):
    source = run(tmp_path / "run")
    evaluated(job(tmp_path / "a", "eval", run=source, config={"samples": 20}), 1.0)
    evaluated(job(tmp_path / "b", "eval", run=source, data_hash="new"), 9.0)
    evaluated(job(tmp_path / "c", "eval", config={"file": "m.bcdl"}, choices={"net": None}), 5.0)
    assert [(row.differences, row.spread("test_error").mean) for row in table(tmp_path)] == [
        ([], 2.0),
        (["samples=20"], 1.0),
        (["eval.data_hash=new"], 9.0),
        (["file=m.bcdl"], 5.0),
    ]


def test_jobs_without_results_are_listed_and_teachers_are_no_jobs(tmp_path):
    (run(tmp_path / "good") / "teacher").mkdir()
    trained(tmp_path / "good" / "teacher")
    job(tmp_path / "1", "run", status="failed", error="No luck.")
    job(tmp_path / "2", "train", status="running")
    (run(tmp_path / "3") / "job.json").write_text("{")
    (run(tmp_path / "4") / "compress.json").unlink()
    write_json(run(tmp_path / "5") / "train.json", version=4)
    (run(tmp_path / "6") / "config.yaml").write_text("!!python/object/apply:os.getcwd []")
    good, *rest = lines(tmp_path)
    assert good["folder"] == "./good"
    expected = ["No luck.", "not finished", "damaged", "compress.json", "Upgrade", "python/object"]
    for line, words in zip(rest, expected, strict=True):
        assert words in line["message"]


@pytest.mark.parametrize("text", ["=1+1", "+1", "-1", "@A1", "\t=1", "1e3", "2026-01-02"])
def test_text_stays_text_in_a_spreadsheet(tmp_path, text):
    run(tmp_path / text.strip(), choices={"model": text}, names=[text, '猫,"'])
    (line,) = lines(tmp_path)
    assert (line["model"], line["folder"]) == (f"'{text}", f"./{text.strip()}")
    assert line["class_names"].startswith("[")
    assert "猫" in line["class_names"]


def test_a_job_whose_model_was_overwritten_is_left_out(tmp_path):
    def left_out():
        return {(a.folder.name, a.status) for a in read_jobs(tmp_path)[1]}

    source = trained(job(tmp_path / "a", "train"))
    small = compressed(job(tmp_path / "b", "compress", run=source))
    evaluated(job(tmp_path / "c", "eval", config={"file": str(small / "model.bcdl")}))
    evaluated(job(tmp_path / "d", "eval", config={"file": str(small / "copy.bcdl")}))
    assert not left_out()
    job(small, "compress", run=source)
    assert left_out() == {("c", "outdated")}
    job(source, "train", choices={"model": "none"})
    assert left_out() == {("b", "outdated"), ("c", "outdated")}
    assert not any(result.compress for result in join(read_jobs(tmp_path)[0]))


def test_columns_follow_the_task(tmp_path):
    amend(run(tmp_path / "a") / "compress.json", test_metrics=recalls(a=100, b=60))
    regression(tmp_path / "b")
    fit, classes = lines(tmp_path)
    assert list(fit)[24:29] == [
        "task",
        "balanced_error",
        "file_balanced_error",
        "mean_r2",
        "file_mean_r2",
    ]
    assert list(classes.values())[24:29] == ["classification", "", "20.0", "", ""]
    assert (fit["task"], fit["ece"]) == ("regression", "")
    assert (float(fit["mean_r2"]), float(fit["file_mean_r2"])) == pytest.approx((0.8, 0.7))


def test_the_summary_has_each_rows_mean_and_spread(tmp_path):
    for seed, (before, size) in enumerate([(9000, 1000), (7000, 1200)]):
        folder = run(tmp_path / str(seed), size, seed=seed, choices={"model": r"[50%_\end]"})
        files = {"coded": before, "tuned": size}
        stages = [{"name": name, "bytes": n, "estimate": False} for name, n in files.items()]
        amend(folder / "compress.json", stages=stages)
    (row,) = csv.DictReader(io.StringIO(summary_as_csv(table(tmp_path)).decode("utf-8-sig")))
    assert (row["seeds"], row["untuned_bytes_mean"], row["bytes_mean"]) == ("2", "8000.0", "1100.0")
    assert float(row["bytes_std"]) == pytest.approx(statistics.stdev([1000, 1200]))
    latex = as_latex(table(tmp_path))
    assert r"{[}50\%\_\textbackslash{}end{]} & lenet300 & mnist & 2 &" in latex
    assert r"& $8{,}000 \pm 1{,}414$ & $1{,}100 \pm 141$ &" in latex


def test_weights_without_a_run_or_a_graph_have_a_line(tmp_path):
    weights_only(tmp_path / "a", test_error=3, dense_test_metrics=recalls(a=90))
    (line,) = lines(tmp_path)
    found = [line[key] for key in ("test_error", "file_test_error", "rate", "macs", "trained_in")]
    assert found == ["2.5", "3.0", "4.0", "", ""]


def test_a_compression_that_overwrote_a_runs_own_counts_once(tmp_path):
    run(tmp_path)
    compressed(job(tmp_path, "compress", prefix="compress.", run=tmp_path, config={"max_bytes": 9}))
    (row,) = table(tmp_path)
    assert row.results[0].settings["max_bytes"] == "9"


def test_no_local_path_travels(tmp_path):
    home, runs = tmp_path / "Ann Private", tmp_path / "Ann Private" / "runs"
    source = trained(job(home / "elsewhere" / "source", "train"))
    compressed(job(runs / "small", "compress", run=source, overrides=[f"run='{source}'"]))
    for name in ("a", "b"):
        data = {"_target_": "absent.csv", "path": str(home / name / "rows.csv")}
        typed = [f"data.path='{data['path']}'", "init='../Ann Private/w.pt'", "net.x=/Private/x"]
        run(runs / name, config={"data": data, "init": str(home / "w.pt")}, overrides=typed)
    (runs / "a" / "model.bcdl").write_bytes(b"torn")
    (run(runs / "torn") / "eval.json").write_text("{")
    cause = (
        f"There is no file {home}/gone.csv, nor C:\\Users\\Private\\x.csv or /home/Private/y.csv."
    )
    job(runs / "failed", "run", status="failed", error=cause, overrides=[f"init='{home}/gone.csv'"])
    write_report(runs, tmp_path / "out")
    texts = {path.name: path.read_text("utf-8") for path in (tmp_path / "out").glob("*.*")}
    for text in texts.values():
        assert "Private" not in text
        assert tmp_path.name not in text
    assert all("data.path=a/rows.csv" in text for text in texts.values())
    assert "There is no file gone.csv, nor x.csv or y.csv." in texts["results.csv"]
