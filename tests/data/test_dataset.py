import av
import numpy as np
import pandas as pd
import pytest
import scipy.io.wavfile

from torchcrowd.data.dataset import load_dataset
from torchcrowd.data.manifest import read_manifest
from torchcrowd.data.options import AudioOptions, DatasetOptions
from torchcrowd.errors import InputError


def load(labelled=True, **options):
    return load_dataset(DatasetOptions(**options), labelled=labelled)


def labels_of(dataset):
    return dict(dataset.traits["label"].to_frame()[["item", "label"]].values)


def test_inputs_are_joined_by_id_and_unrated_ones_are_counted(save, record, tmp_path):
    for name in ("007", "NA", "extra"):
        record(f"clips/{name}.wav")
    features = save("item;f;g\nextra;0;0\n007;1,5;\nNA;-2;3\n", "features.csv")
    dataset = load(
        labels=save("item,label\nNA,x\n007,y\n"), audio=tmp_path / "clips", features=features
    )
    assert list(dataset.items) == [clip.path.stem for clip in dataset.clips] == ["NA", "007"]
    np.testing.assert_array_equal(dataset.features, [[-2, 3], [1.5, np.nan]])
    assert labels_of(dataset) == {"NA": "x", "007": "y"}
    assert sum("1 item is left out for lack of a rating" in note for note in dataset.notes) == 2
    assert "independent" in dataset.notes[-1]


def test_rated_items_without_audio_are_an_error_unless_skipped(save, record, tmp_path):
    record("clips/a.wav"), record("clips/b.wav")
    options = {"labels": save("item,label\na,1\nb,2\nc,1\n"), "audio": tmp_path / "clips"}
    with pytest.raises(
        InputError,
        match=r"(?s)1 rated item has no recording.*\(c\).*--skip_missing true.*other 2",
    ):
        load(**options)
    assert list(load(**options, skip_missing=True).items) == ["a", "b"]


def test_one_class_left_after_the_join_is_refused(save):
    with pytest.raises(InputError, match="only one class"):
        load(
            labels=save("item,label\na,1\nb,2\n"),
            features=save("item,f\na,1\n", "f.csv"),
            skip_missing=True,
        )


def test_a_folder_is_read_as_people_fill_it(save, record, tmp_path):
    record("clips/e\u0301.WAV"), record("clips/deep/b.1.wav", rate=16000)
    for litter in (".DS_Store", "._b.wav", "notes.txt", "__MACOSX/c.wav", "cover.jpg"):
        save(b"junk", f"clips/{litter}")
    dataset = load(labels=save("item,label\né.wav,1\ndeep\\b.1,2\n"), audio=tmp_path / "clips")
    assert [
        (clip.path.name, info.rate) for clip, info in zip(dataset.clips, dataset.infos, strict=True)
    ] == [
        ("e\u0301.WAV", 8000),
        ("b.1.wav", 16000),
    ]


def test_near_matches_lead_to_a_pattern(save, record, tmp_path):
    record("clips/BL01 ENSS.wav"), record("clips/sj1004._ENSS.wav")
    options = {"labels": save("item,label\nBL01,1\nSJ1004,2\n"), "audio": tmp_path / "clips"}
    with pytest.raises(
        InputError, match=r"BL01 ~ BL01 ENSS, SJ1004 ~ sj1004._ENSS\. .*--id_pattern"
    ):
        load(**options)
    options |= {"id_pattern": "^[A-Z]+[0-9]+", "ignore_case": True}
    assert [clip.item for clip in load(**options).clips] == ["BL01", "SJ1004"]
    record("clips/BL01 retake.wav")
    with pytest.raises(InputError, match="BL01 ENSS, BL01 retake all match bl01"):
        load(**options)
    with pytest.raises(InputError, match="not a valid regular expression"):
        load(**options | {"id_pattern": "("})


def test_two_rated_ids_cannot_share_a_recording(save, record, tmp_path):
    record("clips/a.wav")
    with pytest.raises(InputError, match=r"a\.flac, a\.wav all match a"):
        load(labels=save("item,label\na.flac,1\na.wav,2\n"), audio=tmp_path / "clips")


def test_a_manifest_gives_spans_labels_and_groups(save, record):
    first, second = record("set/audio/e\u0301.wav", 1), record("set/audio/b.wav", 1)
    text = (
        "Item;Path;Start (s);End (s);Label\n"
        "a;audio\\é.wav;0,1;0,4;x\n"
        "b;audio/é.wav;0,5;;y\n"
        "c;audio/b.wav;;;x\n"
    )
    dataset = load(audio=save(text, "set/manifest.csv"))
    assert [(clip.path, clip.start, clip.end) for clip in dataset.clips] == [
        (first, 0.1, 0.4),
        (first, 0.5, None),
        (second, None, None),
    ]
    assert labels_of(dataset) == {"a": "x", "b": "y", "c": "x"}
    assert dataset.groups[0] == dataset.groups[1] != dataset.groups[2]


def test_a_manifest_without_ids_names_items_by_path(save):
    manifest = read_manifest(save("file,Class,take\nx/a.wav,cat,1\nb.flac,,2\n"), AudioOptions())
    assert manifest.table[["label", "take"]].to_dict("index") == {
        "x/a": {"label": "cat", "take": "1"},
        "b": {"label": "", "take": "2"},
    }


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("item,path\na,a.wav\na,b.wav\n", "row 3: duplicate items"),
        ("item,path\na,https://example.org/a.wav\n", "row 2, column path: .* not a local file"),
        ("item,path\na,concat:a.wav|b.wav\n", "not a local file"),
        ("item,path\na,\\\\server\\a.wav\n", "not a local file"),
        ("item,path,start,end\na,a.wav,2,1\n", "row 2: the span from 2 to 1 s"),
        ("item,path,start,end\na,a.wav,0,1.o\n", "row 2, column end: '1.o'"),
        ("item,path,start\na,a.wav,0\n", "both start and end"),
        ("item,label\na,x\n", "needs a column called path"),
    ],
)
def test_a_bad_manifest_is_refused(content, message, save):
    with pytest.raises(InputError, match=f"manifest.csv.*{message}"):
        read_manifest(save(content, "manifest.csv"), AudioOptions())


def test_a_bad_folder_is_refused(record, save, tmp_path):
    record("twins/a.wav"), record("twins/a.flac"), save("text", "empty/README.txt")
    for name, message in {
        "twins": "duplicate items: a.flac, a.wav",
        "empty": "no recording",
        "x": "no such",
    }.items():
        with pytest.raises(InputError, match=message):
            read_manifest(tmp_path / name, AudioOptions())


def test_all_bad_recordings_are_listed_at_once_or_skipped(save, record, tmp_path):
    good = record("good.wav", 1)
    (
        save(b"", "empty.wav"),
        save("item,label\n", "text.wav"),
        save(good.read_bytes()[:4000], "cut.wav"),
    )
    record("silent.wav", level=0), record("short.wav", 0.005)
    scipy.io.wavfile.write(
        tmp_path / "nan.wav", 8000, np.r_[np.linspace(-1, 1, 9000), np.nan].astype("f4")
    )
    scipy.io.wavfile.write(
        tmp_path / "faint.wav", 8000, np.r_[np.zeros(9000), np.linspace(0, 1e-5, 99)].astype("f4")
    )
    faults = {
        "empty.wav,,": "empty.wav: the file is empty",
        "text.wav,,": "text.wav: not audio",
        "cut.wav,,": "cut.wav: the file is shorter",
        "silent.wav,,": "silent.wav: it is silent",
        "short.wav,,": "short.wav: it is too short",
        "nan.wav,,": "nan.wav: some samples are NaN",
        "absent.wav,,": "absent.wav: no such file",
        "good.wav,0.5,2": "at 0.5 s: the span reaches 2 s, outside",
        "faint.wav,0.1,0.2": "at 0.1 s: it is silent",
    }
    rows = [*faults, "good.wav,0,0.5", "faint.wav,,"]
    manifest = save(
        "item,path,start,end\n" + "".join(f"i{k},{row}\n" for k, row in enumerate(rows)),
        "manifest.csv",
    )
    with pytest.raises(InputError, match=r"(?s)9 of 11 clips.*--skip_bad true") as refusal:
        load(False, audio=manifest)
    dataset = load(False, audio=manifest, skip_bad=True)
    assert list(dataset.items) == ["i9", "i10"]
    for message in faults.values():
        assert message in str(refusal.value)
        assert message in dataset.notes[1]


@pytest.mark.parametrize(
    ("name", "codec", "options"),
    [
        ("a.wav", "pcm_s16le", {"rf64": "always"}),
        ("a.aiff", "pcm_s16be", {}),
        ("a.opus", "libopus", {}),
        ("a.mp3", "libmp3lame", {}),
        ("a.m4a", "aac", {"movflags": "faststart"}),
    ],
)
def test_a_cut_file_is_refused_in_each_container(name, codec, options, tmp_path):
    with av.open(str(path := tmp_path / name), "w", options=options) as container:
        stream = container.add_stream(codec, rate=16000, layout="mono")
        frame = av.AudioFrame.from_ndarray(
            np.random.default_rng(0).integers(-999, 999, (1, 48000), "i2"), layout="mono"
        )
        frame.rate = 16000
        container.mux([*stream.encode(frame), *stream.encode()])
    assert load(False, audio=path).infos[0].seconds == pytest.approx(3, abs=0.15)
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 3 // 4])
    with pytest.raises(InputError, match="copy or export it again"):
        load(False, audio=path)


def test_every_sample_recording_is_read(shared_data):
    dataset = load(False, audio=shared_data / "files", min_samples=1)
    assert len(dataset.items) == 12
    assert {info.channels for info in dataset.infos} == {1, 2, 3}


@pytest.mark.parametrize(
    ("group", "expected"),
    [(None, "gghh"), ("Bird", "pqpq"), ("folder", "xxyy"), ("_(.)", "1221"), ("none", None)],
)
def test_groups(group, expected, save):
    rows = ["x/a_1,g,p", "x/b_2,g,q", "y/c_2,h,p", "y/d_1,h,q"]
    labels = save(
        "item,group,bird,rater,label\n"
        + "".join(f"{row},r{k},{k}\n" for row in rows for k in (0, 1))
    )
    features = save("item,f\n" + "".join(f"{row[:5]},1\n" for row in rows[::-1]), "features.csv")
    groups = load(labels=labels, features=features, group=group).groups
    assert (groups is None and expected is None) or "".join(groups) == expected


@pytest.mark.parametrize(
    ("rows", "group", "message"),
    [
        ("a,r1,1,p\na,r2,2,q\n", None, r"a is in several groups \(p, q\)"),
        ("a,r1,1,\na,r2,2,\n", None, "blank for a"),
        ("a,r1,1,p\na,r2,2,p\n", "speeker", "--group speeker is not a column"),
    ],
)
def test_unclear_groups_are_refused(rows, group, message, save):
    with pytest.raises(InputError, match=message):
        load(
            labels=save("item,rater,label,group\n" + rows),
            features=save("item,f\na,1\n", "f.csv"),
            group=group,
        )


@pytest.mark.parametrize(("column", "separate"), [("label", False), ("grade", True)])
def test_labels_and_groups_never_pass_for_features(column, separate, save):
    table = save(f'"",item,f,{column},group\n1,a,0.5,1,7\n2,b,0.25,2,7\n')
    dataset = load(features=table, labels=table if separate else None)
    assert list(dataset.features.columns) == ["f"]
    assert (labels_of(dataset), list(dataset.groups)) == ({"a": 1, "b": 2}, ["7", "7"])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("item,f,g\na,1,2\nb,3,4.o\n", "row 3, column g: '4.o'"),
        ("item,f\na,inf\n", "row 2, column f: 'inf'"),
        ("item,f\na,1\na,2\n", "row 3: duplicate items"),
        ("item,f\na,1\nTotal,1\n", "summary"),
        ("item\na\n", "no feature column"),
    ],
)
def test_a_bad_feature_table_is_refused(content, message, save):
    with pytest.raises(InputError, match=f"features.csv.*{message}"):
        load(False, features=save(content, "features.csv"))


def test_only_the_named_features_are_read_from_a_file_or_a_frame(save):
    frame = pd.DataFrame({"G": [1.0, np.nan], "room": ["x", 2], 0: [3, 4]}, index=["007", "b"])
    for source, given in (
        (DatasetOptions(), frame),
        (DatasetOptions(features=save(frame.to_csv())), None),
    ):
        features = load_dataset(source, labelled=False, frame=given, columns=["0", "g"]).features
        assert (list(features.index), list(features.columns)) == (["007", "b"], ["0", "g"])
        np.testing.assert_array_equal(features, [[3, 1], [4, np.nan]])
        with pytest.raises(InputError, match=r"lacks 1 column .*\(h\)"):
            load_dataset(source, labelled=False, frame=given, columns=["0", "h"])


def test_clips_of_one_recording_share_its_ratings_group_and_answer(save, record, tmp_path):
    record("clips/a.wav", 0.7), record("clips/b.wav", 0.1)
    scipy.io.wavfile.write(
        tmp_path / "clips/c.wav", 8000, np.r_[np.zeros(2400), np.arange(2400)].astype("i2")
    )
    options = DatasetOptions(
        labels=save("item,label\na,x\nb,y\nc,x\n"), audio=tmp_path / "clips", clip_seconds=0.3
    )
    dataset = load_dataset(options, labelled=True)
    assert labels_of(dataset) == {"a@1": "x", "a@2": "x", "b@1": "y", "c@2": "x"}
    np.testing.assert_allclose(
        [(clip.start, clip.end) for clip in dataset.clips],
        [(0, 0.3), (0.3, 0.6), (0, 0.1), (0.3, 0.6)],
    )
    assert list(dataset.groups) == ["a", "a", "b", "c"]
    answers = dataset.read_answers(save("item,label\na,y\n", "gold.csv"), options, print)["label"]
    np.testing.assert_array_equal(answers, [1, 1, np.nan, np.nan])


@pytest.mark.parametrize("seconds", [0, -1, 1e-9, np.nan])
def test_clip_seconds_has_a_limit(seconds, record):
    with pytest.raises(InputError, match="--clip_seconds"):
        load(False, audio=record("a.wav"), clip_seconds=seconds)
