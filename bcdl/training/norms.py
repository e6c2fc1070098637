"""BatchNorm learns the statistics of the noisy net. The net of posterior means varies less, so
each of its layers comes out too small, and a deep one loses several points."""

import torch
from torch import nn

from bcdl.data.examples import Examples
from bcdl.methods.copying import copy_of
from bcdl.tasks.task import Task
from bcdl.torch_internals import BatchNorm
from bcdl.training.metrics import evaluate

_BATCHES, _LARGEST_BATCH = 32, 128


@torch.no_grad()
def with_quiet_norms(model: nn.Module, train: Examples, val: Examples, task: Task) -> nn.Module:
    """A copy whose statistics are measured without noise, if that has the lower validation loss.
    Else the model itself. The copy is not for sampling."""
    if not any(isinstance(module, BatchNorm) for module in model.modules()):
        return model
    quiet = copy_of(model).eval()
    for norm in quiet.modules():
        # The first batch then replaces the statistics, and a norm that is never called keeps them.
        if isinstance(norm, BatchNorm) and norm.num_batches_tracked is not None:
            norm.num_batches_tracked.zero_()
            norm.momentum, norm.training = None, True
    order = torch.randperm(len(train), generator=torch.Generator().manual_seed(0))
    size = min(train.batch_size, _LARGEST_BATCH)
    for positions in train.split(order.to(train.device), size)[:_BATCHES]:
        quiet(train.batch(positions)[0])
    return min(model, quiet.eval(), key=lambda each: evaluate(each, val, task).nll)
