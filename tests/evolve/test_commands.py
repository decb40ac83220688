import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import torchcrowd
from torchcrowd.cli import main
from torchcrowd.evolve.ensemble import NetworkScorer

CONFIGS = Path(__file__).resolve().parents[2] / "configs"
QUICK = ["--population", "12", "--generations", "3", "--folds", "2"]
SMALL = ["--max_neurons", "4", "--max_iterations", "20"]


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    path, y = tmp_path_factory.mktemp("study") / "table.csv", np.arange(120) % 3
    X = np.random.default_rng(0).normal(size=(120, 12)) + 5 * np.eye(3, 12)[y]
    columns = {
        "item": [f"i{k}" for k in range(120)],
        "label": np.array(list("abc"))[y],
        "group": np.arange(120) // 15,
    }
    pd.DataFrame(X).add_prefix("f").assign(**columns).to_csv(path, index=False)
    return path


def held_out_accuracy(run, table):
    return (pd.read_csv(run / "held_out.csv")["label"] == pd.read_csv(table)["label"]).mean()


def test_train_selects_within_the_cap(table, tmp_path):
    out, flags = (
        tmp_path / "run",
        ["--model", "softmax", "--select", "genetic", "--max_features", "3"],
    )
    assert main(["train", "--features", str(table), *flags, *QUICK, "--out", str(out)]) == 0
    assert set((out / "selected.txt").read_text().split()) <= {"f0", "f1", "f2"}
    assert pd.read_csv(out / "front.csv")["method"].tolist()[-2:] == ["pca", "all"]
    assert (
        held_out_accuracy(out, table) > 0.9 and "Features kept" in (out / "report.html").read_text()
    )


def test_a_trained_ensemble_is_saved_and_predicts(table, tmp_path):
    out, flags = (
        tmp_path / "run",
        ["--model", "ensemble", "--fusion", "svm", "--optimizer", "selfcomoga"],
    )
    assert main(["train", "--features", str(table), *flags, *QUICK, *SMALL, "--out", str(out)]) == 0
    assert held_out_accuracy(out, table) > 0.9
    assert (
        torchcrowd.load(out).predict(features=table)["label"] == pd.read_csv(table)["label"]
    ).mean() > 0.9


@pytest.mark.parametrize("config", ["emotion_paper.yaml", "emotion_paper_tuned.yaml"])
def test_the_papers_tables_train_no_network_twice(config, table, tmp_path, monkeypatch):
    runs, curves = [], NetworkScorer.learning_curves

    def recorded(scorer, pack):
        runs.extend((scorer.checkpoint.key, run) for run in pack)
        return curves(scorer, pack)

    monkeypatch.setattr(NetworkScorer, "learning_curves", recorded)
    out, flags = (
        tmp_path / "run",
        ["--features", str(table), "--sets", "[]", "--optimizers", "[coevolution,vega]"],
    )
    assert main(["run", str(CONFIGS / config), *flags, *QUICK, *SMALL, "--out", str(out)]) == 0
    assert pd.read_csv(out / "table2.csv")["method"].tolist()[:4] == [
        "all features",
        "pca",
        "coevolution",
        "spea",
    ]
    assert pd.read_csv(out / "table4.csv")["method"].tolist() == [
        "coevolution, one network",
        "vega, vote",
        "vega, mean",
        "vega, svm",
    ]
    assert (
        min(row["accuracy"] for row in json.loads((out / "metrics.json").read_text())["scores"])
        > 0.8
    )
    assert len(runs) == len(set(runs)) > 0


def test_the_tables_refuse_measurements(table, tmp_path, capsys):
    assert (
        main(
            [
                "emotion_tables",
                "--features",
                str(table),
                "--label_column",
                "f0",
                "--out",
                str(tmp_path / "run"),
            ]
        )
        == 2
    )
    assert "continuous" in capsys.readouterr().err
