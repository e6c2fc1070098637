"""What both kinds of C export share: the rules for names, and the filling of templates."""

import re
from collections.abc import Mapping
from math import prod
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined

from bcdl import __version__
from bcdl.errors import printable, require
from bcdl.export.c.guide import guide
from bcdl.export.c.literals import array, real, text
from bcdl.export.footprint import narrowest

_NAME = re.compile(r"[A-Za-z][A-Za-z0-9_]*")
# The folder is on the include path, so a header of such a name would hide the C library's.
_SYSTEM_HEADERS = ("stdint", "stddef", "stdio", "stdlib", "string", "math", "inttypes", "features")

_TEMPLATES = Environment(
    loader=PackageLoader("bcdl.export"),
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    keep_trailing_newline=True,
)
_TEMPLATES.filters.update(real=real, array=array, text=text, prod=prod, guide=guide)
_TEMPLATES.filters["narrowest"] = narrowest
_TEMPLATES.filters["cell"] = lambda kind: "uint8_t" if kind == "uint8" else "short_t"


def render(kind: str, files: Mapping[str, str], **values: object) -> dict[str, str]:
    """The text of each file, from its template in the folder `kind`."""
    values["version"] = __version__
    return {
        path: _TEMPLATES.get_template(f"{kind}/{template}.jinja").render(values)
        for path, template in files.items()
    }


def check_names(prefix: str, name: str, folder: Path) -> None:
    remedy = "Use an ASCII letter, then letters, digits or underscores, as in digit_net."
    require(_NAME.fullmatch(prefix), f"The prefix {prefix!r} cannot start a C name. {remedy}")
    require(_NAME.fullmatch(name), f"The name {name!r} cannot name C files. {remedy}")
    require(
        name.lower() not in _SYSTEM_HEADERS, f"{name}.h is the C library's. Choose another name."
    )
    # Of two static libraries with the same symbols, a linker takes the first and says nothing.
    taken = f"#define {prefix.upper()}_INPUT_SIZE ".encode()
    for header in folder.glob("*.h"):
        require(
            header.stem == name or not header.is_file() or taken not in header.read_bytes(),
            f"{printable(header.name)} in that folder has the prefix {prefix} already, so their "
            f"names would clash. Give this model a prefix of its own, such as prefix={name}_net.",
        )
