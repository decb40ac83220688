"""What each release stored, which every later version must open.

Never regenerate these: add a folder.
"""

import shutil
from pathlib import Path

import pandas as pd
import pytest

import torchcrowd
from torchcrowd.runs.config import build_config, read_request

HERE = Path(__file__).parent
# Commands that go on from a stored run folder, and the table of each that is kept in expected/.
LATER_RUNS = {
    "predict": (
        "predict finished/train --audio calls.csv --labels call_gold.csv --group none",
        "held_out.csv",
    ),
    "detect": ("predict finished/train --audio calls --detect true", "events.csv"),
    "fitted": ("aggregate --labels ratings.csv --fitted run", "consensus.csv"),
    "listen_train": ("listen finished/train --annotator x --count 3", "queue.csv"),
    "listen_search": ("listen finished/search --count 4", "queue.csv"),
    "listen_segment": ("listen finished/segment", "queue.csv"),
    "saved_ratings": (
        "aggregate --labels call_labels.csv saved/ratings.csv --model majority",
        "consensus.csv",
    ),
    "saved_verdicts": (
        "search --audio calls --queries finished/search saved/verdicts.csv",
        "verdicts.csv",
    ),
    "saved_names": (
        "segment --audio calls --clusters 3 --names finished/segment saved/names.csv",
        "segments.csv",
    ),
    "search": ("search --audio calls --queries finished/search", "hits.csv"),
    "segment": (
        "segment --audio calls --clusters 3 --time_scale 0.04 --names finished/segment",
        "segments.csv",
    ),
    "discover": ("discover --audio frames --frame_rate 100 --names finished/discover", "terms.csv"),
}
LATER_RUNS |= {
    f"fitted_{model}": (f"aggregate --labels grades.csv --fitted raters/{model}", "consensus.csv")
    for model in ("ordinal", "gaussian", "majority", "dawid_skene", "one_coin", "mace", "glad")
}


def stored(pattern):
    return pytest.mark.parametrize(
        "path", sorted(HERE.glob(pattern)), ids=lambda path: str(path.relative_to(HERE))
    )


@pytest.fixture
def stored_study(path, tmp_path, monkeypatch):
    """Work in a copy of a release's folder.

    Runs hold absolute paths, which the stored ones begin with /STUDY.
    """
    release = path.relative_to(HERE).parts[0]
    folder = shutil.copytree(HERE / release, tmp_path / "study")
    for file in [*folder.rglob("*.csv"), *folder.rglob("*.yaml")]:
        file.write_bytes(file.read_bytes().replace(b"/STUDY", folder.as_posix().encode()))
    monkeypatch.chdir(folder)
    return folder


@pytest.mark.filterwarnings("ignore:.*unlike the training data")
@stored("v*/models/*")
def test_a_model_predicts_what_it_did(path, device, tmp_path):
    release = path.parents[1]
    inputs = (
        {"audio": release / "audio"}
        if path.name == "voices"
        else {"features": release / "features.csv"}
    )
    predictions = torchcrowd.load(path, device).predict(**inputs)
    assert predictions.pop("drivers").str.contains(r"^\S+ \([-+]").all()
    predictions.to_csv(tmp_path / "found.csv", index=False)
    pd.testing.assert_frame_equal(
        pd.read_csv(tmp_path / "found.csv"), pd.read_csv(path / "expected.csv"), atol=2e-3
    )


@stored("v*/configs/*.yaml")
def test_a_resolved_config_is_still_valid(path):
    request = read_request(path)
    assert request.command == path.stem and build_config(request.command, request.flags).seed == 0


@stored("v*/run")
def test_a_run_folder_is_rerun_and_replaced_without_losing_the_users_files(
    path, stored_study, command
):
    run = stored_study / "run"
    (run / "notes.txt").write_text("mine")
    command("run", run / "config.yaml", out=run, overwrite=True)
    assert {file.name for file in run.iterdir()} >= {
        "notes.txt",
        *(file.name for file in path.iterdir()),
    }
    assert (
        pd.read_csv(run / "consensus.csv").label == pd.read_csv(path / "consensus.csv").label
    ).mean() > 0.9


@stored("v*/expected/*.csv")
def test_a_later_command_reads_a_run_folder_as_it_did(path, stored_study, command):
    words, table = LATER_RUNS[path.stem]
    wanted = pd.read_csv(path)
    found = pd.read_csv(command(*words.split()) / table)
    if path.stem == "listen_search":  # 0.2.0 did not order the hits of one rank by score
        found = wanted[["item"]].merge(found)
    slack = 8e-3 if path.stem == "segment" else 2e-3  # it has since found edges in another way
    pd.testing.assert_frame_equal(found[wanted.columns], wanted, check_dtype=False, atol=slack)


@pytest.mark.parametrize("path", [HERE / "v2"])
@pytest.mark.parametrize("moved", [False, True])
def test_the_files_that_its_pages_saved_count_as_they_did(moved, stored_study, command):
    """The verdicts and names are those that 0.2.0 itself took from these files."""
    study = stored_study.rename(stored_study.with_name("moved")) if moved else stored_study
    flags = {"audio": study / "calls", "report_audio": False}
    runs, saved = study / "finished", study / "saved"
    search = command("search", "--queries", runs / "search", saved / "verdicts.csv", **flags)
    verdicts = pd.read_csv(search / "verdicts.csv").sort_values(["path", "start"])
    assert " ".join(verdicts.label + ":" + verdicts.verdict) == (
        "rise:yes rise:no fall:yes rise:yes fall:? rise:no"
    )
    assert "3 confirmed and 2 rejected" in (search / "metrics.json").read_text()
    flags |= {"clusters": 3, "time_scale": 0.04}
    segment = command("segment", "--names", runs / "segment", saved / "names.csv", **flags)
    labels = pd.read_csv(segment / "segments.csv").label
    assert labels.value_counts().to_dict() == {"ŋá": 6, "trill": 5, "type03": 5}


@pytest.mark.parametrize(
    ("name", "old", "new", "cause"),
    [
        ("model.json", b'"format": 1', b'"format": 99', "later torchcrowd"),
        ("model.json", b'"model": "lda"', b'"model": "os.system"', "damaged"),
        ("model.json", b"}", b"", "damaged"),
        ("weights.safetensors", b"F64", b"F32", "damaged"),
    ],
)
def test_a_model_that_cannot_be_read_is_refused(tmp_path, name, old, new, cause):
    model = shutil.copytree(HERE / "v1/models/lda", tmp_path / "model")
    (model / name).write_bytes((model / name).read_bytes().replace(old, new))
    with pytest.raises(torchcrowd.InputError, match=cause):
        torchcrowd.load(model)


def test_a_config_that_restored_old_results_reruns_with_a_warning(study, tmp_path):
    config = tmp_path / "config.yaml"
    config.write_text(
        f"job: features\naudio: {study / 'audio/voice000.wav'}\nsets: [mfcc]\nout: run\n"
        "pad_whisper: true\nrecover_faces: true\n"
    )
    with pytest.warns(UserWarning) as warned:
        run = torchcrowd.run(config)
    assert [str(warning.message).split()[0] for warning in warned] == ["pad_whisper"]
    assert read_request(run / "config.yaml").warnings == []


@pytest.mark.parametrize(
    ("lines", "encoders"),
    [
        ("sets: [encoder]", ["facebook/wav2vec2-base-960h"]),
        ("sweep: {sets: [[mfcc], [encoder]]}", [None, "facebook/wav2vec2-base-960h"]),
        ("format: 3\nsweep: {sets: [[mfcc], [encoder]]}", [None, None]),
    ],
)
def test_a_saved_config_keeps_the_encoder_that_was_the_default(lines, encoders, tmp_path):
    (tmp_path / "config.yaml").write_text(f"job: features\nencoder: null\n{lines}")
    assert [
        config.encoder for config in read_request(tmp_path / "config.yaml").configs()
    ] == encoders
