"""Running `bcdl` in the test's own process, on data small enough to take no time."""

import io
import json
import re
import shlex
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import soundfile

from bcdl.cli import main


class Result(NamedTuple):
    status: int
    out: str
    err: str


def call(*words):
    out, err = io.StringIO(), io.StringIO()
    with redirect_stdout(out), redirect_stderr(err):
        status = main([str(word) for word in words])
    return Result(status, out.getvalue(), err.getvalue())


def succeed(*words):
    result = call(*words)
    assert result.status == 0, result.err
    return result.out


def refuse(*words):
    result = call(*words)
    assert result.status == 1, result.out
    assert "Traceback" not in result.err
    return result.err


def follow(guide, *keys):
    """Runs a guide's code and commands in the working folder. Returns what each command printed."""
    printed = {}
    text = (Path(__file__).parents[1] / "docs" / guide).read_text("utf-8")
    for language, code in re.findall(r"```(\w+)\n(.*?)```", text, re.DOTALL):
        if named := re.match(r"# ([\w/]+\.(?:py|yaml))\n", code):
            Path(named[1]).parent.mkdir(parents=True, exist_ok=True)
            Path(named[1]).write_text(code)
        elif language == "python":
            exec(code, {})
        elif language == "sh":
            for line in code.replace("\\\n", "").splitlines():
                words = shlex.split(line, comments=True)[1:]
                printed[line] = succeed(*words, *(keys if words[0] == "run" else ()))
    return printed


def slow(*values):
    """A case that the default run leaves to its neighbours."""
    return pytest.param(*values, marks=pytest.mark.slow)


def read(path):
    return json.loads(path.read_text())


def save_data(path, seed=0, side=6, classes=3):
    """Noisy images, each with a bright row at its class."""
    y = np.arange(120) % classes
    x = np.random.default_rng(seed).integers(0, 100, (120, side, side), dtype=np.uint8)
    x[np.arange(120), y] += 150
    np.savez(path, x_train=x[:90], y_train=y[:90], x_test=x[90:], y_test=y[90:])
    return path


def save_tones(folder):
    """Two pitches, an eighth of a second long. Five speakers differ in level and rate."""
    for name, pitch in (("low", 400), ("high", 2000)):
        (folder / name).mkdir(parents=True)
        for speaker, take in np.ndindex(5, 4):
            rate = 8000 if speaker else 16_000
            tone = np.sin(2 * np.pi * (pitch + 20 * take) * np.arange(rate // 8) / rate)
            soundfile.write(folder / name / f"{speaker}_{take}.wav", tone / (2 + speaker), rate)
    return folder


def tiny(data):
    keys = "net.hidden=[8,6] net.init_std=null train.epochs=3 train.batch_size=16 train.lr=0.02"
    return ["data=npz", f"data.path={data}", "device=cpu", "train.kl_weight=0.01", *keys.split()]
