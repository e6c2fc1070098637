"""A lowered model with its posterior, and pruning by the posterior's scores."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import nn

from bcdl.capture.calls import as_array
from bcdl.capture.lower import lower
from bcdl.errors import require
from bcdl.graph.ops import Layer
from bcdl.graph.program import Program, Signature
from bcdl.graph.weights import Array
from bcdl.methods.convert import freeze, noisy_layers, unwrap

# Log alpha starts at -9. A score below this says that training never moved it.
_LOWEST_THRESHOLD = -6.5


@dataclass(frozen=True)
class Trained:
    """`variances` and `scores` go by layer name, in the original numbering."""

    dense: Program
    parameters: int  # of the plain net
    variances: dict[str, Array]
    scores: dict[str, Array]
    bias_scores: dict[str, Array]
    usual_threshold: float | None  # the method's own; None if it scores nothing

    @classmethod
    @torch.no_grad()
    def of(cls, model: nn.Module, example: torch.Tensor, signature: Signature | None) -> "Trained":
        dense = lower(model, example, signature)
        noisy = noisy_layers(unwrap(model))
        variances, scores, bias_scores, threshold = {}, {}, {}, None
        for layer in dense.layers.values():
            name, weights = name_of(layer), layer.weights
            finite = all(np.isfinite(x).all() for x in (weights.values, weights.step, weights.bias))
            require(finite, f"Layer {name} holds numbers that are not finite. Train it again.")
            if name not in noisy:
                continue
            posterior, shape = noisy[name].posterior(), weights.values.shape
            if posterior.variance is not None:
                variances[name] = as_array(posterior.variance.expand_as(posterior.mean)).reshape(
                    shape
                )
            if posterior.score is not None:
                scores[name] = as_array(posterior.score.expand_as(posterior.mean)).reshape(shape)
                threshold = noisy[name].threshold
            if posterior.bias_score is not None:
                bias_scores[name] = as_array(posterior.bias_score)
        parameters = sum(parameter.numel() for parameter in freeze(model, prune=False).parameters())
        return cls(dense, parameters, variances, scores, bias_scores, threshold)

    def thresholds(self) -> Array:
        """Every threshold worth trying, from pruning nothing to pruning most."""
        scores = np.unique(
            np.concatenate([[np.inf], *(np.unique(s) for s in self.scores.values())])
        )
        return scores[scores > _LOWEST_THRESHOLD][::-1]

    def pruned(self, threshold: float) -> Program:
        """The same shapes, with zeros where the score reaches the threshold."""
        weights = {}
        for index, layer in self.dense.layers.items():
            name, old = name_of(layer), layer.weights
            if name in self.scores:
                values = np.where(self.scores[name] < threshold, old.values, 0)
                kept = self.bias_scores[name] < threshold if name in self.bias_scores else True
                weights[index] = replace(old, values=values, bias=np.where(kept, old.bias, 0))
        return self.dense.with_weights(weights)

    def surviving_variances(self, layer: Layer) -> Array | None:
        """The variances of a shrunk layer's nonzero weights."""
        assert layer.origin
        name, rows, columns = layer.origin
        if name not in self.variances or not layer.weights.values.any():
            return None
        return self.variances[name][rows][:, columns][layer.weights.values != 0]


def name_of(layer: Layer) -> str:
    assert layer.origin, "only a program read from a file has layers without an origin"
    return layer.origin.name
