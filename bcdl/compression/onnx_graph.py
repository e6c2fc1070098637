"""The stage that gives a weights-only file its ONNX graph, and running a file as it ships."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np
import torch
from onnx import ModelProto, ValueInfoProto
from onnxruntime import SessionOptions
from torch import Tensor

from bcdl.capture.calls import Inputs, as_array, map_tensors, tensors_in
from bcdl.codec.state import State
from bcdl.compression.network.base import Network, Runner
from bcdl.data.examples import Source
from bcdl.errors import BcdlError, require
from bcdl.export.ort import stored
from bcdl.export.ort.graphs import HELD, parsed
from bcdl.export.ort.kernels import around_filters
from bcdl.graph.program import Range
from bcdl.graph.weights import Array

Run = Callable[[Inputs], list[Tensor]]

_MOST_WEIGHTS = 2_000_000_000  # an ONNX model is one message, of under 2 GiB
_COMPARED, _MEASURED, _BATCH = 8, 128, 4  # examples
_ROUND_OFF = 1e-3
_OTHERWISE = "Leave runtime out, and run the file in the model's own class."


def with_graph(network: Network, example: Inputs, train: Source | None, bits: int) -> Network:
    """The graph is traced from the floats, and must give what torch gives on other inputs too."""
    from bcdl.export.ort.traced import traced  # the exporter is slow to import

    state, task = network.stored, network.task
    assert isinstance(state, State)
    size = sum(weights.size for weights in network.weights.values())
    require(size < _MOST_WEIGHTS, f"ONNX holds at most 2 GB. {_OTHERWISE}")
    runner, example = network.runner(torch.device("cpu")), map_tensors(Tensor.cpu, example)
    name = "embedding" if task and task.kind == "embedding" else "logits"
    template = parsed(traced(runner.module, example, name).SerializeToString())

    others = [map_tensors(lambda x: x[:1], example), *_batches(train, _COMPARED)]
    _require_agreement(template, runner, chain([example], others))
    ranges = _ranges(template, runner, train) if mostly_convolves(network) else {}
    attached = stored.attachments(template.SerializeToString(), bits, ranges)
    return network.with_stored(replace(state, attachments={**state.attachments, **attached}))


def mostly_convolves(network: Network) -> bool:
    """A few filters in front of a transformer gain less from bytes than they lose."""
    layers = network.weights.values()
    return 2 * sum(x.size for x in layers if len(x.shape) > 2) > sum(x.size for x in layers)


def in_runtime(network: Network) -> Run:
    session = _session(stored.content_of(network.stored))

    def run(inputs: Inputs) -> list[Tensor]:
        device = next(tensors_in(inputs)).device
        return [torch.from_numpy(y).to(device) for y in _run(session, inputs, {})]

    return run


def _session(content: bytes) -> Any:
    options = SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 4
    return stored.session_of(content, options)


def _run(session: Any, inputs: Inputs, held: dict[str, Array]) -> list[Array]:
    ports = [port for port in session.get_inputs() if port.name not in held]
    given = {
        port.name: as_array(x).astype("f4") if port.type == "tensor(float)" else x.cpu().numpy()
        for port, x in zip(ports, tensors_in(inputs), strict=True)
    }
    try:
        return session.run(None, given | held)
    except Exception as error:  # its errors have no common class
        shapes = " and ".join(str(x.shape) for x in given.values())
        raise BcdlError(
            f"The model's ONNX graph cannot run on inputs of shape {shapes}: {error} {_OTHERWISE}"
        ) from error


def _with_floats(template: ModelProto, runner: Runner) -> Callable[[Inputs], list[Array]]:
    session, tensors = _session(template.SerializeToString()), runner.module.state_dict()
    names = (port.name for port in template.graph.input if port.name.startswith(HELD))
    held = {name: tensors[name.removeprefix(HELD)].contiguous().numpy() for name in names}
    return lambda inputs: _run(session, inputs, held)


def _batches(examples: Source | None, count: int) -> Iterator[Inputs]:
    for inputs, _ in examples.at_most(count).batches(_BATCH) if examples else ():
        yield map_tensors(Tensor.cpu, inputs)


@torch.no_grad()
def _require_agreement(template: ModelProto, runner: Runner, batches: Iterator[Inputs]) -> None:
    run = _with_floats(template, runner)
    for inputs in batches:
        ours, theirs = run(inputs), [*map(as_array, runner(inputs))]
        require(
            [x.shape for x in ours] == [x.shape for x in theirs] and all(map(_near, ours, theirs)),
            "The model's ONNX graph gives other outputs than torch, on inputs of shape "
            f"{tuple(next(tensors_in(inputs)).shape)}. A model that branches on its inputs, keeps "
            f"state or draws random numbers does this. {_OTHERWISE}",
        )


def _near(ours: Array, theirs: Array) -> bool:
    size = np.abs(theirs).max(where=np.isfinite(theirs), initial=0)
    return np.allclose(ours, theirs, 0, _ROUND_OFF * size, equal_nan=True)


def _ranges(template: ModelProto, runner: Runner, train: Source | None) -> dict[str, Range]:
    names = sorted(set(around_filters(template).values()))
    if not (names and train):
        return {}
    watched = ModelProto.FromString(template.SerializeToString())
    del watched.graph.output[:]
    watched.graph.output.extend(ValueInfoProto(name=name) for name in names)
    run = _with_floats(watched, runner)
    ends = np.array([[(y.min(), y.max()) for y in run(x)] for x in _batches(train, _MEASURED)])
    lows, highs = ends[..., 0].min(0).tolist(), ends[..., 1].max(0).tolist()
    return dict(zip(names, map(Range, lows, highs), strict=True))
