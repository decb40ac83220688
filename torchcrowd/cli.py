"""The command line: arguments to a request, and errors to one message."""

import argparse
import atexit
import gc
import inspect
import io
import multiprocessing
import os
import re
import signal
import socket
import sys
import threading
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import Field, fields, is_dataclass
from pathlib import Path
from typing import Any, NoReturn

import torchcrowd
from torchcrowd.errors import InputError
from torchcrowd.options import alternatives, default_of, hints_of
from torchcrowd.runs.config import (
    Request,
    check_names,
    config_class,
    describe_type,
    read_request,
    takes_several,
)
from torchcrowd.runs.schema import COMMANDS, EVERYDAY_RUN_FLAGS

RUN_HELP = "Run a YAML config: torchcrowd run CONFIG [--flag value ...]"
POSITIONAL = "run"  # the run folder of `predict RUN`
HELP = {"-h", "--help"}
# `-1e-3` and `-9,-99` are values, which argparse would take for flags.
FLAG = re.compile(r"(?s)--?([A-Za-z][\w-]*)(?:=(.*))?")
INTERRUPTED = "torchcrowd: interrupted. The same command resumes from its last checkpoint."
SECONDS_TO_TIDY_UP = 1.0  # after Ctrl-C
SHOW_CURSOR = "\x1b[?25h"  # a progress bar hides it


def main(arguments: Sequence[object] | None = None) -> int:
    """Run one command, and return the exit status: 0, or 2 for bad input."""
    words = sys.argv[1:] if arguments is None else list(map(str, arguments))
    try:
        request = parse_request(words)
        # Neither `--help` nor a mistyped flag should wait the second that torch takes to load.
        _ = request.config
        from torchcrowd.runs.terminal import run_in_terminal

        if arguments is None:  # see `program`
            gc.freeze()
            gc.enable()
        run_in_terminal(request)
        return 0
    except SystemExit:  # after --help or --version
        return 0
    except InputError as error:
        status, message = 2, str(error)
    except OSError as error:
        status, message = 1, f"{error}. Earlier runs are intact; mend this and repeat the command."
    except KeyboardInterrupt:
        print(INTERRUPTED, file=sys.stderr)
        return 130
    print(f"torchcrowd: {message}", file=sys.stderr)
    return status


def program() -> NoReturn:
    """The `torchcrowd` executable."""
    # Importing torch makes a million lasting objects, and scanning them is a fifth of a short run.
    # So the collector waits until `main` has loaded it, and then leaves them alone.
    gc.disable()
    gc.set_threshold(200_000, 20, 100)
    # After each product, NumPy's and SciPy's idle threads would spin for 0.1 s on torch's cores.
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "4")
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A log file's code page may lack the users' letters.
        sys.stdout.reconfigure(errors="backslashreplace")
    # Taking the interpreter apart would cost up to 1 s, and Triton would list the frozen objects as
    # leaks. Registered first, these run last: after all threads, and the libraries' exit handlers.
    status = 1  # of an error that `main` does not expect
    atexit.register(lambda: os._exit(status))
    atexit.register(print, end="", flush=True)
    # Python raises KeyboardInterrupt only in the main thread, and only between two calls. A thread
    # that hears of the signal at once ends whatever still goes on. A run folder survives a kill.
    signals, wakeup = socket.socketpair()
    wakeup.setblocking(False)
    signal.set_wakeup_fd(wakeup.fileno())

    def stop_after_ctrl_c() -> None:
        while signal.SIGINT not in signals.recv(1):
            pass
        time.sleep(SECONDS_TO_TIDY_UP)
        for worker in multiprocessing.active_children():
            worker.kill()
        if status != 130:
            os.write(2, f"{SHOW_CURSOR if os.isatty(2) else ''}\n{INTERRUPTED}\n".encode())
        os._exit(130)

    threading.Thread(target=stop_after_ctrl_c, daemon=True).start()
    status = main()
    sys.exit(status)


def parse_request(words: list[str]) -> Request:
    command, *rest = words or ["--help"]
    if command == "--version":
        _answer(f"torchcrowd {torchcrowd.__version__}")
    if command in HELP or (command == "run" and HELP.issuperset(rest[:1])):
        _answer(_main_help())
    if command != "run":
        return Request(command, _parse_flags(command, rest))
    request = read_request(Path(rest[0]))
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
    hints = hints_of(schema)
    for heading, group in groups.items():
        section = page.add_argument_group(heading)
        for entry in group:
            text = flag_help(entry).replace("%", "%%")
            section.add_argument(
                f"--{entry.name}", metavar=describe_type(hints[entry.name]), help=text
            )
    return page.format_help().rstrip()


def _main_help() -> str:
    summaries = {name: command.summary for name, command in COMMANDS.items()} | {"run": RUN_HELP}
    listed = "\n".join(f"  {name:16}{summary}" for name, summary in summaries.items())
    return (
        "usage: torchcrowd COMMAND [--flag value ...]\n       torchcrowd --version\n\n"
        f"Learn from audio whose labels are disputed, scarce or absent.\n\ncommands:\n{listed}\n\n"
        "`torchcrowd COMMAND --help` lists a command's everyday flags, and `--help all` the rest."
    )


def _answer(text: str) -> NoReturn:
    print(text)
    raise SystemExit


def _parse_flags(command: str, words: list[str]) -> dict[str, Any]:
    hints = hints_of(config_class(command))
    if HELP.intersection(words):
        _answer(_command_help(command, everyday="all" not in words))
    flags: dict[str, Any] = {}
    waiting = deque(words)
    while waiting:
        word = waiting.popleft()
        name, values = POSITIONAL, [word]
        if flag := FLAG.fullmatch(word):
            name = flag[1].replace("-", "_")
            check_names(command, [name])
            values = _take_values(waiting, hints[name]) if flag[2] is None else [flag[2]]
        elif POSITIONAL not in hints:
            raise InputError(f"{word} belongs to no flag. See `torchcrowd {command} --help`.")
        if name in flags:
            raise InputError(
                f"--{name} is given twice, the second time by {word}. Give it once; a flag that "
                "takes several values takes them as [a,b]."
            )
        flags[name] = _value_of(name, values, hints[name])
    return flags


def _take_values(waiting: deque[str], hint: Any) -> list[str]:
    """The next word or, for a list, all words up to the next flag."""
    values: list[str] = []
    while waiting and not FLAG.fullmatch(waiting[0]) and (takes_several(hint) or not values):
        values.append(waiting.popleft())
    return values


def _value_of(name: str, words: list[str], hint: Any) -> Any:
    if len(words) > 1:
        return words
    if not words and bool not in alternatives(hint):
        raise InputError(f"--{name} needs a value: {describe_type(hint)}.")
    (word,) = words or ["true"]
    # `null` unsets a flag, but it is also what jsPsych writes for a missing answer.
    return None if word == "null" and name != "missing" else word
