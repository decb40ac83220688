"""Declaring and checking a setting once, for the flag, the config key and the Python field."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import MISSING, Field, dataclass, field, fields
from functools import cache
from numbers import Real
from pathlib import Path
from types import NoneType, UnionType
from typing import (
    Any,
    Literal,
    TypeVar,
    Union,
    dataclass_transform,
    get_args,
    get_origin,
    get_type_hints,
)

from torchcrowd.errors import InputError, listing

Group = TypeVar("Group", bound="Options")

# An `int` or a `float` field's smallest and largest value.
Limits = tuple[float, float]
POSITIVE: Limits = (math.ulp(0.0), math.inf)
# What a group's `unmet_needs` yields: flags that have no effect beside the other settings, joined
# by spaces, and in words what they need. Those of its base classes hold too.
Needs = Iterator[tuple[str, str]]

hints_of: Callable[[type], dict[str, Any]] = cache(get_type_hints)


def option(default: Any, help: str, within: Limits | None = None) -> Any:
    """A dataclass field with the text that `--help` and the reference show.

    `within` bounds a number, or a list's.
    """
    metadata = {"help": help, "within": within}
    if isinstance(default, list | dict):
        return field(default_factory=default.copy, metadata=metadata)
    return field(default=default, metadata=metadata)


@dataclass_transform(frozen_default=True, kw_only_default=True)
@dataclass(frozen=True)
class Options:
    """A group of settings. Making one checks each field's `Literal` choices and its limits.

    Every subclass is a frozen dataclass that takes keywords. A group with rules between its fields
    extends `__post_init__`, or defines `unmet_needs`.
    """

    def __init_subclass__(cls) -> None:
        dataclass(cls, frozen=True, kw_only=True)

    def __post_init__(self) -> None:
        hints = hints_of(type(self))
        for entry in fields(self):
            value = getattr(self, entry.name)
            if value and Path in alternatives(hints[entry.name]):  # Python's users may give text
                paths = list(map(Path, value)) if isinstance(value, list | tuple) else Path(value)
                object.__setattr__(self, entry.name, paths)
            for part in values_of(value):
                if choices := _choices(hints[entry.name]):
                    check_choice(entry.name, part, choices)
                if within := entry.metadata.get("within"):
                    check_range(entry.name, part, *within)


def values_of(given: Any) -> list:
    """Of a flag that takes one value, several or none."""
    if given is None:
        return []
    return list(given) if isinstance(given, list | tuple) else [given]


def subset(config: object, group: type[Group]) -> Group:
    """The part of a config, or of an estimator's parameters, that a group declares.

    The rest keep their defaults.
    """
    names = [entry.name for entry in fields(group)]
    return group(**{name: getattr(config, name) for name in names if hasattr(config, name)})


def default_of(entry: Field) -> Any:
    return entry.default if entry.default_factory is MISSING else entry.default_factory()


def changed_flags(options: Options) -> dict[str, Any]:
    """The fields that are not at their defaults, with their values."""
    return {
        entry.name: value
        for entry in fields(options)
        if (value := getattr(options, entry.name)) != default_of(entry)
    }


def unused_flags(options: Options) -> dict[str, str]:
    """The changed flags that have no effect, and what each needs."""
    needs = {
        flag: need
        for group in reversed(type(options).__mro__)
        if (rule := vars(group).get("unmet_needs"))
        for flags, need in rule(options)
        for flag in flags.split()
    }
    return {flag: needs[flag] for flag in changed_flags(options) if flag in needs}


def refuse_unused(*runs: Options) -> None:
    """Of a sweep's several `runs`, it is enough that one uses a flag."""
    used = {flag for run in runs for flag in changed_flags(run) - unused_flags(run).keys()}
    for run in runs:
        for flag, need in unused_flags(run).items():
            if flag not in used:
                raise InputError(
                    f"--{flag} would go unused: it needs {need}. Add that, or drop the flag."
                )


def check_range(name: str, value: Any, low: float, high: float = math.inf) -> None:
    if isinstance(value, Real) and low <= float(value) <= high:
        return
    if (low, high) == POSITIVE:
        allowed = "above 0"
    else:
        allowed = f"of at least {low}" if high == math.inf else f"from {low} to {high}"
    raise InputError(f"--{name} {value} is out of range. Pass a value {allowed}.")


def check_choice(name: str, value: Any, choices: Iterable[Any]) -> None:
    choices = list(choices)
    if value not in choices:
        raise InputError(f"{name} is {value!r}. Choose from {listing(choices, 20)}.")


def alternatives(hint: Any) -> list:
    """The members of a union but for None, or the one type."""
    members = get_args(hint) if get_origin(hint) in (Union, UnionType) else [hint]
    return [kind for kind in members if kind is not NoneType]


@cache
def _choices(hint: Any) -> tuple[Any, ...]:
    """The values of a `Literal`, or of a list of one. A type that admits anything else has none."""
    kind, *others = alternatives(hint)
    if others or get_origin(kind) not in (list, Literal):
        return ()
    return get_args(kind) if get_origin(kind) is Literal else _choices(*get_args(kind))
