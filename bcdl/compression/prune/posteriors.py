"""What training found out about each weight, beside its mean."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import nn

from bcdl.capture.calls import as_array
from bcdl.compression.network.base import Key, Network
from bcdl.graph.weights import Array
from bcdl.methods.convert import noisy_layers, unwrap


@dataclass(frozen=True)
class Posteriors:
    """By layer name, in the original numbering. They are empty for a model without noise."""

    variances: dict[str, Array]
    scores: dict[str, Array]
    bias_scores: dict[str, Array]
    usual_threshold: float | None  # the method's own; None if it scores nothing

    @classmethod
    @torch.no_grad()
    def of(cls, model: nn.Module, dense: Network, scales: Mapping[str, Array]) -> "Posteriors":
        """`dense` holds the means of `model`, some of them divided by `scales`."""
        noisy = noisy_layers(unwrap(model))
        variances, scores, bias_scores, threshold = {}, {}, {}, None
        for key, weights in dense.weights.items():
            name, shape = dense.origin(key).name, weights.shape
            if name not in noisy:
                continue
            posterior = noisy[name].posterior()
            if posterior.variance is not None:
                variance = as_array(posterior.variance.expand_as(posterior.mean)).reshape(shape)
                variances[name] = variance / scales.get(name, 1) ** 2
            if posterior.score is not None:
                scores[name] = as_array(posterior.score.expand_as(posterior.mean)).reshape(shape)
                threshold = noisy[name].threshold
            if posterior.bias_score is not None:
                bias_scores[name] = as_array(posterior.bias_score)
        return cls(variances, scores, bias_scores, threshold)

    def surviving_variances(self, network: Network, key: Key) -> Array | None:
        """The variances of a shrunk layer's nonzero weights."""
        (name, rows, columns), values = network.origin(key), network.weights[key].values
        if name not in self.variances or not values.any():
            return None
        return self.variances[name][rows][:, columns][values != 0]
