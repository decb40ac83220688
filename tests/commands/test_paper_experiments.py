from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.datasets import make_circles

from torchcrowd.cli import main
from torchcrowd.data.audio import write_wav
from torchcrowd.papers.klr import nested_split

CONFIGS = Path(__file__).parents[2] / "configs"


def run(config, out, **flags):
    words = [str(word) for name, value in flags.items() for word in (f"--{name}", value)]
    return main(["run", str(CONFIGS / config), "--out", str(out), *words])


@pytest.fixture
def rings(tmp_path):
    x, y = make_circles(120, noise=0.08, factor=0.4, random_state=0)
    table = pd.DataFrame({"item": [f"n{k}" for k in range(120)], "a": x[:, 0], "b": x[:, 1]})
    table.mask(np.eye(120, 3, 1, dtype=bool)).to_csv(tmp_path / "features.csv", index=False)
    labels = table[["item"]].assign(
        label=np.array(["outer", "inner"])[y], group=np.arange(120) // 10
    )
    labels.to_csv(tmp_path / "labels.csv", index=False)
    return {"features": tmp_path / "features.csv", "labels": tmp_path / "labels.csv"}


def test_iris_comes_within_reach_of_each_published_accuracy(tmp_path):
    assert run("iris.yaml", tmp_path / "out", folds=5) == 0
    table = pd.read_csv(tmp_path / "out/experiments.csv")
    assert len(table) == 6 and len(pd.read_csv(tmp_path / "out/trials.csv")) == 60
    assert (table.accuracy >= table.published_accuracy - 0.04).all()


def test_iris_takes_other_raters_and_refuses_impossible_ones(tmp_path, capsys):
    flags = {"variances": "[]", "repeats": 1, "thesis_models": "false"}
    assert run("iris.yaml", tmp_path / "out", accuracies="[[0.9,0.9]]", **flags) == 0
    (row,) = pd.read_csv(tmp_path / "out/experiments.csv").itertuples()
    assert row.accuracy > 0.9 and np.isnan(row.published_accuracy)
    assert run("iris.yaml", tmp_path / "bad", accuracies="[[1.5]]", **flags) == 2
    assert "--accuracies" in capsys.readouterr().err


def test_the_learning_curve_shows_what_kernels_add(tmp_path, rings):
    assert run("klr_paper.yaml", tmp_path / "out", **rings, sizes="[3,30,500]", repeats=2) == 0
    curve = pd.read_csv(tmp_path / "out/curve.csv").set_index(["model", "kernel", "size"]).accuracy
    assert len(curve) == 7 * 2
    assert curve["klr", "rbf", 30] > 0.9 > 0.75 > curve["logistic", "linear", 30]
    assert curve["svm", "polynomial", 30] > 0.9 > curve["svm", "polynomial", 3]
    assert (tmp_path / "out/curve.png").read_bytes().startswith(b"\x89PNG")
    assert "sizes 500 are left out" in (tmp_path / "out/report.html").read_text()


def test_the_learning_curve_measures_recordings(tmp_path):
    time, rng = np.arange(4000) / 22050, np.random.default_rng(0)
    for k in range(16):
        tone = np.sin(2 * np.pi * (300 + 900 * (k % 2) + k) * time) / 2 + rng.normal(
            0, 0.01, len(time)
        )
        write_wav(tmp_path / f"{k}.wav", tone, 22050)
    manifest = pd.DataFrame(
        {"item": range(16), "path": [f"{k}.wav" for k in range(16)], "label": ["low", "high"] * 8}
    )
    manifest.to_csv(tmp_path / "manifest.csv", index=False)
    flags = {"sizes": "[5]", "repeats": 1, "kernels": "[rbf]", "penalty": "null"}
    assert run("klr_paper.yaml", tmp_path / "out", audio=tmp_path / "manifest.csv", **flags) == 0
    assert (pd.read_csv(tmp_path / "out/curve.csv").accuracy == 1).all()


@pytest.mark.parametrize(
    ("flag", "value"), [("sizes", "[500]"), ("sigma", 0), ("repeats", 0), ("kernels", "[]")]
)
def test_the_learning_curve_names_a_bad_flag(tmp_path, rings, capsys, flag, value):
    assert run("klr_paper.yaml", tmp_path / "out", **rings, **{flag: value}) == 2
    assert f"--{flag}" in capsys.readouterr().err


def test_training_sets_are_balanced_and_share_no_group_with_the_test():
    labels, groups = np.arange(120) % 3, np.arange(120) // 8
    rank = nested_split(labels, groups, seed=1)
    assert list(np.bincount(labels[rank < 20])) == [20] * 3
    assert not set(groups[np.isinf(rank)]) & set(groups[rank < 100])
