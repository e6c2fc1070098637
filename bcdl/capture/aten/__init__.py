"""What each of torch's ATen operators becomes in a program: one rule each, by family."""

from bcdl.capture.aten import audio, elementwise, layers, moves
from bcdl.capture.aten.call import RULES, Call

__all__ = ["RULES", "Call", "audio", "elementwise", "layers", "moves"]
