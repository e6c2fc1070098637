"""`bcdl papers`, on data small enough to take no time."""

import re
from dataclasses import replace

import pytest
from command_line import call, read, refuse, save_data, succeed
from omegaconf import OmegaConf

from bcdl.compression import pipeline
from bcdl.report.louizos import PUBLISHED
from bcdl.runs.config.schema import CONF


@pytest.fixture
def keys(tmp_path):
    data = save_data(tmp_path / "d.npz", side=8)
    quick = "train.epochs=2 train.batch_size=16 train.kl_weight=0.001 device=cpu"
    return ["data=npz", f"data.path={data}", f"out={tmp_path / 'tables'}", *quick.split()]


@pytest.mark.slow
def test_the_tables_hold_the_jobs_figures_and_a_second_call_repeats_no_job(keys, tmp_path):
    line = ["papers", "nets=[vgg]", "net.widths=[4,4,4]", *keys, "allow_worse=true"]
    tables = succeed(*line).partition("Table 1")[2]
    assert "lenet" not in tables
    for name in ("vgg_dense", "vgg_jeffreys", "vgg_horseshoe"):
        record = read(tmp_path / "tables" / name / "compress.json")
        ours = re.findall(rf"{name} +paper .*\n +bcdl +(.*)", tables)
        assert ours[0].split()[1] == "-".join(map(str, record["estimated_bits"]))
        assert ours[1].split()[-2:] == [f"{record['bytes']:,}", f"{record['test_error']:.2f}%"]
        assert (f"Do not rely on {name}" in tables) == (record["check"]["verdict"] != "close")
    assert re.search(r"depart from their recipes by: net.widths=\[4,4,4\] data=npz", tables)
    config = OmegaConf.load(tmp_path / "tables/vgg_horseshoe/config.yaml")
    assert config.init.endswith("vgg_dense")

    again = succeed(*line)
    assert again.count("has already finished") == 3
    assert again.endswith(tables)
    assert "keeps its own config" in refuse(*line, "seed=3")
    assert "was run with net.widths=[4,4,4]" in refuse("papers", "nets=[vgg]", *keys)


def test_the_rows_go_on_after_a_worse_file(keys, tmp_path, monkeypatch):
    def first_is_worse(job, encoded, original=pipeline._checked):
        encoded = original(job, encoded)
        verdict = "worse" if "sparse_vd" in str(job.checkpoint) else "close"
        encoded.file.check = replace(encoded.file.check, verdict=verdict)
        return encoded

    monkeypatch.setattr(pipeline, "_checked", first_is_worse)
    line = ["papers", "nets=[lenet300]", "net.hidden=[8,6]", *keys]
    result = call(*line)
    assert result.status == 1
    assert "lenet300_sparse_vd ended in a much worse file" in result.err
    assert re.findall(r"Do not rely on (\w+)", result.out) == ["lenet300_sparse_vd"]
    assert len([*tmp_path.glob("tables/*/model.bcdl")]) == 2
    assert succeed(*line, "allow_worse=true").count("has already finished") == 2
    assert len([*tmp_path.glob("tables/*/model.bcdl")]) == 3


def test_every_row_has_a_recipe():
    assert {*PUBLISHED} <= {path.stem for path in (CONF / "experiment").glob("*.yaml")}


@pytest.mark.parametrize("nets", ["[]", "[lenet]", "vgg"])
def test_nets_must_be_a_list_of_the_papers(nets, keys):
    assert "nets" in refuse("papers", f"nets={nets}", *keys)
