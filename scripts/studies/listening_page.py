"""How long a listening page takes to build and to open, and how much memory building it takes.

Usage: scripts/study listening_page [memory]
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
import wave
from pathlib import Path

from benchmarks.harness import data_set
from browser import open_browser

import torchcrowd

COUNTS, OPENINGS = (50, 1000), 5
RATE = 48_000
LENGTHS = (50, 5), (50, 540), (60, 540)  # items and their seconds; the last page is oversized
# Presses Start as soon as there is one, and notes when the first item is drawn and when the whole
# file has been read.
STOPWATCH = """
addEventListener("DOMContentLoaded", () => (window.whole = performance.now()));
requestAnimationFrame(function look() {
  if (document.querySelector(".plot")) return (window.first = performance.now());
  if (document.getElementById("welcome")?.hidden === false)
    document.getElementById("start").click();
  requestAnimationFrame(look);
});
"""


def seconds_to_open(browser, page):
    """To the first item, to the end of the file, and of the tab's CPU time."""
    with browser.new_context() as context:
        tab = context.new_page()
        tab.add_init_script(STOPWATCH)
        tab.goto(page.as_uri())
        tab.locator(".plot").wait_for()
        first, whole = tab.evaluate(
            "new Promise(done => requestAnimationFrame(() => done([first, whole])))"
        )
        tools = context.new_cdp_session(tab)
        tools.send("Performance.enable")
        metrics = {
            metric["name"]: metric["value"]
            for metric in tools.send("Performance.getMetrics")["metrics"]
        }
        return first / 1000, whole / 1000, metrics["ProcessTime"]


def study_memory(folder):
    """Of the command, on spans of ten minutes of noise. This process must stay the smaller."""
    with wave.open(str(folder / "noise.wav"), "wb") as noise:
        noise.setparams((1, 2, RATE, 0, "NONE", ""))
        for _ in range(600):
            noise.writeframes(os.urandom(2 * RATE))
    for count, seconds in LENGTHS:
        rows = [f"noise.wav,{start},{start + seconds}" for start in range(count)]
        (folder / "spans.csv").write_text("\n".join(["path,start,end", *rows]))
        flags = f"--audio spans.csv --classes [a,b] --count {count} --out {count}x{seconds}"
        command = [sys.executable, "-m", "torchcrowd", "listen", *flags.split()]
        child = subprocess.Popen(command, cwd=folder, stdout=subprocess.DEVNULL)
        _, status, usage = os.wait4(child.pid, 0)
        print(
            f"{count} items of {seconds} s: {'refused' if status else 'written'} after "
            f"{usage.ru_utime:.0f} s of CPU time, with at most {usage.ru_maxrss / 1e3:.0f} MB"
        )


def study_time():
    manifest = data_set("ravdess") / "manifest.csv"
    with tempfile.TemporaryDirectory() as folder:
        for count in COUNTS:
            flags = {"audio": manifest, "classes": ["a", "b"], "annotator": "ann", "count": count}
            before = time.process_time()
            page = torchcrowd.run("listen", **flags, out=f"{folder}/{count}") / "listen.html"
            built = time.process_time() - before
            with open_browser() as browser:
                opened = [seconds_to_open(browser, page) for _ in range(OPENINGS)]
            first, whole, cpu = map(statistics.median, zip(*opened, strict=True))
            print(
                f"{count} items: {page.stat().st_size / 1e6:.1f} MB, built in {built:.1f} s of "
                f"CPU time; first item after {first:.2f} s, all after {whole:.2f} s and {cpu:.2f} "
                "s of CPU time"
            )


if __name__ == "__main__":
    if sys.argv[1:] == ["memory"]:
        with tempfile.TemporaryDirectory() as scratch:
            study_memory(Path(scratch))
    else:
        study_time()
