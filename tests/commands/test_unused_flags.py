"""No flag is silently dropped or ignored, and no damaged weight silently used."""

import shutil
from dataclasses import fields

import pytest

import torchcrowd
from torchcrowd import InputError
from torchcrowd.cli import parse_request
from torchcrowd.options import refuse_unused
from torchcrowd.retrieval.corpus import read_corpus
from torchcrowd.runs.config import build_config, read_request
from torchcrowd.runs.schema import COMMANDS


@pytest.mark.parametrize(
    "words",
    [
        "aggregate --labels a.csv --labels b.csv",
        "train --skip-bad --skip_bad=false",
        "predict a --run b",
    ],
)
def test_a_flag_given_twice_is_refused(command, words):
    assert "is given twice" in command(*words.split(), refused=True)


@pytest.mark.parametrize(
    "words",
    [
        "features --audio a --sets mfcc --pitch_range [100,900]",
        "features --audio a --encoder some/model --hop 0.02",
        "features --audio a --formulas f.json --mfcc_count 3",
        "train --audio a --select genetic --pca_variance 0.5",
        "train --audio a --select pca --population 10",
        "train --audio a --select genetic --max_neurons 9",
        "train --audio a --model ensemble --island_floor 0.3",
        "train --features a.csv --skip_bad true",
        "search --audio a --encoder some/model --mel_bands 40",
        "aggregate --labels a.csv --model majority --max_iter 5",
        "aggregate --labels a.csv --cluster tcp://127.0.0.1:1",
    ],
)
def test_a_flag_that_would_do_nothing_is_refused(command, words):
    assert f"{words.split()[-2]} would go unused" in command(*words.split(), refused=True)


def test_python_calls_refuse_an_unused_flag_before_they_read_anything():
    with pytest.raises(InputError, match="--pca_variance would go unused: it needs --select pca"):
        torchcrowd.train(torchcrowd.TrainOptions(features="absent.csv", pca_variance=0.5))
    with pytest.raises(InputError, match="--hop would go unused"):
        read_corpus("absent", encoder="some/model", hop=0.02)


@pytest.mark.parametrize("name", COMMANDS)
def test_the_needs_name_real_flags(name):
    known = {entry.name for entry in fields(COMMANDS[name].config)}
    # These leave unmet the needs that the defaults meet.
    opposite = {"sets": [], "encoder": "a", "normalise": False, "scale": "nominal", "detect": True}
    opposite |= {"fitted": "a", "run": "a", "threshold": 1, "holdout": 0, "folds": 0}
    opposite |= {"model": "majority", "audio": "a"}
    for flags in ({}, {flag: opposite[flag] for flag in known & opposite.keys()}):
        config = build_config(name, flags)
        for group in type(config).__mro__:
            for needing, _ in vars(group).get("unmet_needs", lambda _: ())(config):
                assert set(needing.split()) <= known


def test_every_shipped_config_uses_its_flags(request):
    root = request.config.rootpath
    for path in [*root.glob("configs/*.yaml"), *root.glob("tests/stored/*/configs/*.yaml")]:
        refuse_unused(*read_request(path).configs())


def test_in_a_sweep_one_run_that_uses_a_flag_is_enough(command, study, tmp_path):
    def sweep(models, **options):
        config = tmp_path / "sweep.yaml"
        config.write_text(f"job: aggregate\nmax_iter: 3\nsweep:\n  model: {models}\n")
        return command("run", config, labels=study / "ratings.csv", **options)

    assert "--max_iter would go unused" in sweep("[majority]", refused=True)
    folder = sweep("[majority, one_coin]")
    saved = [read_request(path) for path in sorted(folder.glob("*/config.yaml"))]
    assert [request.flags["max_iter"] for request in saved] == ["100", "3"]


def overwrite_tail(path, content):
    path.write_bytes(path.read_bytes()[: -len(content)] + content)


def test_damaged_weights_are_refused(command, study, tmp_path, request):
    ratings = {"labels": study / "ratings.csv"}
    trained = command("train", **ratings, audio=study / "audio", sets="mfcc", model="lda", folds=0)
    fitted = command("aggregate", **ratings)
    for path in (trained / "model/weights.safetensors", fitted / "raters.safetensors"):
        overwrite_tail(path, bytes([path.read_bytes()[-1] ^ 1]))
    assert "damaged" in command("predict", trained, audio=study / "audio", refused=True)
    assert "damaged" in command("aggregate", **ratings, fitted=fitted, refused=True)

    released = shutil.copytree(
        request.config.rootpath / "tests/stored/v1/models/lda", tmp_path / "released"
    )
    overwrite_tail(released / "weights.safetensors", b"\xff" * 64)
    with pytest.raises(InputError, match="damaged"):
        torchcrowd.load(released)


@pytest.mark.parametrize(
    ("words", "flags"),
    [
        ("aggregate --missing -9,-99", {"missing": "-9,-99"}),
        ("search --threshold -1e-3 --overwrite", {"threshold": "-1e-3", "overwrite": "true"}),
        ("aggregate --classes a b -scale ordinal", {"classes": ["a", "b"], "scale": "ordinal"}),
        ("predict --labels=a.csv here --by null", {"labels": "a.csv", "run": "here", "by": None}),
        ("predict --audio a here", {"audio": "a", "run": "here"}),
    ],
)
def test_each_word_goes_to_its_flag(words, flags):
    assert parse_request(words.split()).flags == flags


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("train --audio my clips", "clips belongs to no flag"),
        ("train --audio --model gp", "--audio needs a value"),
        ("--audio a train", "There is no command --audio"),
    ],
)
def test_a_word_that_has_no_place_is_refused(command, words, cause):
    assert cause in command(*words.split(), refused=True)
