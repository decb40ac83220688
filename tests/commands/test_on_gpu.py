"""Every command on a GPU, real or simulated, against the same command on the CPU."""

import pandas as pd
import pytest
import torch
from simulated_gpu import some_gpu

SHORT_SEARCH = {"generations": 2, "population": 8}
FEW_NETWORKS = {"max_neurons": 4, "max_iterations": 10}
# Not those that the last bit of an input can move: a tied label, the place of an extreme, an LPC
# root's moments.
STEADY_COLUMNS = r"^(?!label$|drivers$|.*Pos$|emobase\.lsp\d_(de_|skew|kurt))"
RATER_MODELS = (
    "majority",
    "one_coin",
    "dawid_skene",
    "shrunk",
    "glad",
    "mace",
    "ordinal",
    "gaussian",
)


@pytest.fixture
def same_on_both(command, tmp_path, monkeypatch):
    def run(*words, table, **flags):
        monkeypatch.setenv("TORCHCROWD_CACHE", str(tmp_path / "cpu cache"))
        here = command(*words, **flags, device="cpu", report_audio=False)
        monkeypatch.setenv("TORCHCROWD_CACHE", str(tmp_path / "gpu cache"))
        with some_gpu() as gpu:
            there = command(*words, **flags, device=gpu, report_audio=False)
        wanted, found = (
            pd.read_csv(run / table).filter(regex=STEADY_COLUMNS) for run in (here, there)
        )
        pd.testing.assert_frame_equal(found, wanted, atol=0.02, rtol=0.02)
        return there

    return run


@pytest.mark.skipif(torch.cuda.is_available(), reason="on a real GPU some mistakes end the process")
def test_the_stand_in_keeps_a_gpus_rules():
    with some_gpu() as gpu:
        there, here = torch.ones(3, device=gpu), torch.ones(3)
        assert (there * 2 + torch.tensor(1.0))[torch.arange(2)].device == gpu and here.to(
            gpu
        ).cpu().is_cpu
        assert torch.nn.Linear(3, 1).to(gpu)(there).is_cuda and here.is_cpu
        for mistake in (
            lambda: there + here,
            there.numpy,
            lambda: here[there > 0],
            lambda: here.add_(there),
        ):
            with pytest.raises((RuntimeError, TypeError)):
                mistake()


@pytest.mark.parametrize("model", RATER_MODELS)
def test_aggregate(same_on_both, study, tmp_path, model):
    pd.read_csv(study / "gold.csv")[:3].to_csv(tmp_path / "anchors.csv", index=False)
    inputs = {
        "labels": study / "ratings.csv",
        "gold": study / "gold.csv",
        "anchors": tmp_path / "anchors.csv",
    }
    run = same_on_both("aggregate", **inputs, scale="ordinal", model=model, table="consensus.csv")
    same_on_both("aggregate", **inputs, fitted=run, table="consensus.csv")


def test_features(same_on_both, study):
    same_on_both(
        "features",
        audio=study / "audio/voice00*",
        sets="mfcc,voice,subband,emobase",
        table="features.csv",
    )


@pytest.mark.parametrize(
    "flags",
    [
        {"scale": "nominal", "class_weight": "balanced", "folds": 0},
        {"scale": "ordinal", "class_weight": "balanced", "folds": 0},
        {
            "scale": "continuous",
            "model": "gp",
            "ard": True,
            "input_noise": True,
            "kernel": "matern",
        },
        {"scale": "ordinal", "model": "gp", "traits": "label,again", "folds": "loo"},
        {"model": "klr", "multiclass": "pairwise", "select": "pca"},
        {"model": "softmax", "select": "genetic", **SHORT_SEARCH},
        {"model": "ensemble", "fusion": "svm", **SHORT_SEARCH, **FEW_NETWORKS},
    ],
    ids=lambda flags: "-".join(map(str, flags.values())),
)
def test_train_and_predict(same_on_both, study, tmp_path, flags):
    ratings = pd.read_csv(study / "ratings.csv")
    # Two traits that mirror each other exactly would leave a flat optimum, in which rounding
    # decides where a fit ends.
    again = (3 - ratings.label).where(ratings.index % 3 > 0, ratings.label.to_numpy()[::-1])
    if "traits" in flags:
        ratings = ratings.assign(again=again)
    ratings.to_csv(tmp_path / "ratings.csv", index=False)
    gold = pd.read_csv(study / "gold.csv")
    gold.assign(again=3 - gold.label)[:3].to_csv(tmp_path / "anchors.csv", index=False)
    inputs = {
        "audio": study / "audio",
        "labels": tmp_path / "ratings.csv",
        "anchors": tmp_path / "anchors.csv",
    }
    flags = {"sets": "mfcc", "mfcc_count": 2, "folds": 2} | flags
    run = same_on_both(
        "train", **inputs, **flags, table="held_out.csv" if flags["folds"] else "consensus.csv"
    )
    same_on_both("predict", run, audio=study / "audio/voice00*", table="predictions.csv")


@pytest.mark.parametrize(
    "flags", [{}, {"steps": "classic", "distance": "euclidean"}, {"method": "window"}], ids=str
)
def test_search(same_on_both, study, flags):
    inputs = {"audio": study / "audio/voice00*", "queries": study / "audio/voice003.wav"}
    same_on_both("search", **inputs, top_k=3, **flags, table="hits.csv")


@pytest.mark.parametrize("method", ["local", "two_threshold", "segmental", "locally_normalised"])
def test_discover(same_on_both, study, tmp_path, method):
    twice = pd.DataFrame({"item": range(8), "path": [f"{k}.wav" for k in range(8)]})
    for number, name in enumerate(twice.path):
        (tmp_path / name).write_bytes((study / f"audio/voice00{number % 4}.wav").read_bytes())
    twice.to_csv(tmp_path / "twice.csv", index=False)
    run = same_on_both(
        "discover", audio=tmp_path / "twice.csv", method=method, keep_steady=True, table="terms.csv"
    )
    assert len(pd.read_csv(run / "pairs.csv"))


def test_evolve(same_on_both, command, study):
    """Rounding steers a genetic search, so only the values of its formulas can be compared."""
    inputs = {
        "audio": study / "audio",
        "labels": study / "ratings.csv",
        "rate": 4000,
        "report_audio": False,
    }
    with some_gpu() as gpu:
        run = command("evolve", **inputs, count=4, rounds=2, **SHORT_SEARCH, device=gpu)
    same_on_both(
        "features",
        audio=study / "audio/voice00*",
        formulas=run / "formulas.json",
        table="features.csv",
    )


@pytest.mark.parametrize(("asked", "fits_at_once"), [("auto", 4), ("cuda", 0)])
def test_an_idle_gpu_does_not_stop_folds_from_sharing_the_cores(
    command, study, monkeypatch, asked, fits_at_once
):
    batches = []

    def in_turn(work, tasks, _):
        batches.append(list(tasks))
        return map(work, batches[-1])

    monkeypatch.setattr("torchcrowd.grading.training.side_by_side", in_turn)
    inputs = {"audio": study / "audio", "labels": study / "ratings.csv", "sets": "mfcc"}
    with some_gpu() as gpu:
        torch.ones(1, device=gpu)
        command("train", **inputs, scale="nominal", model="lda", folds=3, device=asked)
    assert sum(map(len, batches)) == fits_at_once
