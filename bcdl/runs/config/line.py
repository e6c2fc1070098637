"""A command line, as it was typed."""

import os
from dataclasses import dataclass, field
from pathlib import Path


@dataclass
class Line:
    command: str
    overrides: list[str]  # as typed
    multirun: bool = False
    show_config: bool = False
    config_dir: str | None = None
    config_name: str | None = None
    cwd: str = field(default_factory=os.getcwd)  # where relative paths start

    def value(self, key: str) -> str | None:
        """What was typed for `key`."""
        typed = {key_of(override): override.partition("=")[2] for override in self.overrides}
        return typed.get(key)

    def path(self, text: str) -> Path:
        home = text == "~" or text.startswith(("~/", f"~{os.sep}"))
        return Path(self.cwd, Path(text).expanduser() if home else text)


def key_of(override: str) -> str:
    return override.partition("=")[0].lstrip("+~")
