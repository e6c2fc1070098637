"""Integer C for a file and its data: its activations' ranges, and the error that it will have."""

from dataclasses import replace

from torch import Tensor

from bcdl.capture.calls import as_array
from bcdl.errors import BcdlError
from bcdl.export.integer import Firmware
from bcdl.export.integer.checks import checked_firmware
from bcdl.graph.interpreter import each_output
from bcdl.graph.ranges import SAMPLE
from bcdl.graph.weights import Array
from bcdl.model import CompressedModel
from bcdl.runs.commands.datasets import load_dataset
from bcdl.runs.commands.eval import data_for_file
from bcdl.runs.config.schema import Config
from bcdl.runs.store.sources import with_data_of_file
from bcdl.training.metrics import Predictor


def measured(model: CompressedModel, config: Config) -> tuple[Firmware, dict[str, list[float]]]:
    """With the validation and test errors of the file and of its integer C, if there are labels."""
    named = bool(config.data)
    try:
        config = with_data_of_file(config)
        dataset, task = data_for_file(model, config, lambda: load_dataset(config))
    except BcdlError as error:
        if named or not model.program.ranges:
            raise
        print(f"Note: the file holds its ranges, so only the check needs data. {error}")
        return model.to_integer(optimize=config.optimize, allow_worse=config.allow_worse), {}
    examples, _ = dataset.train.as_stored().at_most(SAMPLE).batch(slice(None))
    program = model.program.optimized(config.optimize)
    firmware = checked_firmware(
        program, model.content, as_array(examples), "training examples", config.allow_worse
    )
    if not dataset.labelled:
        return firmware, {}
    twin, splits = firmware.twin, (dataset.val, dataset.test)
    its_task = replace(task, probabilities=task.probabilities and not twin.left_off)

    def first_output(x: Tensor) -> Array:
        return each_output(twin.predict(as_array(x)))[0]

    predictors = {
        ".bcdl file": Predictor.of_file(model, task),
        "integer C": Predictor(its_task, first_output, takes_stored=True),
    }
    return firmware, {
        name: [predictor.scores(split).error for split in splits]
        for name, predictor in predictors.items()
    }
