import io

import numpy as np
import pandas as pd
import pytest
from matplotlib.image import imread

from torchcrowd.data.audio import Clip, write_wav
from torchcrowd.report.excerpts import Spectrogram, draw
from torchcrowd.report.page import render_page
from torchcrowd.report.spans import close_ups, event_section


def tone_file(path, rate, hertz, start, seconds):
    time = np.arange(round((start + 3 * seconds) * rate)) / rate
    tone = np.sin(2 * np.pi * hertz * time) * ((start <= time) & (time < start + seconds))
    write_wav(path, 0.3 * tone + np.random.default_rng(0).normal(0, 1e-3, len(time)), rate)
    return path


@pytest.mark.parametrize(
    ("rate", "hertz", "seconds"), [(384_000, 110_000, 0.002), (16_000, 1000, 0.2), (8000, 30, 2)]
)
def test_a_tone_is_dark_inside_its_box_and_at_its_frequency(rate, hertz, seconds, tmp_path):
    start = 1 + seconds
    clip = Clip(
        "a", tone_file(tmp_path / "a.wav", rate, hertz, start, seconds), 1, start + 2 * seconds
    )
    mark = Clip("x", clip.path, start, start + seconds, low=0.5 * hertz, high=1.5 * hertz)
    ((drawn, _),) = draw([Spectrogram(clip, [mark])])
    darkness = imread(io.BytesIO(drawn.png))[::-1] < 0.1
    rows, columns = (
        100 * (places + 0.5) / size
        for places, size in zip(darkness.nonzero(), darkness.shape, strict=True)
    )
    (box,) = drawn.boxes
    assert (box.left, box.width) == pytest.approx((33.3, 33.3), abs=0.1)
    assert (columns.min(), columns.max()) == pytest.approx((33.3, 66.7), abs=2)
    assert rows.mean() == pytest.approx(box.bottom + box.height / 2, abs=4)
    place, text = drawn.frequencies[-1]
    per_cent = float(text.split()[0]) * (1000 if "kHz" in text else 1) / place
    assert rows.mean() * per_cent == pytest.approx(hertz, rel=0.07)


def test_labels_stay_text_and_a_page_without_audio_has_no_spectrogram(tmp_path):
    path = tone_file(tmp_path / "a.wav", 16_000, 1000, 0.2, 0.2)
    events = pd.DataFrame(
        {"item": "<i>a", "path": path, "start": [0.2], "end": 0.4, "label": '"><script>$x$'}
    )
    page = render_page("t", [event_section(events)], audio=True)
    assert (
        page.count("<img") == 1 and "&#34;&gt;&lt;script&gt;$x$" in page and "<script" not in page
    )
    assert "<img" not in render_page("t", [event_section(events)], audio=False)


def test_the_busiest_stretches_of_a_long_recording_are_chosen():
    starts = np.r_[5.0, 100 + np.arange(9) / 5, 300 + np.arange(5) / 5, 500]
    events = pd.DataFrame(
        {"item": "a", "path": "a.wav", "start": starts, "end": starts + 0.1, "label": "x"}
    )
    assert [len(picture.marks) for picture in event_section(events, count=2).blocks] == [9, 5]


def test_silence_is_white_and_ready_made_frames_are_not_drawn(tmp_path):
    write_wav(tmp_path / "a.wav", np.zeros(8000), 8000)
    np.save(tmp_path / "a.npy", np.ones((100, 3)))
    spans = pd.DataFrame(
        {"item": "a", "path": [tmp_path / "a.wav", tmp_path / "a.npy"], "start": 0.0, "end": 1.0}
    )
    ((silence, _),) = draw(close_ups(spans.assign(label="x")))
    assert imread(io.BytesIO(silence.png)).min() == 1


def test_on_a_shared_axis_each_tone_stays_at_its_frequency(tmp_path):
    tones = [(8000, 1000), (16_000, 3000), (48_000, 15_000)]
    clips = [
        Clip("a", tone_file(tmp_path / f"{rate}.wav", rate, hertz, 0.2, 0.2), 0.1, 0.5)
        for rate, hertz in tones
    ]
    drawings = draw(Spectrogram(clip, [], width=300) for clip in clips)
    for (drawn, _), (_, hertz) in zip(drawings, tones, strict=True):
        darkest = drawn.shades.mean(1).argmin()
        height = 1 - (darkest + 0.5) / len(drawn.shades)
        assert drawn.top == 24_000 and height * drawn.top == pytest.approx(hertz, abs=200)
