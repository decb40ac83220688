"""The commands, and their configs from flags or a file."""

import difflib
from collections.abc import Iterable
from dataclasses import fields
from importlib import import_module
from pathlib import Path
from types import UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

from torchcrowd.errors import InputError, listing
from torchcrowd.jobs.schema.common import RunOptions
from torchcrowd.jobs.schema.yaml_text import parse_yaml

MAX_SEED = 2**32 - 1
COMMANDS = {
    "aggregate": "Find a consensus and audit the raters, from a ratings sheet alone.",
    "features": "Measure recordings, into a table.",
    "train": "Learn to grade recordings from labels or disagreeing raters, and score the result.",
    "predict": "Grade new recordings with a trained run.",
    "search": "Find where spoken examples occur in untranscribed audio.",
    "discover": "Find the words that recur in untranscribed audio.",
    "evolve": "Evolve readable acoustic formulas that separate call types.",
    "demo": "Train on generated voices and simulated raters.",
    "iris": "Repeat the voice thesis's experiments with simulated raters on Iris.",
    "emotion_tables": "Compare feature selections, genetic algorithms and fusion rules on each feature set.",
    "learning_curve": "Compare kernel logistic regression with its rivals as the training set grows.",
}


def config_class(command: str) -> type[RunOptions]:
    if command not in COMMANDS:
        raise InputError(
            f"There is no command {command}.{suggestion(command, COMMANDS)} Choose from {listing(COMMANDS, 20)}."
        )
    name = command.title().replace("_", "")
    return getattr(import_module(f"torchcrowd.jobs.schema.{command}"), f"{name}Config")


def build_config(command: str, values: dict[str, Any]) -> RunOptions:
    """Check names and types, converting text as the schema says. Paths become absolute."""
    schema = config_class(command)
    hints = get_type_hints(schema)
    check_names(command, values)
    config = schema(**{name: _convert(name, value, hints[name]) for name, value in values.items()})
    if not 0 <= config.seed <= MAX_SEED:
        raise InputError(f"--seed {config.seed} is out of range. Pass a whole number from 0 to {MAX_SEED:,}.")
    return config


def check_names(command: str, names: Iterable[str], place: str = "") -> None:
    known = [entry.name for entry in fields(config_class(command))]
    for name in names:
        if name not in known:
            raise InputError(
                f"{place}{command} has no flag {name}.{suggestion(name, known)} See `torchcrowd {command} --help`."
            )


def suggestion(word: object, known: Iterable[str]) -> str:
    near = difflib.get_close_matches(str(word).lower(), list(known), 1)
    return f" Did you mean {near[0]}?" if near else ""


def alternatives(hint: Any) -> tuple[Any, ...]:
    """The members of a union, or the one type."""
    return get_args(hint) if get_origin(hint) in (Union, UnionType) else (hint,)


def takes_several(hint: Any) -> bool:
    return any((get_origin(kind) or kind) in (list, tuple, dict) for kind in alternatives(hint))


def describe_type(hint: Any) -> str:
    """What a flag accepts, as `--help` and messages show it."""
    kinds = [kind for kind in alternatives(hint) if kind is not type(None)]
    if len(kinds) > 1:
        return "|".join(map(describe_type, kinds))
    origin, parts = get_origin(kinds[0]), get_args(kinds[0])
    if origin is Literal:
        return "|".join(map(str, parts))
    if origin in (list, tuple):
        shown = ["..." if part is Ellipsis else describe_type(part) for part in parts]
        return f"[{','.join(shown + ['...'] * (origin is list))}]"
    if origin is dict:
        return f"{{{describe_type(parts[0])}:{describe_type(parts[1])},...}}"
    return {bool: "true|false", int: "INTEGER", float: "NUMBER", Path: "PATH"}.get(kinds[0], "TEXT")


def _convert(name: str, value: Any, hint: Any) -> Any:
    from pydantic import ConfigDict, TypeAdapter, ValidationError  # slow to import, and `--help` does not need it

    adapter = TypeAdapter(hint, config=ConfigDict(coerce_numbers_to_str=True, allow_inf_nan=False))
    for reading in _readings(name, value, hint):
        try:
            return _absolute(adapter.validate_python(reading))
        except ValidationError:
            continue
    raise InputError(f"--{name} cannot be {str(value)[:200]!r}. It takes {describe_type(hint)}.")


def _readings(name: str, value: Any, hint: Any) -> list[Any]:
    """What a value may mean, likeliest first: `[a,b]`, `a,b` and a lone `a` can all be lists."""
    if not isinstance(value, str):
        return [value, [value]] if takes_several(hint) else [value]
    if takes_several(hint):
        if value.lstrip().startswith(("[", "{")):
            return [parse_yaml(value, f"--{name}")]
        return [value, [part.strip() for part in value.split(",")]]
    return [value, int(value)] if value.isdecimal() else [value]


def _absolute(value: Any) -> Any:
    if isinstance(value, list):
        return [_absolute(part) for part in value]
    return value.expanduser().absolute() if isinstance(value, Path) else value
