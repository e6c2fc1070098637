"""Pruning by the posterior: a weight goes if its score, usually log alpha, reaches a threshold."""

from dataclasses import replace
from math import inf

import numpy as np

from bcdl.compression.job import Job
from bcdl.compression.network.base import Network
from bcdl.compression.prune.posteriors import Posteriors
from bcdl.compression.search import search

_SHARE = 0.1  # of the tolerance
_LOWEST = -6.5  # log alpha starts at -9, and a score below this says that training never moved it


def prune(job: Job, network: Network) -> Network:
    """In its own shapes."""
    posteriors, threshold = job.posteriors, job.settings.threshold
    if threshold is None and job.evaluator:
        scores = np.unique(np.concatenate([[inf], *map(np.unique, posteriors.scores.values())]))
        threshold, _ = search(
            scores[scores > _LOWEST][::-1].tolist(),
            lambda each: _pruned(network, posteriors, each).shrunk(),
            lambda each: job.budget.used(each, _SHARE),
        )
    elif threshold is None:
        threshold = inf if posteriors.usual_threshold is None else posteriors.usual_threshold
    pruned = _pruned(network, posteriors, threshold)
    pruned.require_alive(f"threshold={threshold}", "Raise the threshold, or leave it out")
    job.threshold = None if threshold == inf else threshold
    if all((scores < threshold).all() for scores in posteriors.scores.values()):
        job.notes.append(
            "Pruning removed nothing: no group was noisy enough. Train for longer, or with a "
            "higher rate for the log-variances (the keys train.epochs and train.variance_lr)."
        )
    return pruned


def _pruned(network: Network, posteriors: Posteriors, threshold: float) -> Network:
    weights = {}
    for key, old in network.weights.items():
        if (name := network.origin(key).name) in posteriors.scores:
            values = np.where(posteriors.scores[name] < threshold, old.values, 0)
            scored = name in posteriors.bias_scores and len(old.bias)
            kept = posteriors.bias_scores[name] < threshold if scored else True
            weights[key] = replace(old, values=values, bias=np.where(kept, old.bias, 0))
    return network.with_weights(weights)
