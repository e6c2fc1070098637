"""Compression without training: each layer is refitted and rounded in turn, from a few hundred
inputs. docs/pretrained.md describes the method."""

from bcdl.compression.calibration.calibration import Calibration

__all__ = ["Calibration"]
