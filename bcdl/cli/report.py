"""`bcdl report`: a page, tables and figures, for every job under a folder."""

from pathlib import Path

from bcdl.errors import require
from bcdl.report.write import FIGURES, FILES, write_report
from bcdl.runs.config.schema import Config
from bcdl.runs.store.folders import check_room, existing, output_folder
from bcdl.runs.store.replacing import drafted
from bcdl.runs.terminal import shortened, shown


def main(config: Config) -> None:
    runs = Path(shortened(config.runs))
    require(
        runs.is_dir(), f"There is no folder {shown(runs)}. Run `bcdl run` first, or give runs=DIR."
    )
    with output_folder(config.out, "report") as folder:
        earlier = existing(folder, (*FILES, f"{FIGURES}/*"))
        check_room(earlier, config)
        with drafted(folder, "report", earlier) as draft:
            paths = write_report(runs, draft)
    for path in paths:
        print(f"Wrote {shown(folder / path.name)}")
