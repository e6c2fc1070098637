"""`runtime=onnx` beside ONNX Runtime's own quantisers: download, memory, latency and quality.

    python scripts/onnx_runtime.py minilm WORK --sst2 DIR --wikitext DIR max_bytes=8000000
    python scripts/onnx_runtime.py distilbert WORK --sst2 DIR max_compute=0.5,max_bytes=8000000
    python scripts/onnx_runtime.py resnet18 WORK --cifar10 cifar10.npz max_bytes=2900000

Each further word is one file of bcdl's, as its keys with commas between. For DistilBERT it may
be a weights-only file that was narrowed and tuned, which is rounded for the runtime. What WORK
holds already is not made again. Everything runs on one thread, an example at a time.
"""

import argparse
import gzip
import json
import logging
import re
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
import onnxruntime
import torch
from onnxruntime import quantization
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer
from PIL import Image

import bcdl
from bcdl import cli
from bcdl.capture.output import keep_output
from bcdl.export.ort.graphs import HELD
from bcdl.export.ort.traced import traced
from bcdl.graph.weights import Array
from bcdl.nets.hub.pretrained import Pretrained, load

NAMES = {
    "minilm": "sentence-transformers/all-MiniLM-L6-v2",
    "distilbert": "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
    "resnet18": "timm/resnet18.a1_in1k",
}
CALIBRATION_IMAGES, TEST_IMAGES, PARAGRAPHS = 192, 300, 64
CALIBRATION_TEXTS, TUNED_BYTES = 585, 12_000_000
TIMED, TURNS = 30, 9
# The peer's default, a step for each layer, is far worse. Its full range overflows without VNNI.
DYNAMIC: dict[str, Any] = {"per_channel": True, "reduce_range": True}
# In a process of its own, which holds nothing but the runtime and the model.
ALONE = """
import json, sys, time
import numpy, onnxruntime
options = onnxruntime.SessionOptions()
options.intra_op_num_threads = 1
start = time.process_time()
if sys.argv[1].endswith(".bcdl"):
    import bcdl
    session = bcdl.load(sys.argv[1]).to_onnxruntime(options)
else:
    session = onnxruntime.InferenceSession(sys.argv[1], options)
seconds = time.process_time() - start
session.run(None, dict(numpy.load(sys.argv[2])))
peak = next(line for line in open("/proc/self/status") if line.startswith("VmHWM"))
print(json.dumps([int(peak.split()[1]) * 1024 / 1e6, seconds]))
"""

Feed = dict[str, Array]


class Data(NamedTuple):
    keys: list[str]  # of `bcdl compress`
    tests: dict[str, list[Feed]]  # the first are timed
    labels: list[int]
    calibration: list[Feed]  # for the peer, if it needs any


def texts(given: Any, work: Path, tokenizer: Any) -> Data:
    def rows(split: str) -> list[list[str]]:
        lines = Path(given.sst2, f"{split}.tsv").read_text("utf-8").splitlines()
        return [line.split("\t") for line in lines[1:]]

    def feeds(lines: list[str]) -> list[Feed]:
        return [dict(tokenizer([line], truncation=True, return_tensors="np")) for line in lines]

    sentences = [text for text, _ in rows("train") if text.strip().endswith(" .")]  # no phrases
    (work / "sentences.txt").write_text("\n".join(sentences), "utf-8")
    tests = {"sentences": feeds([text for text, _ in rows("dev")])}
    if given.wikitext:
        lines = Path(given.wikitext, "test.txt").read_text("utf-8").splitlines()
        tests["paragraphs"] = feeds([line for line in lines if len(line) > 600][::8][:PARAGRAPHS])
    labels = [int(label) for _, label in rows("dev")]
    return Data(["data=text", f"data.path={work / 'sentences.txt'}"], tests, labels, [])


def images(given: Any, work: Path, processor: Any) -> Data:
    def feeds(pictures: list[Image.Image]) -> list[Feed]:
        return [{"pixel_values": processor(each)["pixel_values"].numpy()} for each in pictures]

    arrays = np.load(given.cifar10)
    train = [*map(Image.fromarray, arrays["x_train"][:CALIBRATION_IMAGES])]
    (work / "images").mkdir(exist_ok=True)
    for number, picture in enumerate(train):
        picture.save(work / f"images/{number}.png")
    tests = {"images": feeds([*map(Image.fromarray, arrays["x_test"][:TEST_IMAGES])])}
    return Data(["data=image_folder", f"data.path={work / 'images'}"], tests, [], feeds(train))


class Reader:
    def __init__(self, feeds: list[Feed]) -> None:
        self.feeds = iter(feeds)

    def get_next(self) -> Feed | None:
        return next(self.feeds, None)


def peers(pretrained: Pretrained, data: Data) -> dict[str, Callable[[Path], Any]]:
    """Each writes its model. "Fused" ones start from bcdl's own graph, with floats in it."""
    model = keep_output(pretrained.model, pretrained.pooling or "logits")
    first = next(iter(data.tests.values()))[0]
    example = {key: torch.tensor(x).repeat_interleave(2, 0) for key, x in first.items()}

    def floats(path: Path) -> None:
        sides = {
            key: dict.fromkeys(range(2 if x.dim() == 2 else 1), torch.export.Dim.AUTO)
            for key, x in example.items()
        }
        options: Any = {"dynamic_shapes": sides, "external_data": False, "verbose": False}
        torch.onnx.export(model, (), path, kwargs=example, **options)
        exported = onnx.load(path)
        del exported.graph.value_info[:]  # the quantiser transposes weights, and trips on these
        onnx.save(exported, path)

    def fused(path: Path) -> None:
        template, tensors = traced(model, example, "logits"), model.state_dict()
        graph = template.graph
        for port in [port for port in graph.input if port.name.startswith(HELD)]:
            array = tensors[port.name.removeprefix(HELD)].numpy()
            graph.initializer.append(onnx.numpy_helper.from_array(array, port.name))
            graph.input.remove(port)
        onnx.save(template, path)
        options = onnxruntime.SessionOptions()  # folds the weights' transposes
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
        options.optimized_model_filepath = str(folded := path.with_suffix(".folded"))
        onnxruntime.InferenceSession(path, options)
        quantization.quantize_dynamic(onnx.load(folded), path, ["MatMul", "Gather"], **DYNAMIC)
        folded.unlink()

    def int8(path: Path) -> None:
        source = path.with_name("floats.onnx")
        if not data.calibration:
            return quantization.quantize_dynamic(source, path, **DYNAMIC)
        options = {"per_channel": True, "activation_type": quantization.QuantType.QUInt8}
        return quantization.quantize_static(source, path, Reader(data.calibration), **options)

    def four_bits(path: Path) -> None:
        options = {"op_types_to_quantize": ("MatMul", "Gather"), "accuracy_level": 4}
        source = onnx.load(path.with_name("floats.onnx"))
        quantizer = MatMulNBitsQuantizer(source, block_size=32, is_symmetric=True, **options)
        quantizer.process()
        quantizer.model.save_model_to_file(str(path))

    dense = {} if data.calibration else {"int8, fused": fused, "4 bits": four_bits}
    return {"floats": floats, "int8": int8, **dense}


def from_weights(name: str, file: str, work: Path, folder: Path) -> None:
    model, tokenizer, *_ = load(name)
    lines = (work / "sentences.txt").read_text("utf-8").splitlines()[:CALIBRATION_TEXTS]
    batch = dict(tokenizer(lines, padding=True, return_tensors="pt"))
    options: Any = {"runtime": "onnx", "processor": tokenizer, "max_bytes": TUNED_BYTES}
    small = bcdl.compress(bcdl.load(file).load_into(model), batch, calibration=batch, **options)
    folder.mkdir(exist_ok=True)
    small.save(folder / "model.bcdl")


def exported(folder: Path) -> Path:
    export = f"file={folder / 'model.bcdl'}", f"out={folder / 'onnx'}", "overwrite=true"
    assert not cli.main(["export", "format=onnx", "allow_worse=true", *export])
    return folder / "onnx/model.onnx"


def quality(embeds: bool, data: Data, ours: list[Array], theirs: list[Array]) -> str:
    if embeds:  # they have length 1
        cosines = (f"{(a * b).sum(1).mean():.4f}" for a, b in zip(ours, theirs, strict=True))
        nearest = (np.argsort(-x[0] @ x[0].T)[:, 1:11] for x in (ours, theirs))
        kept = np.mean([len({*a} & {*b}) for a, b in zip(*nearest, strict=True)])
        return f"cosine {', '.join(cosines)}; {10 * kept:.1f}% of neighbours"
    if data.labels:
        return f"{100 * np.mean(ours[0].argmax(1) == data.labels):.2f}% right"
    p, q = (torch.tensor(x[0]).log_softmax(1) for x in (theirs, ours))
    same = (p.argmax(1) == q.argmax(1)).float().mean()
    return f"{same:.1%} the same answer, {(p.exp() * (p - q)).sum(1).mean():.3f} nats"


def latencies(sessions: dict[str, Any], feeds: list[Feed]) -> dict[str, list[float]]:
    """The median milliseconds, and the median ratio to int8's in the same turn."""
    turns = np.zeros((TURNS, len(sessions)))
    for turn, place in np.ndindex(turns.shape):
        session = [*sessions.values()][place]
        session.run(None, feeds[0])
        start = time.process_time()
        for feed in feeds:
            session.run(None, feed)
        turns[turn, place] = 1000 * (time.process_time() - start) / len(feeds)
    ratios = turns / turns[:, [list(sessions).index("int8")]]
    return dict(zip(sessions, np.median([turns, ratios], 1).T.tolist(), strict=True))


def alone(model: Path, feed: Path) -> str:
    command = [sys.executable, "-c", ALONE, str(model), str(feed)]
    return "{:.0f} MB, {:.2f} s".format(*json.loads(subprocess.check_output(command)))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("model", choices=NAMES)
    parser.add_argument("work", type=Path)
    parser.add_argument("files", nargs="*")
    for source in ("--sst2", "--wikitext", "--cifar10"):
        parser.add_argument(source)
    given = parser.parse_intermixed_args()
    torch.set_num_threads(1)
    logging.disable(logging.WARNING)  # the quantisers tell of every node
    (work := given.work / given.model).mkdir(parents=True, exist_ok=True)
    pretrained = load(NAMES[given.model])
    data = (images if given.model == "resnet18" else texts)(given, work, pretrained.processor)

    models: dict[str, Path] = {}
    for name, write in peers(pretrained, data).items():
        if not (path := models.setdefault(name, work / f"{name}.onnx")).exists():
            write(path)
    embeds = bool(pretrained.pooling)
    del pretrained, write
    for keys in given.files:
        name, folder = (
            NAMES[given.model],
            work / re.sub("[, ]", "_", Path(keys).name.replace("=", "-")),
        )
        if (folder / "model.bcdl").exists():
            pass
        elif keys.endswith(".bcdl"):
            from_weights(name, keys, work, folder)
        else:
            words = f"net.name={name}", *data.keys, *keys.split(","), f"out={folder}"
            assert not cli.main(["compress", "net=hub", "runtime=onnx", *words])
        models[keys] = exported(folder)

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    sessions = {name: onnxruntime.InferenceSession(path, options) for name, path in models.items()}
    timed = next(iter(data.tests.values()))[:TIMED]
    times, outputs = latencies(sessions, timed), {}
    np.savez(feed := work / "feed.npz", allow_pickle=False, **timed[0])
    print("\n| | Download, MB | ms | Of int8's | Peak, and load | Quality |\n" + "|---" * 6 + "|")
    for name, path in models.items():
        outputs[name] = [
            np.concatenate([sessions[name].run(None, each)[0] for each in feeds])
            for feeds in data.tests.values()
        ]
        own, cost = path.parents[1] / "model.bcdl", alone(path, feed)
        if name in given.files:
            size, cost = f"{own.stat().st_size / 1e6:.2f}", f"{cost}; unexported {alone(own, feed)}"
        else:
            content = path.read_bytes()
            size = f"{len(content) / 1e6:.1f} ({len(gzip.compress(content, 6)) / 1e6:.1f} by gzip)"
        scored = quality(embeds, data, outputs[name], outputs["floats"])
        print(
            f"| {name} | {size} | {times[name][0]:.2f} | {times[name][1]:.2f} | {cost} | {scored} |"
        )


if __name__ == "__main__":
    main()
