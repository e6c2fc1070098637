"""Hydra's source of YAML as people write and save it. Its own takes only `.yaml`, in UTF-8."""

import json
import re
from pathlib import Path

import yaml
from hydra.core.object_type import ObjectType
from hydra.plugins.config_source import ConfigResult, ConfigSource
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from bcdl.errors import BcdlError
from bcdl.runs.config.schema import GROUPS

_SUFFIXES = (".yaml", ".yml")
_PACKAGE = re.compile(r"^[- \t]*#+[ \t]*@package[ \t]+(\S+)", re.MULTILINE)


class UserYaml(ConfigSource):
    @staticmethod
    def scheme() -> str:
        return "yaml"

    def available(self) -> bool:
        return self.is_group("")

    def is_group(self, config_path: str) -> bool:
        return Path(self.path, config_path).is_dir()

    def is_config(self, config_path: str) -> bool:
        return self._file(config_path).is_file()

    def list(self, config_path: str, results_filter: ObjectType | None) -> list[str]:
        names = set()
        for path in Path(self.path, config_path).iterdir():
            if path.is_dir() and results_filter != ObjectType.CONFIG:
                names.add(path.name)
            elif path.suffix in _SUFFIXES and results_filter != ObjectType.GROUP:
                names.add(path.stem)
        # `model=glob(*)` means every method that needs no further key.
        return sorted(names - ({"custom"} if config_path == "model" else set()))

    def load_config(self, config_path: str) -> ConfigResult:
        path = self._file(config_path)
        content, experiment = path.read_bytes(), config_path.startswith("experiment/")
        try:
            text = content.decode(json.detect_encoding(content))
            keys = _nested(OmegaConf.create(text), experiment)
        except UnicodeError as error:
            raise BcdlError(f"{path} is not Unicode text. Save it as UTF-8.") from error
        except (yaml.YAMLError, ValueError, OmegaConfBaseException) as error:
            raise BcdlError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from error
        stated = _PACKAGE.search(text)
        package = stated[1] if stated else "_global_" if experiment else None
        return ConfigResult(self.provider, self.full_path(), keys, {"package": package})

    def _file(self, config_path: str) -> Path:
        suffixes = ("",) if config_path.endswith(_SUFFIXES) else _SUFFIXES
        paths = [Path(self.path, config_path + suffix) for suffix in suffixes]
        return next(filter(Path.is_file, paths), paths[0])


def _nested(written: object, experiment: bool) -> DictConfig:
    """Takes keys as the command line spells them, too: `train.epochs: 5` and `net: lenet5`."""
    if not isinstance(written, DictConfig) or (experiment and not written):
        raise ValueError("It holds no keys.")
    keys, chosen = OmegaConf.create({}), []
    for key, value in written.items_ex(resolve=False):
        if experiment and key in GROUPS and isinstance(value, str):
            chosen.append({f"override /{key}": value})
        else:
            OmegaConf.update(keys, str(key), value)
    if chosen:
        keys.defaults = [*keys.get("defaults", []), *chosen]
    return keys
