"""Write docs/commands.md from the commands' schemas: .venv/bin/python scripts/reference.py"""

from dataclasses import Field
from pathlib import Path
from typing import get_type_hints

from torchcrowd.cli import flag_groups, flag_help
from torchcrowd.runs.config import describe_type
from torchcrowd.runs.schema import COMMANDS

PAGE = Path(__file__).parents[1] / "docs/commands.md"
OPENING = """# Commands and flags

Each flag is also a [config key](runs.md#configs) and a keyword of `torchcrowd.run`. A list is
written `[a,b]`, `a,b` or `a b`; a true/false flag alone means true; `null` unsets a flag.
`torchcrowd COMMAND --help` shows the everyday flags, and `--help all` every one.
`scripts/reference.py` generates this page.
"""


def table(entries: list[Field], hints: dict) -> str:
    cells = [
        (f"`--{entry.name}`", f"`{describe_type(hints[entry.name])}`", flag_help(entry))
        for entry in entries
    ]
    rows = ["| " + " | ".join(cell.replace("|", "\\|") for cell in row) + " |\n" for row in cells]
    return "\n| flag | takes | meaning |\n|---|---|---|\n" + "".join(rows) if rows else ""


def page() -> str:
    parts = [OPENING]
    shared = {}
    for name, command in COMMANDS.items():
        hints = get_type_hints(command.config)
        tables = {
            heading: table(entries, hints)
            for heading, entries in flag_groups(command.config).items()
        }
        own = tables.pop("Flags", "")
        shared |= tables
        links = ", ".join(
            f"[{heading.lower()}](#{heading.lower().replace(' ', '-')})" for heading in tables
        )
        parts.append(f"## {name}\n\n{command.summary} It takes the {links}.\n{own}")
    return "\n".join([*parts, *(f"## {heading}\n{rows}" for heading, rows in shared.items())])


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
