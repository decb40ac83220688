"""From flags or a YAML file to a checked config, and back to the file that reruns a run."""

import difflib
import json
import os
from collections.abc import Container, Iterable
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property, reduce
from itertools import product
from math import prod
from operator import or_
from pathlib import Path
from typing import Any, ClassVar, Literal, get_args, get_origin

import yaml

from torchcrowd.data.paths import moved_with_run
from torchcrowd.errors import InputError, listing
from torchcrowd.options import alternatives, hints_of
from torchcrowd.runs.schema import COMMANDS, RunOptions

MAX_CONFIG_BYTES = 2**20
MAX_DEPTH = 20
MAX_VALUES = 100_000  # counted with aliases expanded
MAX_SWEEP_RUNS = 10_000
KEPT_TAGS = ("tag:yaml.org,2002:null", "tag:yaml.org,2002:merge")
PLACEMENT = ("out", "overwrite")
FORMAT = 3
# Flags of format 2, with the values at which they did nothing.
RETIRED_FLAGS = {"pad_whisper": "false", "recover_faces": "true", "whiten": "true"}
FORMER_ENCODER = "facebook/wav2vec2-base-960h"

Flags = dict[str, Any]


@dataclass(frozen=True)
class Request:
    """A command and its flags, not yet checked.

    `sweep` maps a name to its choices, each a dict of flags. `warnings` are about its config file.
    """

    command: str
    flags: Flags
    sweep: dict[str, list[Flags]] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)

    @cached_property
    def config(self) -> RunOptions:
        """Checked, and without the sweep."""
        return build_config(self.command, self.flags)

    def overridden(self, flags: Flags) -> "Request":
        """A flag given on the command line also wins over a sweep of that flag."""
        sweep = {
            name: [without(choice, flags) for choice in choices]
            for name, choices in without(self.sweep, flags).items()
        }
        return replace(self, flags=self.flags | flags, sweep=sweep)

    def combinations(self) -> list[Flags]:
        """The swept flags of each run."""
        count = prod(map(len, self.sweep.values()))
        if count > MAX_SWEEP_RUNS:
            raise InputError(
                f"The sweep has {count:,} runs, and the limit is {MAX_SWEEP_RUNS:,}. List fewer "
                "values."
            )
        return [reduce(or_, choices, {}) for choices in product(*self.sweep.values())]

    def configs(self) -> list[RunOptions]:
        """One for each run."""
        return [build_config(self.command, self.flags | swept) for swept in self.combinations()]


def read_request(path: Path) -> Request:
    """Read a config file. Its paths are relative to it."""
    values = _read_mapping(path)
    command = values.pop("job", None)
    sweep = values.pop("sweep", {})
    version = values.pop("format", None)
    sweep = {} if isinstance(sweep, _Null) else sweep
    if not isinstance(command, str) or command not in COMMANDS:
        given = repr(str(command)[:100]) if command else "missing"
        raise InputError(
            f"{path}: the key `job` must name a command ({listing(COMMANDS, 20)}), and it is "
            f"{given}."
        )
    if not isinstance(sweep, dict) or not all(isinstance(c, list) and c for c in sweep.values()):
        raise InputError(
            f"{path}: `sweep` must map each flag to a list of values, as in `model: [gp, softmax]`."
        )
    if version not in (None, str(FORMAT)):
        raise InputError(f"{path} has the format {version}, not {FORMAT}. Upgrade torchcrowd.")
    hints = hints_of(config_class(command))
    warnings = []
    # Before format 3, a saved config left the default encoder unnamed.
    is_unnamed = isinstance(values.get("encoder"), _Null) and "encoder" not in sweep
    means_former = version is None and is_unnamed
    # It also spelt out the former default of --max_networks, whatever its model.
    if values.get("max_networks") == "150" and "ensemble" not in str([values.get("model"), sweep]):
        del values["max_networks"]

    def checked(flags: Flags) -> Flags:
        for name, harmless in RETIRED_FLAGS.items():
            if str(flags.pop(name, harmless)).lower() not in (harmless, "null"):
                warnings.append(
                    f"{name} is no longer a flag, so the results may differ from those that this "
                    "config gave."
                )
        check_names(command, flags, f"{path}: ")
        folder = path.absolute().parent
        flags = {name: _beside(folder, name, value, hints[name]) for name, value in flags.items()}
        if means_former and "encoder" in (flags.get("sets") or []):
            flags["encoder"] = flags.get("encoder") or FORMER_ENCODER
        return flags

    def swept(name: str, choice: Any) -> Flags:
        varies_several = isinstance(choice, dict) and name not in hints
        return checked(dict(choice) if varies_several else {name: choice})

    sweep = {name: [swept(name, choice) for choice in choices] for name, choices in sweep.items()}
    return Request(command, checked(values), sweep, warnings)


def config_class(command: str) -> type[RunOptions]:
    if command not in COMMANDS:
        raise InputError(
            f"There is no command {command}.{_suggestion(command, COMMANDS)} Choose from "
            f"{listing(COMMANDS, 20)}."
        )
    return COMMANDS[command].config


def read_config(run: Path) -> Any:
    """The settings with which a run folder was made."""
    return read_request(run / "config.yaml").config


def build_config(command: str, values: Flags) -> RunOptions:
    """Check names and types, converting text as the schema says. Paths become absolute."""
    schema = config_class(command)
    hints = hints_of(schema)
    check_names(command, values)
    return schema(**{name: _convert(name, value, hints[name]) for name, value in values.items()})


def check_names(command: str, names: Iterable[str], place: str = "") -> None:
    known = hints_of(config_class(command))
    for name in names:
        if name not in known:
            raise InputError(
                f"{place}{command} has no flag {name}.{_suggestion(name, known)} See `torchcrowd "
                f"{command} --help all`."
            )


def takes_several(hint: Any) -> bool:
    return any(get_origin(kind) in (list, tuple, dict) for kind in alternatives(hint))


def describe_type(hint: Any) -> str:
    """What a flag accepts, as `--help` and messages show it."""
    kind, *others = alternatives(hint)
    if others:
        return "|".join(map(describe_type, alternatives(hint)))
    origin, parts = get_origin(kind), get_args(kind)
    if origin is Literal:
        return "|".join(map(str, parts))
    if origin in (list, tuple):
        parts = (*parts, ...) if origin is list else parts
        shown = ["..." if part is ... else describe_type(part) for part in parts]
        return f"[{','.join(shown)}]"
    if origin is dict:
        return f"{{{describe_type(parts[0])}:{describe_type(parts[1])},...}}"
    return {bool: "true|false", int: "INTEGER", float: "NUMBER", Path: "PATH"}.get(kind, "TEXT")


def settings_of(config: RunOptions, *besides: str) -> Flags:
    """Every flag as a JSON value, except where the run goes, and those `besides`."""
    return without(_plain_values(asdict(config)), PLACEMENT + besides)


def config_text(request: Request) -> str:
    """The YAML that reruns a request: every default spelt out, and every path absolute."""
    values = {"job": request.command, "format": FORMAT} | settings_of(request.config)
    if request.sweep:
        values["sweep"] = {
            name: [choice.get(name, choice) for choice in choices]
            for name, choices in _plain_values(request.sweep).items()
        }
    return yaml.safe_dump(values, sort_keys=False, allow_unicode=True)


def without(flags: Flags, names: Container[str]) -> Flags:
    return {name: value for name, value in flags.items() if name not in names}


def _plain_values(tree: Any) -> Any:
    return json.loads(json.dumps(tree, default=str))


def _read_mapping(path: Path) -> Flags:
    if not path.is_file():
        raise InputError(f"{path}: no such config file.")
    if path.stat().st_size > MAX_CONFIG_BYTES:
        raise InputError(f"{path} is over the limit of 1 MB for a config. Is it the right file?")
    values = _parse_yaml(path.read_bytes(), path)
    if not isinstance(values, dict):
        raise InputError(
            f"{path} must hold `key: value` lines, starting with one such as `job: train`."
        )
    return values


def _beside(folder: Path, name: str, value: Any, hint: Any) -> Any:
    if isinstance(value, _Null):
        return None
    kinds = alternatives(hint)
    if isinstance(value, list) and list[Path] in kinds:
        return [_beside(folder, name, part, Path) for part in value]
    if not isinstance(value, str):
        return value
    path = folder / _at_home(moved_with_run(folder, value).replace("\\", "/"))
    is_local_encoder = name == "encoder" and path.exists()  # otherwise it is a Hugging Face name
    return str(path) if Path in kinds or list[Path] in kinds or is_local_encoder else value


def _suggestion(word: object, known: Iterable[str]) -> str:
    near = difflib.get_close_matches(str(word).lower(), known, 1)
    return f" Did you mean {near[0]}?" if near else ""


def _convert(name: str, value: Any, hint: Any) -> Any:
    from pydantic import ConfigDict, TypeAdapter, ValidationError  # 0.1 s; `--help` needs none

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
        if value.lstrip().startswith(("[", "{")) and not os.path.lexists(value):
            return [_parse_yaml(value, f"--{name}")]
        return [value, [part.strip() for part in value.split(",")]]
    if not value.isdecimal():
        return [value]
    return [int(value), value] if int in alternatives(hint) else [value, int(value)]


def _absolute(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_absolute, value))
    return _at_home(value).absolute() if isinstance(value, Path) else value


def _at_home(path: str | Path) -> Path:
    """`Path.expanduser` would fail on a name such as `~$ratings.xlsx`, which is no user's."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


class _Null(str):
    """YAML's null as it was spelt. It unsets a flag, but inside a list it is a word."""


class _TextLoader(yaml.SafeLoader):
    """Leaves `no`, `007` and `1e3` as text, for each flag's type to convert."""

    yaml_implicit_resolvers: ClassVar[dict] = {  # type: ignore[misc]
        first: [(tag, pattern) for tag, pattern in resolvers if tag in KEPT_TAGS]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }


_TextLoader.add_constructor(KEPT_TAGS[0], lambda _, node: _Null(node.value))


def _parse_yaml(text: str | bytes, source: object) -> Any:
    """Nested dicts and lists of text."""
    try:
        _check_nodes(yaml.compose(text, _TextLoader), source)
        return yaml.load(text, _TextLoader)
    except InputError:
        raise
    except (RecursionError, OverflowError) as error:
        raise InputError(
            f"{source} is past the limits of {MAX_DEPTH} levels of nesting and {MAX_VALUES:,} "
            "values, aliases expanded. Simplify it."
        ) from error
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise InputError(
            f"{source}{line}: not valid YAML ({error.problem}). Indent with spaces; put Windows "
            "paths, and values with punctuation, in single quotes."
        ) from error
    except (yaml.YAMLError, ValueError) as error:
        raise InputError(
            f"{source}: not valid YAML ({' '.join(str(error).split())}). Save it as UTF-8 text."
        ) from error


def _check_nodes(root: Any, source: object) -> None:
    """Aliases could fill the memory, and PyYAML would silently keep the last of two equal keys."""
    found = [(root, 0)]
    for node, depth in found:
        if isinstance(node, yaml.SequenceNode):
            found += [(part, depth + 1) for part in node.value]
        elif isinstance(node, yaml.MappingNode):
            seen = set()
            for key, value in node.value:
                name = key.value if isinstance(key, yaml.ScalarNode) else key
                if name in seen:
                    line = key.start_mark.line + 1
                    raise InputError(f"{source}, line {line}: {name} is set twice. Keep one.")
                seen.add(name)
                found += (key, depth + 1), (value, depth + 1)
        if depth > MAX_DEPTH or len(found) > MAX_VALUES:
            raise OverflowError
