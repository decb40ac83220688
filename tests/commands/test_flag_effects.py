"""The flags that belong to no other file show their effect here, through a command."""

import json

import numpy as np
import pandas as pd
import pytest
from sklearn.datasets import make_circles
from sklearn.decomposition import PCA
from sklearn.preprocessing import scale

from torchcrowd.data.audio import write_wav


def metrics(run):
    return json.loads((run / "metrics.json").read_text())


def saved(frame, path):
    frame.to_csv(path, index=False)
    return path


@pytest.fixture
def table(tmp_path):
    """Three classes, which many columns each tell a little of."""
    rng, y = np.random.default_rng(0), np.arange(60) % 3
    X = rng.normal(size=(60, 24)) + 0.6 * rng.normal(size=(3, 24))[y]
    frame = (
        pd.DataFrame(X)
        .add_prefix("f")
        .assign(item=[f"i{k}" for k in range(60)], label=np.array(list("abc"))[y])
    )
    return saved(frame, tmp_path / "table.csv")


def test_only_crossover_and_mutation_bring_new_subsets(command, table):
    def front(**flags):
        search = {"select": "genetic", "seeding": "random", "population": 18}
        run = command("train", features=table, model="lda", folds=0, **search, **flags)
        return pd.read_csv(run / "front.csv")[["features", "accuracy"]]

    first = front(generations=1)
    pd.testing.assert_frame_equal(front(generations=8, crossover=0, mutation=0), first)
    assert front(generations=8, mutation=0).features.min() < first.features.min()
    assert front(generations=8, crossover=0).features.min() < first.features.min()


def test_max_inputs_bounds_what_the_networks_read(command, table):
    def most_inputs(limit):
        search = {"population": 12, "generations": 2, "max_iterations": 5, "max_neurons": 3}
        run = command(
            "train", features=table, model="ensemble", folds=0, max_inputs=limit, **search
        )
        return pd.read_csv(run / "networks.csv").inputs.max()

    discriminants = 3 + 2  # by the kernel, and linear
    assert most_inputs(1) <= 1 + discriminants < most_inputs(24)


@pytest.mark.parametrize("share", [0.3, 0.9])
def test_pca_variance_sets_the_number_of_components(command, table, share):
    run = command("train", features=table, model="lda", folds=0, select="pca", pca_variance=share)
    z_scores = scale(pd.read_csv(table).filter(like="f"))
    assert metrics(run)["features"] == PCA(share).fit(z_scores).n_components_


@pytest.fixture
def panel(table, tmp_path):
    """Three raters' grades on two related traits."""
    rng, frame = np.random.default_rng(1), pd.read_csv(table)
    sheets = [frame[["item"]].assign(annotator=name) for name in "xyz"]
    rated = [
        sheet.assign(**{trait: frame.f0 + rng.normal(0, 0.5, 60) for trait in "GR"})
        for sheet in sheets
    ]
    return pd.concat(rated).assign(label=lambda rows: np.digitize(rows.G, [-0.5, 0.5]))


def test_only_a_rater_model_with_confusions_foresees_a_swap(command, table, tmp_path):
    truth = pd.read_csv(table)[["item", "label"]]
    swapped = truth.replace({"label": {"a": "b", "b": "a"}})
    sheets = [
        truth.assign(annotator="x"),
        truth.assign(annotator="y"),
        swapped.assign(annotator="z"),
    ]
    labels = saved(pd.concat(sheets), tmp_path / "ratings.csv")

    def log_likelihood(rater_model):
        flags = {"features": table, "labels": labels, "model": "softmax", "penalty": 1, "folds": 5}
        run = command("train", **flags, rater_model=rater_model)
        return metrics(run)["scores"]["model"]["log_likelihood"]["value"]

    # One accuracy makes z a guesser: a third of the ratings then cost log 3 each.
    best = log_likelihood("dawid_skene")
    assert log_likelihood("one_coin") == pytest.approx((2 * best - np.log(3)) / 3, abs=0.1)
    assert best > -np.log(3) + 0.4


def test_multitask_shares_one_gp_between_traits(command, table, panel, tmp_path):
    labels = saved(panel.drop(columns="label"), tmp_path / "ratings.csv")
    flags = {"features": table, "labels": labels, "traits": "[G,R]", "model": "gp", "folds": 0}
    runs = [command("train", **flags, multitask=shared) for shared in ("true", "false")]
    assert ["multitask gp" in (run / "report.html").read_text("utf-8") for run in runs] == [
        True,
        False,
    ]


def test_selectors_are_the_rows_of_the_selection_table(command, table):
    flags = {
        "features": table,
        "folds": 2,
        "population": 6,
        "generations": 1,
        "max_neurons": 2,
        "max_iterations": 2,
    }
    run = command("emotion_tables", **flags, selectors="[vega]", optimizers="[nsga2]")
    methods = set(pd.read_csv(run / "table2.csv").method)
    assert "vega" in methods and not methods & {"spea", "coevolution"}


def test_sigma_and_svm_costs_can_each_flatten_a_curve(command, tmp_path):
    x, y = make_circles(80, noise=0.05, factor=0.4, random_state=0)
    rings = pd.DataFrame(
        {"item": [f"n{k}" for k in range(80)], "a": x[:, 0], "b": x[:, 1], "label": y}
    )
    flags = {
        "features": saved(rings, tmp_path / "rings.csv"),
        "sizes": "[25]",
        "repeats": 1,
        "kernels": "[rbf]",
    }

    def svm_accuracy(**more):
        curve = pd.read_csv(command("learning_curve", **flags, penalty=1, **more) / "curve.csv")
        return curve.accuracy[curve.model == "svm"].item()

    best = svm_accuracy(sigma=2, svm_costs=10_000)
    assert best > 0.95 and best > max(
        svm_accuracy(sigma=500, svm_costs=10_000), svm_accuracy(sigma=2, svm_costs=0.01)
    )


@pytest.fixture
def calls(tmp_path):
    rng, time = np.random.default_rng(0), np.arange(400) / 8000
    for k in range(48):
        sound = np.sin(2 * np.pi * rng.normal(900 + 200 * (k % 2), 150) * time) / 2 + rng.normal(
            0, 0.1, 400
        )
        write_wav(tmp_path / f"{k}.wav", sound, 8000)
    manifest = pd.DataFrame(
        {"path": [f"{k}.wav" for k in range(48)], "label": ["low", "high"] * 24}
    )
    return {
        "audio": saved(manifest, tmp_path / "calls.csv"),
        "count": 3,
        "rounds": 1,
        "generations": 2,
        "population": 16,
    }


@pytest.mark.parametrize(("train_share", "tested"), [(0.1, 10), (0.5, 6)])
def test_train_share_leaves_the_rest_of_twelve_calls_for_testing(
    command, calls, train_share, tested
):
    run = command("evolve", **calls, repeats=2, train_share=train_share)
    confusion = next(iter(metrics(run)["held_out"].values()))["confusion"]
    assert np.sum(confusion["mean_calls"]) == pytest.approx(tested)


@pytest.fixture
def frames(tmp_path):
    """Four seconds of ready-made frames, whose first value shows a pause in the last; and a shifted
    excerpt.
    """
    values = np.random.default_rng(0).normal(size=(400, 8)).astype("f4")
    values[300:, 0] -= 30
    np.save(tmp_path / "corpus.npy", values)
    np.save(tmp_path / "query.npy", values[101:161] + 5)
    return {"audio": tmp_path / "corpus.npy", "frame_rate": 100}


def test_normalise_removes_an_offset_and_merge_frames_blurs_a_copy(command, frames, tmp_path):
    def best(**flags):
        run = command("search", **frames, queries=tmp_path / "query.npy", top_k=1, **flags)
        return pd.read_csv(run / "hits.csv").iloc[0]

    fine = best(normalise="true", project="false", energy_column=0)
    assert fine.start == pytest.approx(1.01, abs=0.006) and abs(best().start - 1.01) > 0.1
    np.save(tmp_path / "query.npy", np.load(frames["audio"])[101:161])
    # Pairs of frames are now out of step.
    assert best().cost < 1e-3 < best(merge_frames="true").cost


def test_energy_column_shows_the_pauses_unless_skip_pauses_is_off(command, frames):
    extras = [{}, {"energy_column": 0}, {"energy_column": 0, "skip_pauses": "false"}]
    compared = [
        metrics(command("discover", **frames, **extra))["speech_seconds"] for extra in extras
    ]
    assert compared == pytest.approx([4, 3, 4], abs=0.25)
