import numpy as np
import pytest
import torch
from torch import nn

from bcdl.data import npz
from bcdl.graph.steps import snap
from bcdl.nets.standardised import standardised

Z = np.random.default_rng(0).normal(size=(400, 20))


@pytest.fixture
def wrap(tmp_path):
    def wrap(x, y=Z[:, 0] > 0, pretrained=False, standardise=True):
        np.savez(tmp_path / "d.npz", x=x, y=y)
        data = npz.load(tmp_path / "d.npz")
        net = standardised(nn.Identity(), data, standardise, pretrained)
        return net, data.train.batch(slice(None))[0]

    return wrap


def test_each_column_gets_a_scale_that_the_file_stores_cheaply(wrap):
    net, x = wrap(np.c_[101_325 + 50 * Z[:, 0], 1e-4 * Z[:, 1], Z[:, 2] > 2, np.full(400, 0.1)])
    z = net(x)
    np.testing.assert_allclose(z[:, :2].mean(0), 0, atol=1 / 15)
    np.testing.assert_allclose(z[:, :2].std(0), 1, rtol=0.07)
    assert torch.equal(z[:, 2], x[:, 2])
    assert z[:, 3].abs().max() < 1 / 15
    np.testing.assert_array_equal(net.scale, snap(net.scale))
    assert not (net.shift * 8 % 1).any()


def test_samples_of_one_signal_share_a_scale(wrap):
    signal = wrap(Z * np.linspace(50, 150, 20))[0]
    features = wrap(Z * np.logspace(0, 3, 20))[0]
    assert (signal.scale.shape, features.scale.shape) == ((1,), (20,))
    signal.load_state_dict(features.state_dict())
    assert torch.equal(signal.scale, features.scale)


def test_channels_are_scaled_apart(wrap):
    net, x = wrap(Z.reshape(400, 2, 10) * [[1], [500]])
    np.testing.assert_allclose(net(x).std((0, 2)), 1, rtol=0.07)


def test_outputs_come_in_the_targets_units(wrap):
    net, _ = wrap(Z, Z[:, :2] * [1000, 0.01] + [5000, 0], standardise=None)
    assert net.scale is None
    low, high = net(torch.tensor([[0.0, 0], [1, 1]]))
    np.testing.assert_allclose(high - low, [1000, 0.01], rtol=0.15)
    assert low[0] == pytest.approx(5000, abs=200)


def test_arrays_and_pretrained_nets_stay_raw_unless_asked(wrap):
    assert isinstance(wrap(Z, standardise=None)[0], nn.Identity)
    assert isinstance(wrap(Z, Z[:, 0], pretrained=True, standardise=None)[0], nn.Identity)
    assert isinstance(wrap(Z, Z[:, 0], standardise=False)[0], nn.Identity)
    assert wrap(Z, pretrained=True)[0].scale is not None
