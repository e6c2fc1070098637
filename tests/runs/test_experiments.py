"""Every recipe runs, on a few examples."""

from pathlib import Path

import pytest
import yaml
from command_line import save_tones, succeed

import bcdl
from bcdl.runs.config.schema import CONF


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(path.stem for path in CONF.glob("experiment/*.yaml")))
def test_every_experiment_runs(name):
    small = {"lenet300": "hidden=[8,6]", "mlp": "hidden=[8]", "lenet5": "widths=[2,3,8]"}
    small["vgg"] = small["separable"] = "widths=[4,4,4]"
    values = yaml.safe_load(succeed("run", f"experiment={name}", "--cfg", "job"))
    keys = ["data.limit=32", "train.epochs=1", "tune.epochs=1", "device=cpu"]
    keys += [f"max_{what}=null" for what in ("bytes", "flash", "ram", "macs")]
    keys += ["step=1"]  # which spares calibration and a search
    for prefix, part in (("", values), ("teacher.", values["teacher"])):
        if part["net"]:
            kind = part["net"]["_target_"].rpartition(".")[2].lower()
            keys += [
                f"{prefix}train.epochs=1",
                *([f"{prefix}net.{small[kind]}"] if kind in small else []),
            ]
    sound = "seconds" in values["data"]
    keys += [f"data.path={save_tones(Path('tones'))}"] if sound else []
    if "root" in values["data"]:  # a test downloads nothing
        keys += ["data=mnist"]
    succeed("run", f"experiment={name}", *keys, "out=job")
    assert bcdl.load("job/model.bcdl").input_shape == ((8000,) if sound else (28, 28))
