"""The command line: arguments to a request, and errors to one message."""

import argparse
import gc
import inspect
import io
import re
import sys
from collections.abc import Sequence
from dataclasses import Field, fields, is_dataclass
from pathlib import Path
from typing import Any, NoReturn, get_type_hints

import torchcrowd
from torchcrowd.errors import InputError
from torchcrowd.options import alternatives, default_of
from torchcrowd.runs.config import (
    Request,
    build_config,
    check_names,
    config_class,
    describe_type,
    read_request,
    takes_several,
)
from torchcrowd.runs.schema import COMMANDS, EVERYDAY_RUN_FLAGS

RUN_HELP = "Run a YAML config: torchcrowd run CONFIG [--flag value ...]"
POSITIONAL = "run"  # the run folder of `predict RUN`


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}. See `{self.prog} --help`.")


def main(arguments: Sequence[object] | None = None) -> int:
    """Run one command, and return the exit status: 0, or 2 for bad input."""
    words = sys.argv[1:] if arguments is None else list(map(str, arguments))
    try:
        request = parse_request(words)
        # Neither `--help` nor a mistyped flag should wait the second that torch takes to load.
        build_config(request.command, request.flags)
        from torchcrowd.runs.terminal import run_in_terminal

        run_in_terminal(request)
        return 0
    except SystemExit as stop:  # after --help
        return int(stop.code or 0)
    except InputError as error:
        status, message = 2, str(error)
    except OSError as error:
        status, message = 1, f"{error}. Earlier runs are intact; mend this and repeat the command."
    except KeyboardInterrupt:
        status, message = 130, "interrupted. The same command resumes from its last checkpoint."
    print(f"torchcrowd: {message}", file=sys.stderr)
    return status


def program() -> NoReturn:
    """The `torchcrowd` executable."""
    # Importing torch makes a million lasting objects. Rescanning them is a fifth of a short run.
    gc.set_threshold(200_000, 20, 100)
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A log file's code page may lack the users' letters.
        sys.stdout.reconfigure(errors="backslashreplace")
    status = main()
    gc.freeze()  # the collections at exit would take 1 s of CPU time after `train`
    sys.exit(status)


def parse_request(words: list[str]) -> Request:
    if not words or words[0].startswith("-"):
        _main_parser().parse_args(words or ["--help"])
        raise InputError("Name a command first. See `torchcrowd --help`.")
    command, *rest = words
    if command != "run":
        return Request(command, _parse_flags(command, rest))
    parser = _Parser(
        prog="torchcrowd run", description="Run a YAML config. Flags after it override its keys."
    )
    parser.add_argument(
        "config", type=Path, help="its `job:` key names the command; its other keys are the flags"
    )
    request = read_request(parser.parse_args(rest[:1]).config)
    return request.overridden(_parse_flags(request.command, rest[1:]))


def flag_help(entry: Field) -> str:
    default = default_of(entry)
    if default in (None, [], {}, ()):
        return entry.metadata["help"]
    if isinstance(default, list | tuple):
        default = f"[{','.join(map(str, default))}]"
    elif isinstance(default, bool):
        default = str(default).lower()
    return f"{entry.metadata['help']} Default: {default}."


def flag_groups(schema: type) -> dict[str, list[Field]]:
    """A command's own flags, under the heading `Flags`, and then those of each option group."""
    unplaced = {entry.name: entry for entry in fields(schema)}
    groups = {}
    for group in filter(is_dataclass, schema.__mro__):
        words = re.findall("[A-Z][a-z]*", group.__name__.removesuffix("Options"))
        heading = "Flags" if group is schema else f"{' '.join(words).capitalize()} flags"
        groups[heading] = [
            unplaced.pop(name) for name in inspect.get_annotations(group) if name in unplaced
        ]
    return {heading: entries for heading, entries in groups.items() if entries}


def _command_help(command: str, *, everyday: bool) -> str:
    schema = config_class(command)
    folder = "RUN " if hasattr(schema, POSITIONAL) else ""
    page = argparse.ArgumentParser(
        usage=f"torchcrowd {command} {folder}[--flag value ...]",
        description=COMMANDS[command].summary,
        add_help=False,
    )
    groups = flag_groups(schema)
    if everyday:
        entries = {entry.name: entry for entry in fields(schema)}
        headings = COMMANDS[command].everyday | EVERYDAY_RUN_FLAGS
        groups = {
            heading: [entries[name] for name in names.split()]
            for heading, names in headings.items()
        }
        page.epilog = f"`torchcrowd {command} --help all` lists all {len(entries)} flags."
    hints = get_type_hints(schema)
    for heading, group in groups.items():
        section = page.add_argument_group(heading)
        for entry in group:
            text = flag_help(entry).replace("%", "%%")
            section.add_argument(
                f"--{entry.name}", metavar=describe_type(hints[entry.name]), help=text
            )
    return page.format_help()


def _command_parser(command: str) -> _Parser:
    schema = config_class(command)
    parser = _Parser(
        f"torchcrowd {command}",
        argument_default=argparse.SUPPRESS,
        allow_abbrev=False,
        add_help=False,
    )
    parser.add_argument("-h", "--help", nargs="?", const="")
    if hasattr(schema, POSITIONAL):
        parser.add_argument("folder", nargs="?")
    hints = get_type_hints(schema)
    for entry in fields(schema):
        if takes_several(hints[entry.name]):
            parser.add_argument(f"--{entry.name}", nargs="+")
        elif bool in alternatives(hints[entry.name]):
            parser.add_argument(f"--{entry.name}", nargs="?", const="true")
        else:
            parser.add_argument(f"--{entry.name}")
    return parser


def _main_parser() -> _Parser:
    summaries = {name: command.summary for name, command in COMMANDS.items()} | {"run": RUN_HELP}
    listed = "\n".join(f"  {name:16}{summary}" for name, summary in summaries.items())
    parser = _Parser(
        prog="torchcrowd",
        usage="torchcrowd COMMAND [--flag value ...]",
        description=(
            f"Learn from audio whose labels are disputed, scarce or absent.\n\ncommands:\n{listed}"
        ),
        epilog=(
            "`torchcrowd COMMAND --help` lists a command's everyday flags, and `--help all` the "
            "rest."
        ),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument(
        "--version", action="version", version=f"torchcrowd {torchcrowd.__version__}"
    )
    return parser


def _parse_flags(command: str, words: list[str]) -> dict[str, Any]:
    parser = _command_parser(command)
    words = [_normalised(word) for word in words]
    parsed, unknown = parser.parse_known_args(words)
    if "help" in parsed:
        print(_command_help(command, everyday=parsed.help != "all"), end="")
        parser.exit()
    check_names(command, [word[2:].partition("=")[0] for word in unknown if word.startswith("--")])
    if unknown:
        parser.error(f"{unknown[0]} belongs to no flag")
    given = [word.partition("=")[0] for word in words if word.startswith("--")]
    flags = vars(parsed)
    if "folder" in flags:
        given.append(f"--{POSITIONAL}")
        flags[POSITIONAL] = flags.pop("folder")
    for flag in given:
        if given.count(flag) > 1:
            parser.error(
                f"{flag} is given twice. Give it once; a flag that takes several values takes them "
                "as [a,b]"
            )
    for name, value in flags.items():
        if isinstance(value, list) and len(value) == 1:
            flags[name] = value[0]
        # `null` unsets a flag, but it is also what jsPsych writes for a missing answer.
        if flags[name] == "null" and name != "missing":
            flags[name] = None
    return flags


def _normalised(word: str) -> str:
    """`--skip-missing` is `--skip_missing`."""
    name, equals, value = word.partition("=")
    if re.match(r"-\.?\d.*,", word):  # argparse would take `-9,-99` for a flag
        return f"[{word}]"
    return f"--{name[2:].replace('-', '_')}{equals}{value}" if word.startswith("--") else word
