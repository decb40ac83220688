import os
import pickle
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import soundfile
import torch
from hypothesis import given
from hypothesis import strategies as st

from torchcrowd import InputError
from torchcrowd import parallel as threads
from torchcrowd.cli import main
from torchcrowd.data.audio import Clip, cut_spans, read_audio
from torchcrowd.data.cache import FeatureCache
from torchcrowd.features import engine
from torchcrowd.features.analysis import Analysis, cut_into_pieces
from torchcrowd.features.extract import extract_features
from torchcrowd.features.formulas.formula_set import FormulaSet
from torchcrowd.features.frames import frame_features, frames_of_files
from torchcrowd.features.frontend import Framing
from torchcrowd.features.options import FeatureOptions, FrameOptions
from torchcrowd.features.sets import feature_set
from torchcrowd.parallel import Runtime

SETTINGS = FeatureOptions(rate=16000, sets=["subband", "mfcc"])
CPU = torch.device("cpu")
pytestmark = pytest.mark.usefixtures("empty_cache")


@pytest.fixture
def clips(saved_clip, speech_like):
    whole = [saved_clip(f"v{k}", speech_like(0.5 + k / 4, seed=k)) for k in range(3)]
    return [whole[2], replace(whole[1], item="span", start=0.2, end=0.6), whole[0], whole[1]]


@pytest.fixture
def decoded(monkeypatch):
    """The items that extraction has decoded."""
    items, read_clips = [], engine.read_clips
    monkeypatch.setattr(
        engine,
        "read_clips",
        lambda clips, rate: items.extend(c.item for c in clips) or read_clips(clips, rate),
    )
    return items


def from_memory(clips):
    waves = [torch.from_numpy(read_audio(clip, 16000)) for clip in clips]
    return torch.cat([feature_set(name, SETTINGS)(waves) for name in SETTINGS.sets], dim=1)


@pytest.mark.parametrize("longest", [engine.LONG_SAMPLES, 6000])
def test_rows_follow_the_clips_and_columns_the_sets(clips, device, longest, monkeypatch):
    monkeypatch.setattr(engine, "LONG_SAMPLES", longest)
    steps = []
    table = extract_features(
        clips, SETTINGS, device=device, progress=lambda _, *step: steps.append(step)
    )
    assert list(table.index) == ["v2", "span", "v0", "v1"]
    assert (table.columns[0], table.columns[-1]) == ("subband.centroid_mean", "mfcc.dd_c12_sd")
    np.testing.assert_allclose(table, from_memory(clips), rtol=1e-3, atol=1e-4)
    assert steps == sorted(steps) and steps[-1] == (3, 3)


@pytest.mark.parametrize(("batch", "piece"), [(5000, 2**20), (14000, 2**20), (2**20, 9000)])
def test_batches_and_pieces_on_several_threads_give_the_same_table(
    clips, batch, piece, monkeypatch
):
    wanted, cores = from_memory(clips), torch.get_num_threads()
    monkeypatch.setattr("torchcrowd.features.analysis.Analysis.max_samples", batch)
    monkeypatch.setattr(Analysis, "piece_samples", piece)
    torch.set_num_threads(3)
    try:
        found = extract_features(clips, SETTINGS), from_memory(clips)
        with ThreadPoolExecutor(1) as later:
            assert later.submit(torch.get_num_threads).result() == torch.get_num_threads() == 3
    finally:
        torch.set_num_threads(cores)
    for table in found:
        np.testing.assert_allclose(table, wanted, rtol=1e-3, atol=1e-4)


def test_an_executor_gives_the_same_table(clips, monkeypatch):
    class Pickling(ThreadPoolExecutor):
        tasks = 0

        def submit(self, *call):
            self.tasks += 1
            return super().submit(*pickle.loads(pickle.dumps(call)))

    monkeypatch.setattr(engine, "SHARD_SAMPLES", 15000)
    with Pickling(2) as executor:
        table = extract_features(clips, SETTINGS, executor=executor)
    assert executor.tasks == 3
    np.testing.assert_allclose(table, from_memory(clips), rtol=1e-3, atol=1e-4)


def test_the_cache_goes_by_content_and_settings(clips, decoded, saved_clip, speech_like, tmp_path):
    first = extract_features(clips, SETTINGS)
    moved = Clip("moved", shutil.copy(clips[0].path, tmp_path / "moved.wav"))
    decoded.clear()
    assert extract_features(clips, SETTINGS).equals(first)
    assert (
        extract_features([moved], replace(SETTINGS, sets=["mfcc"]))
        .loc["moved"]
        .equals(first.loc["v2"].iloc[48:])
    )
    assert not decoded

    saved_clip("v0", speech_like(0.5, seed=9))
    changed = extract_features(clips, SETTINGS).compare(first)
    assert decoded == list(changed.index) == ["v0"]


@pytest.mark.parametrize("name", ["mfcc", "subband", "emobase", "voice"])
def test_every_setting_that_changes_a_value_changes_the_key(name, speech_like):
    changes = [
        {"rate": 12000},
        {"band": (100, 7000)},
        {"frame": 0.03},
        {"hop": 0.02},
        {"mfcc_count": 6},
    ]
    changes += [{"mel_bands": 20}, {"pitch_range": (60, 500)}, {"pooling": "mean"}]
    base = feature_set(name, SETTINGS)
    for change in changes:
        other = feature_set(name, replace(SETTINGS, **change))
        same = np.array_equal(base([speech_like(0.3)]), other([speech_like(0.3)]), equal_nan=True)
        assert same == (base.key == other.key), change


@pytest.mark.parametrize(
    "damage", [lambda b: b"", lambda b: b[:-8], lambda b: b[:8] + bytes(len(b) - 8)]
)
def test_a_half_written_entry_is_computed_again(clips, empty_cache, damage):
    first = extract_features(clips, SETTINGS)
    entries = [path for path in empty_cache.rglob("*") if path.is_file()]
    for path in entries:
        path.write_bytes(damage(path.read_bytes()))
    assert len(entries) == 8 and extract_features(clips, SETTINGS).equals(first)


def test_the_cache_keeps_its_newest_entries_within_its_limit(clips, empty_cache, monkeypatch):
    monkeypatch.setenv("TORCHCROWD_CACHE_GB", "0.001")
    cache, values = FeatureCache(), np.ones(15_000, np.float32)
    for number in range(50):
        cache.write(clips[0], (number,), values)
        entries = [path for path in empty_cache.rglob("*") if path.is_file()]
        assert sum(path.stat().st_size for path in entries) <= 1e6
        for path in entries:  # a day passes
            os.utime(path, (path.stat().st_atime - 86400,) * 2)
    kept = [number for number in range(50) if cache.read(clips[0], (number,)) is not None]
    assert kept == list(range(50 - len(kept), 50)) and len(kept) >= 14

    monkeypatch.setenv("TORCHCROWD_CACHE_GB", "ten")
    with pytest.raises(InputError, match="TORCHCROWD_CACHE_GB"):
        FeatureCache()


def test_runs_may_share_a_cache(clips):
    with ThreadPoolExecutor(3) as pool:
        tables = list(pool.map(lambda _: extract_features(clips, SETTINGS), range(3)))
    for table in [*tables, extract_features(clips, SETTINGS)]:
        np.testing.assert_allclose(table, from_memory(clips), rtol=1e-3, atol=1e-4)


def test_a_disk_that_fills_mid_entry_spares_the_run_and_the_earlier_entries(clips, decoded):
    resource = pytest.importorskip("resource")
    extract_features(clips[:1], SETTINGS)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
    try:
        squeezed = extract_features(clips, SETTINGS)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    decoded.clear()
    assert extract_features(clips, SETTINGS).equals(squeezed) and sorted(decoded) == [
        "span",
        "v0",
        "v1",
    ]


def test_an_unwritable_cache_does_not_stop_the_run(clips, empty_cache):
    empty_cache.write_text("a file where the folder should be")
    assert extract_features(clips, SETTINGS).shape == (4, 126)


def test_a_decoder_thread_passes_its_error_on():
    def failing():
        yield 1
        raise InputError("damaged")

    assert list(threads.read_ahead([iter([1, 3, 4]), iter([2])])) == [1, 2, 3, 4]
    with pytest.raises(InputError, match="damaged"):
        list(threads.read_ahead([failing()]))


@given(
    size=st.integers(1, 30),
    hop=st.integers(1, 30),
    blocks=st.lists(st.integers(0, 90), max_size=6),
    stated=st.integers(0, 500),
)
def test_pieces_hold_each_frame_once_whatever_the_header_states(size, hop, blocks, stated):
    def frames(samples):
        return [tuple(samples[k : k + size]) for k in range(0, len(samples) - size + 1, hop)]

    samples = torch.arange(sum(blocks))
    analysis = feature_set("mfcc", SETTINGS)
    analysis.framing, analysis.piece_samples = Framing(size, hop), 40
    spans = cut_into_pieces([analysis], [[0, 2**62]], stated)
    stream = (block.numpy() for block in samples.split([*blocks, 0]))
    pieces = [piece.tolist() for _, piece in cut_spans(stream, spans)]
    assert [frame for piece in pieces for frame in frames(piece)] == frames(samples.tolist())


def test_frames_place_a_sound_in_time(saved_clip, speech_like, clips):
    path = saved_clip("late", torch.cat([torch.zeros(8000), speech_like(0.5)])).path
    frames = frame_features(path, FrameOptions(rate=16000), CPU)
    assert frames.values.shape == (98, 39)
    assert (frames.log_energy > -20).nonzero()[0] / frames.per_second == pytest.approx(
        0.49, abs=0.015
    )
    several = frames_of_files(
        [clips[0].path, path, clips[1]], FrameOptions(rate=16000), Runtime(device=CPU)
    )
    assert [len(each.values) for each in several] == [98, 98, 38] and torch.equal(
        several[1].values, frames.values
    )


def run_features(tmp_path, *flags):
    status = main(
        [
            "features",
            "--audio",
            str(tmp_path / "audio"),
            "--out",
            str(tmp_path / "out"),
            *map(str, flags),
        ]
    )
    return pd.read_csv(tmp_path / "out/features.csv", index_col="item") if status == 0 else status


def test_the_command_measures_mfcc_and_voice_by_default(clips, tmp_path):
    table = run_features(tmp_path)
    assert list(table.index) == ["v0", "v1", "v2"] and table.shape[1] == 96
    assert (
        table["voice.f0_mean"].between(100, 220).all()
        and "voice.cpps" in (tmp_path / "out/report.html").read_text()
    )


@pytest.mark.parametrize(("flags", "width"), [([], 2), (["--sets", "[subband]"], 50)])
def test_formulas_stand_alone_unless_sets_are_named(clips, tmp_path, flags, width):
    FormulaSet.parse(["Rms(x)", "Max(x)"], 16000).write(tmp_path / "formulas.json")
    table = run_features(tmp_path, "--formulas", tmp_path / "formulas.json", *flags)
    assert table.shape[1] == width and table.iloc[0, -1] == pytest.approx(
        read_audio(clips[2]).max(), rel=1e-4
    )


def test_a_table_is_joined_by_item_and_may_not_repeat_a_column(clips, tmp_path, capsys):
    (tmp_path / "more.csv").write_text("item,mfcc.c1_mean\nv2,2\nv0,0\nv1,1\n")
    assert run_features(tmp_path, "--features", tmp_path / "more.csv") == 2
    assert "mfcc.c1_mean" in capsys.readouterr().err
    assert list(
        run_features(tmp_path, "--features", tmp_path / "more.csv", "--sets", "voice").iloc[:, -1]
    ) == [0, 1, 2]


def test_damage_inside_a_file_stops_the_run_or_is_skipped(clips, tmp_path, capsys):
    path = tmp_path / "audio/holed.flac"
    soundfile.write(path, np.random.default_rng(0).uniform(-0.3, 0.3, 96_000), 16000)
    path.write_bytes(path.read_bytes()[:60_000] + bytes(20_000) + path.read_bytes()[80_000:])
    assert run_features(tmp_path, "--sets", "mfcc") == 2
    assert re.search(r"(?s)holed\.flac.*damaged.*--skip_bad true", capsys.readouterr().err)
    assert list(run_features(tmp_path, "--sets", "mfcc", "--skip_bad", "true").index) == [
        "v0",
        "v1",
        "v2",
    ]


def test_the_report_tells_blank_features_from_odd_clips(saved_clip, speech_like, tmp_path):
    (
        saved_clip("vowel", speech_like(), 8000),
        saved_clip("whisper", np.random.default_rng(0).normal(0, 0.1, 8000), 8000),
    )
    run_features(tmp_path, "--sets", "voice")
    report = (tmp_path / "out/report.html").read_text()
    assert "blank for every clip (voice.high_ratio)" in report and "left blank (whisper)" in report
    assert report.count("<audio") == 1


def test_cut_clips_are_listed_with_their_recording_as_group(clips, tmp_path):
    table = run_features(tmp_path, "--clip_seconds", 0.25, "--sets", "mfcc")
    manifest = pd.read_csv(tmp_path / "out/clips.csv")
    assert list(manifest.item) == list(table.index) and list(manifest.groupby("group").size()) == [
        2,
        3,
        4,
    ]


def test_a_video_without_sound_has_missing_audio_features(clips, tmp_path):
    from PIL import Image

    (tmp_path / "pictures").mkdir()
    Image.new("L", (32, 32)).save(tmp_path / "pictures/0.png")
    mute = Clip("mute", tmp_path / "pictures")
    table = extract_features([mute, clips[0]], SETTINGS)
    assert table.loc["mute"].isna().all() and table.loc["v2"].notna().all()
    assert extract_features([mute], SETTINGS).isna().all(axis=None)
