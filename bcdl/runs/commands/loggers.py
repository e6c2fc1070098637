"""Each epoch's figures, for TensorBoard and MLflow."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import asdict
from importlib.util import find_spec
from pathlib import Path

from bcdl.errors import BcdlError, require
from bcdl.runs.config.schema import KEYS, Config, flatten
from bcdl.runs.store.replacing import final_place
from bcdl.training.elbo import Epoch


def logged(epochs: Iterator[Epoch], config: Config, folder: Path) -> Iterator[Epoch]:
    """A resumed job yields its earlier epochs again, so each logger starts afresh."""
    for name, logger in (("tensorboard", _to_tensorboard), ("mlflow", _to_mlflow)):
        if getattr(config, name):
            require(find_spec(name), f"{name}=true needs it. Run: pip install 'bcdl[{name}]'")
            epochs = logger(epochs, config, folder)
    return epochs


def _to_tensorboard(epochs: Iterator[Epoch], config: Config, folder: Path) -> Iterator[Epoch]:
    from torch.utils.tensorboard import SummaryWriter

    with closing(SummaryWriter(str(folder / "tensorboard"), purge_step=0)) as writer:
        for epoch in epochs:
            for name, value in _scalars(epoch).items():
                writer.add_scalar(name, value, epoch.epoch)
            writer.flush()
            yield epoch


def _to_mlflow(epochs: Iterator[Epoch], config: Config, folder: Path) -> Iterator[Epoch]:
    import mlflow

    keys = flatten({k: v for k, v in asdict(config).items() if k in KEYS["train"]})
    try:
        with mlflow.start_run(run_name=str(final_place(folder))):
            mlflow.log_params(keys)
            for epoch in epochs:
                mlflow.log_metrics(_scalars(epoch), epoch.epoch)
                yield epoch
    except (mlflow.MlflowException, ImportError) as error:  # its client alone has no local store
        raise BcdlError(
            "MLflow has nowhere to log. Set MLFLOW_TRACKING_URI to a "
            f"running server, or leave mlflow=true out. It says: {str(error).strip()}"
        ) from error


def _scalars(epoch: Epoch) -> dict[str, float]:
    return {
        name.replace(".", "/", 1).rstrip("/"): value
        for name, value in flatten(asdict(epoch)).items()
        if name != "epoch" and isinstance(value, int | float)
    }
