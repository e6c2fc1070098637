"""Each job has a folder of its own, and overwrites nothing unasked."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from command_line import read, refuse, succeed, tiny
from stored_jobs import content

from bcdl.runs.store.folders import output_folder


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
