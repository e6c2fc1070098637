"""Training by the evidence lower bound."""

import copy
import time
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, replace
from math import isfinite
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from tqdm import tqdm

from bcdl.data.examples import Examples
from bcdl.errors import BcdlError, require
from bcdl.methods.base import NoisyLayer, total_kl
from bcdl.methods.convert import constrain, freeze, noisy_layers
from bcdl.training import checkpoint as checkpoints
from bcdl.training.metrics import evaluate, evaluating
from bcdl.training.narrow import Units, narrowed
from bcdl.training.recipe import Recipe
from bcdl.training.stepper import Stepper, adam, shuffled

_REMEDY = (
    "The last good checkpoint is kept. Lower train.lr, or check the data for very large values."
)


@dataclass(frozen=True)
class Epoch:
    epoch: int  # from 1
    loss: float  # mean cross-entropy
    kl: float  # for each training example, before its weight, over the units still in training
    val_error: float
    val_nll: float
    units: dict[str, int]  # each layer's live groups
    seconds: float  # training and validation


def fit(
    model: nn.Module,
    train: Examples,
    val: Examples,
    recipe: Recipe,
    *,
    seed: int = 0,
    checkpoint: Path | None = None,
    live_units: Callable[[], Units] | None = None,
) -> Iterator[Epoch]:
    """Trains in place, and yields each epoch. If `checkpoint` exists, goes on from it."""
    if train.device.type == "cpu" and _takes_channels_last(model, train):
        train, val = (replace(part, channels_last=True) for part in (train, val))
    optimizer = adam(_parameter_groups(model, recipe), train.device)
    steps = len(_batches(torch.arange(len(train)), recipe.batch_size))
    for layer in noisy_layers(model).values():
        layer.total_steps = max(1, recipe.epochs * steps)
    history: list[Epoch] = []

    def save() -> None:
        if checkpoint:
            state = {"model": model.state_dict(), "moments": optimizer.state_dict()["state"]}
            checkpoints.save(checkpoint, {**state, "history": [asdict(e) for e in history]})

    if checkpoint and checkpoint.exists():
        checkpoints.restore(checkpoint, model)
        state = checkpoints.load(checkpoint)
        optimizer.load_state_dict({**optimizer.state_dict(), "state": state["moments"]})
        history = [Epoch(**epoch) for epoch in state["history"]]
        yield from history
    else:
        save()

    done = len(history) * steps
    with tqdm(total=recipe.epochs * steps, initial=done, unit="step", disable=None) as bar:
        for index in range(len(history), recipe.epochs):
            start = time.perf_counter()
            bar.set_description(f"epoch {index + 1}/{recipe.epochs}")
            batches = _batches(shuffled(len(train), train.device, seed, index), recipe.batch_size)
            # Adam has no moments to slice before its first step.
            units = live_units() if live_units and recipe.remove_dead and index else {}
            with narrowed(model, optimizer, units):
                loss, divergence = _epoch(model, optimizer, train, batches, recipe, index, bar)
            scores = evaluate(freeze(model, prune=False), val)
            require(
                isfinite(scores.nll),
                f"The validation loss is not finite after the last step of epoch {index + 1}, "
                f"starting in {_culprit(model, val.batch(slice(0, 128))[0])}. {_REMEDY}",
            )
            live = {name: _live_groups(layer) for name, layer in noisy_layers(model).items()}
            seconds = time.perf_counter() - start
            history.append(
                Epoch(index + 1, loss, divergence, scores.error, scores.nll, live, seconds)
            )
            save()
            bar.set_postfix_str(
                f"loss {loss:.3f}, KL {divergence:.2f}, validation {scores.error:.2f}%, "
                f"units {'-'.join(map(str, live.values()))}"
            )
            yield history[-1]


def _epoch(
    model: nn.Module,
    optimizer: torch.optim.Optimizer,
    train: Examples,
    batches: list[Tensor],
    recipe: Recipe,
    index: int,
    bar: "tqdm[Any]",
) -> tuple[float, float]:
    """The mean cross-entropy and KL."""
    kl_weight = torch.zeros((), device=train.device)
    layers = noisy_layers(model).values()
    usual_warmup = max(layer.warmup_epochs for layer in layers)
    warmup = usual_warmup if recipe.warmup_epochs is None else recipe.warmup_epochs

    def negative_elbo(x: Tensor, y: Tensor) -> Tensor:
        loss, divergence = F.cross_entropy(model(x), y), total_kl(layers) / len(train)
        return torch.stack([loss + kl_weight * divergence, loss.detach(), divergence.detach()])

    model.train()
    step = Stepper(negative_elbo, optimizer, recipe.cuda_graphs)
    for number, batch in enumerate(batches):
        epochs = index + (number + 0.5) / len(batches)
        kl_weight.fill_(recipe.kl_weight * epochs / max(epochs, warmup))
        # The rate holds for half the run, then falls to 0.
        step(min(1, 2 * (1 - epochs / recipe.epochs)), *train.batch(batch))
        constrain(model)
        bar.update()
        if train.device.type == "cpu" and step.failed:
            break
    if step.failed:
        number = int(step.good_steps)
        raise BcdlError(
            f"The loss is not finite at step {number + 1} of epoch {index + 1}, starting in "
            f"{_culprit(model, train.batch(batches[number])[0])}. {_REMEDY}"
        )
    _, loss, divergence = (step.totals / len(batches)).tolist()
    return loss, divergence


@torch.no_grad()
def _takes_channels_last(model: nn.Module, examples: Examples) -> bool:
    """A CPU pools such images ten times as fast, but a net that calls `view` may refuse them."""
    if all(layer.product.spatial_axes != 2 for layer in noisy_layers(model).values()):
        return False
    try:
        x, _ = replace(examples, channels_last=True).batch(slice(0, 2))
        copy.deepcopy(model).train()(x)
        freeze(model, prune=False)(x)
    except RuntimeError:
        return False
    return True


def _batches(order: Tensor, size: int) -> list[Tensor]:
    """A last batch of one example, which BatchNorm refuses, joins the one before."""
    return list(order.tensor_split(list(range(size, len(order) - 1, size))))


def _parameter_groups(model: nn.Module, recipe: Recipe) -> list[dict[str, Any]]:
    variances, scales = [], []
    for layer in noisy_layers(model).values():
        for name, parameter in layer.named_parameters():
            if "log_var" in name or "log_alpha" in name:
                variances.append(parameter)
            elif "scale" in name:
                scales.append(parameter)
    special = {*variances, *scales}
    means = [parameter for parameter in model.parameters() if parameter not in special]
    return [
        {"params": means, "peak": recipe.lr, "weight_decay": recipe.weight_decay},
        {"params": variances, "peak": recipe.variance_lr or recipe.lr},
        {"params": scales, "peak": recipe.scale_lr or recipe.lr},
    ]


@torch.no_grad()
def _live_groups(layer: NoisyLayer) -> int:
    """A convolution's filters, or a dense layer's inputs, that still have a weight."""
    posterior = layer.posterior()
    alive = posterior.mean != 0
    if posterior.score is not None:
        alive &= posterior.score < layer.threshold
    return int(alive.flatten(1).any(1 if layer.product.spatial_axes else 0).sum())


@torch.no_grad()
def _culprit(model: nn.Module, x: Tensor) -> str:
    """The first layer whose output or KL is not finite."""
    names: dict[nn.Module, str] = {layer: name for name, layer in noisy_layers(model).items()}
    broken = []

    def inspect(layer: Any, _: Any, output: Tensor) -> None:
        if not (output.isfinite().all() and layer.kl().isfinite()):
            broken.append(f"layer {names[layer]}")

    hooks = [layer.register_forward_hook(inspect) for layer in names]
    with evaluating(model, noisy=True):
        model(x)
    for hook in hooks:
        hook.remove()
    return broken[0] if broken else f"the outputs of layer {list(names.values())[-1]}"
