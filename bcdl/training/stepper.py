"""Optimiser steps that never wait for the device, replayed as a CUDA graph where there is one."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from bcdl.capture.calls import map_tensors, tensors_in
from bcdl.training import team
from bcdl.training.optimizer import Optimizer
from bcdl.training.recipe import Precision

_EAGER_STEPS = 2  # libraries allocate their workspaces in the first steps, which capture forbids


class Stepper:
    """Minimises the first entry of what `loss` returns for a batch.

    `totals` sums all its entries over the steps. From the first loss that is not finite, steps
    change nothing and count as `lost`, so the cause can be found afterwards.
    """

    def __init__(
        self,
        loss: Callable[..., Tensor],
        optimizer: Optimizer,
        graphs: bool,
        precision: Precision = "float32",
    ) -> None:
        self.loss, self.optimizer = team.shared(loss, optimizer.parameters), optimizer
        self.device, self.precision = optimizer.device, precision
        self.failed, self.lost = torch.zeros(2, device=self.device).unbind()
        self.totals: Any = None
        self.graphs = graphs and self.device.type == "cuda" and optimizer.fused and team.size() == 1
        self.graph: torch.cuda.CUDAGraph | None = None
        self.inputs: tuple[Any, ...] = ()
        self.calls = 0
        _keep_freed_memory()

    def __call__(self, rate: float, *batch: Any) -> None:
        self.optimizer.scale_rates(rate)
        self.calls += 1
        if self.graphs and self.calls == _EAGER_STEPS + 1:
            self._capture(batch)
        if self.graph is None or _shapes(batch) != _shapes(self.inputs):
            self._step(*batch)
            return
        for held, fresh in zip(tensors_in(self.inputs), tensors_in(batch), strict=True):
            held.copy_(fresh)
        self.graph.replay()

    def _step(self, *batch: Any) -> None:
        self.optimizer.forget_gradients()
        with self._autocast():
            terms = self.loss(*batch)
        terms[0].backward()
        terms = team.averaged(terms.detach())
        self.totals = terms.clone() if self.totals is None else self.totals.add_(terms)
        nothing = self.totals[0] * 0  # or NaN
        self.lost += torch.ne(nothing, nothing, out=self.failed)
        self.optimizer.update(skip=self.failed)

    def _autocast(self) -> AbstractContextManager[Any]:
        if self.precision == "float32":
            return nullcontext()
        # A CUDA graph must not keep a cast weight from one step to the next.
        return torch.autocast(self.device.type, torch.bfloat16, cache_enabled=False)

    def _capture(self, batch: tuple[Any, ...]) -> None:
        self.inputs = map_tensors(torch.clone, batch)
        self.graph = torch.cuda.CUDAGraph()
        self.optimizer.forget_gradients()
        with torch.cuda.graph(self.graph):
            self._step(*self.inputs)


def _shapes(batch: tuple[Any, ...]) -> list[torch.Size]:
    return [tensor.shape for tensor in tensors_in(batch)]


def _keep_freed_memory() -> None:
    """Once glibc has freed a large block, it reuses memory up to that size. Until then it returns
    feature maps to the system at every step, and each of their pages faults at the next."""
    torch.empty(31 << 20, dtype=torch.uint8)  # it ignores blocks from 32 MiB
