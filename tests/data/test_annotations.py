import shutil
from pathlib import Path

import pandas as pd
import parselmouth
import pytest
from parselmouth.praat import call
from pympi.Elan import Eaf

from torchcrowd.data.annotations.reading import read_alignments
from torchcrowd.data.annotations.writing import write_annotations
from torchcrowd.data.dataset import load_dataset
from torchcrowd.data.manifest import read_manifest, read_marks
from torchcrowd.data.options import AudioOptions, DatasetOptions
from torchcrowd.errors import InputError
from torchcrowd.events.marks import TimeMarks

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


def test_a_tier_of_points_beside_intervals_can_be_named(praat_grid):
    grid, path = praat_grid
    call(grid, "Insert point", 3, 0.4, "click")
    grid.save(str(path))
    events = TimeMarks(tier="bell").fit_predict(path)
    assert events[["start", "end", "label"]].values.tolist() == [[0.4, 0.4, "click"]]
    with pytest.raises(InputError, match="no interval is marked"):
        marked(path, tier="bell")


def test_a_textgrid_with_a_fault_is_refused(praat_grid):
    grid, path = praat_grid
    grid.save(str(path), "SHORT_TEXT")
    text = path.read_text("utf-16")
    with pytest.raises(InputError, match=r"several tiers \(words, phones\).*--tier"):
        marked(path)
    with pytest.raises(InputError, match="no tier of intervals is called gong"):
        marked(path, tier="gong")
    for content, message in (
        (text[: text.index(LABEL[:2]) + 14], "breaks off at 0.5 s"),
        ("", "not a complete"),
    ):
        path.write_text(content, "utf-8")
        with pytest.raises(InputError, match=message):
            marked(path, tier="words")
    path.with_suffix(".WAV").unlink()
    grid.save(str(path))
    with pytest.raises(InputError, match=r"recording was not found.*take\.wav"):
        marked(path, tier="words")


def elan_document():
    def annotation(kind, attributes, value):
        return (
            f"<ANNOTATION><{kind} "
            f"{attributes}><ANNOTATION_VALUE>{value}</ANNOTATION_VALUE></{kind}></ANNOTATION>"
        )

    def aligned(key, first, last, value):
        return annotation(
            "ALIGNABLE_ANNOTATION",
            f'ANNOTATION_ID="a{key}" TIME_SLOT_REF1="ts{first}" TIME_SLOT_REF2="ts{last}"',
            value,
        )

    def referring(key, parent, value, previous=None):
        after = f' PREVIOUS_ANNOTATION="a{previous}"' if previous else ""
        return annotation(
            "REF_ANNOTATION", f'ANNOTATION_ID="a{key}" ANNOTATION_REF="a{parent}"{after}', value
        )

    return f"""<?xml version="1.0" encoding="UTF-8"?>
<ANNOTATION_DOCUMENT VERSION="3.0" xmlns:xsi="http://www.w3.org/2001/XMLSchema-instance"
 xsi:noNamespaceSchemaLocation="">
<HEADER><MEDIA_DESCRIPTOR MEDIA_URL="file:///C:/field/film.mp4" MIME_TYPE="video/mp4"/>
<MEDIA_DESCRIPTOR MEDIA_URL="file:///C:/field/day%20one.wav" MIME_TYPE="audio/x-wav"
 TIME_ORIGIN="1000"/></HEADER>
<TIME_ORDER><TIME_SLOT TIME_SLOT_ID="ts1" TIME_VALUE="200"/><TIME_SLOT TIME_SLOT_ID="ts2"/>
<TIME_SLOT TIME_SLOT_ID="ts3" TIME_VALUE="1000"/></TIME_ORDER>
<TIER TIER_ID="gloss" PARENT_REF="morph">{referring(6, 5, "PL")}</TIER>
<TIER TIER_ID="phrase">{aligned(1, 1, 3, LABEL)}</TIER>
<TIER TIER_ID="word" PARENT_REF="phrase">{aligned(2, 1, 2, "the")}{aligned(3, 2, 3, "winds")}</TIER>
<TIER TIER_ID="morph" PARENT_REF="word">
{referring(5, 3, "s", previous=4)}{referring(4, 3, "wind")}</TIER>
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
    path = save(
        "0,5\t1,0\t1\r\n\\\t200.5\t-1\r\n1.2\t1.2\tpoint\r\n1.5\t2\t\r\n", "song.labels.txt"
    )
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
    path = save(
        "\n".join([f"{RAVEN}\tBegin File\tFile Offset (s)\tSpecies\tQuality", *rows]),
        "night.selections.txt",
    )
    with pytest.raises(InputError, match=r"Species, Quality.*--label_column"):
        marked(path)
    assert marked(path, label_column="Species") == [(0.5, 1, "wren"), (0.25, 1, "owl")]
    clips = read_manifest(path, AudioOptions(label_column="Species")).clips
    assert [(c.path, c.channel, c.low, c.high) for c in clips] == [
        (first, 0, 300, 900),
        (second, 1, 100, 200),
    ]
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
    spans["path"] = [
        tmp_path / name for name in ("a/x.wav", "b/x.wav", "b/x.flac", "b/../../y.wav")
    ]
    written = write_annotations(spans, tmp_path / "out", ["audacity"])
    assert len(set(written)) == 4
    assert all(path.resolve().is_relative_to(tmp_path / "out") for path in written)


def test_zerospeech_classes(spans, tmp_path):
    (written,) = write_annotations(
        spans.assign(item="take 1", label=list("abba")), tmp_path, ["zerospeech"]
    )
    assert written.read_text() == (
        "Class 0\n"
        "take_1 0.1000 0.5000\n"
        "take_1 0.5000 0.7500\n"
        "\n"
        "Class 1\n"
        "take_1 0.2000 0.3000\n"
        "take_1 0.2500 0.6000\n"
        "\n"
    )


def test_alignments_from_a_table_zerospeech_or_textgrids(save, praat_grid, tmp_path):
    grid, path = praat_grid
    grid.save(str(path))
    table = save(
        'item,start,end,word\ntake.wav,0.25,0.5,"ðə ""nɔɹθ"""\nother,0,1,x\ntake.wav,0.5,1,\n',
        "words.csv",
    )
    for source in (
        table,
        save(f"take 0.25 0.5 {LABEL}\n", "gold.wrd"),
        path,
        tmp_path,
        tmp_path / "*.TextGrid",
    ):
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
        return marked(
            tmp_path / shutil.copyfile(shared_data / "files" / name, tmp_path / name), **options
        )

    return sample


def test_files_as_their_authors_saved_them(sample):
    assert sample("mary.TextGrid", tier="phone")[1] == (0.385268, 0.490683, "ə")
    assert sample("bobby_phones_elan.TextGrid")[0] == (0.064691, 0.08439, "B")
    assert sample("405_marron1_June_14_2016_69640887.audacity.txt")[1] == (
        0.769818,
        1.131274,
        "call",
    )
    assert sample("spinetail.txt")[1] == (0.506924, 3.041545, "CRER")
    assert sample("Recording_1_Segment_02.Table.1.selections.txt")[0] == (
        154.387793,
        154.911598,
        "EATO",
    )
    for form in ("", ".short"):
        utf8, utf16 = (
            sample(f"the_north_wind_and_the_sun{form}.utf{bits}.TextGrid") for bits in (8, 16)
        )
        assert utf8 == utf16
        assert utf8[0][2] == "ð"


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("form", ["text", "short text", "chronological text"])
def test_every_form_that_praat_writes_with_exponents_comments_and_awkward_labels(
    form, newline, praat_grid
):
    grid, path = praat_grid
    awkward = 'a ! b\n"IntervalTier" [2] xmin = 3'
    call(grid, "Insert boundary", 1, 6.25e-05)
    call(grid, "Set interval text", 1, 2, awkward)
    call(grid, "Insert point", 3, 0.7, "ding")
    call(grid, f"Save as {form} file", str(path))
    first, rest = path.read_text("utf-16").split("\n", 1)
    path.write_text(
        f'{first}\n! 3 "notes"\n\n{rest}' if "chron" in form else f'{first}\n{rest}! 3 "',
        "utf-8",
        newline=newline,
    )
    assert marked(path, tier="words") == [(round(6.25e-05, 6), 0.25, awkward), (0.25, 0.5, LABEL)]


def test_a_binary_textgrid_is_named(praat_grid):
    grid, path = praat_grid
    grid.save(str(path), "BINARY")
    with pytest.raises(InputError, match="binary TextGrids are not read"):
        marked(path)


@pytest.mark.parametrize("shift", [-0.3, 0.2, 75])
def test_a_grid_that_kept_the_times_of_a_longer_recording(shift, praat_grid, record):
    grid, path = praat_grid
    call(grid, "Shift times by", shift)
    grid.save(str(path))
    assert marked(path, tier="words") == [(0.25, 0.5, LABEL)]
    words = read_alignments(path, "word", pd.Index(["take"]), AudioOptions())
    assert words[["start", "end"]].values.tolist() == [[0.25, 0.5]]
    record("take.WAV", 0.6)
    with pytest.raises(InputError, match="times are not this recording's"):
        marked(path, tier="words")
    if shift > 0:
        record("take.WAV", shift + 3)
        assert marked(path, tier="words") == [(shift + 0.25, shift + 0.5, LABEL)]


def save_elan(path, tiers, media):
    document = Eaf()
    for name in media:
        document.add_linked_file(f"file:///gone/{name}", f"./{name}")
    for tier, labels in tiers.items():
        document.add_tier(tier)
        for label in labels:
            document.add_annotation(tier, 50, 200, label)
    document.to_file(str(path))
    return path


def test_one_of_several_linked_sounds_must_be_chosen(record, tmp_path):
    sounds = [record("mic.wav"), record("micB.wav")]
    path = save_elan(tmp_path / "talk.eaf", {"words": ["hi"]}, ["mic.wav", "micB.wav"])
    path.write_text(path.read_text().replace('"50"', '"50.0"'))
    for media in (None, "wav", "3"):
        with pytest.raises(InputError, match=r"1: mic\.wav, 2: micB\.wav.*--media"):
            marked(path, media=media)
    for media, expected in (("mic", 0), ("b", 1), ("2", 1)):
        (clip,) = read_manifest(path, AudioOptions(media=media)).clips
        assert (clip.path, clip.start) == (sounds[expected], 0.05)
    assert len(read_alignments(path, "word", pd.Index(["talk"]), AudioOptions())) == 1


def test_files_without_spans_are_named_and_lend_no_other_tier(save, record, tmp_path):
    record("b.wav"), record("a.wav")
    save_elan(tmp_path / "a.eaf", {"calls": [], "notes": ["rain"]}, ["a.wav"])
    save_elan(tmp_path / "b.eaf", {"calls": ["owl"], "notes": []}, ["b.wav"])
    (
        save(f"{RAVEN}\tSpecies\r\n\r\n", "a.tsv"),
        save(f"{RAVEN}\tSpecies\n1\tS\t1\t0.05\t0.2\t1\t2\towl\n", "b.tsv"),
    )
    save("", "a.txt"), save("0.05\t0.2\towl\n", "b.txt")
    for pattern in ("*.eaf", "*.tsv", "*.txt"):
        assert marked(tmp_path / pattern, tier="calls") == [(0.05, 0.2, "owl")]
        assert (
            "no clip (a)" in read_manifest(tmp_path / pattern, AudioOptions(tier="calls")).notes[-1]
        )
    with pytest.raises(InputError, match="Choose one with --tier"):
        marked(tmp_path / "*.eaf")
    save_elan(tmp_path / "c.eaf", {"calls": ["owl"]}, ["lost.wav"])
    with pytest.raises(InputError, match="--skip_bad"):
        marked(tmp_path / "*.eaf", tier="calls")
    assert len(marked(tmp_path / "*.eaf", tier="calls", skip_bad=True)) == 1


@pytest.mark.parametrize(
    ("header", "cells", "label"),
    [
        ("Call type (manual)\tNotes", "trill\tfaint", "trill"),
        ("Peak Time Relative\tAnnotation", "1\t", ""),
        ("Inband Power (dB FS)\tPeak Freq Contour (Hz)\tSNR\tType", "-3\t1;2\t0.25\t7", "7"),
        ("Common Name\tSpecies Code\tConfidence", "Wren\twinwre\t0.9", "Wren"),
    ],
)
@pytest.mark.parametrize(("separator", "case"), [("\t", str), (",", str.upper), ("|", str.lower)])
def test_ravens_label_is_no_measurement_or_remark(
    header, cells, label, separator, case, save, record
):
    record("a.wav")
    text = (
        case(f"Site 4\n\n{RAVEN}\t{header}")
        + f"\n1\tSpectrogram 1\t1\t0.05\t0.2\t100\t900\t{cells}\n"
    )
    assert marked(save(text.replace("\t", separator), "a.selections.txt")) == [(0.05, 0.2, label)]


@pytest.mark.parametrize("tables", [["all", "all"], ["north/all", "north/all"], ["north", "south"]])
def test_two_sites_recordings_of_one_name_stay_apart(tables, save, record, tmp_path):
    texts = dict.fromkeys(tables, f"{RAVEN}\tBegin Path\tFile Offset (s)\n")
    for table, site in zip(tables, ("north", "south"), strict=True):
        texts[table] += f"1\tS\t1\t0.1\t0.2\t1\t2\tE:\\survey\\{site}\\0500.wav\t0.1\n"
    (folder,) = {save(text, f"{table}.txt").parent for table, text in texts.items()}
    lone = record(folder / "0500.wav")
    with pytest.raises(InputError, match=r"north/0500\.wav and south/0500\.wav"):
        marked(folder / "*.txt")
    lone.unlink()
    sites = [record("north/0500.wav"), record("south/0500.wav")]
    assert [clip.path for clip in read_manifest(folder / "*.txt", AudioOptions()).clips] == sites


def test_birdnets_labels_and_timits_samples(save, record):
    record("a.wav", 1, rate=8000)
    assert marked(save("0.0\t0.5\tAvis una, One bird\t0.81\n", "a.BirdNET.results.txt")) == [
        (0, 0.5, "Avis una, One bird")
    ]
    for name, end in (("a", 0.5), ("elsewhere", 0.25)):
        phones = read_alignments(
            save("0 4000 aa\n", f"{name}.PHN"), "phone", pd.Index([name]), AudioOptions()
        )
        assert phones.values.tolist() == [[name, 0, end, "aa"]]


@pytest.mark.parametrize("name", ["textgrid", "elan", "audacity", "raven"])
def test_channels_survive_a_round_trip(name, spans, tmp_path):
    write_annotations(spans.assign(channel=[0, 1, 1, 0]), tmp_path / "out", [name])
    clips = read_manifest(
        tmp_path / "out" / name / "*", AudioOptions(audio=tmp_path / "audio")
    ).clips
    assert sorted((clip.start, clip.channel) for clip in clips) == [
        (0.1, 0),
        (0.2, 1),
        (0.25, 1),
        (0.5, 0),
    ]


def test_raven_gets_no_formula_and_ordinary_labels_as_they_are(spans, tmp_path):
    formulas, ordinary = (
        ["=1+1", "@SUM(1)", "-2+3", "+cmd|x", "=a"],
        ["wren", "-ing", "+", "-1", "a=b", "'tis"],
    )
    table = spans.iloc[[0] * 11].assign(
        label=formulas + ordinary, start=[k / 100 for k in range(11)]
    )
    (written,) = write_annotations(table, tmp_path, ["raven"])
    cells = [line.split("\t")[-1] for line in written.read_text("utf-8").splitlines()[1:]]
    assert cells == [f"'{label}" for label in formulas] + ordinary
    assert [label for *_, label in marked(written)] == formulas + ordinary


@pytest.mark.parametrize(
    ("name", "kind"),
    [("a.WAV", "audio/x-wav"), ("a.flac", "audio/*"), ("a.mp3", "audio/*"), ("a.mp4", "video/*")],
)
def test_elan_gets_a_media_type_that_it_knows(name, kind, spans, tmp_path):
    (written,) = write_annotations(spans.assign(path=tmp_path / name), tmp_path, ["elan"])
    assert Eaf(str(written)).media_descriptors[0]["MIME_TYPE"] == kind


def test_ravens_frequencies_may_have_points_between_thousands(save, record):
    record("a.wav", 1)
    path = save(f"{RAVEN}\n1\tS\t1\t0,5\t1\t1.500\t3.000\n", "a.txt")
    with pytest.raises(InputError, match="--decimal comma"):
        marked(path)
    assert read_manifest(path, AudioOptions(decimal="comma")).clips[0].high == 3000
    path.write_text(path.read_text().replace("0,5", "0.5"))
    assert read_manifest(path, AudioOptions()).clips[0].high == 3


def test_birdnets_nocall_is_an_empty_recording_but_a_class_of_that_name_is_kept(save, record):
    record("a.wav", 1), record("b.wav", 1)
    rows = "1\tS\t1\t0\t3\t0\t4000\tnocall\tb.wav\t0\n2\tS\t1\t3\t3.5\t0\t4000\tWren\ta.wav\t0\n"
    path = save(f"{RAVEN}\tCommon Name\tBegin Path\tFile Offset (s)\n{rows}", "all.txt")
    assert marked(path) == [(0, 0.5, "Wren")]
    assert "no clip (b)" in read_manifest(path, AudioOptions()).notes[-1]
    path.write_text(path.read_text().replace("Common Name", "Annotation"))
    assert marked(path)[0] == (0, 3, "nocall")


def test_a_file_of_points_or_of_joined_tables_is_not_an_empty_recording(save, record, tmp_path):
    for name in "abcd":
        record(f"{name}.wav", 1)
    save("0.5\t0.5\tpulse\n", "a.txt")
    grid = call("Create TextGrid", 0, 1, "bell", "bell")
    call(grid, "Insert point", 1, 0.7, "")
    grid.save(str(tmp_path / "b.TextGrid"))
    save(f"{RAVEN}\n1\tS\t1\t0.1\t0.2\t1\t2\n{RAVEN}\n", "c.txt"), save("", "d.txt")
    marks, notes = read_marks(tmp_path / "*.[tT]*", AudioOptions())
    assert [
        (Path(path).stem, start > 0) for path, start in zip(marks.path, marks.start, strict=True)
    ] == [
        ("c", True),
        ("d", False),
    ]
    assert sum("1 point has no length" in note for note in notes) == 2
