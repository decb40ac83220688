"""The sounds of a listening page: measured, weighed, and encoded a block at a time."""

import io
import tracemalloc
from base64 import b64decode

import av
import numpy as np
import pandas as pd
import pytest

from torchcrowd.data.audio import Clip, write_wav
from torchcrowd.parallel import no_progress
from torchcrowd.report import listening as listening_page
from torchcrowd.report.listening import Excerpt


def on_page(excerpt):
    """What the page is told of it, and its MP3's samples."""
    prepared, _ = listening_page.prepare_sounds([excerpt], no_progress)
    [data] = listening_page.sound_data(prepared, no_progress)
    with av.open(io.BytesIO(b64decode(data["mp3"]))) as container:
        frames = [frame.to_ndarray()[0] for frame in container.decode(audio=0)]
    return data, np.concatenate(frames)


def tone(hertz, seconds, rate):
    return np.sin(2 * np.pi * hertz * np.arange(seconds * rate) / rate)


def spans_of(path, count, seconds):
    """A manifest of spans that begin a second apart."""
    starts = np.arange(count)
    manifest = path.with_name(f"{count}x{seconds}.csv")
    pd.DataFrame({"path": path, "start": starts, "end": starts + seconds}).to_csv(
        manifest, index=False
    )
    return manifest


@pytest.mark.parametrize(
    ("rate", "hertz", "seconds", "slowdown"),
    [
        (16_000, 440, 12, 1),
        (16_000, 300, 0.05, 1),
        (32_000, 4000, 0.05, 4),
        (48_000, 22_000, 0.5, 4),
        (250_000, 45_000, 0.01, 8),
        (384_000, 110_000, 0.02, 32),
    ],
)
def test_a_sound_is_held_whole_and_slowed_if_brief_or_high(
    rate, hertz, seconds, slowdown, tmp_path
):
    write_wav(tmp_path / "a.wav", 0.01 * tone(hertz, seconds, rate), rate)
    data, samples = on_page(Excerpt(Clip("a", tmp_path / "a.wav")))
    real_rate = 32_000 * data["stretch"]
    heard = np.fft.rfftfreq(len(samples), 1 / real_rate)[np.abs(np.fft.rfft(samples)).argmax()]
    assert (heard, len(samples) / real_rate) == pytest.approx((hertz, seconds), rel=0.03)
    assert samples.max() > 0.7 and data["slowdown"] == slowdown


@pytest.mark.parametrize(("hertz", "slowdown"), [(0, 1), (200, 1), (20_000, 4)])
def test_hiss_neither_slows_a_sound_nor_hides_a_high_one(hertz, slowdown, tmp_path):
    hiss = np.random.default_rng(0).normal(0, 0.1, 96_000)
    write_wav(tmp_path / "a.wav", hiss + 0.1 * tone(hertz, 2, 48_000), 48_000)
    assert on_page(Excerpt(Clip("a", tmp_path / "a.wav")))[0]["slowdown"] == slowdown


@pytest.mark.parametrize("rate", [8000, 44_100])
def test_blocks_join_without_a_seam_and_share_one_gain(rate, tmp_path):
    def swelling(times):
        return times / 12 * np.sin(2 * np.pi * 330 * times)

    write_wav(tmp_path / "a.wav", swelling(np.arange(12 * rate) / rate), rate)
    data, samples = on_page(Excerpt(Clip("a", tmp_path / "a.wav", 2.0, 10.0), 0.1, 200))
    assert (data["seconds"], *data["span"]) == pytest.approx((9.6, 0.8, 8.8)) and data["jpeg"]
    expected = swelling(1.2 + np.arange(len(samples)) / 32_000)
    gain = samples @ expected / (expected @ expected)
    assert np.abs(samples - gain * expected)[500:-500].max() < 0.03 < 0.8 < samples.max() < 1


def test_a_hit_that_is_too_long_to_draw_is_still_played(tmp_path, monkeypatch):
    monkeypatch.setattr(listening_page, "MAX_DRAWN_SAMPLES", 8000)
    write_wav(tmp_path / "a.wav", tone(440, 2, 8000), 8000)
    data, samples = on_page(Excerpt(Clip("a", tmp_path / "a.wav"), 3.0, 480))
    assert "jpeg" not in data and len(samples) == pytest.approx(64_000, abs=10)


def test_no_item_is_held_in_memory_whole(command, tmp_path):
    write_wav(path := tmp_path / "a.wav", 0.5 * tone(440, 62, 48_000), 48_000)

    def peak_bytes(count, seconds):
        tracemalloc.start()
        command("listen", audio=spans_of(path, count, seconds), classes="[a,b]")
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak

    peak_bytes(1, 1)  # imports
    allowed = peak_bytes(2, 1) + 60 * 48_000 * 4 / 2  # half of one long item's samples
    assert peak_bytes(1, 60) < allowed


@pytest.mark.parametrize(("hertz", "fitting"), [(440, 2), (20_000, 4)])
def test_an_oversized_page_is_refused_before_anything_is_encoded(
    hertz, fitting, command, tmp_path, monkeypatch
):
    """The high tone is stretched to twice its length, which its header does not show."""
    write_wav(path := tmp_path / "a.wav", 0.5 * tone(hertz, 7, 48_000), 48_000)
    flags = {"audio": spans_of(path, 5, 3), "classes": "[a,b]"}
    sizes = [
        (command("listen", **flags, count=count) / "listen.html").stat().st_size for count in (1, 2)
    ]
    monkeypatch.setattr(listening_page, "MAX_BYTES", (fitting + 0.5) * (sizes[1] - sizes[0]))
    monkeypatch.setattr(listening_page, "encode_mp3", lambda *_: pytest.fail("encoded"))
    if hertz == 440:
        monkeypatch.setattr(
            listening_page, "seek_blocks", lambda *_: pytest.fail("read"), raising=False
        )
    error = " ".join(command("listen", **flags, refused=True).split())
    assert f"holds {fitting} of them. Lower --count" in error
