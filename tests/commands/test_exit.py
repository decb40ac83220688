"""The executable leaves without taking the interpreter apart, and must lose nothing by that."""

import os
import subprocess
import sys

import pytest

SCRIPT = """
import atexit, threading, time
from torchcrowd import cli

def main():
    atexit.register(print, "handler")
    threading.Thread(target=lambda: (time.sleep(0.1), print("thread"))).start()
    print("result")
    return {status}

cli.main = main
cli.program()
"""


@pytest.mark.parametrize(("returned", "status"), [("0", 0), ("2", 2), ("1 / 0", 1)])
def test_the_status_output_threads_and_exit_handlers_survive(returned, status):
    ended = subprocess.run(
        [sys.executable, "-c", SCRIPT.format(status=returned)],
        capture_output=True,
        text=True,
        env=os.environ | {"PYTHONUNBUFFERED": ""},
    )
    assert (ended.returncode, ended.stdout.split()) == (status, ["result", "thread", "handler"])
    assert ("ZeroDivisionError" in ended.stderr) == (status == 1)
