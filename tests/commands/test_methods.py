import ast
import html
import inspect
import re

import pytest
import torch

import torchcrowd
from torchcrowd.report import methods
from torchcrowd.report.methods import REFERENCES


def paragraph(run):
    """Its citations and its references match, and the report has the same text."""
    text, *references = (run / "methods.txt").read_text(encoding="utf-8").strip().split("\n\n")
    cited = set(re.findall(r"[A-Z]\w+(?: et al\.| and [A-Z]\w+)?, \d{4}\b(?! )", text))
    assert sorted(REFERENCES[citation] for citation in cited) == sorted(references)
    assert text in html.unescape((run / "report.html").read_text(encoding="utf-8"))
    assert (
        f"torchcrowd {torchcrowd.__version__}" in text
        and torch.__version__.partition("+")[0] in text
    )
    return text


def says(text, *phrases, never=()):
    assert [phrase for phrase in phrases if phrase not in text] == []
    assert [phrase for phrase in never if phrase in text] == []


def test_train_and_predict_say_what_they_did(study, tmp_path):
    flags = {"audio": study / "audio", "sets": ["mfcc"], "model": "lda", "select": "pca", "seed": 7}
    run = torchcrowd.run(
        "train", **flags, labels=study / "ratings.csv", folds=2, out=tmp_path / "raters"
    )
    phrases = [
        "of 60 items by 5 raters",
        "mfcc (78 columns)",
        "at 16000 Hz",
        "95% of the variance",
        "2 folds",
    ]
    says(
        paragraph(run),
        *phrases,
        "consensus [lda]",
        "Breiman",
        "seed 7",
        never=["Boersma", "GPyTorch", "stacked"],
    )

    run = torchcrowd.run(
        "train", **flags, labels=study / "gold.csv", folds=0, out=tmp_path / "plain"
    )
    says(
        paragraph(run),
        "60 items with labels",
        "not scored",
        never=["raters", "Breiman", "Krippendorff"],
    )
    predicted = torchcrowd.run("predict", run=run, audio=study / "audio", out=tmp_path / "new")
    says(paragraph(predicted), "60 items are graded", "run plain", never=[str(tmp_path)])


def test_auto_says_how_it_chose(study, tmp_path):
    flags = {
        "audio": study / "audio",
        "labels": study / "ratings.csv",
        "scale": "ordinal",
        "folds": 0,
    }
    run = torchcrowd.run("train", **flags, out=tmp_path / "run")
    phrases = [
        "candidate feature sets",
        "timing (2 columns)",
        "kernel ridge",
        "their ranks",
        "On all items",
        "winsorised",
    ]
    says(paragraph(run), *phrases, never=["Timing is added"])  # held vowels have no pauses


@pytest.mark.parametrize(
    ("flags", "phrase", "absent"),
    [
        ({"scale": "ordinal"}, "cut points", "Dawid"),
        ({"scale": "nominal"}, "Dawid and Skene", "intraclass"),
        ({"scale": "nominal", "model": "mace", "calibrate": False}, "Hovy", "Confidence"),
        ({"scale": "continuous"}, "Gaussian noise", "Fleiss' kappa"),
    ],
)
def test_aggregate_names_the_model_that_auto_chose(study, tmp_path, flags, phrase, absent):
    run = torchcrowd.run("aggregate", labels=study / "ratings.csv", **flags, out=tmp_path / "run")
    says(paragraph(run), phrase, "Krippendorff", never=[absent])


def test_discovery_in_too_little_sound_has_no_thresholds(study, tmp_path):
    flags = {"audio": study / "audio/voice000.wav", "min_seconds": 20, "max_seconds": 40}
    run = torchcrowd.run("discover", **flags, out=tmp_path / "run")
    says(paragraph(run), "0 pairs", never=["thresholds"])


def test_traits_share_the_sentences_that_hold_for_all():
    metrics = {"traits": {"G": {"model": "a"}, "R": {"model": "b"}, "B": {"model": "a"}}}
    sentences = methods._by_trait(metrics, lambda found: ["Rated.", f"Model {found['model']}."])
    assert list(sentences) == ["Rated.", "For G and B: Model a.", "For R: Model b."]


def test_every_citation_has_a_reference_and_every_reference_is_cited():
    source = ast.unparse(ast.parse(inspect.getsource(methods)))  # joins wrapped strings
    assert all(citation in source for citation in REFERENCES)
    for citation in REFERENCES:
        source = source.replace(citation, "")
    assert not re.findall(r"\w+\.?, (?:19|20)\d\d", source)
