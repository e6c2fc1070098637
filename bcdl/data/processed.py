"""A folder of images or sounds, through a model's own processor."""

from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from random import Random
from typing import Any, NamedTuple

import torch
from PIL import Image

from bcdl.data.images import find_images, measure, read_image
from bcdl.data.sounds import find_sounds, rate_and_seconds, read_sound
from bcdl.errors import BcdlError, require
from bcdl.tasks.task import IGNORED

Batch = dict[str, Any]

_FEWEST = 2  # one to calibrate on, and one to check on
_LONGEST = 30  # seconds, which is all that Whisper hears
_BATCH = 8  # that are generated for at once


class Medium(NamedTuple):
    things: str
    find: Callable[[Path], list[Path]]
    process: Callable[[Any, Path], Any]
    usual_limit: int

    def files(self, path: str | None, limit: int | None) -> list[Path]:
        """A random choice, from any depth."""
        if path is None or not (root := Path(path).expanduser()).is_dir():
            raise BcdlError(f"There is no folder {path or 'given'}. Set data.path=FOLDER.")
        files = self.find(root)
        require(len(files) >= _FEWEST, f"{root} holds {len(files)} {self.things}. Give more.")
        return sorted(Random(0).sample(files, min(limit or self.usual_limit, len(files))))


def _image(processor: Any, path: Path) -> Any:
    pixels = read_image(path, *measure(path)[:2], 3)
    return getattr(processor, "image_processor", processor)(
        Image.fromarray(pixels), return_tensors="pt"
    )


def _sound(processor: Any, path: Path) -> Any:
    extractor = getattr(processor, "feature_extractor", processor)
    rate, seconds = extractor.sampling_rate, min(rate_and_seconds(path)[1], _LONGEST)
    samples = read_sound(path, rate, max(1, round(seconds * rate))).astype("float32") / (1 << 15)
    return extractor(samples, sampling_rate=rate, return_tensors="pt")


IMAGES, SOUNDS = (
    Medium("images", find_images, _image, 512),
    Medium("sounds", find_sounds, _sound, 128),
)


def labels_of(files: list[Path], classes: Mapping[int, str]) -> list[int] | None:
    """If each file's folder has the name of one of the model's classes."""
    numbers = {name: number for number, name in classes.items()}
    named = len(numbers) == len(classes) and all(file.parent.name in numbers for file in files)
    return [numbers[file.parent.name] for file in files] if named else None


@torch.no_grad()
def with_answers(model: Any, batch: Batch, longest: int) -> Batch:
    """An encoder-decoder's decoder reads what the model itself generates."""
    given = {key: x.to(model.device) for key, x in batch.items()}
    given = {key: x.to(model.dtype) if x.is_floating_point() else x for key, x in given.items()}
    tokens = model.generate(
        **given, max_length=longest, num_beams=1, do_sample=False, return_dict_in_generate=True
    )["sequences"].cpu()
    ends = model.generation_config.eos_token_id
    ended = torch.isin(tokens[:, :-1], torch.tensor(IGNORED if ends is None else ends))
    ended[:, 0] = False  # some start with the token that they end with
    real = ended.cumsum(1) == 0
    return batch | {"decoder_input_ids": tokens[:, :-1], "decoder_attention_mask": real.long()}


def joined(batches: list[Batch]) -> Iterator[Batch]:
    """Neighbours of one shape, in larger batches."""
    for start in range(0, len(batches), _BATCH):
        some = batches[start : start + _BATCH]
        if len({tuple(x.shape for x in batch.values()) for batch in some}) > 1:
            yield from some
        else:
            yield {key: torch.cat([batch[key] for batch in some]) for key in some[0]}
