"""A trained model with its posterior, and pruning by the posterior's scores."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import nn

from bcdl.capture.calls import as_array
from bcdl.compression.subject import Key, Subject
from bcdl.errors import require
from bcdl.graph.weights import Array, FloatWeights, along_channels
from bcdl.methods.convert import noisy_layers, unwrap

# Log alpha starts at -9. A score below this says that training never moved it.
_LOWEST_THRESHOLD = -6.5
_UNEVEN = 8  # outputs whose weights differ by more than this factor are in units of their own


@dataclass(frozen=True)
class Trained:
    """`variances` and `scores` go by layer name, in the original numbering."""

    dense: Subject
    variances: dict[str, Array]
    scores: dict[str, Array]
    bias_scores: dict[str, Array]
    usual_threshold: float | None  # the method's own; None if it scores nothing

    @classmethod
    @torch.no_grad()
    def of(cls, model: nn.Module, dense: Subject) -> "Trained":
        """`dense` holds the posterior means of `model`."""
        noisy, evened = noisy_layers(unwrap(model)), {}
        variances, scores, bias_scores, threshold = {}, {}, {}, None
        heads = set() if dense.task and dense.task.has_classes else dense.heads
        for key, weights in dense.weights.items():
            name, shape = dense.origin(key).name, weights.values.shape
            finite = all(np.isfinite(x).all() for x in (weights.values, weights.step, weights.bias))
            require(finite, f"Layer {name} holds numbers that are not finite. Train it again.")
            units = along_channels(
                _units(weights.values) if key in heads else np.ones(1, np.float32), len(shape)
            )
            if len(units) > 1:
                step = weights.step * units.ravel()
                evened[key] = FloatWeights(weights.values / units, step, weights.bias)
            if name not in noisy:
                continue
            posterior = noisy[name].posterior()
            if posterior.variance is not None:
                variance = as_array(posterior.variance.expand_as(posterior.mean)).reshape(shape)
                variances[name] = variance / units**2
            if posterior.score is not None:
                scores[name] = as_array(posterior.score.expand_as(posterior.mean)).reshape(shape)
                threshold = noisy[name].threshold
            if posterior.bias_score is not None:
                bias_scores[name] = as_array(posterior.bias_score)
        return cls(dense.with_weights(evened), variances, scores, bias_scores, threshold)

    def thresholds(self) -> Array:
        """Every threshold worth trying, from pruning nothing to pruning most."""
        scores = np.unique(
            np.concatenate([[np.inf], *(np.unique(s) for s in self.scores.values())])
        )
        return scores[scores > _LOWEST_THRESHOLD][::-1]

    def pruned(self, threshold: float) -> Subject:
        """The same shapes, with zeros where the score reaches the threshold."""
        weights = {}
        for key, old in self.dense.weights.items():
            if (name := self.dense.origin(key).name) in self.scores:
                values = np.where(self.scores[name] < threshold, old.values, 0)
                scored = name in self.bias_scores and len(old.bias)
                kept = self.bias_scores[name] < threshold if scored else True
                weights[key] = replace(old, values=values, bias=np.where(kept, old.bias, 0))
        return self.dense.with_weights(weights)

    def surviving_variances(self, subject: Subject, key: Key) -> Array | None:
        """The variances of a shrunk layer's nonzero weights."""
        (name, rows, columns), values = subject.origin(key), subject.weights[key].values
        if name not in self.variances or not values.any():
            return None
        return self.variances[name][rows][:, columns][values != 0]


def _units(values: Array) -> Array:
    """Each row's size, if one step for all would round the smallest away."""
    sizes = np.sqrt(np.square(values.reshape(len(values), -1)).mean(1))
    if sizes.max() <= _UNEVEN * sizes.min(where=sizes > 0, initial=np.inf):
        return np.ones(1, np.float32)
    return np.where(sizes > 0, sizes / sizes.max(), 1)
