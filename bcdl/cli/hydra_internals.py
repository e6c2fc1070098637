"""All that bcdl takes from Hydra's private modules. pyproject.toml pins the minor version."""

from hydra._internal.core_plugins.basic_sweeper import BasicSweeper
from hydra._internal.hydra import Hydra
from hydra._internal.utils import create_config_search_path

__all__ = ["BasicSweeper", "Hydra", "create_config_search_path"]
