"""Checking names and types against a signature, be it a dataclass's, a net's or a method's."""

import inspect
import pkgutil
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import is_dataclass
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin

from bcdl.errors import BcdlError, require, suggest

Parameters = Mapping[str, inspect.Parameter]

_SCALARS: dict[Any, str] = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "text",
    Path: "a path",
    NoneType: "null",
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
    if is_dataclass(hint) and isinstance(hint, type) and isinstance(value, dict):
        values = checked(value, parameters(hint), f"{key}.")
        try:
            return hint(**values)
        except BcdlError as error:  # a teacher's recipe calls its keys train.*, too
            parent = key.rpartition(".")[0]
            raise BcdlError(f"{parent}.{error}" if parent else str(error)) from error
    try:
        return _as_type(value, hint)
    except TypeError:
        shown = "null" if value is None else repr(value)
        raise BcdlError(f"{key} must be {_describe(hint)}, not {shown}.") from None


def _as_type(value: Any, hint: Any) -> Any:
    kind, parts = get_origin(hint) or hint, get_args(hint)
    if kind in (Union, UnionType):
        for part in sorted(parts, key=lambda part: part is not type(value)):
            with suppress(TypeError):
                return _as_type(value, part)
    elif kind is Literal:
        if value in parts:
            return value
    elif kind in _SCALARS:
        # 1e3 is a whole number, and a layer may be called 0.
        whole = kind is int and type(value) is float and value.is_integer()
        if whole or (type(value), kind) in ((int, float), (int, str), (str, Path)):
            return kind(value)
        if type(value) is kind:
            return value
    elif _is(kind, Mapping):
        if isinstance(value, dict):
            return {str(k): _as_type(v, parts[1] if parts else Any) for k, v in value.items()}
    elif _is(kind, Iterable):
        if isinstance(value, list):
            return [_as_type(item, parts[0] if parts else Any) for item in value]
    elif not is_dataclass(kind):
        return value  # no type that YAML can express: its owner checks it
    raise TypeError


def _describe(hint: Any) -> str:
    kind, parts = get_origin(hint) or hint, get_args(hint)
    if kind in (Union, UnionType):
        return " or ".join(map(_describe, parts))
    if kind is Literal:
        return "one of " + ", ".join(map(str, parts))
    if kind in _SCALARS:
        return _SCALARS[kind]
    if _is(kind, Mapping) and parts and parts[1] is not Any:
        return f"a set of keys, each holding {_describe(parts[1])},"
    if _is(kind, Mapping) or is_dataclass(kind):
        return "a set of keys"
    if _is(kind, Iterable) and parts:
        return f"a list in brackets, each item {_describe(parts[0])}"
    return "a list in brackets"


def _is(kind: Any, base: Any) -> bool:
    return isinstance(kind, type) and issubclass(kind, base)
