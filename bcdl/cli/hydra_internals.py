"""All that bcdl takes from Hydra's private modules. pyproject.toml pins the minor version."""

import re
from pathlib import Path

from hydra._internal.core_plugins.basic_sweeper import BasicSweeper
from hydra._internal.core_plugins.file_config_source import FileConfigSource
from hydra._internal.hydra import Hydra
from hydra._internal.utils import create_config_search_path
from hydra.core.object_type import ObjectType
from hydra.plugins.config_source import ConfigResult
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from bcdl.runs.config.configs import reading

__all__ = ["BasicSweeper", "Hydra", "UserYaml", "create_config_search_path"]

# What may stand before the keys: blank lines, comments, directives and the document marker.
_PREAMBLE = re.compile(r"(?:\s|#.*|%.*|---(?=\s))*")
_PACKAGE = re.compile(r"^(?:---)?[ \t]*#+[ \t]*@package[ \t]+(\S+)", re.MULTILINE)


class UserYaml(FileConfigSource):
    """YAML as editors save it. Hydra's own finds `# @package` only at the very start."""

    @staticmethod
    def scheme() -> str:
        return "yaml"

    def list(self, config_path: str, results_filter: ObjectType | None) -> list[str]:
        """`model=glob(*)` means every method that needs no further key."""
        names = super().list(config_path, results_filter)
        return [name for name in names if (config_path, name) != ("model", "custom")]

    def load_config(self, config_path: str) -> ConfigResult:
        path = Path(self.path, self._normalize_file_name(config_path))
        with reading(path, OmegaConfBaseException) as text:
            content, header = OmegaConf.create(text), {"package": _package(text)}
        return ConfigResult(self.provider, f"{self.scheme()}://{self.path}", content, header)


def _package(text: str) -> str | None:
    preamble = _PREAMBLE.match(text)
    found = _PACKAGE.search(preamble[0]) if preamble else None
    return found[1] if found else None
