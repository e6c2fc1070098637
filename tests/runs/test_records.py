"""The JSON files of a job: what is written is what is read."""

import json
import math
from pathlib import Path

import pytest
from command_line import read

from bcdl.errors import BcdlError
from bcdl.runs.store.records import CompressRecord, EvalRecord, JobRecord, TrainRecord
from bcdl.tasks.scores import Metrics

RUN = Path(__file__).parents[1] / "fixtures" / "v1" / "run"
FILES = {"job": JobRecord, "train": TrainRecord, "eval": EvalRecord, "compress": CompressRecord}


def without_additions(now, then):
    """`now`, less the keys that `then` lacks, at any depth."""
    if isinstance(then, dict):
        return {key: without_additions(now[key], value) for key, value in then.items()}
    if isinstance(then, list):
        return [without_additions(*pair) for pair in zip(now, then, strict=True)]
    return now


@pytest.mark.parametrize("name", FILES)
def test_version_1_is_read_whole(name, tmp_path):
    FILES[name].read(RUN / f"{name}.json").write(tmp_path / "again.json")
    then, now = read(RUN / f"{name}.json"), read(tmp_path / "again.json")
    assert (then.pop("version"), now["version"]) == (1, 3)
    assert json.dumps(without_additions(now, then)) == json.dumps(then)


def test_metrics_hold_only_the_entries_of_their_task(tmp_path):
    metrics = Metrics(math.inf, rmse={"höhe": math.inf}, r2={"höhe": -math.inf})
    path, figures = tmp_path / "eval.json", {"test_error": math.inf, "val_error": 1, "ece": 0}
    EvalRecord(task="regression", test_metrics=metrics, nll=math.nan, **figures).write(path)
    assert read(path)["test_metrics"].keys() == {"error", "rmse", "r2"}
    again = EvalRecord.read(path)
    assert (again.task, again.test_metrics, again.val_metrics) == ("regression", metrics, None)
    assert math.isnan(again.nll)


def test_a_file_name_that_is_not_unicode_survives(tmp_path):
    record = JobRecord(command="train", overrides=["out=caf\udce9"], run="caf\udce9")
    record.write(tmp_path / "job.json")
    assert JobRecord.read(tmp_path / "job.json") == record


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "damaged"),
        ("[]", "damaged"),
        ('{"version": "2"}', "damaged"),
        ('{"version": 2, "command": "run", "seed": "x"}', "damaged .seed"),
        ('{"version": 4}', "Upgrade"),
    ],
)
def test_a_bad_record_is_named(content, message, tmp_path):
    (tmp_path / "job.json").write_text(content)
    with pytest.raises(BcdlError, match=f"job.json .*{message}"):
        JobRecord.read(tmp_path / "job.json")
