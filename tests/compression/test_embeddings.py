"""`task="embedding"`, and choosing one of a model's outputs."""

import numpy as np
import pytest
import torch
from torch import nn

import bcdl
from bcdl.tasks.check import compare


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.body, self.head = nn.Linear(12, 16), nn.Linear(16, 3)

    def forward(self, x, gain=None):
        vectors = self.body(x)
        return {"scores": self.head(vectors), "vectors": vectors}


X = torch.randn(128, 12, generator=torch.Generator().manual_seed(0))


def test_cosine_and_neighbours_are_those_of_the_definition():
    random = np.random.default_rng(0)
    theirs = random.normal(size=(60, 8))
    ours = 7 * (theirs + 0.3 * random.normal(size=theirs.shape))
    check = compare(bcdl.Task("embedding"), [theirs], [ours], what="file")

    def cosine(a, b):
        return a @ b / np.linalg.norm(a) / np.linalg.norm(b)

    def nearest(rows, i):
        return set(sorted(set(range(60)) - {i}, key=lambda j: -cosine(rows[i], rows[j]))[:10])

    assert 1 - check.file_error / 100 == pytest.approx(np.mean([*map(cosine, theirs, ours)]))
    kept = [len(nearest(theirs, i) & nearest(ours, i)) for i in range(60)]
    assert check.neighbours == pytest.approx(10 * np.mean(kept))


@pytest.mark.parametrize("output", ["vectors", 1, lambda outputs: outputs["vectors"]])
def test_the_chosen_output_is_all_that_a_graph_gives(output):
    model = Encoder()
    small = bcdl.compress(model, X, calibration=X, task="embedding", output=output, bits=6)
    cosines = torch.cosine_similarity(torch.tensor(small.predict(X)), model(X)["vectors"])
    assert cosines.min() > 0.99
    loaded = bcdl.CompressedModel(small.content)
    assert loaded.task.kind == "embedding"
    assert loaded.check.neighbours == pytest.approx(small.check.neighbours, abs=0.1)
    assert loaded.check.file_error == pytest.approx(100 * (1 - cosines.mean().item()), rel=0.5)


def test_a_function_gets_the_inputs_that_it_names():
    batch, seen = {"x": X, "gain": X[:, :1]}, []

    def output(outputs, gain):
        seen.append(len(gain))
        return outputs["vectors"] * gain

    small = bcdl.compress(Encoder(), batch, calibration=batch, weights_only=True, output=output)
    assert seen
    assert small.load_into(Encoder())(X).keys() == {"scores", "vectors"}


def test_embeddings_that_turn_are_worse():
    with pytest.raises(bcdl.WorseError, match="mean cosine"):
        bcdl.compress(Encoder(), X, calibration=X, task="embedding", output="vectors", bits=2)


def test_mistakes_are_named():
    with pytest.raises(bcdl.BcdlError, match="Did you mean vectors"):
        bcdl.compress(Encoder(), X, output="vector")
    with pytest.raises(bcdl.BcdlError, match="gives one tensor"):
        bcdl.compress(nn.Linear(12, 3), X, output=0)
    with pytest.raises(bcdl.BcdlError, match="no use for targets"):
        bcdl.compress(nn.Linear(12, 3), X, data=(X, X[:, :3]), task="embedding")
