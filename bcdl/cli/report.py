"""`bcdl report`: report.html and results.csv, for every job under a folder."""

from pathlib import Path

from bcdl.errors import require
from bcdl.report.write import write_report
from bcdl.runs.folders import existing, output_folder, refuse_to_overwrite
from bcdl.runs.schema import Config
from bcdl.runs.terminal import shown


def main(config: Config) -> None:
    runs = Path(shown(config.runs))
    require(runs.is_dir(), f"There is no folder {runs}. Run `bcdl run` first, or give runs=DIR.")
    with output_folder(config.out, "report") as folder:
        refuse_to_overwrite(existing(folder, ("report.html", "results.csv")), config.overwrite)
        for path in write_report(runs, folder):
            print(f"Wrote {shown(path)}")
