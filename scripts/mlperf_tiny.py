"""Takes MLPerf Tiny's models from their TFLite files to integer C, and measures both settings of
`optimize` on an emulated Cortex-M4 at -O2.

    python scripts/mlperf_tiny.py OUT MODELS [NAME ...] --cifar10 FILE.npz --sounds FOLDER

MODELS holds resnet8_float.tflite, dscnn_int8.tflite and autoencoder_int8.tflite. The last two get
their own front ends' features of the 8 kHz WAV files under FOLDER's train and test. Their quality
is the distance from the float outputs, beside that of LiteRT's int8. A file in OUT is not remade.
"""

import argparse
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from ai_edge_litert.interpreter import Interpreter
from firmware import measure
from scipy import fft, signal, special
from scipy.io import wavfile

import bcdl
from bcdl.graph.weights import Array

CALIBRATION = 512  # examples
RATE = 16_000


class Row(NamedTuple):
    file: str
    options: dict[str, Any]


ROWS = {
    "resnet8": Row("resnet8_float", {"max_flash": 40_000, "max_ram": 40_000}),
    "dscnn": Row("dscnn_int8", {"bits": 8, "max_ram": 17_788}),
    "autoencoder": Row("autoencoder_int8", {"max_flash": 276_000, "max_ram": 2000}),
}


def mel_bands(sound: Array, frame: int, hop: int, bands: int, top: int, power: int) -> Array:
    """A row for each frame."""
    frames = np.lib.stride_tricks.sliding_window_view(sound, frame)[::hop]
    size = 1 << (frame - 1).bit_length()
    spectra = np.abs(fft.rfft(frames * signal.get_window("hann", frame), size)) ** power
    mels = np.log1p(fft.rfftfreq(size, 1 / RATE) / 700)
    edges = np.linspace(np.log1p(20 / 700), np.log1p(top / 700), bands + 2)
    return spectra @ (1 - np.abs(mels[:, None] - edges[1:-1]) / np.diff(edges)[0]).clip(0)


def features(name: str, folder: Path) -> Array:
    random, found = np.random.default_rng(0), []
    for path in random.permutation(sorted(map(str, folder.rglob("*.wav"))))[:CALIBRATION]:
        sound = signal.resample_poly(wavfile.read(path)[1].astype(float), 2, 1)[:RATE]
        spare = RATE - len(sound)
        sound = np.pad(sound / np.abs(sound).max(), (spare // 2, spare - spare // 2))
        sound += random.normal(0, 0.003, RATE)
        if name == "dscnn":
            levels = np.log(mel_bands(sound, 480, 320, 40, 4000, 1) + 1e-6)
            found.append(fft.dct(levels)[:, :10, None] / np.sqrt(80))
        else:
            levels = 10 * np.log10(mel_bands(sound / 100, 1024, 512, 128, 8000, 2))
            found.append(levels[12:17].ravel())
    return np.array(found, np.float32)


def in_litert(path: Path, x: Array) -> Array:
    (interpreter := Interpreter(str(path))).allocate_tensors()
    (given,), (taken,) = interpreter.get_input_details(), interpreter.get_output_details()
    (scale, zero), outputs = given["quantization"], []
    for example in np.rint(x / scale + zero).clip(-128, 127).astype(np.int8):
        interpreter.set_tensor(given["index"], example[None])
        interpreter.invoke()
        outputs.append(interpreter.get_tensor(taken["index"])[0].astype(np.float32))
    scale, zero = taken["quantization"]
    return (np.array(outputs) - zero) * scale


def report(name: str, arguments: argparse.Namespace) -> None:
    path, kept = arguments.models / f"{ROWS[name].file}.tflite", arguments.out / f"{name}.bcdl"
    net = bcdl.read_model(path)
    if name == "resnet8":
        data = np.load(arguments.cifar10)
        train, test = data["x_train"][:CALIBRATION].astype(np.float32), data["x_test"]
    else:
        train, test = (features(name, arguments.sounds / split) for split in ("train", "test"))
    if not kept.exists():
        x = torch.tensor(train)
        bcdl.compress(net, x[:2], calibration=x, optimize="speed", **ROWS[name].options).save(kept)

    model = bcdl.load(kept)
    twin = model.to_integer().twin
    found = twin.predict(test)
    if name == "resnet8":
        quality = f"{np.mean(found.argmax(1) == data['y_test'].ravel()):.2%}"
    else:
        exact = net(torch.tensor(test)).detach().numpy()
        sides = special.softmax(found, 1) if twin.left_off else found, in_litert(path, test)
        ours, theirs = (np.sqrt(np.square(y - exact).mean()) for y in sides)
        quality = f"{ours:.2g} against {theirs:.2g}"
    inputs = twin.quantize(test[:2])
    for optimize in ("speed", "size"):
        folder = arguments.out / f"{name}_{optimize}"
        model.to_integer(optimize=optimize).write(folder)
        np.save(folder / "inputs.npy", inputs)
        *figures, outputs, _ = measure(folder, inputs, twin.output.size, "cortex-m4")
        np.testing.assert_array_equal(outputs, twin.predict_int(inputs))
        print(f"| {name} | {optimize} | {' | '.join(f'{n:,}' for n in figures)} | {quality} |")


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("models", type=Path)
    parser.add_argument("names", nargs="*", help=", ".join(ROWS))
    parser.add_argument("--cifar10", type=Path, help="in Keras's layout")
    parser.add_argument("--sounds", type=Path)
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)
    print(
        "| Model | `optimize` | Flash | RAM | Instructions | Quality |\n|---|---|--:|--:|--:|---|"
    )
    for name in arguments.names or ROWS:
        report(name, arguments)


if __name__ == "__main__":
    main()
