"""A file is measured on the data of the job that made it, or on what the user names."""

import shutil
from pathlib import Path

import pytest
from command_line import read, refuse, succeed

INTEGER_C = ("export", "format=c", "integer=true")


def test_a_file_in_its_folder_brings_its_data(whole):
    file, error = f"file={whole / 'model.bcdl'}", read(whole / "compress.json")["test_error"]
    succeed("eval", file, "out=e")
    assert read(Path("e/eval.json"))["test_error"] == error
    assert read(Path("e/job.json"))["choices"]["data"] == "npz"
    assert f"{error:.2f}%" in succeed(*INTEGER_C, file)


def test_data_keys_go_on_top_of_the_jobs(whole):
    moved = shutil.copy(whole.with_name("data.npz"), "moved.npz")
    succeed("eval", f"file={whole / 'model.bcdl'}", f"data.path={moved}", "out=e")
    assert "moved.npz" in Path("e/config.yaml").read_text()


@pytest.mark.parametrize("command", [("eval",), INTEGER_C])
def test_a_file_by_itself_asks_for_its_data(whole, command):
    shutil.copy(whole / "model.bcdl", ".")
    assert "Name the data" in refuse(*command, "file=model.bcdl")


def test_a_folder_says_nothing_of_a_file_that_it_did_not_make(whole):
    shutil.copytree(whole, "job")
    shutil.copy(Path(__file__).parents[2] / "docs/results/lenet300_tiny.bcdl", "job/model.bcdl")
    assert "Name the data" in refuse("eval", "file=job/model.bcdl")


def test_naming_a_file_imports_nothing_that_its_folder_names(whole):
    config = Path(shutil.copytree(whole, "job"), "config.yaml")
    config.write_text(config.read_text().replace("bcdl.data.npz.load", "my_loaders.load"))
    assert "Name the data" in refuse("eval", "file=job/model.bcdl")
