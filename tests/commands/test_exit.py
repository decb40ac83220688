"""The executable leaves without taking the interpreter apart, and must lose nothing by that."""

import os
import subprocess
import sys

import pytest

from torchcrowd import cli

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


STUCK = """
import hashlib, os, signal, threading
from concurrent.futures import ThreadPoolExecutor
from torchcrowd import cli

def never_ends():
    threading.Event().wait()

def in_a_thread_that_is_awaited():
    with ThreadPoolExecutor() as threads:
        threads.submit(never_ends).result()

def in_a_thread_that_is_left_behind():
    ThreadPoolExecutor().submit(never_ends).result()

def in_a_call_that_hears_no_signal():
    hashlib.pbkdf2_hmac("sha512", b"", b"", 2**31 - 1)

def parse_request(words):
    threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
    {work}()

signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job would ignore it
cli.SECONDS_TO_TIDY_UP = 0.3
cli.parse_request = parse_request
cli.program()
"""


@pytest.mark.skipif(sys.platform == "win32", reason="there, os.kill cannot send Ctrl-C")
@pytest.mark.parametrize(
    "work",
    [
        "in_a_thread_that_is_awaited",
        "in_a_thread_that_is_left_behind",
        "in_a_call_that_hears_no_signal",
    ],
)
def test_ctrl_c_ends_work_that_would_go_on_for_ever(work):
    command = [sys.executable, "-c", STUCK.format(work=work)]
    ended = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (ended.returncode, ended.stderr.strip()) == (130, cli.INTERRUPTED)
