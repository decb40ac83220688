"""`train` as a library call."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
import torch
from threadpoolctl import threadpool_info, threadpool_limits

import torchcrowd
from torchcrowd.grading.auto import Learner


@pytest.fixture
def flags(tmp_path):
    rng = np.random.default_rng(0)
    label = np.arange(60) % 3
    table = pd.DataFrame(rng.normal(size=(60, 3)) + 2 * np.eye(3)[label], columns=list("fgh"))
    table.assign(label=np.array(list("abc"))[label]).to_csv(tmp_path / "x.csv", index_label="item")
    return {"features": tmp_path / "x.csv", "model": "lda", "folds": 3}


def test_the_call_gives_the_commands_results_and_writes_nothing(flags, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    training = torchcrowd.train(torchcrowd.TrainOptions(**flags))
    assert [path.name for path in tmp_path.iterdir()] == ["x.csv"]

    run = torchcrowd.run("train", **flags, out=tmp_path / "run")
    evaluation = training.evaluations["label"]
    held_out = pd.read_csv(run / "held_out.csv")
    np.testing.assert_allclose(evaluation.to_frame().p_a, held_out.p_a, atol=1e-6)
    accuracy = (held_out.label == held_out.reference).mean()
    assert evaluation.scores["model"]["accuracy"]["value"] == pytest.approx(accuracy)
    importance = pd.read_csv(run / "importance.csv").importance
    np.testing.assert_allclose(training.explanations["label"].table.importance, importance)
    pd.testing.assert_frame_equal(
        training.grader.predict(features=flags["features"]),
        torchcrowd.load(run).predict(features=flags["features"]),
    )


def test_folds_from_checkpoints_are_not_fitted_again(flags, tmp_path, monkeypatch):
    options = torchcrowd.TrainOptions(**flags)
    with ThreadPoolExecutor(2) as executor:
        first = torchcrowd.train(options, checkpoints=tmp_path, executor=executor)
    fit, sizes = Learner.fit, []

    def counted(learner, examples, *rest):
        sizes.append(len(examples))
        return fit(learner, examples, *rest)

    monkeypatch.setattr(Learner, "fit", counted)
    again = torchcrowd.train(options, checkpoints=tmp_path)
    assert sizes == [60]
    assert again.evaluations["label"].scores["model"] == first.evaluations["label"].scores["model"]
    assert again.explanations["label"].table.equals(first.explanations["label"].table)


def test_folds_get_one_blas_thread_and_the_caller_gets_its_own_back(flags, monkeypatch):
    def threads():
        return {p["num_threads"] for p in threadpool_info() if p["prefix"] == "libscipy_openblas"}

    if not threads():
        pytest.skip("NumPy uses another BLAS")
    fit, seen = Learner.fit, []
    monkeypatch.setattr(Learner, "fit", lambda *given: seen.append(threads()) or fit(*given))
    with threadpool_limits(2, "blas"):
        torchcrowd.train(torchcrowd.TrainOptions(**flags))
        assert [*seen, threads()] == [{2}, {1}, {1}, {1}, {2}]


def test_a_group_that_formulas_saw_stays_unscored_when_joined_to_its_copy(flags, monkeypatch):
    table = pd.read_csv(flags["features"]).assign(group=[f"g{row // 10}" for row in range(60)])
    table.loc[12, list("fgh")] = table.loc[0, list("fgh")]  # joins g1 to g0, under that name
    table.to_csv(flags["features"], index=False)
    monkeypatch.setattr(
        "torchcrowd.grading.training.evolved_on", lambda dataset, *_: dataset.groups == "g1"
    )
    training = torchcrowd.train(torchcrowd.TrainOptions(**flags))
    assert set(training.evaluations["label"].groups) == {"g2", "g3", "g4", "g5"}


def test_two_threads_give_the_results_of_one(flags):
    options, threads = torchcrowd.TrainOptions(**flags), torch.get_num_threads()
    results = []
    try:
        for count in (1, 2):
            torch.set_num_threads(count)
            training = torchcrowd.train(options, device="cpu")
            assert torch.get_num_threads() == count
            frame = training.evaluations["label"].to_frame()
            results.append(frame.assign(drivers=training.explanations["label"].drivers))
    finally:
        torch.set_num_threads(threads)
    pd.testing.assert_frame_equal(*results, atol=1e-4)
