import pytest
from command_line import follow

PREDICTED = {
    "own-data.md": [["red"] * 20, ["faulty", "sound", "faulty"]],
    "tables.md": [["leaking", "tight"]],
}


@pytest.mark.slow
@pytest.mark.parametrize("guide", PREDICTED)
def test_the_guide_works_as_written(guide, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    tables = [text for line, text in follow(guide).items() if line.startswith("bcdl predict")]
    predicted = [[row.split("\t")[1] for row in table.splitlines()] for table in tables]
    assert predicted == PREDICTED[guide]
