"""Spans, channels and tiers through whole commands."""

import json
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
import soundfile
from parselmouth.praat import call


def notes(run):
    return " ".join(json.loads((run / "metrics.json").read_text())["notes"])


@pytest.fixture
def stereo(tmp_path):
    """Noise on both channels, and a sweep on the second at 0.3-0.6 s and at 1.3-1.6 s."""
    samples = np.random.default_rng(0).normal(0, 0.01, (16_000, 2))
    time = np.arange(2400) / 8000
    for first in (2400, 10_400):
        samples[first : first + 2400, 1] += 0.5 * np.sin(2 * np.pi * (300 + 3000 * time) * time)
    soundfile.write(path := tmp_path / "día 1.wav", samples, 8000)
    return path


def test_a_hit_keeps_its_channel_and_elan_finds_its_recording(command, stereo, tmp_path):
    (tmp_path / "sides.csv").write_text(
        f"item,path,channel\nleft,{stereo.name},1\nright,{stereo.name},2\n", "utf-8"
    )
    (tmp_path / "q.csv").write_text(
        f"path,t0,t1,channel,label\n{stereo.name},300,600,2,-up\n", "utf-8"
    )
    flags = {"audio": tmp_path / "sides.csv", "top_k": 2, "export": "[raven,elan]"}
    run = command(
        "search", queries=tmp_path / "q.csv", rename="{t0: start_ms, t1: end_ms}", **flags
    )
    assert "channel from 1: channel" in notes(run)
    for name in ("hits.csv", "review.csv"):
        assert list(pd.read_csv(run / name).channel) == [2, 2]
    raven = pd.read_csv(next(run.glob("annotations/raven/*")), sep="\t")
    assert (list(raven.Channel), list(raven.Annotation)) == ([2, 2], ["-up"] * 2)
    (document,) = run.glob("annotations/elan/*")
    link = ElementTree.parse(document).find("HEADER/MEDIA_DESCRIPTOR")
    assert (document.parent / link.get("RELATIVE_MEDIA_URL")).resolve() == stereo.resolve()
    assert link.get("MEDIA_URL").endswith(stereo.as_posix())


def test_cut_clips_keep_their_channel(command, stereo, tmp_path):
    (tmp_path / "side.csv").write_text(f"path,channel\n{stereo.name},right\n", "utf-8")
    run = command("features", audio=tmp_path / "side.csv", sets="mfcc", clip_seconds=1)
    assert list(pd.read_csv(run / "clips.csv").channel) == [2, 2]


def test_query_tier_needs_no_tier(command, stereo):
    grid = call("Create TextGrid", 0, 2, "words phrases", "")
    for time in (0.3, 0.6):
        call(grid, "Insert boundary", 1, time)
    call(grid, "Set interval text", 1, 2, "up")
    call(grid, "Set interval text", 2, 1, "all")
    grid.save(str(queries := stereo.with_suffix(".TextGrid")))
    hits = pd.read_csv(
        command("search", audio=stereo, queries=queries, query_tier="words", top_k=2) / "hits.csv"
    )
    assert set(hits["query"]) == {"up"}
    assert sorted(hits.start) == pytest.approx([0.3, 1.3], abs=0.05)


@pytest.fixture
def case(shared_data, monkeypatch):
    """Enters a folder of small files that were rebuilt from public reports."""
    if not (cases := shared_data.parent / "cases").is_dir():
        pytest.skip("the cases are not beside the checkout")
    return lambda kind: monkeypatch.chdir(next(cases.glob(f"{kind}*")))


@pytest.mark.parametrize(
    ("kind", "words", "pitches"),
    [
        ("span_or", "sides.csv", [120, 270]),
        ("span_or", "spans.csv", [200, 400]),
        ("wrong_audio", "talk.eaf --tier B --media micB", [240]),
        ("wrong_audio", "part.TextGrid", [300]),
        ("wrong_audio", "north/all.selections.txt", [200, 400]),
        ("wrong_audio", "all.selections.txt", [200, 400]),
    ],
)
def test_cases_measure_the_right_sound(command, case, kind, words, pitches):
    case(kind)
    table = pd.read_csv(
        command("features", "--audio", *words.split(), sets="voice") / "features.csv"
    )
    assert list(table.filter(regex="f0_mean").iloc[:, 0]) == pytest.approx(pitches, rel=0.02)


@pytest.mark.parametrize(
    ("kind", "words", "seconds"),
    [
        ("audio_silently", "antiphase.wav", [0.5]),
        ("audio_silently", "stale.wav", [1]),
        ("complete_file", "s.eaf", [0.4]),
        ("complete_file", "s.exponent.TextGrid", [0.45]),
        ("complete_file", "s.short.TextGrid", [0.4]),
        ("complete_file", "sizes.wav", [0.5]),
        ("empty_annotation", "*.eaf --tier calls", [0.4]),
        ("empty_annotation", "*.selections.txt", [0.4]),
        ("ordinary_export", "dawn.BirdNET.results.txt", [0.5, 0.5]),
        ("ordinary_export", "wav.scp", [1.5]),
    ],
)
def test_cases_are_read_whole(command, case, kind, words, seconds):
    case(kind)
    run = command("features", "--audio", *words.split(), sets="mfcc", clip_seconds=9)
    clips = pd.read_csv(run / "clips.csv")
    assert list(clips.end - clips.start) == pytest.approx(seconds, abs=0.004)
    assert pd.read_csv(run / "features.csv").filter(like="sd").max(axis=None) > 1e-3
    assert ("no clip (noon" in notes(run)) == (kind == "empty_annotation")


def test_cases_of_search_and_discovery(command, case):
    def hits(kind, words):
        case(kind)
        return pd.read_csv(command("search", *words.split(), top_k=1) / "hits.csv")

    assert list(
        hits("column_silently", "--audio dawn.wav --queries dawn.selections.txt")["query"]
    ) == ["trill", "chip"]
    found = hits("dead_flag", "--audio talk.wav --queries talk.TextGrid --query_tier words")
    assert [*found.start, *found.end] == pytest.approx([0.3, 0.7], abs=0.05)
    assert list(hits("span_or", "--audio pair.selections.txt --queries query.wav").channel) == [2]
    case("ordinary_export")
    assert "its recording was not found" in command(
        "features", audio=Path("lost/dusk.txt"), refused=True
    )
    assert (
        "coverage"
        in (command("discover", audio="dawn.wav", phones="dawn.PHN") / "metrics.json").read_text()
    )
