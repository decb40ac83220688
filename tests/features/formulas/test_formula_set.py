import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from oracles.formulas import evaluate_by_clip

from torchcrowd import InputError
from torchcrowd.data.audio import Clip, read_audio, write_wav
from torchcrowd.features.formulas.formula_set import FormulaSet, Provenance

RATE = 32000
HERE = Path(__file__).parent


def tones(*frequencies, seconds=0.2, rate=RATE):
    time = np.arange(round(seconds * rate)) / rate
    return sum(0.2 * np.sin(2 * np.pi * frequency * time) for frequency in frequencies)


def recording(path, samples, rate=RATE):
    write_wav(path, samples, rate)
    return Clip(path.stem, path)


def test_the_papers_five_formulas_run():
    paper = FormulaSet.read(HERE.parents[2] / "configs" / "parrot_formulas.json")
    rng = np.random.default_rng(0)
    signals = [tones(200 + 50 * k, seconds=0.1 + 0.03 * k, rate=paper.rate) for k in range(3)]
    signals = [samples + rng.normal(0, 0.01, len(samples)) for samples in signals]
    values = paper.apply(list(map(torch.tensor, signals)))
    assert values.shape == (3, 5) and np.isfinite(values).all()
    np.testing.assert_allclose(
        values.T, evaluate_by_clip(paper.formulas, signals, paper.rate), rtol=1e-6
    )


def test_a_file_of_format_1_still_gives_its_values(tmp_path):
    """Never regenerate these two files: users' formulas must keep their meaning."""
    formulas = FormulaSet.read(HERE / "formulas_v1.json")
    expected = json.loads((HERE / "formulas_v1_values.json").read_text())
    time = np.arange(2500) / formulas.rate
    chirp = 0.3 * np.sin(2 * np.pi * (2000 + 9000 * time) * time) ** 3 + 0.02 * np.sin(
        1e7 * time**2
    )
    clip = recording(tmp_path / "chirp.wav", chirp, formulas.rate)
    np.testing.assert_allclose(formulas.evaluate([clip]).to_numpy()[0], expected, rtol=1e-6)
    assert formulas.evolved_on([clip]).all()


def test_a_set_survives_its_file_and_keeps_the_order_of_clips_and_formulas(tmp_path):
    first, second = (
        recording(tmp_path / "a.wav", tones(1000)),
        recording(tmp_path / "b.wav", tones(3000)),
    )
    clips = [replace(first, item="z", end=0.1), second, replace(first, item="y", start=0.15)]
    formulas = replace(
        FormulaSet.parse(["MaxPos(Fft(x))", "Length(x)"], RATE), provenance=Provenance.of(clips)
    )
    formulas.write(tmp_path / "formulas.json")
    assert FormulaSet.read(tmp_path) == formulas == FormulaSet.from_dict(formulas.to_dict())
    table = formulas.evaluate(clips)
    assert list(table.index) == ["z", "b", "y"] and list(table) == ["formula.1", "formula.2"]
    np.testing.assert_allclose(table, [[1000, 0.1], [3000, 0.2], [1000, 0.05]], rtol=0.01)


def test_blocks_of_clips_give_the_same_table(tmp_path, monkeypatch):
    source = recording(tmp_path / "a.wav", np.random.default_rng(0).normal(0, 0.1, RATE))
    clips = [
        replace(source, item=str(k), start=k / 20, end=k / 20 + 0.01 * (9 - k)) for k in range(9)
    ]
    formulas = FormulaSet.parse(["Std(Centroid(Spectrogram(x, 0.002)))"], RATE)
    whole = formulas.evaluate(clips)
    monkeypatch.setattr("torchcrowd.devices.CPU_BUDGET", 400_000)
    np.testing.assert_allclose(formulas.evaluate(clips), whole, rtol=1e-12)


def test_undefined_values_are_nan(tmp_path):
    formulas = FormulaSet.parse(["Centroid(x)", "Inverse(Max(x))", "Rms(x)"], RATE)
    table = formulas.evaluate([recording(tmp_path / "silent.wav", np.zeros(500))])
    np.testing.assert_array_equal(table, [[np.nan, np.nan, 0]])


def test_other_rates_are_resampled_and_a_lower_one_is_warned_of(tmp_path):
    formulas, warnings = FormulaSet.parse(["Max(Length(SplitOverlap(x, 1600, 0)))"], RATE), []
    clips = [
        recording(tmp_path / f"at{rate}.wav", tones(1000, rate=rate), rate)
        for rate in (96000, 8000)
    ]
    np.testing.assert_allclose(formulas.evaluate(clips, warn=warnings.append), 0.05)
    assert len(warnings) == 1 and "at8000.wav" in warnings[0] and "at96000" not in warnings[0]


@pytest.mark.parametrize(
    ("low", "high", "kept"),
    [
        (2000, 6000, [4000]),
        (0, 2000, [500]),
        (2000, 16000, [4000, 9000]),
        (None, 99000, [500, 4000, 9000]),
    ],
)
def test_a_frequency_box_keeps_only_what_is_inside(tmp_path, low, high, kept):
    formulas = FormulaSet.parse(["Rms(x)", "Centroid(Square(Fft(x)))"], RATE)
    boxed = replace(recording(tmp_path / "all.wav", tones(500, 4000, 9000)), low=low, high=high)
    values = formulas.evaluate([boxed, recording(tmp_path / "kept.wav", tones(*kept))]).to_numpy()
    np.testing.assert_allclose(values[0], values[1], rtol=0.01)


def test_a_box_above_the_formulas_band_is_refused(tmp_path):
    clip = replace(recording(tmp_path / "a.wav", tones(500)), low=20000, high=30000)
    with pytest.raises(InputError, match=r"a\.wav.*20000 Hz.*--rate"):
        FormulaSet.parse(["Rms(x)"], RATE).evaluate([clip])


def test_searched_clips_are_known_by_content_not_by_name(tmp_path):
    rng = np.random.default_rng(0)
    song, other = (
        recording(tmp_path / f"{name}.wav", rng.normal(0, 0.05, RATE)) for name in ("song", "other")
    )
    call = replace(song, item="call", start=0.1, end=0.2)
    formulas = replace(
        FormulaSet.parse(["Rms(x)"], RATE), provenance=Provenance.of([call], ["bird1"])
    )
    exported = recording(tmp_path / "exported.wav", read_audio(call))
    edited = recording(tmp_path / "edited.wav", np.r_[np.zeros(RATE), read_audio(song)])
    moved = Path(shutil.move(song.path, tmp_path / "moved.wav"))
    impostor = replace(call, path=Path(shutil.copy(other.path, song.path)))
    later = Clip("later", moved, 0.5, 0.6)

    assert list(
        formulas.evolved_on([Clip("new id", moved, 0.1, 0.2), later, exported, impostor])
    ) == [1, 1, 1, 0]
    assert formulas.evolved_on(
        [replace(edited, start=1.1, end=1.2), replace(edited, start=1.5)]
    ).all()
    assert list(formulas.evolved_on([other, edited], ["bird1", "bird2"])) == [1, 0]
    assert list(formulas.evolved_on([later, other, edited], ["renamed", "renamed", "bird2"])) == [
        1,
        1,
        0,
    ]
    assert formulas.evolved_on(
        [other, replace(other, start=0.5), edited], ["bird1", "bird2", "bird2"]
    ).all()
    assert not FormulaSet.parse(["Rms(x)"], RATE).evolved_on([later]).any()
    assert "bird1" not in json.dumps(formulas.to_dict())


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "not JSON"),
        (b"\x80\x04\x95", "not JSON"),
        (b"[" * 100_000, "not JSON"),
        (b"[]", "not a formula file"),
        (b'{"version": 1, "formulas": ["Rms(x)"]}', "rate: Field required"),
        (b'{"version": 1, "rate": 0, "formulas": ["Rms(x)"]}', "rate: "),
        (b'{"version": 1, "rate": 8000, "formulas": []}', "formulas: "),
        (
            b'{"version": 1, "rate": 8000, "formulas": ["Rms(x)"], "evolved_on": {"clips": 3}}',
            "evolved_on.clips",
        ),
        (b'{"version": 2, "rate": 8000, "programs": []}', "later torchcrowd"),
        (
            b'{"version": 1, "rate": 8000, "formulas": ["Rms(x)", "Fft(x)"]}',
            r"formula 2, 'Fft\(x\)'.*reducer",
        ),
        (
            json.dumps({"version": 1, "rate": 8000, "formulas": ["Rms(x)"] * 1001}).encode(),
            "at most 1000",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_named_with_its_fault(tmp_path, content, message):
    (tmp_path / "bad.json").write_bytes(content)
    with pytest.raises(InputError, match=rf"bad\.json.*{message}"):
        FormulaSet.read(tmp_path / "bad.json")


def test_python_in_a_formula_file_is_not_run(tmp_path):
    marker = tmp_path / "ran"
    for text in (
        f"open({str(marker)!r}, 'w')",
        f"Rms(x) or open({str(marker)!r}, 'w')",
        "Rms(x.__class__)",
    ):
        (tmp_path / "formulas.json").write_text(
            json.dumps({"version": 1, "rate": 8000, "formulas": [text]})
        )
        with pytest.raises(InputError, match="formula 1"):
            FormulaSet.read(tmp_path)
    assert not marker.exists()
