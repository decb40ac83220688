import shutil

import pandas as pd
import parselmouth
import pytest
from parselmouth.praat import call

from torchcrowd.data.annotations.reading import read_alignments
from torchcrowd.data.annotations.writing import write_annotations
from torchcrowd.data.dataset import load_dataset
from torchcrowd.data.manifest import read_manifest
from torchcrowd.data.options import AudioOptions, DatasetOptions
from torchcrowd.errors import InputError

LABEL = 'ðə "nɔɹθ"'
RAVEN = "Selection\tView\tChannel\tBegin Time (s)\tEnd Time (s)\tLow Freq (Hz)\tHigh Freq (Hz)"


def marked(path, **options):
    manifest = read_manifest(path, AudioOptions(**options))
    return [
        (round(c.start, 6), round(c.end, 6), label)
        for c, label in zip(manifest.clips, manifest.table.label, strict=True)
    ]


@pytest.fixture
def praat_grid(record):
    """A TextGrid made by Praat itself, beside its recording."""
    grid = call("Create TextGrid", 0, 1, "words phones bell", "bell")
    for time in (0.25, 0.5):
        call(grid, "Insert boundary", 1, time)
    call(grid, "Set interval text", 1, 2, LABEL)
    call(grid, "Set interval text", 2, 1, "ð")
    return grid, record("take.WAV", 1).with_suffix(".TextGrid")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("form", ["TEXT", "SHORT_TEXT"])
def test_a_textgrid_gives_the_same_label_in_every_form(form, encoding, praat_grid):
    grid, path = praat_grid
    grid.save(str(path), form)
    path.write_text(path.read_text("utf-16"), encoding)
    assert marked(path, tier="words") == [(0.25, 0.5, LABEL)]


def test_a_textgrid_with_a_fault_is_refused(praat_grid):
    grid, path = praat_grid
    grid.save(str(path), "SHORT_TEXT")
    text = path.read_text("utf-16")
    with pytest.raises(InputError, match=r"several tiers \(words, phones\).*--tier"):
        marked(path)
    with pytest.raises(InputError, match="no tier of intervals is called bell"):
        marked(path, tier="bell")
    for content, message in ((text[: text.index(LABEL[:2]) + 14], "breaks off at 0.5 s"), ("", "not a complete")):
        path.write_text(content, "utf-8")
        with pytest.raises(InputError, match=message):
            marked(path, tier="words")
    path.with_suffix(".WAV").unlink()
    grid.save(str(path))
    with pytest.raises(InputError, match=r"recording was not found.*take\.wav"):
        marked(path, tier="words")


def elan_document():
    def annotation(kind, attributes, value):
        return f"<ANNOTATION><{kind} {attributes}><ANNOTATION_VALUE>{value}</ANNOTATION_VALUE></{kind}></ANNOTATION>"

    def aligned(key, first, last, value):
        return annotation(
            "ALIGNABLE_ANNOTATION",
            f'ANNOTATION_ID="a{key}" TIME_SLOT_REF1="ts{first}" TIME_SLOT_REF2="ts{last}"',
            value,
        )

    def referring(key, parent, value, previous=None):
        after = f' PREVIOUS_ANNOTATION="a{previous}"' if previous else ""
        return annotation("REF_ANNOTATION", f'ANNOTATION_ID="a{key}" ANNOTATION_REF="a{parent}"{after}', value)

    return f"""<?xml version="1.0" encoding="UTF-8"?>
<ANNOTATION_DOCUMENT VERSION="3.0" xmlns:xsi="http://www.w3.org/2001/XMLSchema-instance"
 xsi:noNamespaceSchemaLocation="">
<HEADER><MEDIA_DESCRIPTOR MEDIA_URL="file:///C:/field/film.mp4" MIME_TYPE="video/mp4"/>
<MEDIA_DESCRIPTOR MEDIA_URL="file:///C:/field/day%20one.wav" MIME_TYPE="audio/x-wav" TIME_ORIGIN="1000"/></HEADER>
<TIME_ORDER><TIME_SLOT TIME_SLOT_ID="ts1" TIME_VALUE="200"/><TIME_SLOT TIME_SLOT_ID="ts2"/>
<TIME_SLOT TIME_SLOT_ID="ts3" TIME_VALUE="1000"/></TIME_ORDER>
<TIER TIER_ID="gloss" PARENT_REF="morph">{referring(6, 5, "PL")}</TIER>
<TIER TIER_ID="phrase">{aligned(1, 1, 3, LABEL)}</TIER>
<TIER TIER_ID="word" PARENT_REF="phrase">{aligned(2, 1, 2, "the")}{aligned(3, 2, 3, "winds")}</TIER>
<TIER TIER_ID="morph" PARENT_REF="word">{referring(5, 3, "s", previous=4)}{referring(4, 3, "wind")}</TIER>
</ANNOTATION_DOCUMENT>"""


@pytest.mark.parametrize(
    ("tier", "expected"),
    [
        ("phrase", [(1.2, 2, LABEL)]),
        ("word", [(1.2, 1.6, "the"), (1.6, 2, "winds")]),
        ("morph", [(1.6, 1.8, "wind"), (1.8, 2, "s")]),
        ("gloss", [(1.8, 2, "PL")]),
    ],
)
def test_elan_tiers_follow_their_parents_and_the_time_origin(tier, expected, save, record):
    recording, path = record("day one.wav", 2), save(elan_document(), "story.eaf")
    assert marked(path, tier=tier) == expected
    assert read_manifest(path, AudioOptions(tier=tier)).clips[0].path == recording


def test_a_cut_elan_file_is_refused(save):
    with pytest.raises(InputError, match=r"story\.eaf: not a complete ELAN"):
        marked(save(elan_document()[:-40], "story.eaf"))


def test_audacity_labels_with_numbers_for_names_points_and_frequencies(save, record):
    record("song.wav", 2)
    path = save("0,5\t1,0\t1\r\n\\\t200.5\t-1\r\n1.2\t1.2\tpoint\r\n1.5\t2\t\r\n", "song.labels.txt")
    assert marked(path) == [(0.5, 1, "1"), (1.5, 2, "")]
    assert [(clip.low, clip.high) for clip in read_manifest(path, AudioOptions()).clips] == [
        (200.5, None),
        (None, None),
    ]
    assert marked(save("0.5\t1\t7\n", "song.txt")) == [(0.5, 1, "7")]
    for content, message in (("0\t1\ta\nb\n", "line 2"), ("1\t0.5\ta\n", "from 1 to 0.5 s")):
        with pytest.raises(InputError, match=message):
            marked(save(content, "song.txt"))


def test_raven_offsets_channels_and_views(save, record):
    first, second = record("one.wav", 2), record("two.wav", 2)
    rows = [
        "1\tWaveform 1\t1\t0.5\t1\t0\t4000\tone.wav\t0.5\twren\tA",
        "1\tSpectrogram 1\t1\t0.5\t1\t300\t900\tone.wav\t0.5\twren\tA",
        "2\tSpectrogram 1\t2\t2.25\t3\t100\t200\ttwo.wav\t0.25\towl\tB",
    ]
    path = save("\n".join([f"{RAVEN}\tBegin File\tFile Offset (s)\tSpecies\tQuality", *rows]), "night.selections.txt")
    with pytest.raises(InputError, match=r"Species, Quality.*--label_column"):
        marked(path)
    assert marked(path, label_column="Species") == [(0.5, 1, "wren"), (0.25, 1, "owl")]
    clips = read_manifest(path, AudioOptions(label_column="Species")).clips
    assert [(c.path, c.channel, c.low, c.high) for c in clips] == [(first, 0, 300, 900), (second, 1, 100, 200)]
    with pytest.raises(InputError, match="no channel 2"):
        load_dataset(DatasetOptions(audio=path, label_column="Species"), labelled=True)
    path.write_text(path.read_text().replace("File Offset", "Delta Time"))
    with pytest.raises(InputError, match="File Offset"):
        marked(path, label_column="Species")


def test_a_wildcard_of_annotations_is_a_labelled_data_set(save, record, tmp_path):
    for bird in ("a", "b"):
        record(f"{bird}/song.wav", 1)
        save("0\t0.25\tx\n0.5\t1\ty\n", f"{bird}/song.txt")
    dataset = load_dataset(DatasetOptions(audio=tmp_path / "*/*.txt"), labelled=True)
    assert list(dataset.items) == ["a/song#1", "a/song#2", "b/song#1", "b/song#2"]
    assert dataset.traits["label"].value.tolist() == [0, 1, 0, 1]
    assert pd.factorize(dataset.groups)[0].tolist() == [0, 0, 1, 1]


SPANS = [(0.1, 0.5, LABEL), (0.2, 0.3, "=1+1"), (0.25, 0.6, "<b>"), (0.5, 0.75, LABEL)]


@pytest.fixture
def spans(record):
    return pd.DataFrame(SPANS, columns=["start", "end", "label"]).assign(
        path=record("audio/take 1.wav", 1), item="../../escape me", seconds=1.0
    )


@pytest.mark.parametrize("name", ["textgrid", "elan", "audacity", "raven"])
def test_overlapping_spans_survive_a_round_trip_and_ids_steer_no_path(name, spans, tmp_path):
    before = set(tmp_path.rglob("*.*"))
    (written,) = write_annotations(spans, tmp_path / "out", [name])
    assert set(tmp_path.rglob("*.*")) - before == {written}
    assert written.parent == tmp_path / "out" / name
    assert marked(written, audio=tmp_path / "audio") == SPANS


def test_praat_opens_our_textgrid(spans, tmp_path):
    grid = parselmouth.read(str(write_annotations(spans, tmp_path, ["textgrid"])[0]))
    assert (call(grid, "Get number of tiers"), grid.xmax) == (3, 1)
    assert call(grid, "Get label of interval", 1, 2) == LABEL


def test_recordings_of_one_name_get_their_own_files(spans, tmp_path):
    spans["path"] = [tmp_path / name for name in ("a/x.wav", "b/x.wav", "b/x.flac", "b/../../y.wav")]
    written = write_annotations(spans, tmp_path / "out", ["audacity"])
    assert len(set(written)) == 4
    assert all(path.resolve().is_relative_to(tmp_path / "out") for path in written)


def test_zerospeech_classes(spans, tmp_path):
    (written,) = write_annotations(spans.assign(item="take 1", label=list("abba")), tmp_path, ["zerospeech"])
    assert written.read_text() == (
        "Class 0\ntake_1 0.1000 0.5000\ntake_1 0.5000 0.7500\n\nClass 1\ntake_1 0.2000 0.3000\ntake_1 0.2500 0.6000\n\n"
    )


def test_alignments_from_a_table_zerospeech_or_textgrids(save, praat_grid, tmp_path):
    grid, path = praat_grid
    grid.save(str(path))
    table = save('item,start,end,word\ntake.wav,0.25,0.5,"ðə ""nɔɹθ"""\nother,0,1,x\ntake.wav,0.5,1,\n', "words.csv")
    for source in (table, save(f"take 0.25 0.5 {LABEL}\n", "gold.wrd"), path, tmp_path, tmp_path / "*.TextGrid"):
        words = read_alignments(source, "word", pd.Index(["unaligned", "take"]), AudioOptions())
        assert words.values.tolist() == [["take", 0.25, 0.5, LABEL]]
    with pytest.raises(InputError, match="no word belongs to a recording"):
        read_alignments(table, "word", pd.Index(["a"]), AudioOptions())
    with pytest.raises(InputError, match="start, end and phone"):
        read_alignments(table, "phone", pd.Index(["take"]), AudioOptions())


@pytest.fixture
def sample(shared_data, record, tmp_path):
    def sample(name, **options):
        record(f"{name.partition('.')[0]}.wav", 3)
        return marked(tmp_path / shutil.copyfile(shared_data / "files" / name, tmp_path / name), **options)

    return sample


def test_files_as_their_authors_saved_them(sample):
    assert sample("mary.TextGrid", tier="phone")[1] == (0.385268, 0.490683, "ə")
    assert sample("bobby_phones_elan.TextGrid")[0] == (0.064691, 0.08439, "B")
    assert sample("405_marron1_June_14_2016_69640887.audacity.txt")[1] == (0.769818, 1.131274, "call")
    assert sample("spinetail.txt")[1] == (0.506924, 3.041545, "CRER")
    assert sample("Recording_1_Segment_02.Table.1.selections.txt")[0] == (154.387793, 154.911598, "EATO")
    for form in ("", ".short"):
        utf8, utf16 = (sample(f"the_north_wind_and_the_sun{form}.utf{bits}.TextGrid") for bits in (8, 16))
        assert utf8 == utf16
        assert utf8[0][2] == "ð"
