"""Writes docs/api.md from the docstrings. A test fails if that page is out of date."""

import ast
import inspect
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import bcdl
from bcdl.export.integer import Firmware

PAGE = Path(__file__).parents[1] / "docs" / "api.md"
_OPENING = """# Python API

Every public name of `bcdl`. [Your own model](own-model.md) shows them in use.
`python scripts/api_docs.py` makes this page from the docstrings.
"""
_SECTION = re.compile(r"^(Args|Attributes):\n((?: {4}.*\n?)+)", re.MULTILINE)
_WIDTH = 100

Definition = ast.FunctionDef | ast.ClassDef


def page() -> str:
    named: list[tuple[str, Any]] = [(f"bcdl.{name}", getattr(bcdl, name)) for name in bcdl.__all__]
    named.sort(key=lambda pair: inspect.isclass(pair[1]))
    parts = [_OPENING]
    for name, value in [*named, ("Firmware", Firmware)]:
        (node,) = ast.parse(textwrap.dedent(inspect.getsource(value))).body
        assert isinstance(node, Definition)
        assert ast.get_docstring(node), f"{name} has no docstring"
        parts += [f"## `{name}`\n", *_described(node)]
    return "\n".join(parts)


def _described(node: Definition) -> Iterator[str]:
    if isinstance(node, ast.FunctionDef):
        line = textwrap.fill(_call(node), _WIDTH, subsequent_indent="    ")
        yield f"```text\n{line}\n```\n"
    yield _text(node) + "\n"
    members = [each for each in node.body if isinstance(each, ast.FunctionDef)]
    for member in members if isinstance(node, ast.ClassDef) else ():
        if ast.get_docstring(member) and not member.name.startswith("_"):
            yield f"**`{_call(member)}`**: {_text(member)}\n"


def _call(node: ast.FunctionDef) -> str:
    """Without annotations, or `self`."""
    if any("property" in ast.unparse(each) for each in node.decorator_list):
        return node.name
    for argument in ast.walk(node.args):
        if isinstance(argument, ast.arg):
            argument.annotation = None
    return f"{node.name}({re.sub(r'^(self|cls)(, )?', '', ast.unparse(node.args))})"


def _text(node: Definition) -> str:
    def table(section: re.Match[str]) -> str:
        entries = re.split(r"^ {4}(\*{0,2}\w+): ", section[2], flags=re.MULTILINE)[1:]
        rows = zip(entries[::2], (" ".join(each.split()) for each in entries[1::2]), strict=True)
        head = "Argument" if section[1] == "Args" else "Attribute"
        return f"| {head} | |\n|---|---|\n" + "".join(f"| `{a}` | {b} |\n" for a, b in rows)

    return _SECTION.sub(table, ast.get_docstring(node) or "").strip()


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
