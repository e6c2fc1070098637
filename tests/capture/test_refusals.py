"""What cannot have a graph is refused, with its cause, its module and the remedy."""

import pytest
import torch
import torch.nn.functional as F
from modules import Apply
from torch import nn

from bcdl.capture.aten import RULES
from bcdl.capture.lower import NoGraph, lower
from bcdl.errors import BcdlError
from bcdl.graph import limits, ops


def around(culprit):
    return nn.Sequential(nn.Conv2d(3, 4, 1), nn.Sequential(culprit), nn.Tanh())


def assert_refused(net, message, example=None):
    with pytest.raises(NoGraph, match=f"{message}.*weights_only=True.*weights_only=true"):
        lower(net, torch.zeros(1, 3, 5, 5) if example is None else example)


@pytest.mark.parametrize(
    ("culprit", "message"),
    [
        (nn.ConvTranspose2d(4, 4, 2), r"compress conv.* in module '1\.0' \(ConvTranspose2d\): "),
        (nn.BatchNorm2d(4, track_running_stats=False), "running statistics"),
        (
            Apply(lambda x: F.batch_norm(x, torch.zeros(4), torch.ones(4), training=True)),
            "batch_norm.*each batch's statistics",
        ),
        (nn.MaxPool2d(2, dilation=2), "dilated"),
        (nn.Softplus(threshold=1), "softplus"),
        (nn.Upsample(scale_factor=2, mode="bicubic"), r"bicubic.* in module '1\.0' \(Upsample\)"),
        (Apply(lambda x: x.clamp(min=torch.arange(5.0))), r"clamp in module '1\.0' \(Apply\)"),
        (Apply(lambda x: x.view(-1, 25)), "between examples"),
        (Apply(lambda x: x - x.mean(0, keepdim=True)), "mean.*between examples"),
        (Apply(lambda x: x.softmax(0)), "between examples"),
        (Apply(lambda x: x.max(1).indices), "max"),
        (Apply(lambda x: F.dropout(x)), "training=self.training"),
        (Apply(lambda x: x if x.sum() > 0 else -x), r"'1\.0'.*branches on its data"),
        (Apply(lambda x: torch.from_numpy(x.numpy())), r"export cannot capture module '1\.0'"),
        (Apply(lambda x: x / len(x)), r"differs from the model.* module '1\.0' \(Apply\)"),
        (Apply(lambda x: x + torch.randn(4, 1, 1)), r"differs from the model.* module '1\.0'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_cause_is_named(culprit, message):
    assert_refused(around(culprit), message)


def test_a_wrong_rule_is_caught_even_on_an_example_of_zeros(monkeypatch):
    monkeypatch.setitem(RULES, "gelu", lambda call: call.x.through(ops.Activation("silu")))
    net = nn.Sequential(nn.Conv2d(3, 4, 1, bias=False), nn.GELU(), nn.Conv2d(4, 2, 1))
    assert_refused(net, r"differs from the model.* module '1' \(GELU\)")


@pytest.mark.parametrize(
    ("net", "example", "message"),
    [
        (nn.Embedding(9, 4), torch.ones(1, 5, dtype=torch.long), "token ids"),
        (nn.TransformerEncoderLayer(4, 2, 4), torch.ones(1, 5, 4), "attention.*'self_attn'"),
        (nn.Sequential(nn.GRU(4, 2)), torch.ones(1, 5, 4), r"gru in module '0' \(GRU\)"),
    ],
    ids=["embedding", "attention", "recurrent"],
)
def test_a_sequence_model_is_refused_before_the_slow_export(net, example, message, monkeypatch):
    monkeypatch.delattr(torch.export, "export")
    assert_refused(net, message, example)


def test_a_model_without_layers_or_past_a_limit(monkeypatch):
    assert_refused(nn.ReLU(), "no Linear")
    monkeypatch.setattr(limits, "MAX_WEIGHTS", 11)
    assert_refused(around(nn.ReLU()), "weights: 12 is past")


def test_a_model_that_cannot_run_gets_no_such_remedy():
    with pytest.raises(BcdlError, match=r"cannot run on examples of shape \(3, 5, 5\)") as caught:
        lower(around(nn.Conv2d(9, 2, 1)), torch.zeros(1, 3, 5, 5))
    assert not isinstance(caught.value, NoGraph)
