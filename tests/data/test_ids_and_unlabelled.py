import numpy as np
import pytest
import torch
from command_line import refuse, succeed

from bcdl.data import npz

IDS = np.random.default_rng(0).integers(200, size=(60, 64))
NETS = """from torch import nn
def text():
    return nn.Sequential(nn.Embedding(200, 2), nn.Flatten(), nn.Linear(128, 2))
def counts():
    return nn.Linear(64, 2)
"""


def train(tmp_path, net, **arrays):
    (tmp_path / "nets.py").write_text(NETS)
    np.savez(tmp_path / "a.npz", **arrays)
    data = ["data=npz", f"data.path={tmp_path / 'a.npz'}", f"out={tmp_path / 'run'}"]
    net = ["net=custom", f"net.source={tmp_path / 'nets.py'}:{net}", "model=none"]
    return ["train", *data, *net, "train.epochs=1"]


@pytest.mark.parametrize(
    ("net", "x"),
    [
        ("text", IDS),
        ("text", IDS.astype(np.uint8)),
        ("text", IDS.reshape(60, 8, 8)),
        ("counts", IDS),
    ],
    ids=["ids", "bytes", "grid", "features"],
)
def test_whole_numbers_reach_a_net_in_the_type_that_it_takes(tmp_path, net, x):
    assert "test error" in succeed(*train(tmp_path, net, x_train=x, y_train=IDS[:, 0] % 2))
    assert "test error" in succeed("eval", f"run={tmp_path / 'run'}")


def test_fractions_are_no_ids(tmp_path):
    assert "token ids" in refuse(*train(tmp_path, "text", x_train=IDS / 2, y_train=IDS[:, 0] % 2))


def test_inputs_alone_give_splits_without_targets(tmp_path):
    assert "has no y_train" in refuse(*train(tmp_path, "counts", x_train=IDS))
    data = npz.load(tmp_path / "a.npz").to(torch.device("cpu"))
    assert (data.labelled, data.outputs, data.train.labels) == (False, 0, None)
    assert sorted(torch.cat([data.train.rows, data.val.rows, data.test.rows])) == [*range(60)]
    x, y = data.val.batch(slice(None))
    assert (x.tolist(), y) == (IDS[data.val.rows].tolist(), None)
    assert npz.load(tmp_path / "a.npz", outputs=3).outputs == 3
