"""Runs the examples in the manual's pages, for the tests and for the tutorials' pictures."""

import os
import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path
from unittest.mock import patch

from torchcrowd.cli import main

ROOT = Path(__file__).resolve().parents[1]
COMMAND = re.compile(r"^((?:torchcrowd|scripts/run|cd|python \S+\.py)(?: .*)?)$", re.M)


def blocks(text):
    """Each fenced block's language, file name (mostly blank) and content."""
    return re.findall(r"^```(\w*) ?(\S*)\n(.*?)^```", text, re.M | re.S)


def run_shell(text):
    """Commands and scripts run in this process, which saves importing torch for each."""
    for number, part in enumerate(COMMAND.split(text.replace("\\\n", " "))):
        if number % 2 == 0:
            subprocess.run(["bash", "-ec", part], check=True)
            continue
        program, *arguments = shlex.split(part, comments=True)
        if program == "cd":
            os.chdir(*arguments)
        elif program == "python":
            with patch.object(sys, "argv", arguments):
                runpy.run_path(arguments[0], run_name="__main__")
        else:
            assert main(arguments) == 0, part


def enter_checkout(folder):
    """Work in an empty `folder` as if it were the root of a fresh checkout."""
    os.chdir(folder)
    Path("scripts").symlink_to(ROOT / "scripts")
