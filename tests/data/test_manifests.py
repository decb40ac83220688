"""A manifest's columns, however they are named and saved."""

import json

import pytest

from torchcrowd.data.dataset import load_dataset
from torchcrowd.data.manifest import read_manifest
from torchcrowd.data.options import AudioOptions, DatasetOptions
from torchcrowd.errors import InputError


@pytest.fixture
def read(save, record):
    record("a.wav", 2, rate=8000)
    return lambda text, name="m.csv", **options: read_manifest(save(text, name), AudioOptions(**options))


def spans(manifest):
    return [(round(clip.start, 9), round(clip.end, 9)) for clip in manifest.clips]


@pytest.mark.parametrize(
    ("header", "cells"),
    [
        *[
            (header, "0.5,1.25")
            for header in (
                *("start_seconds,stop_seconds", "onset_s,offset_s", "onset,offset", "start_sec,end_sec", "tmin,tmax"),
                *("Start Time (s),End Time (s)", "segment_start,segment_end", "startTime,endTime", "t_start,t_end"),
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
@pytest.mark.parametrize(("newline", "case"), [("\n", str.lower), ("\r\n", str.upper), ("\n\n", str.title)])
def test_however_it_is_saved(read, separator, newline, case):
    rows = [case("item,path,offset_ms,duration_ms,channel"), "x,a.wav,500,750,2", "y,a.wav,0,100,"]
    manifest = read(newline.join(rows).replace(",", separator))
    assert spans(manifest) == [(0.5, 1.25), (0, 0.1)]
    assert [clip.channel for clip in manifest.clips] == [1, None]


def test_every_column_is_given_a_role_or_listed(read):
    (note,) = read("clip,file,onset_ms,offset_ms,class,duration_of_visit,mic\nx,a.wav,5,90,owl,3,m\n").notes
    assert "(item: clip; path: file; start in ms: onset_ms; end in ms: offset_ms; label: class)" in note
    assert note.endswith("duration_of_visit, mic.")


def test_a_duration_alone_is_the_files_length(read):
    assert read("path,duration\na.wav,2\n").clips[0].start is None


@pytest.mark.parametrize(
    ("text", "message", "rename", "expected"),
    [
        ("path,von,bis\na.wav,0,1\na.wav,1,2\n", "von: start_s, bis: end_s", {"von": "start_s", "bis": "end_s"}, 2),
        ("item,path,trial\nx,a.wav,1\ny,a.wav,2\n", "--rename '{}'", {}, None),
        ("path,start_ms,duration\na.wav,0,1500\n", "duration: duration_ms", {"duration": "duration_ms"}, 1.5),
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
    [("1 2", [0, 1]), ("0 1", [0, 1]), ("B A", [1, 0]), ("left Right", [0, 1]), ("phone studio", [None, None])],
)
def test_channels(read, cells, expected):
    rows = "".join(f"{cell},a.wav,{cell}\n" for cell in cells.split())
    assert [clip.channel for clip in read(f"item,path,channel\n{rows}").clips] == expected


def test_raters_of_one_span_share_its_clip(read, tmp_path):
    rows = "a.wav,0,1,owl,ann\na.wav,1,2,wren,ann\na.wav,0,1,wren,ben\n"
    manifest = read(f"path,start,end,label,annotator\n{rows}")
    assert (list(manifest.table.index), spans(manifest)) == (["a#1", "a#2"], [(0, 1), (1, 2)])
    ratings = load_dataset(DatasetOptions(audio=tmp_path / "m.csv"), labelled=True).traits["label"]
    said = [("a#1", "ann", "owl"), ("a#1", "ben", "wren"), ("a#2", "ann", "wren")]
    assert sorted(ratings.to_frame().itertuples(index=False, name=None)) == said
    with pytest.raises(InputError, match="duplicate items"):
        read("item,path,start,end,annotator\nx,a.wav,0,1,ann\nx,a.wav,1,2,ben\n")


@pytest.mark.parametrize("written", [r"E:\field\a.wav", "/gone/field/a.wav", "https://example.org/a.wav?key=1"])
def test_a_path_of_another_computer_is_found_beside_the_manifest(read, tmp_path, written):
    assert read(f"item,path\nx,{written}\n").clips[0].path == tmp_path / "a.wav"


def test_a_file_missing_from_its_folder_is_not_swapped_for_a_namesake(read, tmp_path):
    (tmp_path / "south").mkdir()
    assert read(f"path\n{tmp_path / 'south/a.wav'}\n").clips[0].path == tmp_path / "south/a.wav"


def test_namesakes_are_not_taken_for_one_another(read):
    with pytest.raises(InputError, match=r"north/a\.wav and south/a\.wav"):
        read("item,path\nx,/gone/north/a.wav\ny,/gone/south/a.wav\n")


def test_spans_without_paths_describe_the_recording_of_the_same_name(read, tmp_path):
    manifest = read("Start (s),End (s),Common name,Confidence\n0,1.5,Wren,0.8\n", "a.BirdNET.results.csv")
    assert (manifest.clips[0].path, spans(manifest)) == (tmp_path / "a.wav", [(0, 1.5)])
    assert list(manifest.table.label) == ["Wren"]


def test_a_kaldi_list(read, tmp_path):
    assert [(clip.item, clip.path) for clip in read("utt1 a.wav\n", "wav.scp").clips] == [("utt1", tmp_path / "a.wav")]
    with pytest.raises(InputError, match="commands are never run"):
        read("utt1 sox a.wav -t wav - |\n", "wav.scp")


def test_an_id_of_several_columns(read):
    text = "site,call,path,start,end\nn,1,a.wav,0,1\ns,1,a.wav,1,2\n"
    assert list(read(text, item_column=["site", "call"]).items) == ["n/1", "s/1"]


def test_json_lines_with_offset_and_duration(read):
    lines = [json.dumps({"audio_filepath": "a.wav", "offset": offset, "duration": 1}) for offset in (0, 0.5)]
    assert spans(read("\n".join(lines), "m.jsonl")) == [(0, 1), (0.5, 1.5)]


def test_label_studios_spans_are_rated_clips(read, tmp_path):
    def work(annotator, *marks):
        values = [{"start": start, "end": end, "channel": 0, "labels": [label]} for start, end, label in marks]
        result = [{"value": value, "from_name": "label", "to_name": "audio", "type": "labels"} for value in values]
        return {"completed_by": annotator, "result": result}

    annotations = [work(1, (0, 1, "owl"), (1, 1.5, "wren")), work(2, (0, 1, "wren"))]
    task = {"id": 7, "data": {"audio": "/data/upload/1/0a1b2c3d-a.wav"}, "annotations": annotations}
    manifest = read(json.dumps([task]), "export.json")
    assert (spans(manifest), manifest.clips[0].path) == ([(0, 1), (1, 1.5)], tmp_path / "a.wav")
    ratings = load_dataset(DatasetOptions(audio=tmp_path / "export.json"), labelled=True).traits["label"].to_frame()
    assert sorted(ratings.groupby("item").label.agg(sorted)) == [["owl", "wren"], ["wren"]]
