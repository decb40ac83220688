"""Prediction intervals, and ranking the values of --by."""

import json

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import torchcrowd
from torchcrowd.data.ratings import Ratings
from torchcrowd.evaluation.metrics import mean_scores
from torchcrowd.evaluation.prediction import Prediction, fit_intervals
from torchcrowd.grading.grader import Grader


def metrics(run):
    return json.loads((run / "metrics.json").read_text())


def saved(folder, name, frame):
    frame.to_csv(folder / f"{name}.csv", index=False)
    return folder / f"{name}.csv"


def voices(count, seed):
    """Severe voices are the harder to grade. Six systems differ in their mean."""
    rng, row = np.random.default_rng(seed), np.arange(count)
    f = rng.uniform(0, 2, count) + row % 6 / 5
    columns = {"item": [f"i{seed}_{k}" for k in row], "f": f, "g": rng.normal(size=count)}
    return pd.DataFrame(columns).assign(label=f + rng.normal(0, 0.1 + 0.15 * f))


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clinic")
    flags = {"scale": "continuous", "model": "gp", "folds": 3, "keep_features": ["f"]}
    features = saved(folder, "train", voices(240, 0))
    return torchcrowd.run("train", features=features, **flags, out=folder / "run")


def test_intervals_cover_nine_in_ten_at_each_end_of_the_scale():
    rng, covered = np.random.default_rng(0), []
    for _ in range(100):
        expected = rng.uniform(0, 3, 300)
        truth = expected + rng.standard_t(5, 300) * (0.1 + 0.2 * expected)
        intervals = fit_intervals(expected[:80], Ratings.coerce(truth[:80], scale="continuous"))
        new = Prediction(expected=expected[80:]).bounded(intervals)
        is_covered = (new.low <= truth[80:]) & (truth[80:] <= new.high)
        covered.append([is_covered[new.expected < 1].mean(), is_covered[new.expected > 2].mean()])
    np.testing.assert_allclose(np.mean(covered, 0), 0.9, atol=0.04)


def test_eight_items_give_no_interval():
    ratings = Ratings.coerce(np.arange(8) + 0.5, scale="continuous")
    assert np.isnan(
        Prediction(expected=np.ones(2)).bounded(fit_intervals(np.ones(8), ratings)).low
    ).all()


def test_the_coverage_is_reported_and_holds_for_new_items(trained, command, tmp_path):
    held = pd.read_csv(trained / "held_out.csv")
    reported = metrics(trained)["scores"]["model"]["coverage"]
    covered = held.reference.between(held.low - 1e-6, held.high + 1e-6).mean()
    assert reported["value"] == pytest.approx(covered) and reported["low"] < 0.9 < reported["high"]
    assert stats.spearmanr(held.high - held.low, (held.expected - held.reference).abs())[0] > 0.2

    test = saved(tmp_path, "test", voices(600, 1))
    run = command("predict", trained, features=test, labels=test)
    assert metrics(run)["scores"]["model"]["coverage"]["value"] == pytest.approx(0.9, abs=0.05)
    assert pd.read_csv(run / "predictions.csv").eval("low <= expected <= high").all()


def test_a_model_without_a_score_has_intervals_too(command, tmp_path):
    flags = {"scale": "continuous", "model": "gp", "folds": 0, "keep_features": "f"}
    run = command("train", features=saved(tmp_path, "x", voices(100, 0)), **flags)
    new = voices(400, 1)
    found = torchcrowd.load(run).predict(features=new.set_index("item")[["f", "g"]])
    assert new.label.between(found.low, found.high).mean() == pytest.approx(0.9, abs=0.07)


def test_systems_are_ranked_without_labels_and_compared_with_them(trained, command, tmp_path):
    new = voices(120, 1).assign(system=list("abcdef") * 20)
    features = saved(tmp_path, "new", new.drop(columns="label"))
    run = command("predict", trained, features=features, by="system")
    expected = pd.read_csv(run / "predictions.csv").expected.groupby(new.system)
    by = pd.read_csv(run / "by_system.csv", index_col="system")
    np.testing.assert_allclose(by["mean"], expected.mean(), atol=1e-4)
    margin = stats.t.ppf(0.975, 19) * expected.sem()
    np.testing.assert_allclose(by.mean_high - by["mean"], margin, atol=1e-4)
    assert list(by["rank"]) == list(stats.rankdata(-expected.mean()))

    new.loc[new.system == "a", "label"] += 0.7
    labels = saved(tmp_path, "labels", new[["item", "label"]])
    run = command("predict", trained, features=features, labels=labels, by="system")
    wanted = stats.spearmanr(expected.mean(), new.label.groupby(new.system).mean())[0]
    assert metrics(run)["rank_correlation"] == pytest.approx(wanted) and wanted < 0.9


def test_a_patterns_named_group_heads_the_subsets(trained, command, tmp_path):
    new = voices(12, 1).drop(columns="label")
    run = command("predict", trained, features=saved(tmp_path, "new", new), by="(?P<system>.)$")
    by = pd.read_csv(run / "by_system.csv", index_col="system")
    assert by["items"].to_dict() == new["item"].str[-1].astype(int).value_counts().to_dict()


def test_preferences_are_no_test_labels_and_the_error_says_what_is(trained, command, tmp_path):
    new = voices(20, 1)
    features = saved(tmp_path, "new", new.drop(columns="label"))
    best_first = new.sort_values("label", ascending=False)["item"].to_numpy()
    pairs = saved(
        tmp_path, "pairs", pd.DataFrame({"winner": best_first[:-1], "loser": best_first[1:]})
    )
    error = command("predict", trained, features=features, labels=pairs, refused=True)
    assert "seems to hold preferences" in error and "consensus.csv" in error
    scores = command("aggregate", labels=pairs) / "consensus.csv"
    run = command("predict", trained, features=features, labels=scores)
    assert metrics(run)["scores"]["model"]["correlation"]["value"] > 0.3


def test_each_trait_is_averaged_by_site(command, tmp_path):
    old = voices(40, 0)
    labels = old[["item"]].assign(ill=old.label > 1.5, mild=np.where(old.label > 1, "b", "a"))
    features = saved(tmp_path, "x", old.drop(columns="label"))
    labels = saved(tmp_path, "y", labels)
    model = command(
        "train", features=features, labels=labels, traits="ill,mild", model="lda", folds=0
    )
    features = saved(tmp_path, "new", old.drop(columns="label").assign(site=["x", "y"] * 20))
    run = command("predict", model, features=features, by="site")
    predicted = pd.read_csv(run / "predictions.csv").query("trait == 'mild'")
    by = pd.read_csv(run / "by_site.csv").query("trait == 'mild'")
    np.testing.assert_allclose(by.p_a, predicted.p_a.groupby(np.arange(40) % 2).mean(), atol=1e-4)


def test_classes_by_site_are_mean_probabilities_and_gold_may_have_notes(command, tmp_path):
    old, new = (voices(60, seed) for seed in (0, 1))
    old["label"] = np.where(old.label > 1.5, "ill", "well")
    model = command("train", features=saved(tmp_path, "old", old), model="lda", folds=0)
    features = saved(tmp_path, "new", new.drop(columns="label").assign(site=["x", "y"] * 30))
    run = command("predict", model, features=features, by="site")
    predictions = pd.read_csv(run / "predictions.csv")
    wanted = predictions.p_ill.groupby(np.arange(60) % 2).mean()
    np.testing.assert_allclose(pd.read_csv(run / "by_site.csv").p_ill, wanted, atol=1e-4)

    gold = new[["item"]].assign(truth=np.where(new.label > 1.5, "ill", "well"), notes="fine", age=7)
    run = command("predict", model, features=features, gold=saved(tmp_path, "gold", gold))
    accuracy = metrics(run)["scores"]["model"]["accuracy"]["value"]
    assert accuracy == pytest.approx((predictions.label == gold.truth).mean())


def test_an_interval_of_a_mean_probability_lies_within_0_and_1():
    rng = np.random.default_rng(0)
    for _ in range(50):
        p = rng.beta(0.2, 2, 6)
        scores = mean_scores(pd.DataFrame({"p_ill": p, "p_well": 1 - p}), None)
        ill, well = scores["p_ill"], scores["p_well"]
        assert 0 <= ill["low"] < p.mean() < ill["high"] <= 1
        assert (well["low"], well["high"]) == pytest.approx((1 - ill["high"], 1 - ill["low"]))


def test_one_site_is_not_ranked_and_groups_need_no_second_forecast(
    trained, command, tmp_path, monkeypatch
):
    calls, forecast = [], Grader.forecast
    monkeypatch.setattr(Grader, "forecast", lambda *given: calls.append(1) or forecast(*given))
    new = voices(12, 1).drop(columns="label").assign(site="SJ", group=list("abc") * 4)
    run = command("predict", trained, features=saved(tmp_path, "new", new), by="site")
    assert len(pd.read_csv(run / "groups.csv")) == 3 and len(calls) == 1
    assert "by_site.csv describes 1 value of site." in (run / "report.html").read_text("utf-8")
