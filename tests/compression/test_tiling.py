"""Squares of pixels that share a weight: in the file, and as tuning chooses them."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from command_line import read, save_data, succeed, tiny
from piped import KNOWS_LOSS, job_of, run
from programs import Builder
from torch import nn

import bcdl
from bcdl.codec.file import decode, encode
from bcdl.codec.grids import Grid
from bcdl.compression import pipeline
from bcdl.compression.data import Data
from bcdl.compression.settings import Settings
from bcdl.data.examples import Examples
from bcdl.graph import ops
from bcdl.graph.program import Signature

TUNE = bcdl.Tuning(epochs=4, batch_size=64, lr=0.2)


def reading(maps, mask=None):
    """A program whose one layer has these (rows, channels, height, width) as its weights."""
    b = Builder(Signature(maps.shape[1:]))
    values, x = maps.reshape(len(maps), -1).astype(np.int32), b.flatten(0)
    if mask is not None:
        values, x = values[:, mask.ravel()], b.add(ops.Take(mask.ravel()), x)
    b.add(ops.Dense(replace(b.weights((len(maps), 1)), values=values)), x)
    return b.program()


def enlarged(maps, side):
    return maps.repeat(side, -1).repeat(side, -2)


def only_values(program):
    (layer,) = program.layers.values()
    return layer.weights.values


@pytest.mark.parametrize("side", [2, 3, 4])
@pytest.mark.parametrize("rows", [6, 500])  # under the context model, and in bulk
def test_a_tile_costs_what_one_weight_does(side, rows):
    small = np.random.default_rng(side).integers(-9, 10, (rows, 2, 8, 9))
    large = reading(enlarged(small, side))
    content = encode(large).content
    np.testing.assert_array_equal(only_values(decode(content).model), only_values(large))
    assert len(content) <= len(encode(reading(small)).content) + 3


@pytest.mark.parametrize("by_tiles", [True, False])
def test_tiles_that_an_edge_or_a_mask_cuts_are_decoded_exactly(by_tiles):
    rng = np.random.default_rng(0)
    maps = enlarged(rng.integers(-9, 10, (5, 1, 4, 5)), 3)[..., :10, :13]
    mask = enlarged(rng.random((4, 5)), 3)[:10, :13] if by_tiles else rng.random((10, 13))
    program = reading(maps, mask < 0.7)
    decoded = decode(encode(program).content).model
    np.testing.assert_array_equal(decoded.nodes[1].op.mask, (mask < 0.7).ravel())
    np.testing.assert_array_equal(only_values(decoded), only_values(program))


def test_one_odd_weight_is_not_lost_to_its_tile():
    maps = enlarged(np.random.default_rng(0).integers(-9, 10, (5, 1, 4, 4)), 2)
    maps[4, 0, 7, 7] += 1
    decoded = decode(encode(reading(maps)).content).model
    np.testing.assert_array_equal(only_values(decoded), maps.reshape(5, -1))


def trained(detail):
    """A classifier of noise, by patterns whose finest features are `detail` pixels a side."""
    torch.manual_seed(0)
    patterns = torch.randn(4, 1, 12 // detail, 12 // detail)
    x = torch.randn(6000, 1, 12, 12)
    y = (x.flatten(1) @ F.interpolate(patterns, size=12).flatten(1).T).argmax(1)
    net = nn.Sequential(nn.Flatten(), nn.Linear(144, 4))
    optimizer = torch.optim.Adam(net.parameters(), 0.03)
    for _ in range(100):
        optimizer.zero_grad()
        F.cross_entropy(net(x[:3500]), y[:3500]).backward()
        optimizer.step()
    return net, Data(Examples.whole(x[:3500], y[:3500]), Examples.whole(x[3500:], y[3500:]))


def tuned_file(net, data, checkpoint=None, tune=TUNE, **settings):
    example = data.train.batch(slice(0, 2))[0]
    outcome = run(net, example, data, KNOWS_LOSS, checkpoint=checkpoint, tune=tune, **settings)
    return outcome.files["tuned"].file


def side_of(file):
    ((index, layer),) = file.program.layers.items()
    return Grid.of_layer(file.program, index).tiles_of(layer.weights.values).side


@pytest.mark.parametrize("settings", [{}, {"max_bytes": 200}])
@pytest.mark.parametrize("detail", [1, 2])
def test_trials_find_the_detail_that_the_task_has(detail, settings):
    assert side_of(tuned_file(*trained(detail), **settings)) == detail


def test_a_loose_budget_is_no_reason_for_tiles():
    net, data = trained(1)
    few = replace(data, train=data.train.at_most(800))
    assert side_of(tuned_file(net, few, max_bytes=50_000, step=1)) == 1


def test_a_given_side_is_used_and_firmware_gets_none_unasked():
    net, data = trained(2)
    assert side_of(tuned_file(net, data, tune=replace(TUNE, tile=3))) == 3
    assert side_of(tuned_file(net, data, tune=replace(TUNE, tile=1))) == 1
    assert side_of(tuned_file(net, data, max_macs=400)) == 1


def test_a_tiled_run_resumes_to_the_same_bytes(tmp_path, monkeypatch):
    (net, data), save, path = trained(2), bcdl.training.checkpoint.save, tmp_path / "tuning.pt"

    def save_and_stop(path, state):
        save(path, state)
        if any(run["round"] == 2 for run in state["runs"].values()):
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(bcdl.training.checkpoint, "save", save_and_stop)
        with pytest.raises(KeyboardInterrupt):
            tuned_file(net, data, path, max_bytes=200)
    resumed, whole = (tuned_file(net, data, each, max_bytes=200) for each in (path, None))
    assert side_of(resumed) == 2
    assert resumed.content == whole.content


def test_the_job_and_inspect_name_a_layer_with_tiles(tmp_path):
    small = np.load(save_data(tmp_path / "small.npz", side=4))
    large = {key: enlarged(held, 2) if held.ndim > 1 else held for key, held in small.items()}
    np.savez(tmp_path / "large.npz", **large)
    keys = [*tiny(tmp_path / "large.npz"), f"out={tmp_path / 'run'}"]
    printed = succeed("run", *keys, "tune.tile=2", "tune.batch_size=8", "max_bytes=100")
    assert printed.count("has one weight for 2 x 2 inputs") == 1
    assert [layer["tile"] for layer in read(tmp_path / "run/compress.json")["layers"]] == [2, 1, 1]
    assert succeed("inspect", f"file={tmp_path / 'run/tuned.bcdl'}").count("2 x 2 tiles") == 1


def test_a_tuned_file_far_behind_the_calibrated_one_is_remarked_on():
    net, data = trained(1)
    example = data.train.batch(slice(0, 2))[0]
    job = job_of(net, example, data, KNOWS_LOSS, tune=replace(TUNE, tile=4))
    assert pipeline.run(job).chosen == "calibrated"
    assert any("The calibrated file is kept" in note for note in job.notes)


def test_a_side_that_cannot_apply_is_refused():
    with pytest.raises(bcdl.BcdlError, match="from 1 to 4"):
        bcdl.Tuning(tile=5)
    with pytest.raises(bcdl.BcdlError, match="This model has none"):
        bcdl.compress(nn.Linear(64, 2), torch.zeros(1, 64), tune=bcdl.Tuning(tile=2))
    with pytest.raises(bcdl.BcdlError, match="true or false"):
        bcdl.Tuning(normalise="false")
    with pytest.raises(bcdl.BcdlError, match="a side, such as 2"):
        bcdl.Tuning(tile=True)
    with pytest.raises(bcdl.BcdlError, match="needs the model's graph"):
        Settings(weights_only=True, tune=bcdl.Tuning(tile=2))
