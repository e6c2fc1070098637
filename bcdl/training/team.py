"""One job over several processes.

Rank 0 runs the job as if it were alone: it reads, chooses and writes. The others know only what it
sends them, and take their share of each batch. So ranks cannot come to different choices, and a
job resumes from rank 0's checkpoint with any number of them.
"""

import io
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import cloudpickle
import torch
import torch.distributed as dist
from torch import Tensor, nn

from bcdl import users_code
from bcdl.errors import BcdlError

_PATIENCE = timedelta(days=7)  # the others wait while rank 0 loads data or calibrates

_joined = False  # a user's own process group is none of bcdl's business


@contextmanager
def joined() -> Iterator[int]:
    """With the processes that torchrun's variables describe. Gives this one's rank."""
    global _joined
    gpus = torch.cuda.is_available() and dist.is_nccl_available()
    dist.init_process_group("cpu:gloo,cuda:nccl" if gpus else "gloo", timeout=_PATIENCE)
    _joined = True
    try:
        yield rank()
    finally:
        _leave()


@contextmanager
def in_step() -> Iterator[None]:
    """A rank that fails in here leaves the team, as the others would wait for its gradients."""
    try:
        yield
    except BaseException:
        _leave()
        raise


def _leave() -> None:
    global _joined
    if _joined:
        _joined = False
        dist.destroy_process_group()


def size() -> int:
    return dist.get_world_size() if _joined else 1


def rank() -> int:
    return dist.get_rank() if _joined else 0


def send(message: Any, device: torch.device | None = None) -> None:
    """From rank 0. Whatever is on `device` arrives on each rank's own."""
    if size() > 1:
        content = io.BytesIO()
        torch.save(message, content, cloudpickle)
        _broadcast([content.getvalue(), device, users_code.imported, torch.get_num_threads()])


def receive() -> Any:
    content, device, files, threads = _broadcast([None] * 4)
    for path in files - users_code.imported:
        users_code.import_file(path)
    torch.set_num_threads(threads)
    places = {}
    if device and device.type == "cuda":
        own = int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count()
        torch.cuda.set_device(own)
        places[str(device)] = f"cuda:{own}"
    return torch.load(io.BytesIO(content), places, weights_only=False)


def share_of(positions: Tensor) -> Tensor:
    """This rank's part of a batch. Parts are equal, and large enough for BatchNorm, so a batch
    that does not divide repeats its first examples."""
    if size() == 1:
        return positions
    count = max(-(-len(positions) // size()), min(2, len(positions)))
    places = torch.arange(count, device=positions.device) + rank() * count
    return positions[places % len(positions)]


def shared(loss: Callable[..., Tensor], parameters: list[Tensor]) -> Callable[..., Tensor]:
    """The same loss, whose gradients are averaged over the ranks."""
    if size() == 1:
        return loss
    whole = _Loss(loss, parameters)
    return nn.parallel.DistributedDataParallel(whole, find_unused_parameters=True, init_sync=False)


def averaged(terms: Tensor) -> Tensor:
    if size() > 1:
        terms = terms / size()
        dist.all_reduce(terms)
    return terms


class _Loss(nn.Module):
    def __init__(self, loss: Callable[..., Tensor], parameters: list[Tensor]) -> None:
        super().__init__()
        self.loss, self.trained = loss, nn.ParameterList(parameters)

    def forward(self, *batch: Any) -> Tensor:
        return self.loss(*batch)


def _broadcast(objects: list[Any]) -> list[Any]:
    try:
        dist.broadcast_object_list(objects, src=0, device=torch.device("cpu"))
    except RuntimeError as error:
        raise BcdlError(f"Rank {rank()} has lost the job's other processes: {error}") from error
    return objects
