"""Config files: reading a user's, and writing the one that reruns a run."""

import json
from dataclasses import asdict, dataclass, field, replace
from itertools import product
from math import prod
from pathlib import Path
from typing import Any, get_type_hints

import webencodings
import yaml

from torchcrowd.errors import InputError, listing
from torchcrowd.jobs.commands import COMMANDS, alternatives, build_config, check_names, config_class, parse_yaml
from torchcrowd.jobs.schema import RunOptions

MAX_CONFIG_BYTES = 2**20
MAX_SWEEP_RUNS = 10_000
PLACEMENT = ("out", "overwrite")


@dataclass(frozen=True)
class Request:
    """A command and its flags, not yet checked. `sweep` maps a name to its choices, each a dict of flags."""

    command: str
    flags: dict[str, Any]
    sweep: dict[str, list[dict[str, Any]]] = field(default_factory=dict)

    def overridden(self, flags: dict[str, Any]) -> "Request":
        """A flag given on the command line also wins over a sweep of that flag."""
        sweep = {name: choices for name, choices in self.sweep.items() if name not in flags}
        sweep = {
            name: [{key: value for key, value in choice.items() if key not in flags} for choice in choices]
            for name, choices in sweep.items()
        }
        return replace(self, flags=self.flags | flags, sweep=sweep)

    def combinations(self) -> list[dict[str, Any]]:
        """The swept flags of each run."""
        if (count := prod(map(len, self.sweep.values()))) > MAX_SWEEP_RUNS:
            raise InputError(f"The sweep has {count:,} runs, and the limit is {MAX_SWEEP_RUNS:,}. List fewer values.")
        return [{k: v for choice in choices for k, v in choice.items()} for choices in product(*self.sweep.values())]


def read_request(path: Path) -> Request:
    """Read a config file. Its paths are relative to it."""
    values = _read_mapping(path)
    command, sweep = values.pop("job", None), values.pop("sweep", None) or {}
    if not isinstance(command, str) or command not in COMMANDS:
        found = "it is missing" if command is None else f"it is {str(command)[:100]!r}"
        raise InputError(f"{path}: the key `job` must name a command ({listing(COMMANDS, 20)}), and {found}.")
    if not isinstance(sweep, dict) or not all(isinstance(choices, list) and choices for choices in sweep.values()):
        raise InputError(f"{path}: `sweep` must map each flag to a list of values, as in `model: [gp, softmax]`.")
    hints = get_type_hints(config_class(command))

    def checked(flags: dict[str, Any]) -> dict[str, Any]:
        check_names(command, flags, f"{path}: ")
        return {name: _beside(path.absolute().parent, name, value, hints[name]) for name, value in flags.items()}

    swept = {
        name: [
            checked(choice if isinstance(choice, dict) and name not in hints else {name: choice}) for choice in choices
        ]
        for name, choices in sweep.items()
    }
    return Request(command, checked(values), swept)


def settings_of(config: RunOptions) -> dict[str, Any]:
    """Every flag as a JSON value, except where the run goes."""
    return {name: value for name, value in plain_values(asdict(config)).items() if name not in PLACEMENT}


def config_text(request: Request) -> str:
    """The YAML that reruns a request: every default spelt out, and every path absolute."""
    values = {"job": request.command} | settings_of(build_config(request.command, request.flags))
    if request.sweep:
        values["sweep"] = {
            name: [choice.get(name, choice) for choice in choices]
            for name, choices in plain_values(request.sweep).items()
        }
    return yaml.safe_dump(values, sort_keys=False, allow_unicode=True)


def plain_values(tree: Any) -> Any:
    return json.loads(json.dumps(tree, default=str))


def _read_mapping(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise InputError(f"{path}: no such config file.")
    if path.stat().st_size > MAX_CONFIG_BYTES:
        raise InputError(f"{path} is over the limit of 1 MB for a config. Is it the right file?")
    try:
        text, _ = webencodings.decode(path.read_bytes(), "utf-8", errors="strict")
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not Unicode text (byte {error.start}). Save it as UTF-8.") from error
    values = parse_yaml(text, path)
    if not isinstance(values, dict):
        raise InputError(f"{path} must hold `key: value` lines, starting with one such as `job: train`.")
    return values


def _beside(folder: Path, name: str, value: Any, hint: Any) -> Any:
    kinds = alternatives(hint)
    if isinstance(value, list) and list[Path] in kinds:
        return [_beside(folder, name, part, Path) for part in value]
    if not isinstance(value, str):
        return value
    path = folder / Path(value.replace("\\", "/")).expanduser()
    is_local_encoder = name == "encoder" and path.is_dir()  # otherwise it is a Hugging Face name
    return str(path) if Path in kinds or list[Path] in kinds or is_local_encoder else value
