"""Compares runtime=gguf with llama-quantize, by llama.cpp's own divergence from the float16 model.

    python scripts/llama_cpp.py FOLDER WIKITEXT2_FOLDER SST2_FOLDER

llama.cpp's programs must be on the PATH. Its importance matrix comes from the very windows of text
that bcdl gets. What is in FOLDER already is not made again.
"""

import argparse
import csv
import os
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

TEXTS = ("WikiText-2", "SST-2")


def run(*command: object) -> str:
    words = list(map(str, command))
    done = subprocess.run(words, capture_output=True, text=True, errors="replace", check=False)
    if done.returncode:
        sys.exit(f"{' '.join(words)} failed:\n{done.stderr[-2000:]}")
    return done.stdout + done.stderr


def prepare(arguments: argparse.Namespace) -> None:
    """The texts, and the model in float16."""
    from bcdl.capture.state import state_of
    from bcdl.data import text
    from bcdl.export.gguf.file import write
    from bcdl.nets.hub.pretrained import load

    folder = arguments.folder
    model, tokenizer, _, attachments = load(arguments.model)
    source = text.load(arguments.wikitext2 / "valid.txt", limit=arguments.windows)
    windows = (tokenizer.decode(window["input_ids"][0]) for window in source.windows(tokenizer))
    with (arguments.sst2 / "dev.tsv").open(encoding="utf-8") as lines:
        rows = list(csv.DictReader(lines, delimiter="\t", quoting=csv.QUOTE_NONE))
    texts = {
        "calibration": "".join(windows) + source.content[:500],  # so that the last one stays whole
        TEXTS[0]: (arguments.wikitext2 / "test.txt").read_text("utf-8")[:100_000],
        TEXTS[1]: "\n".join(row["sentence"] for row in rows),
    }
    for name, content in texts.items():
        (folder / f"{name}.txt").write_text(content, "utf-8")
    write(replace(state_of(model), attachments=attachments), folder)
    (folder / "model.gguf").rename(folder / "F16.gguf")


def same_tokens(model: Path, text: Path, name: str) -> bool:
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    own = Tokenizer.from_file(hf_hub_download(name, "tokenizer.json"))
    said = run("llama-tokenize", "-m", model, "-f", text, "--ids", "--no-escape", "--log-disable")
    return str(own.encode(text.read_text("utf-8")).ids) in said


def ours(arguments: argparse.Namespace, key: str) -> tuple[Path, Path]:
    out, bcdl = arguments.folder / key.replace("=", "_"), (sys.executable, "-m", "bcdl")
    if not (out / "model.bcdl").exists():
        data = f"data.path={arguments.wikitext2 / 'valid.txt'}", f"data.limit={arguments.windows}"
        keys = "net=hub", f"net.name={arguments.model}", "data=text", *data, "runtime=gguf"
        job = subprocess.Popen([*bcdl, "compress", *keys, key, f"out={out}"])
        used = os.wait4(job.pid, 0)[2]
        print(
            f"{used.ru_utime + used.ru_stime:.0f} CPU s, peak {used.ru_maxrss * 1024 / 1e9:.2f} GB"
        )
    if not (out / "export/model.gguf").exists():
        run(*bcdl, "export", f"file={out / 'model.bcdl'}", "format=gguf", f"out={out / 'export'}")
    return out / "export/model.gguf", out / "model.bcdl"


def theirs(arguments: argparse.Namespace, kind: str) -> Path:
    folder = arguments.folder
    matrix, path = folder / "imatrix.gguf", folder / f"{kind}.gguf"
    if not matrix.exists():
        text = "-f", folder / "calibration.txt", "--chunks", arguments.windows, "--no-ppl"
        run("llama-imatrix", "-m", folder / "F16.gguf", *text, *arguments.common, "-o", matrix)
    if not path.exists():
        run("llama-quantize", "--imatrix", matrix, folder / "F16.gguf", path, kind, 1)
    return path


def divergence(arguments: argparse.Namespace, model: Path, text: str) -> str:
    folder = arguments.folder
    base, log = folder / f"{text}.logits", model.with_suffix(f".{text}.log")
    options = *arguments.common, "--chunks", arguments.scored, "--kl-divergence-base", base
    if not base.exists():
        run("llama-perplexity", "-m", folder / "F16.gguf", "-f", folder / f"{text}.txt", *options)
    if not log.exists():
        log.write_text(run("llama-perplexity", "-m", model, *options, "--kl-divergence"), "utf-8")
    ((mean, error),) = re.findall(r"Mean +KLD: +(\S+) ± +(\S+)", log.read_text("utf-8"))
    return f"{float(mean):.4f} ± {float(error):.4f}"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    for name in ("folder", "wikitext2", "sst2"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--windows", type=int, default=16, help="of 512 tokens, to calibrate on")
    parser.add_argument("--scored", type=int, default=8, help="windows of each text")
    parser.add_argument("--kinds", nargs="*", default=["IQ4_NL", "Q4_K_M"], help="llama-quantize's")
    parser.add_argument("--keys", nargs="*", default=["bits=4"], help="bcdl's, one for each file")
    parser.set_defaults(common=("-c", 512, "-b", 512, "-t", 1))
    arguments = parser.parse_args()
    folder = arguments.folder
    folder.mkdir(parents=True, exist_ok=True)
    if not (folder / "F16.gguf").exists():
        prepare(arguments)

    files = {f"bcdl {key}": ours(arguments, key) for key in arguments.keys}
    files |= {f"llama-quantize {kind}": (theirs(arguments, kind),) * 2 for kind in arguments.kinds}
    print(f"| | GGUF, bytes | Download, bytes | {' | '.join(TEXTS)} |\n|---|" + "--:|" * 4)
    for name, pair in files.items():
        cells = [f"{path.stat().st_size:,}" for path in pair]
        cells += [divergence(arguments, pair[0], text) for text in TEXTS]
        print(f"| {name} | {' | '.join(cells)} |", flush=True)
    first = next(iter(files.values()))[0]
    for text in TEXTS:
        same = same_tokens(first, folder / f"{text}.txt", arguments.model)
        print(f"On {text}, its tokens are {'' if same else 'NOT '}those of the model's tokenizer.")


if __name__ == "__main__":
    main()
