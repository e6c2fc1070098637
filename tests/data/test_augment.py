"""What each augmentation does, and who gets to see it."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import yaml
from command_line import call, refuse, save_data, succeed, tiny
from torch import nn

import bcdl
from bcdl.compression import pipeline
from bcdl.compression.data import Data
from bcdl.compression.job import Job
from bcdl.compression.network.base import Runner
from bcdl.compression.settings import Settings
from bcdl.data.augment import BY_NAME, Affine, Audio, CropFlip
from bcdl.data.examples import Examples
from bcdl.graph.program import Column, Signature
from bcdl.runs.config.schema import CONF
from bcdl.training import checkpoint

STILL = {"degrees": 0, "scale": 0, "shear": 0, "shift": 0}
QUIET = {"shift": 0, "speed": 0, "decibels": 0, "noise": 0}


@pytest.mark.parametrize("name", BY_NAME)
def test_python_and_the_command_line_share_their_defaults(name):
    options = yaml.safe_load((CONF / f"augment/{name}.yaml").read_text())
    assert options.pop("_target_").endswith(BY_NAME[name].__name__)
    assert options == vars(BY_NAME[name]())


@pytest.mark.parametrize("augment", [Affine(), CropFlip(), Audio()], ids=BY_NAME)
def test_no_value_is_ever_asked_of_the_device(augment):
    x = torch.empty((4, 2, 300) if augment.name == "audio" else (4, 3, 9, 12), device="meta")
    assert augment(x).shape == x.shape


@pytest.mark.parametrize(
    "augment", [Affine(**STILL), CropFlip(0, flip=False), Audio(**QUIET)], ids=BY_NAME
)
def test_options_of_zero_change_nothing(augment, device):
    x = torch.randn(3, 2, 9, 12, device=device)
    torch.testing.assert_close(augment(x), x)


def test_affine_turns_an_oblong_image_without_stretching_it():
    places = torch.stack(
        torch.meshgrid(torch.arange(-10, 11.0), torch.arange(-20, 21.0), indexing="ij")
    )
    down, right = Affine(**STILL | {"degrees": 30})(places.expand(200, -1, -1, -1))[..., 10, 28].T
    torch.testing.assert_close(down.hypot(right), torch.full((200,), 8.0))
    turned = down.atan2(right).rad2deg()
    assert -30 < turned.min() < -27
    assert 27 < turned.max() < 30


def test_crop_flip_gives_every_crop_of_the_padded_image_and_its_mirror():
    x = np.arange(40, dtype=np.float32).reshape(2, 4, 5)
    padded = np.pad(x, ((0, 0), (1, 1), (1, 1)), "edge")
    crops = [padded[:, i : i + 4, j : j + 5] for i in range(3) for j in range(3)]
    wanted = {crop[..., ::way].tobytes() for crop in crops for way in (1, -1)}
    made = CropFlip(1)(torch.from_numpy(x).expand(300, -1, -1, -1))
    assert {image.numpy().tobytes() for image in made} == wanted


@pytest.mark.parametrize(
    ("option", "measure", "low", "high"),
    [
        ({"shift": 0.1}, lambda y: y[:, 500] - 500, -100, 100),
        ({"speed": 0.2}, lambda y: y[:, 500] / 500, 0.8, 1.2),
        ({"decibels": 20}, lambda y: (y[:, 500] / 500).log10(), -1, 1),
        ({"noise": 0.1}, lambda y: (y - torch.arange(1000)).std(1) * 3**0.5 / 1000, 0, 0.1),
    ],
)
def test_each_option_of_audio_spans_its_range(option, measure, low, high):
    found = measure(Audio(**QUIET | option)(torch.arange(1000.0).expand(300, -1)))
    assert [found.min(), found.max()] == pytest.approx([low, high], abs=(high - low) / 20)


@pytest.mark.parametrize(
    ("augment", "signature", "message"),
    [
        (CropFlip(), Signature((13,)), "moves the pixels of images"),
        (Affine(), Signature((8000,)), "for sound, audio"),
        (CropFlip(), Signature((4, 4), "grey"), "out of sight"),
        (Audio(), Signature((300, 300), "grey", pixels=True), "no table or image"),
        (Audio(), Signature((300,), columns=(Column("a"),) * 300), "no table or image"),
    ],
)
def test_a_mismatch_is_named(augment, signature, message):
    with pytest.raises(bcdl.BcdlError, match=message):
        augment.check(signature)


@pytest.mark.parametrize("weights_only", [False, True])
def test_the_teacher_sees_what_the_student_sees_and_validation_neither(weights_only, monkeypatch):
    signature = Signature((5, 4, 3), "channels_last", pixels=True)
    pixels = torch.randint(256, (40, 5, 4, 3), dtype=torch.uint8)
    drawn, taught, learned = [], [], []

    def augment(x):
        drawn.append(CropFlip(1)(x))
        return drawn[-1]

    def outputs(runner, x, plain=Runner.__call__):
        learned.extend([x] * torch.is_grad_enabled())
        return plain(runner, x)

    monkeypatch.setattr(Runner, "__call__", outputs)
    net, teacher = (nn.Sequential(nn.Flatten(), nn.Linear(60, 2)) for _ in range(2))
    teacher.register_forward_pre_hook(lambda _, xs: taught.append(xs[0]))
    examples = replace(Examples.whole(pixels, torch.arange(40) % 2, signature), augment=augment)
    tune = bcdl.Tuning(epochs=1, batch_size=10, distill=0.5, lr=0.1)
    settings = Settings(bits=6, max_bytes=2000, weights_only=weights_only, tune=tune)
    data = Data(*examples.hold_out(10))
    example = examples.batch(slice(2))[0]
    pipeline.run(Job.of(net, example, settings, data, signature=signature, teacher=teacher))

    assert len(drawn) == 3
    torch.testing.assert_close(taught[1:], drawn)  # after a check of its outputs' shape
    stored = [(x.permute(0, 2, 3, 1) + 1) * 127.5 for x in drawn]
    torch.testing.assert_close(learned[-3:], drawn if weights_only else stored)


def test_compress_takes_a_name_or_a_function():
    net = nn.Sequential(nn.Flatten(), nn.Linear(36, 2))
    x, sizes = torch.randn(50, 1, 6, 6), []
    options = {"data": (x, net(x).argmax(1)), "tune": bcdl.Tuning(1, lr=0.1), "max_bytes": 999}
    bcdl.compress(net, x[:1], augment=lambda x: sizes.append(len(x)) or x, **options)
    assert set(sizes) == {40}
    sizes.clear()
    unaugmented = options | {"tune": bcdl.Tuning(1, lr=0.1, augment=False)}
    bcdl.compress(net, x[:1], augment=lambda x: sizes.append(len(x)) or x, **unaugmented)
    assert not sizes
    for name, message in (("audio", "takes clips"), ("afine", "Did you mean affine")):
        with pytest.raises(bcdl.BcdlError, match=message):
            bcdl.compress(net, x[:1], augment=name, **options)
    with pytest.raises(bcdl.BcdlError, match="acts in fine-tuning"):
        bcdl.compress(net, x[:1], augment="affine")


@pytest.mark.slow
def test_a_job_augments_for_its_teacher_too_resumes_exactly_and_hands_it_on(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    keys = [*tiny(save_data(tmp_path / "data.npz")), "augment=crop_flip", "augment.padding=1"]
    tuning = ["tune.epochs=2", "tune.distill=0.5", "max_bytes=400"]
    teacher = ["+model@teacher.model=none", "teacher.train.epochs=1"]
    seen, plain = [], CropFlip.__call__
    monkeypatch.setattr(CropFlip, "__call__", lambda own, x: seen.append(len(x)) or plain(own, x))
    assert "81 train" in succeed("run", *keys, *tuning, *teacher, "out=whole")
    assert sum(seen) == 81 * (3 + 1 + 2)

    saves, save = iter(range(99)), checkpoint.save

    def interrupted(*arguments):
        save(*arguments)
        if next(saves) in (1, 5):
            raise KeyboardInterrupt

    monkeypatch.setattr(checkpoint, "save", interrupted)
    assert call("train", *keys, "out=parts").status == 130
    succeed("train", "resume=parts")
    assert (
        call("compress", "run=parts", *tuning, "teacher.run=whole/teacher", "out=c").status == 130
    )
    succeed("compress", "resume=c")
    assert (tmp_path / "c/tuned.bcdl").read_bytes() == (tmp_path / "whole/tuned.bcdl").read_bytes()

    seen.clear()
    succeed("compress", "run=parts", *tuning, "augment=none", "out=plain")
    assert not seen
    assert "augment.padding=6" in refuse("compress", "run=parts", "augment.padding=6", "out=far")
    assert "augment.padding must be greater than or equal to 0" in refuse(
        "train", *keys, "augment.padding=-1"
    )
