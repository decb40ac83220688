"""The commands, and their configs from flags or a file."""

import difflib
from collections.abc import Iterable
from dataclasses import fields
from pathlib import Path
from typing import Any, ClassVar, Literal, get_args, get_origin, get_type_hints

import yaml

from torchcrowd.errors import InputError, listing
from torchcrowd.jobs import schema as configs
from torchcrowd.jobs.schema import RunOptions
from torchcrowd.options import alternatives

MAX_DEPTH = 20
MAX_VALUES = 100_000  # counted with aliases expanded
KEPT_TAGS = ("tag:yaml.org,2002:null", "tag:yaml.org,2002:merge")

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


class _TextLoader(yaml.SafeLoader):
    yaml_implicit_resolvers: ClassVar[dict] = {  # type: ignore[misc]
        first: [(tag, pattern) for tag, pattern in resolvers if tag in KEPT_TAGS]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }


def parse_yaml(text: str, source: object) -> Any:
    """Nested dicts and lists of text and None."""
    try:
        _check_size(text, source)
        _check_keys(yaml.compose(text, _TextLoader), source)
        return yaml.load(text, _TextLoader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise InputError(
            f"{source}{line}: not valid YAML ({error.problem}). Indent with spaces; put Windows paths, and values "
            "with punctuation, in single quotes."
        ) from error
    except (yaml.YAMLError, ValueError) as error:
        raise InputError(
            f"{source}: not valid YAML ({' '.join(str(error).split())}). Save it as UTF-8 text."
        ) from error


def _check_size(text: str, source: object) -> None:
    """Walk the parser's events, which builds nothing, and count what the document would expand to."""
    sizes: dict[str | None, int] = {}
    opened: list[tuple[str | None, int]] = []
    total = 0
    for event in yaml.parse(text, _TextLoader):
        if isinstance(event, yaml.AliasEvent):
            if any(anchor == event.anchor for anchor, _ in opened):
                raise InputError(f"{source}: the alias *{event.anchor} is inside itself. Remove it.")
            total += sizes.get(event.anchor, 1)
        elif isinstance(event, yaml.ScalarEvent):
            total += 1
        elif isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, total))
            total += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = opened.pop()
            sizes[anchor] = total - before
        if len(opened) > MAX_DEPTH or total > MAX_VALUES:
            raise InputError(
                f"{source} is past the limits of {MAX_DEPTH} levels of nesting and {MAX_VALUES:,} values, "
                "aliases expanded. Simplify it."
            )


def _check_keys(node: yaml.Node | None, source: object) -> None:
    """PyYAML would silently keep the last of two equal keys."""
    if not isinstance(node, yaml.MappingNode):
        return
    seen = set()
    for key, value in node.value:
        if str(key.value) in seen:
            raise InputError(f"{source}, line {key.start_mark.line + 1}: {key.value} is set twice. Keep one.")
        seen.add(str(key.value))
        _check_keys(value, source)


# The other commands each have a module of their own name in `jobs`.
PAPERS = {"iris": "papers.iris", "emotion_tables": "papers.emotion", "learning_curve": "papers.klr"}


def config_class(command: str) -> type[RunOptions]:
    if command not in COMMANDS:
        raise InputError(
            f"There is no command {command}.{suggestion(command, COMMANDS)} Choose from {listing(COMMANDS, 20)}."
        )
    name = command.title().replace("_", "")
    return getattr(configs, f"{name}Config")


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
