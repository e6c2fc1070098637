import re
import shlex
from pathlib import Path

import pytest

from bcdl.cli import main

DOCS = Path(__file__).parents[2] / "docs"
PREDICTED = {
    "own-data.md": [["red"] * 20, ["faulty", "sound", "faulty"]],
    "tables.md": [["leaking", "tight"]],
}


@pytest.mark.parametrize("guide", PREDICTED)
def test_the_guide_works_as_written(guide, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    predicted = []
    for language, code in re.findall(
        r"```(\w+)\n(.*?)```", (DOCS / guide).read_text("utf-8"), re.DOTALL
    ):
        if named := re.match(r"# (\w+\.py)\n", code):
            Path(named[1]).write_text(code)
        elif language == "python":
            exec(code, {})
        else:
            for line in code.replace("\\\n", "").splitlines():
                status, printed = main(shlex.split(line)[1:]), capsys.readouterr()
                assert status == 0, printed.err
                if line.startswith("bcdl predict"):
                    predicted.append([row.split("\t")[1] for row in printed.out.splitlines()])
    assert predicted == PREDICTED[guide]
