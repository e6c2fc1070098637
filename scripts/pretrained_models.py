"""The worker of pretrained.py that holds the models, their data and their scores."""

import csv
import runpy
from collections.abc import Callable
from math import exp
from pathlib import Path
from random import Random
from typing import Any, NamedTuple

import numpy as np
import torch
from pretrained import Record, job, measured
from safetensors.torch import load_file
from torch import Tensor, nn

import bcdl

IMAGES, SENTENCES = 512, 768  # to calibrate on
WINDOW, CALIBRATION_WINDOWS, TEST_WINDOWS = 512, 32, 32  # of tokens
BATCH = 32
DISTILBERT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"


class Benchmark(NamedTuple):
    model: nn.Module
    calibration: list[Any]  # batches of training inputs, without labels
    score: Callable[[Any], float]  # of the model, or of one decoded from a file
    weights_only: bool = True


def resnet8(sources: Record) -> Benchmark:
    path, _, name = sources["net"].rpartition(":")
    model = runpy.run_path(path)[name]()
    model.load_state_dict(load_file(sources["weights"]))
    data = np.load(sources["data"])

    def batches(images: Any) -> list[Tensor]:
        return list(torch.tensor(images).permute(0, 3, 1, 2).float().contiguous().split(BATCH))

    def score(net: Any) -> float:
        logits = torch.cat([torch.as_tensor(net(batch)) for batch in batches(data["x_test"])])
        return accuracy(logits, data["y_test"].ravel().tolist())

    return Benchmark(model.eval(), batches(data["x_train"][:IMAGES]), score, weights_only=False)


def distilbert(sources: Record) -> Benchmark:
    from transformers import AutoModelForSequenceClassification

    def score(net: Any) -> float:
        rows = _sst2(sources, "dev")
        logits = torch.cat([net(**batch).logits for batch in _tokenised(rows)])
        return accuracy(logits, [int(row["label"]) for row in rows])

    model = AutoModelForSequenceClassification.from_pretrained(DISTILBERT)
    rows = Random(0).sample(_sst2(sources, "train"), SENTENCES)
    return Benchmark(model.eval(), _tokenised(rows), score)


def whole_sentences(sources: Record, count: int) -> list[dict[str, Tensor]]:
    """Most training rows are short phrases. These have ten words or more, and a full stop."""
    rows = [row for row in _sst2(sources, "train") if len(row["sentence"].split()) >= 10]
    return _tokenised(
        Random(0).sample([r for r in rows if r["sentence"].strip()[-1] == "."], count)
    )


def _sst2(sources: Record, split: str) -> list[dict[str, str]]:
    with Path(sources["data"], f"{split}.tsv").open(encoding="utf-8") as lines:
        return list(csv.DictReader(lines, delimiter="\t", quoting=csv.QUOTE_NONE))


def _tokenised(rows: list[dict[str, str]]) -> list[dict[str, Tensor]]:
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(DISTILBERT)
    rows.sort(key=lambda row: len(row["sentence"]))  # for less padding
    texts = [row["sentence"] for row in rows]
    pieces = (texts[start : start + BATCH] for start in range(0, len(texts), BATCH))
    return [dict(tokenizer(piece, padding=True, return_tensors="pt")) for piece in pieces]


def distilgpt2(sources: Record) -> Benchmark:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    name = "distilbert/distilgpt2"
    tokenizer = AutoTokenizer.from_pretrained(name)

    def windows(split: str) -> list[Tensor]:
        text = Path(sources["data"], f"{split}.txt").read_text(encoding="utf-8")
        tokens = tokenizer(text, verbose=False)["input_ids"]
        return list(torch.tensor(tokens).unfold(0, WINDOW, WINDOW)[:, None])

    def score(net: Any) -> float:
        losses = [
            nn.functional.cross_entropy(net(tokens).logits[0, :-1], tokens[0, 1:]).item()
            for tokens in windows("test")[:TEST_WINDOWS]
        ]
        return exp(sum(losses) / len(losses))

    model = AutoModelForCausalLM.from_pretrained(name, use_cache=False)
    return Benchmark(model.eval(), Random(0).sample(windows("valid"), CALIBRATION_WINDOWS), score)


def accuracy(logits: Tensor, labels: list[int]) -> float:
    return 100 * (logits.argmax(dim=1) == torch.tensor(labels)).double().mean().item()


@torch.no_grad()
def fold_statistics(model: nn.Module) -> None:
    """Moves BatchNorm's statistics into its parameters, as NNC's own folding does, so that the
    parameters are all that NNCodec must store. A tied one is among them once."""
    for norm in model.modules():
        if isinstance(norm, nn.BatchNorm2d):
            statistics = dict(norm.named_buffers())
            norm.weight.div_((statistics["running_var"] + norm.eps).sqrt())
            norm.bias.sub_(norm.weight * statistics["running_mean"])
            statistics["running_mean"].zero_()
            statistics["running_var"].fill_(1 - norm.eps)


def write(benchmark: Benchmark, file: Path, record: Record) -> None:
    options = {"weights_only": benchmark.weights_only, "allow_worse": True} | record["options"]
    if record["arm"] == "bcdl":
        options["calibration"] = benchmark.calibration
    if "epochs" in options:
        options["tune"] = bcdl.Tuning(epochs=options.pop("epochs"), batch_size=BATCH)
    with measured(record, "write"):
        small = bcdl.compress(benchmark.model, benchmark.calibration[0], **options)
        small.save(file)
    record |= {"bytes": file.stat().st_size, "check": str(small.check)}


def load(benchmark: Benchmark, file: Path, record: Record) -> Any:
    for parameter in benchmark.model.parameters():
        parameter.fill_(torch.nan)  # so that whatever the file lacks shows in the score
    with measured(record, "load"):
        small = bcdl.load(file)
        layers = (small.state if small.weights_only else small.program).layers.values()
        floats = [layer.weights.real for layer in layers]  # which is where NNCodec ends
    del floats
    return small.load_into(benchmark.model) if small.weights_only else small.predict


def main() -> None:
    with job() as (stage, folder, record):
        build = {"resnet8": resnet8, "distilbert": distilbert, "distilgpt2": distilgpt2}
        benchmark = build[record["model"]](record["sources"])
        net, parameters = benchmark.model, dict(benchmark.model.named_parameters())
        if stage == "write":
            write(benchmark, folder / "model.bcdl", record)
            return
        torch.set_grad_enabled(False)
        if stage == "export":
            fold_statistics(net)
            arrays: Record = {name: tensor.detach().numpy() for name, tensor in parameters.items()}
            np.savez(folder / "float.npz", **arrays)
            tables = (name for name, m in net.named_modules() if isinstance(m, nn.Embedding))
            record["embeddings"] = [f"{name}.weight" for name in tables]
            return
        if stage == "import":
            fold_statistics(net)
            decoded = np.load(folder / "decoded.npz")
            for name, parameter in parameters.items():
                parameter.copy_(torch.from_numpy(decoded[name]))
        elif stage == "load":
            net = load(benchmark, folder / "model.bcdl", record)
        else:
            record["bytes"] = sum(parameter.nbytes for parameter in parameters.values())
        record["quality"] = benchmark.score(net)


if __name__ == "__main__":
    main()
