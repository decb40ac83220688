import html
import json
import os
import re
import shutil
import subprocess

import pandas as pd
import pytest

import torchcrowd
from torchcrowd.data.audio import Clip
from torchcrowd.report import page

MARKUP = "<script>document.title='ran'</script>"
BROWSER = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
# Runs in the page once it has loaded, and leaves what it saw in the document.
INSPECTOR = """<script>addEventListener("load", async () => {
  const players = [...document.querySelectorAll("audio")];
  const bytes = Uint8Array.from(atob(players[0].src.split(",")[1]), letter => letter.charCodeAt(0));
  const seen = {
    title: document.title,
    scripts: document.scripts.length,
    pictures: [...document.images].map(image => image.naturalWidth),
    cards: [...document.querySelectorAll(".card h3")].map(heading => heading.firstChild.textContent.trim()),
    playable: players[0].canPlayType(players[0].src.slice(5).split(";")[0]) !== "" && bytes.length > 1000,
    requests: performance.getEntriesByType("resource").length,
    overflows: document.documentElement.scrollWidth > innerWidth,
  };
  document.body.textContent = JSON.stringify(seen);
})</script>"""


@pytest.fixture(scope="module")
def flags(study, tmp_path_factory):
    ratings = pd.read_csv(study / "ratings.csv").replace({"annotator": {"careful": MARKUP}})
    ratings["label"] = ratings.label.map({0: "=1+1", 1: "$\\x$", 2: "_low", 3: "<b>"})
    ratings.to_csv(labels := tmp_path_factory.mktemp("page") / "ratings.csv", index=False)
    return {"audio": study / "audio", "labels": labels, "sets": ["mfcc"], "model": "softmax", "folds": 2}


@pytest.fixture(scope="module")
def report(flags):
    return (torchcrowd.run("train", **flags, out=flags["labels"].parent / "run") / "report.html").read_text()


def test_the_page_holds_everything_it_shows_and_users_text_stays_text(report):
    assert all(link.startswith(("data:", "#")) for link in re.findall(r'(?:src|href)="([^"]*)"', report))
    assert "default-src 'none'" in report and "<script" not in report and "<b>" not in report
    assert MARKUP in html.unescape(report)


@pytest.mark.skipif(BROWSER is None, reason="no Chromium on the PATH")
def test_the_page_works_in_a_browser(report, tmp_path):
    allowed = report.replace("default-src 'none';", "default-src 'none'; script-src 'unsafe-inline';")
    (tmp_path / "report.html").write_text(allowed.replace("</body>", INSPECTOR + "</body>"))
    quiet = "gpu quic background-networking component-update sync".split()  # noqa: SIM905
    switches = ["--headless", "--no-first-run", *(f"--disable-{part}" for part in quiet), "--window-size=1200,900"]
    switches += ["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0)
    words = [BROWSER, *switches, f"--user-data-dir={tmp_path}/profile", "--dump-dom", tmp_path / "report.html"]
    document = subprocess.run(words, capture_output=True, text=True, timeout=120, check=True).stdout
    seen = json.loads(html.unescape(re.search(r"<body>(.*?)\s*</body>", document, re.S)[1]))
    assert (seen["title"], seen["scripts"], seen["requests"], seen["overflows"]) == ("A trained grader", 1, 0, False)
    assert seen["playable"] and seen["pictures"] and min(seen["pictures"]) > 100
    assert {MARKUP, "Confusion", "erratic"} <= set(seen["cards"])


def test_one_flag_leaves_the_recordings_out(report, flags, tmp_path):
    silent = torchcrowd.run("train", **flags | {"folds": 0}, report_audio=False, out=tmp_path / "run")
    assert "data:audio" in report and "data:audio" not in (silent / "report.html").read_text()


def test_audio_stops_at_the_size_cap(study, monkeypatch):
    monkeypatch.setattr(page, "MAX_AUDIO_BYTES", 30_000)
    text = page.render_page("", [page.Section("", [Clip("a", study / "audio/voice000.wav")] * 20)])
    assert 1 < text.count("<audio") < 6 and "no audio" in text
