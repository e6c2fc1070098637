"""The optimiser of a round. By default it is fused AdamW, by a direct call of torch's
kernel, as the checks in `optimizer.step()` cost a small net as much as the update does."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from bcdl.torch_internals import foreach_add_, fused_adamw_

Rule = Callable[[list[dict[str, Any]]], torch.optim.Optimizer]  # such as torch.optim.SGD

_ONE = torch.ones(())  # a Python number would be wrapped anew for each parameter


class Optimizer:
    """Each group gives its `peak` rate, which `scale_rates` scales."""

    def __init__(
        self, groups: Iterable[dict[str, Any]], device: torch.device, rule: Rule | None = None
    ) -> None:
        self.device, self.fused = device, rule is None
        # A CUDA graph can only follow a rate that lives on the device.
        on_device = self.fused and device.type == "cuda"
        filled = [
            {
                "weight_decay": 0.0,
                **group,
                "lr": torch.zeros((), device=device) if on_device else 0.0,
            }
            for group in groups
            if group["params"]
        ]
        self.rule = (rule or torch.optim.AdamW)(filled)
        self.groups, self.state = self.rule.param_groups, self.rule.state

    @property
    def parameters(self) -> list[Tensor]:
        return [parameter for group in self.groups for parameter in group["params"]]

    def scale_rates(self, factor: float) -> None:
        for group in self.groups:
            if isinstance(group["lr"], Tensor):
                group["lr"].fill_(factor * group["peak"])
            else:
                group["lr"] = factor * group["peak"]

    def forget_gradients(self) -> None:
        for parameter in self.parameters:
            parameter.grad = None

    @torch.no_grad()
    def update(self, skip: Tensor) -> None:
        """Changes no weight if `skip`, which lives on the device, is 1."""
        if self.fused:
            for group in self.groups:
                self._adamw(group, skip)
        elif not skip:
            self.rule.step()

    def _adamw(self, group: dict[str, Any], skip: Tensor) -> None:
        parameters = [parameter for parameter in group["params"] if parameter.grad is not None]
        if not parameters:
            return
        states = [self.state[p] or self._first_state(p) for p in parameters]
        steps = [state["step"] for state in states]
        foreach_add_(steps, _ONE, alpha=1)
        fused_adamw_(
            parameters,
            [parameter.grad for parameter in parameters],
            [state["exp_avg"] for state in states],
            [state["exp_avg_sq"] for state in states],
            [],
            steps,
            beta1=group["betas"][0],
            beta2=group["betas"][1],
            found_inf=skip,
            **{key: group[key] for key in ("lr", "weight_decay", "eps", "amsgrad", "maximize")},
        )

    def _first_state(self, parameter: Tensor) -> dict[str, Tensor]:
        self.state[parameter].update(
            step=torch.zeros((), dtype=torch.float32, device=parameter.device),
            exp_avg=torch.zeros_like(parameter),
            exp_avg_sq=torch.zeros_like(parameter),
        )
        return self.state[parameter]
