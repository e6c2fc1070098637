"""From what a user types to a config: everything that needs no training."""

import shlex
import subprocess
import sys
from dataclasses import asdict

import pytest
import yaml
from command_line import refuse, slow, succeed

from bcdl import __version__
from bcdl.compression.settings import Settings
from bcdl.runs.config.schema import CONF, KEYS, flatten
from bcdl.training.recipe import Recipe

EXPERIMENTS = sorted(path.stem for path in CONF.glob("experiment/*.yaml"))
EXPERIMENT = """\
# @package _global_
# Größe
defaults:
  - /net@teacher.net: lenet5
  - override /model: none
train:
  epochs: 7
tune:
  epochs: 3
teacher:
  train: {epochs: 2}
"""


@pytest.fixture(autouse=True)
def _elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def config(*words):
    return yaml.safe_load(succeed(*words, "--cfg", "job"))


def save_experiment(folder, content, name="mine.yaml"):
    (folder / "experiment").mkdir()
    (folder / "experiment" / name).write_bytes(content)
    return ["--config-dir", folder, "experiment=mine"]


def test_help_imports_nothing_heavy():
    script = """
import sys
from bcdl.cli import KEYS, main
assert not any(map(main, [[], ["--help"], ["--version"], *([c, "--help"] for c in KEYS)]))
assert not {"torch", "numpy", "hydra", "pydantic"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True, capture_output=True)


def test_no_augmentation_overrules_an_experiments():
    assert "augment: {}" in succeed("run", "experiment=mnist_firmware", "augment=none", "-c", "job")


def test_version_is_bcdls_own():
    assert succeed("train", "--version") == f"bcdl {__version__}\n"


@pytest.mark.parametrize("command", KEYS)
def test_the_longest_example_in_help_composes(command):
    text = succeed(command, "--help")
    examples = [shlex.split(line)[1:] for line in text.splitlines() if line.startswith("  bcdl ")]
    assert examples
    assert config(*max((words for words in examples if "-m" not in words), key=len))


def test_defaults_are_those_of_the_dataclasses():
    values = config("run")
    assert values["train"] == values["teacher"]["train"] == asdict(Recipe())
    assert asdict(Settings()).items() <= values.items()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("trian", "Did you mean train?"),
        ("train modle=a", "Did you mean model?"),
        ("train +modle=a", "Did you mean model?"),
        ("train ++train.epoch=1", "Did you mean train.epochs?"),
        ("train lr=1", "Did you mean train.lr?"),
        ("train model=sparse", "Did you mean sparse_vd?"),
        ("train model=null", "model=none"),
        ("train train.epochs=1.5", "train.epochs must be a whole number"),
        ("train train.epochs=true", "train.epochs must be a whole number"),
        ("train seed=null", "seed must be a whole number, not null"),
        ("train train=3", "train.KEY=VALUE"),
        ("train net.hidden=[3,wide] data.limit=9", "Each item of net.hidden must be a whole"),
        ("train train.lr=-1", "train.lr must be above 0"),
        ("run teacher.train.lr=0", "teacher.train.lr must be above 0"),
        ("run teacher.train.epochs=123", "needs a net"),
        ("train tune.epochs=1", "key of bcdl compress"),
        ("train seed=1,2", "Add -m"),
        ("train seed=[", "Cannot read seed=["),
        ("train seed=${nothing}", "nothing"),
        ("train --epochs 3", "KEY=VALUE"),
        ("train hydra.run.dir=x", "out=DIR"),
        ("train -m seed=0,1 +train.epoc=1", "Did you mean train.epochs?"),
        ("train model.pp=1 model=inverted_dropout data.limit=9", "Did you mean model.p?"),
        ("train model.p=half model=inverted_dropout data.limit=9", "model.p must be a number"),
        ("train net.hidden=3 data.limit=9 out=deep/down", "net.hidden must be a list"),
        ("train data.limt=9", "Did you mean data.limit?"),
        ("train data.path=own.npz", "data=npz"),
        ("train data=npz data.path=absent.npz", "absent.npz"),
        ("train net.hidden=[1e13,1] data.limit=9", "the net's sizes (net.hidden"),
        ("train device=cuda:99", "device=cpu"),
        ("train resume=absent", "holds no job"),
        ("compress", "bcdl train"),
        ("compress run=absent", "run=absent is no folder"),
        ("eval file=absent.bcdl", "no .bcdl file"),
        ("eval file=a run=b", "not both"),
        ("predict input=a.png", "file=model.bcdl"),
        ("predict -m file=a,b", "Leave out -m"),
        ("export format=tflite", "onnx, c, torch"),
    ],
)
def test_a_mistake_gets_a_remedy_and_leaves_nothing(line, message, tmp_path):
    assert message in refuse(*line.split())
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "names",
    [
        ("a=b,c", "~x #1", "[a](b){c}", 'it\'s "so"', "données/数"),
        ("2026_01_02", "1e3", "null", "${a}", "a\\${b}\\"),
    ],
)
def test_a_path_is_what_was_typed(names, tmp_path):
    keys = ("data.path", "net.source", "out", "init", "teacher.run")
    values = flatten(config("run", *map("{}={}".format, keys, names)))
    assert [values[key] for key in keys] == [str(tmp_path / name) for name in names]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_an_experiment_saved_on_windows(encoding, tmp_path):
    words = save_experiment(tmp_path, EXPERIMENT.replace("\n", "\r\n").encode(encoding))
    values = config("run", *words, "tune.epochs=4")
    assert values["model"]["_target_"].endswith("NoneLayer")
    assert values["teacher"]["net"]["_target_"].endswith("LeNet5")
    epochs = [
        part["epochs"] for part in (values["train"], values["tune"], values["teacher"]["train"])
    ]
    assert epochs == [7, 4, 2]


@pytest.mark.parametrize(
    "opening", ["---\n", "--- ", "# By me\n\n# @author A. N. Other\n", "%YAML 1.1\n--- # mine\n\n"]
)
def test_what_may_stand_before_an_experiments_header(opening, tmp_path):
    words = save_experiment(tmp_path, (opening + EXPERIMENT).encode())
    assert config("train", *words)["train"]["epochs"] == 7


@pytest.mark.parametrize("name", ["mine.yaml", "mine.yml"])
def test_an_experiment_spelled_as_a_command_line(name, tmp_path):
    typed = ["net=lenet5", "model=none", "train.lr=1e-2", "train.epochs=7", "tune.epochs=${seed}"]
    text = "\n".join(word.replace("=", ": ") for word in typed) + "\ntrain: {batch_size: 9}"
    words = save_experiment(tmp_path, text.encode(), name)
    assert config("run", *words) == config("run", *typed, "train.batch_size=9")


def test_a_users_own_group(tmp_path):
    (tmp_path / "train").mkdir()
    (tmp_path / "train/quick.yaml").write_text("epochs: 2")
    assert config("train", "--config-dir", ".", "+train=quick")["train"]["epochs"] == 2


def test_an_experiment_outside_its_folder_is_told_its_place(tmp_path):
    (tmp_path / "mine.yaml").write_text("seed: 1")
    assert "DIR/experiment/mine.yaml" in refuse("run", "--config-dir", ".", "experiment=mine")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"teacher:\n  train.epochs: 1", "teacher.train.epochs must be nested"),
        (b"train.epoch: 1", "Did you mean train.epochs?"),
        (b"net: lenet6", "Did you mean lenet5?"),
        (b"- epochs", "holds no keys"),
        (b"", "holds no keys"),
        (b"# @package _global_\ntrian: {epochs: 1}", "Did you mean train?"),
        (b"# @package _global_\ntrain: [", "mine.yaml is not valid YAML"),
        (b"# @package _global_\ntrain: [1]", "Error: "),
        (EXPERIMENT.encode("cp1252"), "Save it as UTF-8"),
    ],
)
def test_a_mistake_in_an_experiment(content, message, tmp_path):
    assert message in refuse("train", *save_experiment(tmp_path, content))


@pytest.mark.parametrize("name", [EXPERIMENTS[0], *map(slow, EXPERIMENTS[1:])])
def test_every_experiment_serves_each_command(name):
    both = config("run", f"experiment={name}")
    for command in ("train", "compress"):
        values = config(command, f"experiment={name}")
        assert all(both[key] == values[key] for key in values.keys() & both.keys())
