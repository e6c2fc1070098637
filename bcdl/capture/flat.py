"""A model as `torch.export` needs it. Export is slow and knows no tensor's values, so the model is
first rehearsed on real ones."""

from collections.abc import Iterable, Sequence
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn

from bcdl.capture.calls import Inputs, call, map_tensors, tensors_in
from bcdl.capture.refusal import UNKNOWN_OP, NoGraph, place_of
from bcdl.errors import BcdlError
from bcdl.torch_internals import Intercept

_QUESTIONS = {"__bool__", "__float__", "__int__", "__index__", "item", "tolist"}
_HOPELESS = {
    **dict.fromkeys(_QUESTIONS, "it branches on its data, or takes a Python number from it"),
    "embedding": "it looks up integers, such as token ids, and a graph computes with floats",
    **dict.fromkeys(("multi_head_attention_forward", "scaled_dot_product_attention"), UNKNOWN_OP),
    **dict.fromkeys(("matmul", "bmm", "baddbmm", "einsum"), UNKNOWN_OP),
    **dict.fromkeys(("lstm", "gru", "rnn_tanh", "rnn_relu", "conv3d"), UNKNOWN_OP),
}


class Flat(nn.Module):
    """The model as a function from tensors to tensors, with its other arguments built in."""

    def __init__(self, model: nn.Module, example: Inputs) -> None:
        super().__init__()
        self.model = model
        self.example = lambda xs: map_tensors(lambda _: next(xs), example)
        self.answers: list[Any] = []
        self.size, self.fixed = 0, False  # of the batch, and whether the model needs that size

    def forward(self, *xs: Tensor) -> list[Tensor]:
        answers = list(self.answers)

        def answer_again(function: Any, args: Any, kwargs: Any) -> Any:
            asks = answers and getattr(function, "__name__", "") in _QUESTIONS
            return answers.pop(0) if asks else function(*args, **kwargs)

        with Intercept(answer_again):
            return self._call(xs)

    def _call(self, xs: Sequence[Tensor]) -> list[Tensor]:
        return list(tensors_in(call(self.model, self.example(x.clone() for x in xs))))

    @torch.no_grad()
    def outputs(self, xs: Sequence[Tensor]) -> list[Tensor]:
        """For any number of examples."""
        pieces = zip(*(x.split(self.size if self.fixed else len(x)) for x in xs), strict=True)
        try:
            return [torch.cat(ys) for ys in zip(*map(self._call, pieces), strict=True)]
        except Exception as error:
            where = place_of(self.model, error)
            raise NoGraph(f"At another batch size, {where} fails: {error}") from error

    @torch.no_grad()
    def rehearse(self, batches: Iterable[list[Tensor]]) -> list[Tensor]:
        """The first of these batches that the model runs on."""
        for attempt, batch in enumerate(batches):
            try:
                self.answers = self._rehearse(batch)
            except NoGraph:
                raise
            except Exception as error:
                failure = error
            else:
                self.size, self.fixed = len(batch[0]), attempt > 0
                return batch
        shapes = " and ".join(str(tuple(x.shape[1:])) for x in batch)
        raise BcdlError(
            f"The model cannot run on examples of shape {shapes}: {failure}"
        ) from failure

    def _rehearse(self, batch: list[Tensor]) -> list[Any]:
        """Stops at the first op that marks a transformer or a recurrent net. Returns the answers to
        what Python asks of constant tensors, as torchvision's Normalize does of its deviations."""
        varying, answers = WeakValueDictionary({id(x): x for x in batch}), []

        def watch(function: Any, args: Any, kwargs: Any) -> Any:
            name = getattr(function, "__name__", "")
            varies = any(id(x) in varying for x in tensors_in((args, kwargs)))
            if varies and name in _HOPELESS:
                where = place_of(self.model)
                raise NoGraph(f"Cannot compress {name.strip('_')} in {where}: {_HOPELESS[name]}")
            result = function(*args, **kwargs)
            if varies:
                written = args[0] if name == "__setitem__" else result
                varying.update({id(x): x for x in tensors_in(written)})
            elif name in _QUESTIONS:
                answers.append(result)
            return result

        with Intercept(watch):
            self._call(batch)
        return answers

    def export(self, batch: list[Tensor]) -> torch.export.ExportedProgram:
        try:
            exported = torch.export.export(self, tuple(batch), strict=False)
            # This also removes in-place ops. What the table leaves out, such as conv, stays whole.
            return exported.run_decompositions({torch.ops.aten.prelu.default: _prelu})
        except Exception as error:
            cause = (str(error).strip() or repr(error)).splitlines()[0]
            where = place_of(self.model, error)
            raise NoGraph(f"torch.export cannot capture {where}: {cause}") from error


def _prelu(x: Tensor, slopes: Tensor) -> Tensor:
    return x.relu() + x.clamp(max=0) * slopes.view(-1, *[1] * (x.dim() - 2))
