"""Small jobs that the tests of this folder share."""

import pytest
from command_line import save_data, succeed, tiny
from stored_jobs import TUNE


@pytest.fixture(autouse=True)
def _elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    return save_data(tmp_path_factory.mktemp("odd ${a}=[1],é") / "data.npz")


@pytest.fixture(scope="session")
def whole(data):
    """A `bcdl run` that nothing disturbed, started with paths relative to another folder."""
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(data.parent)
        succeed("run", *tiny("data.npz"), TUNE, "seed=3", "out=whole")
    return data.parent / "whole"


@pytest.fixture(scope="session")
def trained(data):
    succeed("train", *tiny(data), "seed=3", f"out={data.parent / 'trained'}")
    return data.parent / "trained"
