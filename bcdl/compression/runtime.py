"""The stages of `runtime=onnx`."""

from dataclasses import replace

from bcdl.compression.job import Job
from bcdl.compression.network.base import Network
from bcdl.compression.quantize.for_onnx import by_rows
from bcdl.compression.quantize.nearest import rounded
from bcdl.graph.program import Program


def add_graph(job: Job, network: Network) -> Network:
    """It comes after pruning, so that the graph has the widths that are left."""
    from bcdl.compression.onnx_graph import mostly_convolves, with_graph  # onnx is an extra

    bits, stored = job.settings.bits or 8, network.stored
    if not job.data and mostly_convolves(network):
        job.notes.append("Convolutions compute in integers only with data to measure ranges on.")
    if isinstance(stored, Program):
        return network.with_stored(replace(stored, runtime_bits=bits))
    return with_graph(network, job.example, job.train, bits)


def round_by_rows(job: Job, network: Network) -> Network:
    """Without data. A limit on size narrows the integers."""

    def at(narrower: float) -> Network:
        limit = job.limit - int(narrower)
        return rounded(by_rows(network.shrunk(), limit), limit=limit)

    return job.budget.spend(range(job.limit), at, None)[1]
