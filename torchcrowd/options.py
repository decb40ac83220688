"""Declaring a setting once, as a flag, a config key and a dataclass field."""

from dataclasses import field, fields
from typing import Any, TypeVar

from torchcrowd.errors import InputError

Options = TypeVar("Options")


def option(default: Any, help: str) -> Any:
    """A dataclass field with the text that `--help` and the reference show."""
    if isinstance(default, list | dict):
        return field(default_factory=default.copy, metadata={"help": help})
    return field(default=default, metadata={"help": help})


def subset(config: object, group: type[Options]) -> Options:
    """The part of a command's config that an option group declares. Flags that the command lacks keep their default."""
    names = [entry.name for entry in fields(group)]  # type: ignore[arg-type]
    return group(**{name: getattr(config, name) for name in names if hasattr(config, name)})


def check_range(name: str, value: float, low: float, high: float = float("inf")) -> None:
    if not low <= value <= high:
        allowed = f"of at least {low}" if high == float("inf") else f"from {low} to {high}"
        raise InputError(f"--{name} {value} is out of range. Pass a value {allowed}.")
