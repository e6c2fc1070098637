"""Classes and functions from a user's own Python file."""

import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import Any

from bcdl.errors import BcdlError, require, suggest

imported: set[Path] = set()  # the other processes of a job import these too


def named(source: str | None, group: str, what: str) -> tuple[Any, str, Path]:
    """What `source`, the FILE.py:NAME of this config group, stands for; its name; and its file."""
    file, _, name = str(source).rpartition(":")
    require(
        file.endswith(".py") and name.isidentifier(),
        f"{group}=custom needs {group}.source=FILE.py:NAME, where NAME is {what}."
        + (f" It got {source}." if source else ""),
    )
    path = Path(file).expanduser().resolve()
    require(path.is_file(), f"There is no file {path}. Check {group}.source.")
    module = import_file(path)
    known = [key for key, value in vars(module).items() if callable(value)]
    remedy = suggest(name, known) if known else "It defines none."
    require(name in known, f"{path} has no class or function {name}. {remedy}")
    return getattr(module, name), name, path


def import_file(path: Path) -> ModuleType:
    # The prefix keeps a file called, say, random.py from replacing the module of that name.
    spec = spec_from_file_location(f"bcdl_custom_{path.stem.replace('.', '_')}", path)
    assert spec is not None
    assert spec.loader is not None
    module = sys.modules[spec.name] = module_from_spec(spec)
    with running(path, f"Importing {path}"):
        spec.loader.exec_module(module)
    imported.add(path)
    return module


@contextmanager
def running(path: Path, action: str) -> Iterator[None]:
    """Lets the file import its neighbours, and turns its failure into a message with the line."""
    sys.path.insert(0, str(path.parent))
    try:
        yield
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [frame.lineno for frame in frames if frame.filename == str(path)]
        where = f" at line {lines[-1]} of {path.name}" if lines else ""
        raise BcdlError(f"{action} failed{where}. {type(error).__name__}: {error}") from error
    finally:
        sys.path.remove(str(path.parent))
