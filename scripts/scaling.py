"""Time and peak memory for a bfloat16 Llama with random weights, as it grows.

    python scripts/scaling.py calibrate --blocks 4 40
    python scripts/scaling.py file --width 2048 --blocks 19 --words 24000

`calibrate` is runtime=gguf bits=4 on random tokens. `file` writes a file without data, and loads it
into a model. Each row is a process of its own.
"""

import argparse
import multiprocessing
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from pretrained import Record, measured

WINDOWS, WINDOW, HEAD = 5, 256, 64


def llama(width: int, blocks: int, words: int) -> Any:
    import torch
    from transformers import AutoModelForCausalLM, LlamaConfig

    sizes = Record(hidden_size=width, intermediate_size=width * 11 // 4, vocab_size=words)
    config = LlamaConfig(
        num_hidden_layers=blocks, num_attention_heads=width // HEAD, use_cache=False, **sizes
    )
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def calibrate(model: Any, path: Path) -> None:
    import torch
    from tokenizers import ByteLevelBPETokenizer
    from transformers import PreTrainedTokenizerFast

    import bcdl

    tokenizer = PreTrainedTokenizerFast(tokenizer_object=ByteLevelBPETokenizer({"a": 0}, []))
    batches = list(torch.randint(model.config.vocab_size, (WINDOWS, 1, WINDOW)))
    options: Record = {"runtime": "gguf", "bits": 4, "processor": tokenizer, "allow_worse": True}
    bcdl.compress(model, batches[0], calibration=batches, **options).save(path)


def write(model: Any, path: Path) -> None:
    import torch

    import bcdl

    bcdl.compress(model, torch.zeros(1, 2).long(), weights_only=True).save(path)


def load(model: Any, path: Path) -> None:
    import bcdl

    last = model.model.layers[-1].mlp.up_proj.weight.data
    before = last.float()
    last.zero_()
    bcdl.load(path).load_into(model)
    assert (last - before).norm() < 0.05 * before.norm()


def row(stage: Callable[..., None], path: Path, width: int, blocks: int, words: int) -> str:
    record = Record()
    with measured(record, "imports"):
        llama(HEAD, 1, 24_000)
    model = llama(width, blocks, words)
    with measured(record, "used"):
        stage(model, path)
    weights, used = model.num_parameters(), record["used"]
    cells = [stage.__name__, width, blocks, f"{weights:,}", f"{2 * weights / 1e9:.2f}"]
    sizes = path.stat().st_size, record["imports"]["peak_bytes"], used["peak_bytes"]
    cells += [f"{size / 1e9:.2f}" for size in sizes]
    return f"| {' | '.join(map(str, cells))} | {used['cpu_seconds']:.0f} |"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("what", choices=["calibrate", "file"])
    parser.add_argument("--blocks", nargs="+", type=int, default=[4, 40])
    parser.add_argument("--width", type=int, default=256)
    parser.add_argument("--words", type=int, default=60_000)
    options = parser.parse_args()
    print("| | Width | Blocks | Weights | Model, GB | File, GB | Imports, GB | Peak, GB | CPU s |")
    print("|---|" + "--:|" * 8)
    with TemporaryDirectory() as folder, multiprocessing.Pool(1, maxtasksperchild=1) as pool:
        for blocks in options.blocks:
            for stage in (write, load) if options.what == "file" else (calibrate,):
                given = stage, Path(folder, "model.bcdl"), options.width, blocks, options.words
                print(pool.apply(row, given), flush=True)


if __name__ == "__main__":
    main()
