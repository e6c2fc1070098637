"""Training by the evidence lower bound."""

import copy
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from math import isfinite
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from bcdl.capture.calls import first_output, map_tensors, tensors_in
from bcdl.data.examples import Examples
from bcdl.errors import BcdlError
from bcdl.methods.base import NoisyLayer, is_log_variance, total_kl
from bcdl.methods.convert import constrain, freeze, noisy_layers
from bcdl.methods.products import widened
from bcdl.tasks.losses import Losses
from bcdl.tasks.task import Task
from bcdl.torch_internals import Intercept
from bcdl.training import trainer
from bcdl.training.metrics import evaluate, evaluating
from bcdl.training.narrow import Units, narrowed
from bcdl.training.optimizer import Optimizer, Rule
from bcdl.training.patience import Patience
from bcdl.training.recipe import Recipe
from bcdl.training.schedules import Linear, Schedule
from bcdl.training.trainer import Objective, Plan

_REMEDY = (
    "The last good checkpoint is kept. Lower train.lr, or check the data for very large values."
)


@dataclass(frozen=True)
class Epoch:
    epoch: int  # from 1
    loss: float  # the mean negative log-likelihood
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
    losses: Losses | None = None,
    rule: Rule | None = None,
    schedule: Schedule | None = None,
    seed: int = 0,
    checkpoint: Path | None = None,
    live_units: Callable[[], Units] | None = None,
) -> Iterator[Epoch]:
    """Trains in place, and yields each epoch. If `checkpoint` exists, goes on from it."""
    if train.device.type == "cpu" and _takes_channels_last(model, train):
        train, val = (replace(part, channels_last=True) for part in (train, val))
    plan = Plan(
        train, recipe.epochs, recipe.batch_size, (seed,), recipe.cuda_graphs, recipe.precision
    )
    objective = Elbo(
        model, plan, val, recipe, losses or Losses(Task()), live_units, rule, schedule or Linear()
    )
    told = 0
    for _ in trainer.train(objective, checkpoint):
        yield from objective.history[told:]
        told = objective.done


class Elbo(Objective):
    """The data's negative log-likelihood plus the KL, both for one training example."""

    description = "training"

    def __init__(
        self,
        model: nn.Module,
        plan: Plan,
        val: Examples,
        recipe: Recipe,
        losses: Losses,
        live_units: Callable[[], Units] | None,
        rule: Rule | None,
        schedule: Schedule,
    ) -> None:
        self.schedule = schedule
        self.model, self.plan, self.val, self.recipe, self.losses = model, plan, val, recipe, losses
        self.live_units = live_units if recipe.remove_dead else None
        self.layers = noisy_layers(model)
        for layer in self.layers.values():
            layer.total_steps = max(1, plan.epochs * plan.steps_an_epoch)
        self.patience = Patience(list(self.layers.values()), recipe)
        self.kl_weight = torch.zeros((), device=val.device)
        self.history: list[Epoch] = []
        self.best: dict[str, Any] = {}  # the model after its best epoch, if there is a patience

        own = [named for layer in self.layers.values() for named in layer.named_parameters()]
        variances = [p for name, p in own if is_log_variance(name)]
        scales = [p for name, p in own if "scale" in name and not is_log_variance(name)]
        special = {*variances, *scales}
        means = [p for p in model.parameters() if p not in special]
        self.parameters = [*means, *variances, *scales]  # a checkpoint numbers them so
        matrices = [mean for mean in means if mean.dim() > 1]
        groups = [
            {"params": matrices, "peak": recipe.lr, "weight_decay": recipe.weight_decay},
            {"params": [mean for mean in means if mean.dim() < 2], "peak": recipe.lr},
            {"params": variances, "peak": recipe.variance_lr or recipe.lr},
            {"params": scales, "peak": recipe.scale_lr or recipe.lr},
        ]
        self.optimizer = Optimizer(groups, val.device, rule)

    @property
    def done(self) -> int:
        return len(self.history)

    @property
    def ended(self) -> bool:
        return super().ended or self.patience.is_lost([e.val_nll for e in self.history])

    def state(self) -> dict[str, Any]:
        moments = (self.optimizer.state.get(parameter) for parameter in self.parameters)
        return {
            "model": self.model.state_dict(),
            "moments": {number: state for number, state in enumerate(moments) if state},
            "history": [vars(epoch) for epoch in self.history],
            **({"best": self.best} if self.best else {}),
        }

    def restore(self, state: dict[str, Any]) -> None:
        self.model.load_state_dict(state["model"])
        self.best = state.get("best", {})
        for number, moments in state["moments"].items():
            held = map_tensors(lambda moment: moment.to(self.val.device), moments)
            self.optimizer.state[self.parameters[number]] = held
        self.history = [Epoch(**epoch) for epoch in state["history"]]

    @contextmanager
    def round(self) -> Iterator[tuple[Callable[..., Tensor], Optimizer]]:
        # Adam has no moments to slice before its first step.
        units = self.live_units() if self.live_units and self.done else {}
        with narrowed(self.model.train(), self.optimizer.rule, units):
            yield self._terms, self.optimizer

    def _terms(self, x: Tensor, y: Tensor) -> Tensor:
        loss = self.losses.likelihood(widened(first_output(self.model, x)), y)
        divergence = total_kl(self.layers.values()) / len(self.plan.examples)
        return torch.stack([loss + self.kl_weight * divergence, loss.detach(), divergence.detach()])

    def rate(self, epochs: float) -> float:
        self.kl_weight.fill_(self.recipe.kl_weight * epochs / max(epochs, self.patience.warmup))
        return self.schedule(epochs / self.plan.epochs)

    def after_step(self) -> None:
        constrain(self.model)

    def finish(self, terms: list[float], began: float) -> str:
        _, loss, divergence = terms
        scores = evaluate(freeze(self.model, prune=False), self.val, self.losses.task)
        if not isfinite(scores.nll):
            raise BcdlError(
                f"The validation loss is not finite after the last step of epoch {self.done + 1}, "
                f"starting in {_culprit(self.model, self.val.batch(slice(0, 128))[0])}. {_REMEDY}"
            )
        live = {name: _live_groups(layer) for name, layer in self.layers.items()}
        seconds = time.perf_counter() - began
        self.history.append(
            Epoch(self.done + 1, loss, divergence, scores.error, scores.nll, live, seconds)
        )
        if self.patience.best([epoch.val_nll for epoch in self.history]) == self.done:
            self.best = copy.deepcopy(self.model.state_dict())
        if self.ended and self.best:
            self.model.load_state_dict(self.best)
        return f"epoch {self.done}/{self.plan.epochs}, validation {scores.error:.2f}%"

    def failure(self, step: int, positions: Tensor) -> str:
        return (
            f"The loss is not finite at step {step} of epoch {self.done + 1}, starting in "
            f"{_culprit(self.model, self.batch(positions)[0])}. {_REMEDY}"
        )


@torch.no_grad()
def _takes_channels_last(model: nn.Module, examples: Examples) -> bool:
    """A CPU pools such images ten times as fast, but a net that calls `view` may refuse them."""
    if all(layer.product.spatial_axes != 2 for layer in noisy_layers(model).values()):
        return False
    try:
        x, _ = replace(examples, channels_last=True).batch(slice(0, 2))
        with Intercept(_refuse_strided_pointwise):
            copy.deepcopy(model).train()(x)
        freeze(model, prune=False)(x)
    except RuntimeError:
        return False
    return True


def _refuse_strided_pointwise(function: Any, args: Any, kwargs: Any) -> Any:
    """An unconverted layer may make the convolutions that `products.conv2d` avoids."""
    y = function(*args, **kwargs)
    if function in (torch.conv2d, torch.conv_transpose2d):
        x, weight, *_ = tensors_in((args, kwargs))
        if weight.shape[2:] == (1, 1) and x.shape[-2:] != y.shape[-2:]:
            raise RuntimeError("unsafe channels last")
    return y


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
