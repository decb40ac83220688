"""A manifest's columns, however they are named and saved."""

import json

import pytest

from torchcrowd.data.dataset import load_dataset
from torchcrowd.data.locating import Recordings
from torchcrowd.data.manifest import read_manifest, read_marks
from torchcrowd.data.options import AudioOptions, DatasetOptions
from torchcrowd.errors import InputError


@pytest.fixture
def read(save, record):
    record("a.wav", 2, rate=8000)
    return lambda text, name="m.csv", **options: read_manifest(
        save(text, name), AudioOptions(**options)
    )


def spans(manifest):
    return [(round(clip.start, 9), round(clip.end, 9)) for clip in manifest.clips]


@pytest.mark.parametrize(
    ("header", "cells"),
    [
        *[
            (header, "0.5,1.25")
            for header in (
                *(
                    "start_seconds,stop_seconds",
                    "onset_s,offset_s",
                    "onset,offset",
                    "start_sec,end_sec",
                    "tmin,tmax",
                ),
                *(
                    "Start Time (s),End Time (s)",
                    "segment_start,segment_end",
                    "startTime,endTime",
                    "t_start,t_end",
                ),
            )
        ],
        ("start_ms,end_ms", "500,1250"),
        ("Begin [msec],End [msec]", "500,1250"),
        ("start_sample,stop_sample", "4000,10000"),
        ("sample_start,sample_end", "4000,10000"),
        ("offset,duration", "0.5,0.75"),
        ("start_s,dur_ms", "0.5,750"),
        ("onset,offset,duration", "0.5,1.25,0.75"),
        ("start,end,duration", "0.5,1.25,2"),
        ("onset_sample,offset_sample,onset_s,offset_s", "1,2,0.5,1.25"),
        ("start,end", "00:00:00.500,0:01.25"),
        ("start,end", "0 days 00:00:00.500000,0 days 00:00:01.250000"),
    ],
)
def test_a_span_is_the_same_under_any_name_and_unit(read, header, cells):
    assert spans(read(f"item,path,{header}\nx,a.wav,{cells}\n")) == [(0.5, 1.25)]


@pytest.mark.parametrize("separator", ",;\t|")
@pytest.mark.parametrize(
    ("newline", "case"), [("\n", str.lower), ("\r\n", str.upper), ("\n\n", str.title)]
)
def test_however_it_is_saved(read, separator, newline, case):
    rows = [case("item,path,offset_ms,duration_ms,channel"), "x,a.wav,500,750,2", "y,a.wav,0,100,"]
    manifest = read(newline.join(rows).replace(",", separator))
    assert spans(manifest) == [(0.5, 1.25), (0, 0.1)]
    assert [clip.channel for clip in manifest.clips] == [1, None]


def test_every_column_is_given_a_role_or_listed(read):
    (note,) = read(
        "clip,file,onset_ms,offset_ms,class,duration_of_visit,mic\nx,a.wav,5,90,owl,3,m\n"
    ).notes
    assert (
        "(item: clip; path: file; start in ms: onset_ms; end in ms: offset_ms; label: class)"
        in note
    )
    assert note.endswith("duration_of_visit, mic.")


def test_a_missing_start_is_0_only_beside_a_duration(read):
    assert spans(read("path,offset,duration\na.wav,,1\n")) == [(0, 1)]
    with pytest.raises(InputError, match=r"row 2.*impossible"):
        read("path,start,end\na.wav,,1\n")


def test_a_duration_alone_is_the_files_length(read):
    assert read("path,duration\na.wav,2\n").clips[0].start is None


@pytest.mark.parametrize(
    ("text", "message", "rename", "expected"),
    [
        (
            "path,von,bis\na.wav,0,1\na.wav,1,2\n",
            "von: start_s, bis: end_s",
            {"von": "start_s", "bis": "end_s"},
            2,
        ),
        ("item,path,trial\nx,a.wav,1\ny,a.wav,2\n", "--rename '{}'", {}, None),
        (
            "path,start_ms,duration\na.wav,0,1500\n",
            "duration: duration_ms",
            {"duration": "duration_ms"},
            1.5,
        ),
        ("path,start\na.wav,2020-01-02\n", "start: other", {"start": "other"}, None),
        ("path,start,offset,duration\na.wav,900,1,0.5\n", "start: other", {"start": "other"}, 1.5),
        ("sound,start,end\na.wav,0,1\n", "its_name: path", {"sound": "path"}, 1),
    ],
)
def test_a_refusals_advice_gives_the_right_spans(read, text, message, rename, expected):
    with pytest.raises(InputError) as refusal:
        read(text)
    assert message in str(refusal.value)
    assert read(text, rename=rename).clips[-1].end == expected


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        ("1 2", [0, 1]),
        ("2 -1", [1, None]),
        ("B A", [1, 0]),
        ("left Right", [0, 1]),
        ("phone studio", [None, None]),
    ],
)
def test_channels(read, cells, expected):
    rows = "".join(f"{cell},a.wav,{cell}\n" for cell in cells.split())
    assert [clip.channel for clip in read(f"item,path,channel\n{rows}").clips] == expected


@pytest.mark.parametrize("other", ["1", "2", "", "right", "0", "centre"])
def test_a_rows_channel_does_not_depend_on_other_rows(read, other):
    text = f"item,path,channel\nx,a.wav,1\nw,a.wav,left\ny,a.wav,{other}\n"
    if other in ("0", "centre"):
        with pytest.raises(InputError, match=r"row 4.*channel_from_0"):
            read(text)
    else:
        assert [clip.channel for clip in read(text).clips[:2]] == [0, 0]
    if other != "centre":
        clips = read(text, rename={"channel": "channel_from_0"}).clips
        assert [clip.channel for clip in clips[:2]] == [1, 0]


@pytest.mark.parametrize(("unit", "per_second"), [("ms", 1000), ("samples", 8000)])
@pytest.mark.parametrize("start", ["1.050", "950"])
def test_a_point_that_may_part_thousands_is_asked_about(read, unit, per_second, start):
    text = f"path;start_{unit};end_{unit}\na.wav;{start};1.900\n"
    with pytest.raises(InputError, match="--decimal comma for thousands"):
        read(text)
    assert read(text, decimal="comma").clips[0].end == 1900 / per_second
    text = f"path;start_{unit};end_{unit}\na.wav;1.050;1.900\n"
    assert read(text, decimal="point").clips[0].end == 1.9 / per_second
    assert read(f"{text}a.wav;2.5;3\n").clips[0].end == 1.9 / per_second


def test_a_box_needs_its_names_and_clear_numbers(read):
    assert read("path,low,high\na.wav,1,5\n").clips[0].high is None
    with pytest.raises(InputError, match="--decimal"):
        read("path;low_hz;high_hz\na.wav;1.500;3.000\n")


@pytest.mark.parametrize("row", ["b,b.wav,,,", ",b.wav,,,", "b,b.wav,NA,NA,NA"])
def test_a_row_of_blanks_is_an_empty_recording_and_gives_no_clip(read, record, tmp_path, row):
    record("b.wav", level=0)
    manifest = read(f"item,path,start,end,label\nx,a.wav,0,1,owl\n{row}\ny,a.wav,,,wren\n")
    assert manifest.table.label.to_dict() == {"x": "owl", "y": "wren"}
    assert "no clip (b)" in manifest.notes[-1]
    assert list(load_dataset(DatasetOptions(audio=tmp_path / "m.csv"), labelled=True).items) == [
        "x",
        "y",
    ]
    for whole_files in ("path,label\nb.wav,\n", "path,start,end\nb.wav,,\n"):
        assert len(read(whole_files).clips) == 1


DAS = (
    "name,start_seconds,stop_seconds,channel\nsine,0,1,-1\nsine,1,1.5,-1\nbuzz,,0,-1\nclick,,,-1\n"
)


@pytest.mark.parametrize("name", ["a_annotations.csv", "a.csv", "a.wav.csv", "a-labels.csv"])
@pytest.mark.parametrize("options", [{}, {"label_column": "name"}])
def test_the_tables_of_das(read, name, options):
    manifest = read(f"{DAS}pulse,0.7,0.7,-1\n", name, **options)
    assert (spans(manifest), list(manifest.table.label)) == ([(0, 1), (1, 1.5)], ["sine", "sine"])
    assert "1 point has no length" in " ".join(manifest.notes)


def test_a_table_of_points_alone_is_not_an_empty_recording(read, tmp_path):
    with pytest.raises(InputError, match="no interval is marked"):
        read("name,start,stop\npulse,1,1\n", "a.csv")
    assert read_marks(tmp_path / "a.csv", AudioOptions())[0].empty


def test_whispersegs_lists(read):
    lists = {"onset": [0.5, 1], "offset": [0.75, 1.5], "cluster": ["x", "y"], "sr": 8000}
    manifest = read(json.dumps(lists), "a.json")
    assert (spans(manifest), list(manifest.table.label)) == ([(0.5, 0.75), (1, 1.5)], ["x", "y"])


def test_a_wildcard_of_tables(save, record, tmp_path):
    tables = {
        "a": DAS,
        "b": "onset,offset,class\n0.5,1,owl\n",
        "c": "start,end\n",
        "d": "name,start,stop\nsine,,0\n",
    }
    for name, text in tables.items():
        record(f"{name}.wav", 2)
        save(text, f"{name}_annotations.csv")
    dataset = load_dataset(DatasetOptions(audio=tmp_path / "*.csv"), labelled=True)
    assert [(clip.path.stem, clip.start) for clip in dataset.clips] == [
        ("a", 0),
        ("a", 1),
        ("b", 0.5),
    ]
    assert list(dataset.traits["label"].to_frame().label) == ["sine", "sine", "owl"]
    assert "no clip (c, d)" in " ".join(dataset.notes)


@pytest.mark.parametrize("rows", [1, 2])
@pytest.mark.parametrize(
    "row", ["0.5\t7\t0.25\tverse", "a.wav\tpark\t0.5\t1.5\tdog", "0.5 1.5 dog", "a.wav,dog"]
)
def test_a_table_without_a_header_is_called_so(read, row, rows):
    text = "".join(
        row.replace("5", str(5 + k)).replace("dog", f"dog{'s' * k}") + "\n" for k in range(rows)
    )
    with pytest.raises(InputError, match=r"without a header|needs a header"):
        read(text, "a.txt")


@pytest.mark.parametrize("suffix", [".rttm", ".vtt", ".lab", ".trs"])
def test_a_format_that_is_not_read_is_named(read, record, tmp_path, suffix):
    with pytest.raises(InputError, match=f"{suffix} files are not read"):
        read("WEBVTT\n\n00:00.500 --> 00:01.000\nhello\n", f"a{suffix}")
    assert len(read_manifest(record("b.wv1"), AudioOptions()).clips) == 1


def test_raters_of_one_span_share_its_clip(read, tmp_path):
    rows = "a.wav,0,1,owl,ann\na.wav,1,2,wren,ann\na.wav,0,1,wren,ben\n"
    manifest = read(f"path,start,end,label,annotator\n{rows}")
    assert (list(manifest.table.index), spans(manifest)) == (["a#1", "a#2"], [(0, 1), (1, 2)])
    ratings = load_dataset(DatasetOptions(audio=tmp_path / "m.csv"), labelled=True).traits["label"]
    said = [("a#1", "ann", "owl"), ("a#1", "ben", "wren"), ("a#2", "ann", "wren")]
    assert sorted(ratings.to_frame().itertuples(index=False, name=None)) == said
    with pytest.raises(InputError, match="duplicate items"):
        read("item,path,start,end,annotator\nx,a.wav,0,1,ann\nx,a.wav,1,2,ben\n")


@pytest.mark.parametrize(
    "written", [r"E:\field\a.wav", "/gone/field/a.wav", "https://example.org/a.wav?key=1"]
)
def test_a_path_of_another_computer_is_found_beside_the_manifest(read, tmp_path, written):
    assert read(f"item,path\nx,{written}\n").clips[0].path == tmp_path / "a.wav"


def test_a_file_missing_from_its_folder_is_not_swapped_for_a_namesake(read, tmp_path):
    (tmp_path / "south").mkdir()
    assert read(f"path\n{tmp_path / 'south/a.wav'}\n").clips[0].path == tmp_path / "south/a.wav"


def test_namesakes_are_not_taken_for_one_another(read):
    with pytest.raises(InputError, match=r"north/a\.wav and south/a\.wav"):
        read("item,path\nx,/gone/north/a.wav\ny,/gone/south/a.wav\n")


def test_spans_without_paths_describe_the_recording_of_the_same_name(read, tmp_path):
    manifest = read(
        "Start (s),End (s),Common name,Confidence\n0,1.5,Wren,0.8\n", "a.BirdNET.results.csv"
    )
    assert (manifest.clips[0].path, spans(manifest)) == (tmp_path / "a.wav", [(0, 1.5)])
    assert list(manifest.table.label) == ["Wren"]


def test_a_kaldi_list(read, tmp_path):
    assert [(clip.item, clip.path) for clip in read("utt1 a.wav\n", "wav.scp").clips] == [
        ("utt1", tmp_path / "a.wav")
    ]
    with pytest.raises(InputError, match="commands are never run"):
        read("utt1 sox a.wav -t wav - |\n", "wav.scp")
    with pytest.raises(InputError, match="the file is empty"):
        read("\n", "wav.scp")


def test_an_id_of_several_columns(read):
    text = "site,call,path,start,end\nn,1,a.wav,0,1\ns,1,a.wav,1,2\n"
    assert list(read(text, item_column=["site", "call"]).items) == ["n/1", "s/1"]


def test_json_lines_with_offset_and_duration(read):
    lines = [
        json.dumps({"audio_filepath": "a.wav", "offset": offset, "duration": 1})
        for offset in (0, 0.5)
    ]
    assert spans(read("\n".join(lines), "m.jsonl")) == [(0, 1), (0.5, 1.5)]


def studio_task(address, *annotations, channel=0):
    def work(annotator, marks):
        values = [
            {"start": a, "end": b, "channel": channel, "labels": [label]} for a, b, label in marks
        ]
        result = [
            {"value": value, "from_name": "label", "to_name": "audio", "type": "labels"}
            for value in values
        ]
        return {"completed_by": annotator, "result": result}

    return {
        "id": 7,
        "data": {"audio": address},
        "annotations": [work(*pair) for pair in enumerate(annotations)],
    }


@pytest.mark.parametrize(
    "address",
    [
        "/data/upload/1/0a1b2c3d-a.wav",
        "upload/3/0a1b2c3d-a.wav",
        "https://example.org/studio/data/upload/3/0a1b2c3d-a.wav",
        "/storage-data/uploaded/?filepath=upload/3/0a1b2c3d-a.wav",
        "https://example.org/storage-data/uploaded/?filepath=upload%2F3%2F0a1b2c3d-a.wav",
        "https://example.org/data/local-files/?d=sounds/a.wav",
    ],
)
def test_label_studios_spans_are_rated_clips(read, tmp_path, address):
    task = studio_task(address, [(0, 1, "owl"), (1, 1.5, "wren")], [(0, 1, "wren")], [])
    manifest = read(json.dumps([task]), "export.json")
    assert (spans(manifest), manifest.clips[0].path) == ([(0, 1), (1, 1.5)], tmp_path / "a.wav")
    assert list(manifest.items) == ["a#1", "a#2"]
    ratings = (
        load_dataset(DatasetOptions(audio=tmp_path / "export.json"), labelled=True)
        .traits["label"]
        .to_frame()
    )
    assert sorted(ratings.groupby("item").label.agg(sorted)) == [["owl", "wren"], ["wren"]]
    marks, _ = read_marks(tmp_path / "export.json", AudioOptions())
    assert marks.start.groupby(marks.annotator).count().tolist() == [2, 1, 0]


def test_label_studios_channel_0_is_the_mix_or_is_asked_about(read):
    tasks = [studio_task("a.wav", [(0, 1, "owl")], [], channel=channel) for channel in (0, 1)]
    assert [read(json.dumps([task]), "e.json").clips[0].channel for task in tasks] == [None, 1]
    with pytest.raises(InputError, match="channel_from_0"):
        read(json.dumps(tasks), "e.json")
    clips = read(json.dumps(tasks), "e.json", rename={"channel": "channel_from_0"}).clips
    assert [clip.channel for clip in clips] == [0, 1]


def test_a_moved_recording_is_told_from_its_namesakes(record, tmp_path):
    north, other = record("now/north/0500.wav"), record("now/north/0600.wav")
    known, old = Recordings([north, other]), tmp_path / "old"
    assert known.match([old / "0500.wav"]) == {old / "0500.wav": north}
    assert known.match([old / "north/0500.wav", old / "south/0500.wav"]) == {
        old / "north/0500.wav": north
    }
    assert known.match([old / "south/0500.wav", other]) == {other: other}
    copy, same_size = record("copy/0500.wav"), record("west/0500.wav", level=0.3)
    assert known.match([copy, same_size]) == {copy: north}


def test_a_column_that_is_named_for_labels_wins_over_a_cluster(read):
    manifest = read("onset,offset,cluster,event_label\n0,1,7,owl\n", "a.csv")
    assert list(manifest.table.label) == ["owl"]
