"""Random changes to a batch of inputs as a net takes them, drawn on the batch's own device.

Images are filled from their own edges, so pixels may be on any scale, and any background stays.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from math import radians
from typing import Annotated, ClassVar

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor

from bcdl.errors import require
from bcdl.graph.program import Signature

Share = Annotated[float, Field(ge=0, lt=1)]

_SHORTEST_CLIP = 256  # samples; a shorter row is more likely to be features


class Augmentation(ABC):
    name: ClassVar[str]

    @abstractmethod
    def __call__(self, x: Tensor) -> Tensor: ...

    def check(self, signature: Signature) -> None:
        """Refuses examples of another kind."""
        shape = signature.net_shape
        require(
            len(shape) == 3 and min(shape[1:]) > 1,
            f"augment={self.name} moves the pixels of images, but an example has the shape "
            f"{shape}, and not (channels, height, width). Use augment=none, or for sound, audio.",
        )


@dataclass(frozen=True)
class Affine(Augmentation):
    """Turns, scales, shears and shifts each image."""

    degrees: Annotated[float, Field(ge=0, lt=360)] = 10.0
    scale: Share = 0.1
    shear: Share = 0.1
    shift: Share = 0.07

    name = "affine"

    def __call__(self, x: Tensor) -> Tensor:
        angle, zoom, slant, right, down = _within_one(x, 5)
        angle, zoom = angle * radians(self.degrees), 1 + zoom * self.scale
        cos, sin, slant = zoom * angle.cos(), zoom * angle.sin(), slant * self.shear
        # The grid runs from -1 to 1 along both sides, however long each is.
        aspect = x.shape[2] / x.shape[3]
        across = (cos, (slant * cos - sin) * aspect, 2 * self.shift * right)
        along = (sin / aspect, slant * sin + cos, 2 * self.shift * down)
        matrices = torch.stack([*across, *along], 1).view(-1, 2, 3)
        grid = F.affine_grid(matrices, list(x.shape), align_corners=False)
        return F.grid_sample(x, grid, padding_mode="border", align_corners=False)


@dataclass(frozen=True)
class CropFlip(Augmentation):
    """Shifts each image by whole pixels, and mirrors half of them from left to right."""

    padding: Annotated[int, Field(ge=0)] = 4
    flip: bool = True

    name = "crop_flip"

    def __call__(self, x: Tensor) -> Tensor:
        for axis in (2, 3):
            side = x.shape[axis]
            shifts = torch.randint(-self.padding, self.padding + 1, (len(x), 1), device=x.device)
            places = (torch.arange(side, device=x.device) + shifts).clamp(0, side - 1)
            if self.flip and axis == 3:
                places = places.where(_within_one(x, 1).T < 0, side - 1 - places)
            places = places[:, None, :, None] if axis == 2 else places[:, None, None]
            x = x.gather(axis, places.expand(x.shape))
        return x

    def check(self, signature: Signature) -> None:
        super().check(signature)
        side = min(signature.net_shape[1:])
        require(
            self.padding < side,
            f"augment.padding={self.padding} would shift an image of {side} pixels out of sight. "
            "Lower it.",
        )


@dataclass(frozen=True)
class Audio(Augmentation):
    """Plays each clip earlier or later, faster or slower, and louder or softer, with some noise."""

    shift: Share = 0.05
    speed: Share = 0.1
    decibels: Annotated[float, Field(ge=0, lt=100)] = 10.0
    noise: Annotated[float, Field(ge=0, allow_inf_nan=False)] = 0.05

    name = "audio"

    def __call__(self, x: Tensor) -> Tensor:
        clips, length = x.reshape(len(x), -1, x.shape[-1]), x.shape[-1]
        start, pace, gain, level = _within_one(x, 4)[..., None, None]
        # Places in the clip, with one sample of silence put before it and two after.
        places = torch.arange(length, device=x.device) * (1 + pace * self.speed)
        places = places.add_(1 + start * self.shift * length).clamp_(0, length + 1)
        padded, before = F.pad(clips, (1, 2)), places.long().expand(clips.shape)
        played = padded.gather(2, before).lerp_(padded[..., 1:].gather(2, before), places.frac_())
        if self.noise:
            loudness = torch.linalg.vector_norm(clips, dim=2, keepdim=True) / length**0.5
            # Half of the clips get none, so that the net also knows true silence.
            played.addcmul_(torch.randn_like(played), loudness * level.relu() * self.noise)
        return played.mul_(10 ** (gain * self.decibels / 20)).reshape(x.shape)

    def check(self, signature: Signature) -> None:
        shape = signature.net_shape
        is_clip = len(shape) <= 2 and shape[-1] >= _SHORTEST_CLIP
        require(
            is_clip and not (signature.pixels or signature.columns),
            f"augment=audio takes clips of {_SHORTEST_CLIP} samples or more, as data=audio_folder "
            f"gives them, and no table or image. An example here has the shape {shape}. "
            "Use augment=none, or for images, affine or crop_flip.",
        )


BY_NAME = {kind.name: kind for kind in (Affine, CropFlip, Audio)}


def _within_one(x: Tensor, count: int) -> Tensor:
    """`count` numbers from -1 to 1 for each example, which lie along the second axis."""
    return x.new_empty(count, len(x)).uniform_(-1, 1)
