"""A run stores only the path of a user's net or method, so it also notes what the file held."""

from collections.abc import Mapping
from contextlib import suppress
from hashlib import sha256
from pathlib import Path

from bcdl.runs.config.schema import Config


def source_hashes(config: Config) -> dict[str, str]:
    hashes = {}
    for group in ("model", "net"):
        if source := getattr(config, group).get("source"):
            with suppress(OSError):  # importing it says what is wrong
                lines = Path(str(source).rpartition(":")[0]).read_bytes().splitlines()
                hashes[group] = sha256(b"\n".join(lines)).hexdigest()[:16]
    return hashes


def note_edits(then: Mapping[str, str], config: Config, since: str) -> None:
    for group, now in source_hashes(config).items():
        if then.get(group, now) != now:
            print(
                f"Note: the file of {group}.source has changed since {since}. It runs as it is now."
            )
