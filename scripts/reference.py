"""Write docs/commands.md from the commands' schemas: .venv/bin/python scripts/reference.py"""

import inspect
import re
from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import get_type_hints

from torchcrowd.cli import flag_help
from torchcrowd.jobs.commands import COMMANDS, config_class, describe_type

PAGE = Path(__file__).parents[1] / "docs/commands.md"
OPENING = """# Commands and flags

Each flag is also a [config key](runs.md#configs) and a keyword of `torchcrowd.run`. A list is written `[a,b]`, `a,b` or
`a b`; a true/false flag alone means true; `null` unsets a flag. `scripts/reference.py` generates this page.
"""


def own_flags(group: type) -> list:
    return [entry for entry in fields(group) if entry.name in inspect.get_annotations(group)]


def title(group: type) -> str:
    words = re.findall("[A-Z][a-z]*", group.__name__.removesuffix("Options"))
    return f"{' '.join(words).capitalize()} flags"


def table(group: type) -> str:
    hints = get_type_hints(group)
    cells = [(f"`--{e.name}`", f"`{describe_type(hints[e.name])}`", flag_help(e)) for e in own_flags(group)]
    rows = ["| " + " | ".join(cell.replace("|", "\\|") for cell in row) + " |\n" for row in cells]
    return "\n| flag | takes | meaning |\n|---|---|---|\n" + "".join(rows) if rows else ""


def page() -> str:
    parts, groups = [OPENING], {}
    for command, summary in COMMANDS.items():
        schema = config_class(command)
        shared = [group for group in schema.__mro__[1:] if is_dataclass(group) and own_flags(group)]
        groups |= dict.fromkeys(shared)
        links = ", ".join(f"[{title(g).lower()}](#{title(g).lower().replace(' ', '-')})" for g in shared)
        parts.append(f"## {command}\n\n{summary} It takes the {links}.\n{table(schema)}")
    return "\n".join([*parts, *(f"## {title(group)}\n{table(group)}" for group in groups)])


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
