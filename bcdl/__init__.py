"""Dropout and Bayesian Compression in PyTorch, down to a real file of a few kilobytes."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from bcdl.api import compress
    from bcdl.compression.settings import Tuning
    from bcdl.errors import BcdlError, FormatError, WorseError
    from bcdl.methods.base import NoisyLayer, Posterior
    from bcdl.methods.consistency import check_method
    from bcdl.methods.convert import constrain, convert, freeze, kl
    from bcdl.methods.mean_field import GaussianLayer
    from bcdl.model import CompressedModel, load
    from bcdl.tasks.task import Task

__version__ = "0.1.0"
__all__ = [
    "BcdlError",
    "CompressedModel",
    "FormatError",
    "GaussianLayer",
    "NoisyLayer",
    "Posterior",
    "Task",
    "Tuning",
    "WorseError",
    "check_method",
    "compress",
    "constrain",
    "convert",
    "freeze",
    "kl",
    "load",
]

# Names load on first use, so that `bcdl.load` and `bcdl --help` never import torch.
_HOMES = {
    "BcdlError": "errors",
    "CompressedModel": "model",
    "FormatError": "errors",
    "GaussianLayer": "methods.mean_field",
    "NoisyLayer": "methods.base",
    "Posterior": "methods.base",
    "Task": "tasks.task",
    "Tuning": "compression.settings",
    "WorseError": "errors",
    "check_method": "methods.consistency",
    "compress": "api",
    "constrain": "methods.convert",
    "convert": "methods.convert",
    "freeze": "methods.convert",
    "kl": "methods.convert",
    "load": "model",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'bcdl' has no attribute {name!r}")
    return getattr(import_module(f"bcdl.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
