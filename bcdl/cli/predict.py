"""`bcdl predict`: a line for each example, with its name, class and probability."""

import numpy as np

from bcdl.data.inputs import read_inputs
from bcdl.errors import printable, require
from bcdl.runs.files import open_model
from bcdl.runs.schema import Config
from bcdl.runs.terminal import shortened


def main(config: Config) -> None:
    model = open_model(config.file)
    require(config.input, "Name an image, a folder of images or an .npy file, as input=PATH.")
    classes = model.class_names
    for names, examples in read_inputs(shortened(str(config.input)), model.program.signature):
        for name, output in zip(names, model.predict(examples), strict=True):
            if output.ndim != 1 or len(output) == 1:  # no classifier: a regression, say
                print(printable(name), *(f"{value:.6g}" for value in output.flat), sep="\t")
                continue
            best = int(output.argmax())
            odds = output if model.program.ends_in_softmax else np.exp(output - output[best])
            print(
                printable(name),
                printable(classes[best]),
                f"{odds[best] / odds.sum():.4f}",
                sep="\t",
            )
