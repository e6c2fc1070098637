"""Tables 1 and 2 of Louizos, Ullrich and Welling (2017), with a run's own figures under theirs."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from bcdl.errors import printable
from bcdl.runs.store.records import CompressRecord
from bcdl.runs.terminal import percent, print_table


class Published(NamedTuple):
    """† marks what has not been checked against the paper or the authors' own summary of it."""

    units: str
    bits: str
    rates: tuple[str, str, str]  # pruning, fast and maximum
    error: str  # after pruning
    starts_from: str | None = None  # another row's trained net


# By recipe, in the order in which they run.
PUBLISHED = {
    "lenet300_sparse_vd": Published("512-114-72†", "8-11-14†", ("21†", "84†", "113†"), "1.8%†"),
    "lenet300_jeffreys": Published("278-98-13†", "8-9-14†", ("9†", "36†", "58†"), "1.8%†"),
    "lenet300_horseshoe": Published("311-86-14†", "13-11-10†", ("9†", "23†", "59†"), "1.8%†"),
    "lenet5_sparse_vd": Published("14-19-242-131†", "13-10-8-12†", ("63", "228", "365†"), "1.0%"),
    "lenet5_jeffreys": Published("8-13-88-13†", "18-10-7-9†", ("108", "361", "573†"), "1.0%"),
    "lenet5_horseshoe": Published("5-10-76-16†", "10-10-14-13†", ("156", "419", "771†"), "1.0%"),
    "vgg_dense": Published(
        "64-64-128-128-256-256-256-512-512-512-512-512-512-512-512", "", ("", "", ""), "8.4%†"
    ),
    "vgg_jeffreys": Published(
        "63-64-128-128-245-155-63-26-24-20-14-12-11-11-15†",
        "10-10-10-10-8-8-8-5-5-5-5-5-6-7-11†",
        ("14", "56", "95†"),
        "8.6%",
        starts_from="vgg_dense",
    ),
    "vgg_horseshoe": Published(
        "51-62-125-128-228-129-38-13-9-6-5-6-6-6-20†",
        "11-12-9-14-10-8-5-5-6-6-6-8-11-17-10†",
        ("18", "59", "116†"),
        "9.0%",
        starts_from="vgg_dense",
    ),
}
_DOUBTS = {
    "worse": "its file is much worse than its net",
    "chance": "its net does no better than a constant answer",
    "unchecked": "there was too little data to check it",
}


def print_tables(records: Mapping[str, CompressRecord], keys: Sequence[str]) -> None:
    """`records` go by recipe, and `keys` were given to them all."""
    rows = [row for name, record in records.items() for row in _rows(name, record)]
    print("\nTable 1: the units and the bits of each layer\n")
    print_table(["recipe", "", "units", "bits"], (row[:4] for row in rows), left=4)
    print("\nTable 2: compression rates\n")
    header = ["recipe", "", "pruning", "fast", "maximum", "error", "file bytes", "file error"]
    print_table(header, ([*row[:2], *row[4:]] for row in rows), left=2)
    print(
        "\nBits and rates are estimates by the paper's formulas, and the error is the pruned "
        "net's.\nA file is real, and was decoded for its error.\n"
        "† marks a published figure that has not been checked against its source."
    )
    if keys:
        print(f"bcdl's rows depart from their recipes by: {printable(' '.join(keys))}")
    for name, record in records.items():
        if record.check and record.check.verdict in _DOUBTS:
            print(f"Do not rely on {name}: {_DOUBTS[record.check.verdict]}.")


def _rows(name: str, record: CompressRecord) -> Iterator[list[str]]:
    units, bits, rates, error, _ = PUBLISHED[name]
    yield [name, "paper", units, bits, *rates, error, "", ""]
    (shrunk,) = (stage for stage in record.stages if stage.name == "shrunk")
    both_rates = zip(record.estimated_rates.values(), rates, strict=True)
    yield [
        *("", "bcdl"),
        *("-".join(map(str, counts)) for counts in (shrunk.units, record.estimated_bits)),
        *(f"{ours:.{int(ours < 10)}f}" if theirs else "" for ours, theirs in both_rates),
        *(percent(shrunk.test_error), f"{record.bytes:,}", percent(record.test_error)),
    ]
