"""Whisper through `format=transformers`: the folder's transcripts against the float model's.

    python scripts/transcripts.py WORK SST2_FOLDER max_bytes=20000000

The speech is SST-2's sentences, read by four voices of the `flite` program. Further words are keys
of `bcdl compress`. What WORK holds already is not made again.
"""

import subprocess
import sys
from itertools import cycle
from pathlib import Path

import soundfile
import torch
from transformers import AutoModelForSpeechSeq2Seq, AutoProcessor

from bcdl import cli

NAME = "openai/whisper-tiny"
VOICES = "slt", "rms", "awb", "kal16"  # those at 16 kHz
CALIBRATED, TESTED, BATCH = 48, 8, 8  # clips


def spoken(table: Path, folder: Path, count: int) -> dict[Path, str]:
    texts = (line.split("\t")[0].strip() for line in table.read_text("utf-8").splitlines()[1:])
    whole = [text.replace(" '", "'").replace(" n't", "n't") for text in texts if text[-2:] == " ."]
    clips = {folder / f"{number}.wav": text for number, text in enumerate(whole[:count])}
    folder.mkdir(parents=True, exist_ok=True)
    for (path, text), voice in zip(clips.items(), cycle(VOICES)):
        if not path.exists():
            subprocess.run(["flite", "-voice", voice, "-t", text, "-o", path], check=True)
    return clips


def transcribed(name: str, clips: list[Path]) -> list[str]:
    model = AutoModelForSpeechSeq2Seq.from_pretrained(name)
    processor, texts = AutoProcessor.from_pretrained(name), []
    for start in range(0, len(clips), BATCH):
        sounds = [soundfile.read(path)[0] for path in clips[start : start + BATCH]]
        tokens = model.generate(**processor(sounds, sampling_rate=16_000, return_tensors="pt"))
        texts += processor.batch_decode(tokens, skip_special_tokens=True)
    return texts


def words(text: str) -> list[str]:
    return "".join(x if x.isalnum() or x == "'" else " " for x in text.lower()).split()


def edits(ours: list[str], theirs: list[str]) -> int:
    """Levenshtein's distance."""
    row = list(range(len(theirs) + 1))
    for word in ours:
        above, row = row, [row[0] + 1]
        for place, other in enumerate(theirs):
            row.append(min(row[-1] + 1, above[place + 1] + 1, above[place] + (word != other)))
    return row[-1]


def word_error(ours: list[str], theirs: list[str]) -> str:
    total = sum(len(words(text)) for text in theirs)
    return f"{sum(map(edits, map(words, ours), map(words, theirs))) / total:.1%} of {total} words"


def main(work: Path, sst2: Path, keys: list[str]) -> None:
    torch.set_num_threads(1)
    spoken(sst2 / "train.tsv", work / "train", CALIBRATED)
    clips, out = spoken(sst2 / "dev.tsv", work / "test", TESTED), work / "_".join(["small", *keys])
    if not (file := out / "model.bcdl").exists():
        data = "data=audio_folder", f"data.path={work / 'train'}"
        assert not cli.main(["compress", "net=hub", f"net.name={NAME}", *data, f"out={out}", *keys])
    export = f"file={file}", f"out={out / 'folder'}", "overwrite=true"
    assert not cli.main(["export", "format=transformers", *export])

    theirs, ours = (transcribed(name, list(clips)) for name in (NAME, str(out / "folder")))
    truth, same = list(clips.values()), sum(map(list.__eq__, map(words, ours), map(words, theirs)))
    print(
        f"\n{file.stat().st_size:,} bytes. {same} of {len(ours)} transcripts have the same words."
    )
    print(f"The file against the model: {word_error(ours, theirs)}")
    print(f"Against the text: model {word_error(theirs, truth)}, file {word_error(ours, truth)}")


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3:])
