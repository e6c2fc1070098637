"""`net=hub`: a model of transformers, by its name on the Hugging Face Hub or in a folder. Only
classes that the installed transformers holds are built, so no code comes from either."""

from importlib.util import find_spec

from bcdl.errors import require


def require_transformers(who: str) -> None:
    require(find_spec("transformers"), f"{who} needs transformers. Run: pip install 'bcdl[hub]'")
