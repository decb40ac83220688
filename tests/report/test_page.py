import html
import json
import os
import re
import shutil
import subprocess

import pandas as pd
import pytest

import torchcrowd
from torchcrowd.data.audio import Clip, probe
from torchcrowd.report import page

MARKUP = "<script>document.title='ran'</script>"
BROWSER = next(
    filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None
)
# Runs in the page once it has loaded, and leaves what it saw in the document.
INSPECTOR = """<script>addEventListener("load", async () => {
  const players = [...document.querySelectorAll("audio")];
  const bytes = Uint8Array.from(atob(players[0].src.split(",")[1]), letter => letter.charCodeAt(0));
  const seen = {
    title: document.title,
    scripts: document.scripts.length,
    pictures: [...document.images].map(image => image.naturalWidth),
    cards: [...document.querySelectorAll(".card h3")]
      .map(heading => heading.firstChild.textContent.trim()),
    playable: players[0].canPlayType(players[0].src.slice(5).split(";")[0]) !== ""
      && bytes.length > 1000,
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
    return {
        "audio": study / "audio",
        "labels": labels,
        "sets": ["mfcc"],
        "model": "softmax",
        "folds": 2,
    }


@pytest.fixture(scope="module")
def report(flags):
    return (
        torchcrowd.run("train", **flags, report_audio=True, out=flags["labels"].parent / "run")
        / "report.html"
    ).read_text()


def test_the_page_holds_everything_it_shows_and_users_text_stays_text(report):
    assert all(
        link.startswith(("data:", "#")) for link in re.findall(r'(?:src|href)="([^"]*)"', report)
    )
    assert "default-src 'none'" in report and "<script" not in report and "<b>" not in report
    assert MARKUP in html.unescape(report)


def seen_in_browser(report, script, folder, *more):
    allowed = report.replace(
        "default-src 'none';", "default-src 'none'; script-src 'unsafe-inline';"
    )
    (folder / "report.html").write_text(allowed.replace("</body>", script + "</body>"))
    quiet = "gpu quic background-networking component-update sync".split()  # noqa: SIM905
    switches = [
        "--headless",
        "--no-first-run",
        *(f"--disable-{part}" for part in quiet),
        "--window-size=1200,900",
    ]
    switches += ["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0)
    words = [
        BROWSER,
        *switches,
        *more,
        f"--user-data-dir={folder}/profile",
        "--dump-dom",
        folder / "report.html",
    ]
    document = subprocess.run(words, capture_output=True, text=True, timeout=120, check=True).stdout
    return json.loads(html.unescape(re.search(r"<body>(.*?)\s*</body>", document, re.S)[1]))


@pytest.mark.skipif(BROWSER is None, reason="no Chromium on the PATH")
def test_the_page_works_in_a_browser(report, tmp_path):
    seen = seen_in_browser(report, INSPECTOR, tmp_path)
    assert (seen["title"], seen["scripts"], seen["requests"], seen["overflows"]) == (
        "A trained grader",
        1,
        0,
        False,
    )
    assert seen["playable"] and seen["pictures"] and min(seen["pictures"]) > 100
    assert {MARKUP, "Confusion", "erratic"} <= set(seen["cards"])


def test_by_default_the_page_carries_no_recording_and_plays_from_a_folder(flags, tmp_path):
    run = torchcrowd.run("train", **flags, out=tmp_path / "run")
    text = (run / "report.html").read_text()
    played = re.findall(r'<audio[^>]* src="([^"]*)"', text)
    assert (
        "data:audio" not in text
        and played
        and all(probe(run / name).seconds > 0.3 for name in played)
    )
    if BROWSER:
        listen = """<script>const player = document.querySelector("audio");
        player.onloadedmetadata = () => document.body.textContent = player.duration;
        player.preload = "auto"</script>"""
        assert seen_in_browser(text, listen, run, "--virtual-time-budget=5000") > 0.3


def test_one_flag_leaves_the_recordings_out(report, flags, tmp_path):
    silent = torchcrowd.run(
        "train", **flags | {"folds": 0}, report_audio=False, out=tmp_path / "run"
    )
    assert "data:audio" in report and "data:audio" not in (silent / "report.html").read_text()
    assert not (silent / "excerpts").exists()


def test_audio_stops_at_the_size_cap(study, monkeypatch):
    monkeypatch.setattr(page, "MAX_AUDIO_BYTES", 30_000)
    text = page.render_page(
        "", [page.Section("", [Clip("a", study / "audio/voice000.wav")] * 20)], audio=True
    )
    assert 1 < text.count("<audio") < 6 and "no audio" in text
