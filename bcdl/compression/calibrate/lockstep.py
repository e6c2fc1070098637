"""Runs every batch through the exact model and through its rounded copy, a layer at a time.

Running the model again for each layer would take time quadratic in its depth. Here each batch's
forward pass is a coroutine that waits just after a layer, so the whole costs one pass, and no
more memory than the activations that are alive at that point. Those of batches that memory has no
room for wait on disk.

The rounded model takes the exact one's discrete decisions, such as the experts that a token goes
to, so that a row of one's activations is the same example's as the other's.
"""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakSet

import torch
import torch.nn.functional as F
from greenlet import greenlet
from torch import Tensor, UntypedStorage
from torch.overrides import TorchFunctionMode

from bcdl.capture.calls import Inputs, map_tensors, tensors_in
from bcdl.compression.calibrate.modes import Modes, kept
from bcdl.compression.calibrate.spill import Spill, room, storages_in
from bcdl.compression.calibrate.uses import Function, Recogniser, Use, address
from bcdl.compression.network.base import Key, Runner

_MOST_BYTES = 1 << 29  # of activations
_ADDITIONS = (torch.add, Tensor.add, Tensor.add_)
_UNCHANGING = (F.dropout, Tensor.view, Tensor.size, Tensor.dim)  # in evaluation mode


class Stop(NamedTuple):
    """A layer's call and its output. `added` is what the model is about to add to that, such as
    a residual stream."""

    use: Use
    output: Tensor
    added: Tensor | None = None


Stops = dict[int, tuple[Stop, Stop | None]]  # by batch: the rounded model's, and the exact one's


class _Stream(TorchFunctionMode):
    """One batch in one model. Torch takes a mode off its stack while the mode handles a call, so
    a stream that waits is never seen by the others."""

    def __init__(
        self,
        runner: Runner,
        recognise: Recogniser,
        inputs: Inputs,
        pending: set[Key],
        decisions: deque[Tensor],
        follows: bool,
        spill: Spill,
    ) -> None:
        super().__init__()
        self.recognise, self.pending = recognise, pending
        self.decisions, self.follows, self.spill = decisions, follows, spill
        self.stop: Stop | None = None
        self._call: Callable[[], Tensor] | None = None
        self.made: WeakSet[UntypedStorage] = WeakSet()  # and still holds
        self.coroutine = greenlet(partial(self._run, runner, inputs))

    def _run(self, runner: Runner, inputs: Inputs) -> None:
        with self:
            runner(inputs)
        self._wait()

    def __torch_function__(
        self, function: Function, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if self.stop and function in _ADDITIONS and not kwargs:
            self.stop = self.stop._replace(added=_other_term(self.stop.output, *args))
        if function not in _UNCHANGING and function.__name__ != "__get__":
            self._wait()
        given = storages_in((args, kwargs))
        self.spill.back(given)  # the module may have kept a tensor that another stream made
        output = function(*args, **kwargs)
        self.made.update(storages_in(output) - given)
        if args and isinstance(args[0], Tensor) and args[0].is_floating_point():
            for decision in tensors_in(output):
                if not decision.is_floating_point() and address(decision):
                    self._share(decision)
        use = self.recognise(function, args, kwargs)
        if use and use.key in self.pending:
            self.stop = Stop(use, output)
            self._call = partial(Modes().call, partial(function, *args, **kwargs))
        return output

    def _share(self, decision: Tensor) -> None:
        if not self.follows:
            self.decisions.append(decision.clone())
        elif self.decisions and (exact := self.decisions.popleft()).shape == decision.shape:
            decision.copy_(exact)

    def _wait(self) -> None:
        if self.stop and self._call and self.coroutine.parent is not None:
            with kept():
                self.coroutine.parent.switch()
            if self.follows:  # the weights have been rounded meanwhile
                self.stop.output.copy_(self._call())
            self.stop = self._call = None

    @property
    def nbytes(self) -> int:
        return sum(storage.nbytes() for storage in self.made)

    def advance(self) -> None:
        """To the next layer that is pending, unless it is at one."""
        if not self.coroutine.dead and not (self.stop and self.stop.use.key in self.pending):
            self.spill.back(self.made)
            with kept():
                self.coroutine.switch()

    def close(self) -> None:
        self.spill.back(self.made)
        with kept():
            self.coroutine.throw()  # which unwinds it
        self.stop = self._call = None

    def at(self, key: Key) -> Stop | None:
        if not self.stop or self.stop.use.key != key:
            return None
        use, *tensors = self.stop
        arguments, tensors = map_tensors(self.spill.readable, (use.arguments, tensors))
        return Stop(replace(use, arguments=arguments), *tensors)


def _other_term(output: Tensor, *terms: Any) -> Tensor | None:
    if not all(isinstance(term, Tensor) and term.shape == terms[0].shape for term in terms):
        return None
    others = [term for term in terms if address(term) != address(output)]
    fits = len(others) == 1 and others[0].numel() == output.numel()
    return others[0].reshape(output.shape) if fits else None


def layers(
    rounded: Runner, exact: Runner, batches: Sequence[Inputs], keys: Iterable[Key]
) -> Generator[tuple[Key, Stops]]:
    """Those of `keys` that the batches reach, in that order. The caller writes each layer's new
    weights into `rounded`'s memory, and the rounded pass goes on from what those give."""
    pending, decisions, spill = set(keys), [deque[Tensor]() for _ in batches], Spill()
    most = room(next(tensors_in(batches)).device, _MOST_BYTES)

    def streams(runner: Runner) -> dict[int, _Stream]:
        recognise, follows = Recogniser(runner), runner is rounded
        return {
            n: _Stream(runner, recognise, x, pending, decisions[n], follows, spill)
            for n, x in enumerate(batches)
        }

    ours, theirs = streams(rounded), streams(exact)
    try:
        while pending:
            nbytes = 0
            for pair in zip(theirs.values(), ours.values(), strict=True):
                for stream in pair:
                    stream.advance()
                    if nbytes + stream.nbytes > most:
                        spill.out(stream.made)
                    nbytes += stream.nbytes
            key = next((stream.stop.use.key for stream in ours.values() if stream.stop), None)
            if key is None:
                return
            stops = {n: (stop, theirs[n].at(key)) for n in ours if (stop := ours[n].at(key))}
            yield key, stops
            stops.clear()
            pending.remove(key)
    finally:
        for stream in (*ours.values(), *theirs.values()):
            stream.close()
