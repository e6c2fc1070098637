"""Each epoch's figures, for TensorBoard and MLflow."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import asdict
from importlib.util import find_spec
from pathlib import Path

from bcdl.errors import BcdlError, require
from bcdl.runs.config.schema import KEYS, Config, flatten
from bcdl.runs.store.replacing import final_place
from bcdl.training.elbo import Epoch

Log = Callable[[dict[str, float], int], object]


def logged(epochs: Iterator[Epoch], config: Config, folder: Path) -> Iterator[Epoch]:
    """A resumed job yields its earlier epochs again, so each logger starts afresh."""
    with ExitStack() as stack:
        logs = []
        for name, logger in (("tensorboard", _tensorboard), ("mlflow", _mlflow)):
            if getattr(config, name):
                require(find_spec(name), f"{name}=true needs it. Run: pip install 'bcdl[{name}]'")
                logs.append(stack.enter_context(logger(config, folder)))
        for epoch in epochs:
            scalars = {
                name.replace(".", "/", 1).rstrip("/"): value
                for name, value in flatten(asdict(epoch)).items()
                if name != "epoch" and isinstance(value, int | float)
            }
            for log in logs:
                log(scalars, epoch.epoch)
            yield epoch


@contextmanager
def _tensorboard(config: Config, folder: Path) -> Iterator[Log]:
    from torch.utils.tensorboard import SummaryWriter

    def log(scalars: dict[str, float], step: int) -> None:
        for name, value in scalars.items():
            writer.add_scalar(name, value, step)
        writer.flush()

    with closing(SummaryWriter(str(folder / "tensorboard"), purge_step=0)) as writer:
        yield log


@contextmanager
def _mlflow(config: Config, folder: Path) -> Iterator[Log]:
    import mlflow
    from mlflow.exceptions import MlflowException

    keys = flatten({k: v for k, v in asdict(config).items() if k in KEYS["train"]})
    try:
        with mlflow.start_run(run_name=str(final_place(folder))):
            mlflow.log_params(keys)
            yield mlflow.log_metrics
    except (MlflowException, ImportError) as error:  # its client alone has no local store
        raise BcdlError(
            "MLflow has nowhere to log. Set MLFLOW_TRACKING_URI to a "
            f"running server, or leave mlflow=true out. It says: {str(error).strip()}"
        ) from error
