"""The teacher that tuning distils from: a trained run, or a net trained in the job's folder."""

from dataclasses import replace
from pathlib import Path

from torch import nn

from bcdl.data.dataset import Dataset
from bcdl.methods.convert import freeze
from bcdl.methods.none import NoneLayer
from bcdl.runs.commands.build import build_model, trained_model
from bcdl.runs.commands.train import fit_into
from bcdl.runs.config.configs import as_yaml
from bcdl.runs.config.schema import Config
from bcdl.runs.store.folders import SPLITS
from bcdl.runs.store.job import Job
from bcdl.runs.store.records import TrainRecord
from bcdl.runs.store.sources import trained_run
from bcdl.runs.terminal import percent, shown
from bcdl.storage import write_atomically


def check(config: Config, dataset: Dataset) -> None:
    """Finds a mistake in the teacher's keys before any time is spent."""
    if config.teacher.run:
        trained_model(trained_run(config.teacher.run, "teacher.run"), dataset)
    elif config.teacher.net or config.teacher.model:
        build_model(_own_config(config), dataset, "teacher.")


def model(job: Job, dataset: Dataset) -> nn.Module | None:
    """The teacher, if there is one and a use for it."""
    teacher, tune = job.config.teacher, job.config.tune
    if not (teacher.run or teacher.net or teacher.model):
        return None
    if not (tune.epochs and tune.distill):
        cause = "tune.distill, its share of the loss," if tune.epochs else "tune.epochs"
        print(f"Note: the teacher is not used. Give {cause} a value above 0.")
        return None
    folder = Path(teacher.run) if teacher.run else _train(job, dataset)
    error = TrainRecord.read(folder / "train.json").val_error
    print(f"Teacher: {shown(folder)}, at {percent(error)} validation error")
    return freeze(trained_model(folder, dataset), prune=False)


def _own_config(config: Config) -> Config:
    teacher = config.teacher
    method = teacher.model or {"_target_": f"{NoneLayer.__module__}.{NoneLayer.__name__}"}
    net = teacher.net or config.net
    own = replace(config, net=net, model=method, train=teacher.train, seed=teacher.seed)
    return replace(own, init=None, optimizer={}, schedule={}, tensorboard=False, mlflow=False)


def _train(job: Job, dataset: Dataset) -> Path:
    folder, config = job.folder / "teacher", _own_config(job.config)
    folder.mkdir(exist_ok=True)
    keys = ("model", "net", "data", "pixels", "augment", "task", "train", "seed", "version")
    write_atomically(folder / "config.yaml", as_yaml(config, keys))
    if job.file(SPLITS).exists():
        write_atomically(folder / SPLITS, job.file(SPLITS).read_bytes())
    print(f"\nTraining the teacher in {shown(folder)}")
    fit_into(folder, build_model(config, dataset, "teacher."), config, dataset)
    return folder
