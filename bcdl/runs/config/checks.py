"""Checking names and types against a signature, be it a dataclass's, a net's or a method's."""

import inspect
import pkgutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import is_dataclass
from functools import cache
from typing import Any, get_args

from pydantic import ConfigDict, TypeAdapter, ValidationError

from bcdl.errors import BcdlError, require, suggest

Parameters = Mapping[str, inspect.Parameter]

_WANTED = {  # by the first word of the type of pydantic's error
    "bool": "true or false",
    "int": "a whole number",
    "float": "a number",
    "string": "text",
    "path": "a path",
    "dict": "a set of keys",
    **dict.fromkeys(("list", "tuple", "sequence", "iterable", "is"), "a list in brackets"),
}


def parameters(target: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    return dict(inspect.signature(target, eval_str=True).parameters)


def target_of(group: Mapping[str, Any], key: str) -> tuple[Any, dict[str, Any]]:
    """What a config group names, and its options."""
    options = dict(group)
    name = options.pop("_target_", None)
    require(isinstance(name, str), f"{key} names no _target_. Choose one with {key}=NAME.")
    try:
        return pkgutil.resolve_name(name), options
    except (ImportError, AttributeError, ValueError) as error:
        raise BcdlError(
            f"Cannot import {key}._target_={name}: {error}. "
            "For a net in a file of your own, use net=custom net.source=file.py:Factory."
        ) from error


def built(group: Mapping[str, Any], key: str) -> Any:
    """What a config group names, called with its options."""
    target, options = target_of(group, key)
    return target(**checked(options, parameters(target), f"{key}."))


def checked(values: Mapping[str, Any], allowed: Parameters, prefix: str = "") -> dict[str, Any]:
    """`values` as the types that `allowed` declares. A `**keys` parameter lets in any name."""
    named = {name: p for name, p in allowed.items() if p.kind is not p.VAR_KEYWORD}
    result = {}
    for name, value in values.items():
        key = f"{prefix}{name}"
        require(
            "." not in str(name),
            f"In YAML, {key} must be nested: put each part on a line under the one before.",
        )
        if name not in named and len(named) == len(allowed):
            raise unknown_key(key, [prefix + known for known in named])
        require(value != "???", f"{key} needs a value. Add {key}=... to the command.")
        result[name] = _coerced(value, named[name].annotation, key) if name in named else value
    return result


def unknown_key(key: str, known: Iterable[str]) -> BcdlError:
    known = list(known)
    group, dot, leaf = key.rpartition(".")
    elsewhere = [name for name in known if name.rpartition(".")[2] == leaf]
    if elsewhere:
        return BcdlError(f"Unknown key {key}. Did you mean {' or '.join(elsewhere)}?")
    # Inside a group, the shared prefix would make every key look near.
    inside = [name.removeprefix(group + dot) for name in known if name.startswith(group + dot)]
    remedy = suggest(leaf, inside).replace("mean ", f"mean {group}{dot}")
    return BcdlError(f"Unknown key {key}. {remedy if inside else suggest(key, known)}")


def _coerced(value: Any, hint: Any, key: str) -> Any:
    for section in filter(is_dataclass, (hint, *get_args(hint))):
        if isinstance(section, type) and isinstance(value, dict):
            values = checked(value, parameters(section), f"{key}.")
            try:
                return section(**values)
            except BcdlError as error:  # a teacher's recipe calls its keys train.*, too
                parent = key.rpartition(".")[0]
                raise BcdlError(f"{parent}.{error}" if parent else str(error)) from error
        require(value is None and section is not hint, f"{key} must hold keys, as {key}.KEY=VALUE.")
        return None
    try:
        result = _adapter(hint).validate_python(value)
        require(  # pydantic would take true for 1
            isinstance(result, bool) or not isinstance(value, bool),
            f"{key} must be {_WANTED.get(type(result).__name__)}, not {value}.",
        )
        return list(result) if isinstance(result, Iterator) else result
    except ValidationError as error:
        faults = error.errors()
        wanted = dict.fromkeys(
            _WANTED.get(fault["type"].partition("_")[0])
            or fault.get("ctx", {})
            .get("expected", fault["msg"].removeprefix("Input should be "))
            .replace("'", "")
            for fault in faults
        )
        given = faults[0]["input"]  # an item, if the fault lies inside a list
        subject = key if given == value else f"Each item of {key}"
        shown = "null" if given is None else repr(given)
        raise BcdlError(f"{subject} must be {' or '.join(wanted)}, not {shown}.") from None


@cache
def _adapter(hint: Any) -> TypeAdapter[Any]:
    config = ConfigDict(arbitrary_types_allowed=True, coerce_numbers_to_str=True)  # a layer named 0
    return TypeAdapter(Any if hint is inspect.Parameter.empty else hint, config=config)
