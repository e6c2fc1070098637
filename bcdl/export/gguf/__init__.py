"""A language model of the Llama family as a GGUF file, for llama.cpp. It needs no torch."""

from importlib.util import find_spec

from bcdl.errors import require


def require_gguf(who: str) -> None:
    require(find_spec("gguf"), f"{who} needs the gguf package. Run: pip install 'bcdl[gguf]'")
