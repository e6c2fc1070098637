"""Reading and stopping the jobs of these tests."""

import signal
from pathlib import Path

from bcdl.runs.commands import train

TUNE = "tune.epochs=2"


def content(folder, name="model.bcdl"):
    return Path(folder, name).read_bytes()


def stop_after_one_epoch(patch, number):
    def fit(*args, original=train.fit, **keys):
        yield next(original(*args, **keys))
        signal.raise_signal(number)

    patch.setattr(train, "fit", fit)
