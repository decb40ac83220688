"""`train` as a library call."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest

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
