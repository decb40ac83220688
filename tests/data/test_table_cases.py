"""Small files rebuilt from public reports and exports, each with its right result."""

import json

import pandas as pd
import pytest

from torchcrowd.cli import main
from torchcrowd.data.dataset import load_dataset
from torchcrowd.data.options import DatasetOptions
from torchcrowd.data.tables import read_table
from torchcrowd.errors import InputError

EXPORTS = "ordinary_export_refused_or_misadvised"
MUSHRA = (
    "item_named_by_several_columns/mushra.csv --annotator_column session_uuid --label_column "
    "rating_score"
)


@pytest.fixture
def cases(shared_data):
    if not (folder := shared_data.parent / "cases").is_dir():
        pytest.skip("the shared cases are absent")
    return folder


@pytest.fixture
def aggregate(cases, tmp_path):
    def aggregate(line):
        path, *flags = line.split()
        return main(["aggregate", "--labels", cases / path, *flags, "--out", tmp_path / "run"])

    return aggregate


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("column_silently_given_wrong_role/votes.csv --layout counts", ["calm", "tense", "sad"]),
        (
            "column_silently_given_wrong_role/votes.csv --layout counts --classes [calm,tense,sad]",
            ["calm", "tense", "sad"],
        ),
        (
            "complete_file_called_damaged/batch.csv --item_column Input.clip --label_column "
            "Answer.mood",
            ["calm", "tense"],
        ),
        (
            "one_row_per_rater/qualtrics.csv --item_column ResponseId --label_column Q1",
            ["rough", "smooth", "rough"],
        ),
        (f"{EXPORTS}/votes.csv --layout counts --classes [A,B]", ["A", "B"]),
        (f"{EXPORTS}/r.jsonl", ["u", "v"]),
        (f"{EXPORTS}/studio.csv --scale continuous", pytest.approx([4.5, 1.5], abs=0.3)),
    ],
)
def test_the_consensus(line, expected, aggregate, tmp_path):
    assert aggregate(line) == 0
    assert pd.read_csv(tmp_path / "run/consensus.csv").label.tolist() == expected


@pytest.mark.parametrize(
    ("line", "statistic", "expected"),
    [
        (
            f"{MUSHRA} --scale continuous --item_column [trial_id,rating_stimulus]",
            "krippendorff_alpha",
            {"value": 0.991},
        ),
        ("one_row_per_rater/form.csv --scale ordinal", "krippendorff_alpha", {"value": 0.856}),
        (
            "intervals_too_narrow/panel.csv --scale continuous",
            "icc2",
            {"value": 0.48, "low": 0.06, "high": 0.74},
        ),
    ],
)
def test_the_agreement(line, statistic, expected, aggregate, tmp_path):
    assert aggregate(line) == 0
    agreement = json.loads((tmp_path / "run/metrics.json").read_text())["agreement"][statistic]
    for key, value in expected.items():
        assert agreement[key] == pytest.approx(value, abs=0.005 if key == "value" else 0.06), (
            agreement
        )


@pytest.mark.parametrize(
    ("line", "advice"),
    [
        (f"{MUSHRA} --item_column rating_stimulus", '--item_column "[trial_id,rating_stimulus]"'),
        ("one_row_per_rater/form.csv --raters [take1.wav,take2.wav]", "Drop --raters"),
    ],
)
def test_the_advice(line, advice, aggregate, capsys):
    assert aggregate(line) == 2
    assert advice in capsys.readouterr().err


@pytest.mark.parametrize(
    ("features", "labels", "expected"),
    [
        (f"{EXPORTS}/smile.csv", "labels.csv", ["loudness"]),
        (f"{EXPORTS}/smilextract.csv", "labels.csv", ["loudness"]),
    ],
)
def test_the_features(features, labels, expected, cases):
    options = DatasetOptions(features=cases / features, labels=(cases / features).with_name(labels))
    assert list(load_dataset(options, labelled=True).features) == expected


def test_a_feature_that_repeats_the_raters_mean(cases):
    folder = cases / "column_silently_given_wrong_role"
    options = DatasetOptions(features=folder / "features.csv", labels=folder / "ratings.csv")
    with pytest.raises(InputError, match="score repeats the raters' mean"):
        load_dataset(options, labelled=True)


def test_a_real_export_of_spans(shared_data):
    path = shared_data / "files/exports/labelstudio_audio_spans.json"
    results = [
        r for task in json.loads(path.read_text()) for a in task["annotations"] for r in a["result"]
    ]
    assert read_table(path).start.astype(float).tolist() == [
        result["value"]["start"] for result in results
    ]
