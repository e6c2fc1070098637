"""Runs a model once before it is exported, which is slow and knows no tensor's values."""

from collections.abc import Callable, Iterable
from typing import Any
from weakref import WeakValueDictionary

from torch import Tensor
from torch.overrides import TorchFunctionMode

from bcdl.capture.calls import tensors_in
from bcdl.capture.refusal import UNKNOWN_OP

_QUESTIONS = {"__bool__", "__float__", "__int__", "__index__", "item", "tolist"}
_HOPELESS = {
    **dict.fromkeys(_QUESTIONS, "it branches on its data, or takes a Python number from it"),
    "embedding": "it looks up integers, such as token ids, and a graph computes with floats",
    **dict.fromkeys(("multi_head_attention_forward", "scaled_dot_product_attention"), UNKNOWN_OP),
    **dict.fromkeys(("matmul", "bmm", "baddbmm", "einsum"), UNKNOWN_OP),
    **dict.fromkeys(("lstm", "gru", "rnn_tanh", "rnn_relu", "conv3d"), UNKNOWN_OP),
}


class Hopeless(Exception):
    """Its arguments are an op that no graph can hold, and the reason."""


class Rehearsal(TorchFunctionMode):
    """Stops at the first op that marks a transformer or a recurrent net. Keeps the `answers` to
    what Python asks of constant tensors, as torchvision's Normalize does of its deviations."""

    def __init__(self, inputs: Iterable[Tensor]) -> None:
        super().__init__()
        self.varying = WeakValueDictionary({id(x): x for x in inputs})
        self.answers: list[Any] = []

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name = getattr(func, "__name__", "")
        varies = any(id(x) in self.varying for x in tensors_in((args, kwargs)))
        if varies and name in _HOPELESS:
            raise Hopeless(name.strip("_"), _HOPELESS[name])
        result = func(*args, **kwargs or {})
        if varies:
            written = args[0] if name == "__setitem__" else result
            self.varying.update({id(x): x for x in tensors_in(written)})
        elif name in _QUESTIONS:
            self.answers.append(result)
        return result


class Prompter(TorchFunctionMode):
    """Gives a rehearsal's answers again, in order."""

    def __init__(self, answers: list[Any]) -> None:
        super().__init__()
        self.answers = list(answers)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if self.answers and getattr(func, "__name__", "") in _QUESTIONS:
            return self.answers.pop(0)
        return func(*args, **kwargs or {})
