"""How long a listening page takes to build, and to open in a new tab.

Usage: scripts/study listening_page
"""

import statistics
import tempfile
import time

from benchmarks.harness import data_set
from browser import open_browser

import torchcrowd

COUNTS, OPENINGS = (50, 1000), 5
# Presses Start as soon as there is one, and notes when the first item is drawn and when the whole
# file has been read.
STOPWATCH = """
addEventListener("DOMContentLoaded", () => (window.whole = performance.now()));
requestAnimationFrame(function look() {
  if (document.querySelector(".plot img")) return (window.first = performance.now());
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
        tab.locator(".plot img").wait_for()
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


if __name__ == "__main__":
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
