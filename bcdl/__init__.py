"""Dropout and Bayesian Compression in PyTorch, down to a real file of a few kilobytes."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from bcdl.api import compress as compress
    from bcdl.capture.readers import read_model as read_model
    from bcdl.compression.settings import Tuning as Tuning
    from bcdl.errors import BcdlError as BcdlError
    from bcdl.errors import FormatError as FormatError
    from bcdl.errors import WorseError as WorseError
    from bcdl.methods.base import NoisyLayer as NoisyLayer
    from bcdl.methods.base import Posterior as Posterior
    from bcdl.methods.consistency import check_method as check_method
    from bcdl.methods.convert import constrain as constrain
    from bcdl.methods.convert import convert as convert
    from bcdl.methods.convert import freeze as freeze
    from bcdl.methods.convert import kl as kl
    from bcdl.methods.mean_field import GaussianLayer as GaussianLayer
    from bcdl.model import CompressedModel as CompressedModel
    from bcdl.model import load as load
    from bcdl.tasks.check import Check as Check
    from bcdl.tasks.task import Task as Task

__version__ = "0.2.0"

# Names load on first use, so that `bcdl.load` and `bcdl --help` never import torch.
_HOMES = {
    "BcdlError": "errors",
    "Check": "tasks.check",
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
    "read_model": "capture.readers",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'bcdl' has no attribute {name!r}")
    return getattr(import_module(f"bcdl.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
