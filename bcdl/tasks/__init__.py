"""What a model predicts, and how that is scored."""

from typing import Literal

# The file stores a position in this list: append only.
Kind = Literal["classification", "binary", "multilabel", "regression", "embedding"]
