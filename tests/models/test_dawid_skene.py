import tracemalloc

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.special import softmax
from sklearn.base import clone
from torch.profiler import profile

from torchcrowd import DawidSkene, InputError, Ratings, simulate_ratings
from torchcrowd.evaluation.metrics import calibration_scores
from torchcrowd.models.consensus import (
    MODELS,
    Consensus,
    Fitting,
    _mix_keeping_label,
    consensus_with_forecast,
)

NOMINAL = ["auto", "one_coin", "dawid_skene", "glad", "mace"]
TRUTH = np.random.default_rng(0).integers(4, size=400)


@pytest.fixture(scope="module")
def grades():
    return simulate_ratings(
        TRUTH, noise=[0.25, 0.3, 0.7, 1.5, 1.5], classes=range(4), missing=0.1, retest=0.1
    )


def accuracy(labels, truth=TRUTH):
    return (labels == truth).mean()


@pytest.mark.parametrize("model", sorted(set(MODELS) - {"majority"}))
def test_every_model_beats_the_vote(model, grades, device):
    vote = grades.votes().argmax(1).numpy()
    assert accuracy(DawidSkene(model, device=device).fit_predict(grades)) > accuracy(vote) + 0.03


@pytest.mark.parametrize("rounds", [1, 7])
@pytest.mark.parametrize("sparse", [False, True])
def test_without_its_prior_it_matches_crowd_kit(rounds, sparse, grades):
    from crowdkit.aggregation import DawidSkene as Peer

    grades = simulate_ratings(TRUTH, accuracy=[0.7] * 300, per_item=3) if sparse else grades
    frame = grades.to_frame().set_axis(["task", "worker", "label"], axis=1)
    wanted = Peer(rounds, tol=-1e9).fit_predict_proba(frame).sort_index().sort_index(axis=1)
    model = DawidSkene("dawid_skene", max_iter=rounds, tol=0, calibrate=False).fit(grades)
    np.testing.assert_allclose(model.belief_.probabilities, wanted, atol=1e-7)


def test_confusion_matrices_are_recovered():
    rng = np.random.default_rng(0)
    confusion = 0.6 * np.eye(3) + 0.4 * rng.dirichlet(np.ones(3), (5, 3))
    model = DawidSkene().fit(
        simulate_ratings(rng.choice(3, 5000, p=[0.5, 0.3, 0.2]), confusion=confusion)
    )
    np.testing.assert_allclose(
        model.model_.latent.raters.confusion()[0, :5].detach(), confusion, atol=0.04
    )
    np.testing.assert_allclose(model.model_.latent.log_shares.exp(), [0.5, 0.3, 0.2], atol=0.02)


def test_shrinking_helps_when_each_rater_rates_little():
    ratings = simulate_ratings(
        TRUTH, accuracy=np.random.default_rng(1).uniform(0.5, 0.9, 300), per_item=5
    )
    assert (
        accuracy(DawidSkene().fit_predict(ratings))
        > accuracy(DawidSkene("dawid_skene").fit_predict(ratings)) + 0.05
    )


@pytest.mark.parametrize(("levels", "noise"), [(2, 0.4), (5, 0.6), (11, 1.5), (41, 5)])
def test_the_ordinal_consensus_stays_on_the_scale_and_beats_the_mean(levels, noise):
    rng = np.random.default_rng(0)
    truth = rng.beta(1.2, 2, 300) * levels - 0.5
    ratings = simulate_ratings(
        truth, noise=noise * np.array([0.5, 0.7, 1, 1.5, 2]), classes=range(levels)
    )
    expected, nearest = DawidSkene().fit(ratings).consensus_.expected, truth.round()
    assert abs((expected - nearest).mean()) < 0.2 * noise
    assert ((expected - nearest) ** 2).mean() < ((ratings.mean().numpy() - nearest) ** 2).mean()


def binary_sheet(truth, raters, correlation):
    """Raters who are right 80% of the time, and err together because some items are harder than
    others.
    """
    rng = np.random.default_rng(1)
    weight = 1 / correlation - 1
    chance = rng.beta(0.8 * weight, 0.2 * weight, (len(truth), 1))
    return np.where(rng.random((len(truth), raters)) < chance, truth[:, None], 1 - truth[:, None])


@pytest.mark.parametrize("correlation", [1e-6, 0.2])
def test_confidence_is_tempered_only_where_raters_err_together(correlation):
    truth = np.arange(3000) % 2
    sheet = binary_sheet(truth, 9, correlation)
    tempered, raw = (
        DawidSkene(calibrate=calibrate).fit(sheet).belief_.probabilities
        for calibrate in (True, False)
    )
    errors = [
        calibration_scores(probabilities, truth)["calibration_error"]
        for probabilities in (tempered, raw)
    ]
    np.testing.assert_array_equal(tempered.argmax(1), raw.argmax(1))
    assert errors[0] < (errors[1] / 2 if correlation > 0.1 else 0.02)


def test_confidence_is_calibrated_where_each_rater_gives_few_ratings():
    gaps = []
    for seed in range(5):
        ratings = simulate_ratings(
            TRUTH, accuracy=np.linspace(0.5, 0.9, 200), per_item=3, seed=seed
        )
        fitted, raw = (
            DawidSkene(calibrate=calibrate).fit(ratings).consensus_ for calibrate in (True, False)
        )
        assert fitted.label.equals(raw.label)
        gaps.append([table.confidence.mean() - accuracy(table.label) for table in (fitted, raw)])
    calibrated, uncalibrated = np.mean(gaps, axis=0)
    assert abs(calibrated) < 0.03
    assert uncalibrated > 0.05


def test_a_forecast_updates_the_consensus_by_bayes_rule():
    ratings = simulate_ratings(TRUTH, accuracy=[0.6] * 6, per_item=2)
    cue = np.random.default_rng(1).normal(np.eye(4)[TRUTH] * 1.5)
    forecast = softmax(1.5 * cue, axis=1)  # the exact posterior, given the cue
    alone = DawidSkene().fit(ratings).belief_
    both = consensus_with_forecast(ratings, forecast)
    assert (
        accuracy(both.labels()) > max(accuracy(alone.labels()), accuracy(forecast.argmax(1))) + 0.05
    )
    assert both.probabilities.max(1).mean() == pytest.approx(accuracy(both.labels()), abs=0.04)
    flat = consensus_with_forecast(ratings, np.tile([0.7, 0.1, 0.1, 0.1], (400, 1)))
    np.testing.assert_allclose(flat.probabilities, alone.probabilities)


@pytest.mark.parametrize("classes", [2, 5])
def test_second_opinions_on_one_class_do_not_make_another_swallow_it(classes):
    truth = np.arange(1000) % classes
    frame = simulate_ratings(truth, accuracy=np.linspace(0.6, 0.9, 40), per_item=3).to_frame()
    first = frame.drop_duplicates("item")
    checked = first.item[first.label < classes / 2]
    sheet = frame[frame.index.isin(first.index) | frame.item.isin(checked)]
    ours, vote = (
        DawidSkene(name).fit(sheet).consensus_.sort_values("item").label
        for name in ("auto", "majority")
    )
    assert accuracy(ours, truth) > accuracy(vote, truth) - 0.01


def test_thousands_of_ratings_an_item_do_not_underflow():
    ratings = simulate_ratings(TRUTH[:20], accuracy=[0.5] * 2000)
    np.testing.assert_allclose(
        DawidSkene(max_iter=3).fit(ratings).belief_.probabilities, np.eye(4)[TRUTH[:20]], atol=1e-3
    )


def test_the_hard_items_of_a_common_class_are_not_taken_for_a_rare_class():
    truth = (np.arange(1000) < 50) * 1
    sheet = binary_sheet(truth, 31, 0.1)
    ours, vote, plain = (
        DawidSkene(name).fit_predict(sheet) for name in ("auto", "majority", "dawid_skene")
    )
    assert accuracy(ours, truth) + 0.02 > accuracy(vote, truth) > accuracy(plain, truth) + 0.08


def test_many_classes_do_not_make_it_worse_than_the_vote():
    truth = np.arange(1000) % 40
    ratings = simulate_ratings(truth, accuracy=np.linspace(0.3, 0.7, 60), per_item=4)
    ours, vote = (
        accuracy(DawidSkene(name).fit_predict(ratings), truth) for name in ("auto", "majority")
    )
    assert ours > vote


@pytest.mark.parametrize("coding", [(False, True), ("a", "b"), (10, -3)])
def test_the_coding_of_labels_does_not_matter(coding):
    frame = simulate_ratings(TRUTH % 2, accuracy=[0.6, 0.7, 0.9]).to_frame()
    wanted = DawidSkene().fit(frame).consensus_
    fitted = DawidSkene().fit(frame.assign(label=np.array(coding)[frame.label])).consensus_
    np.testing.assert_allclose(fitted[f"p_{coding[1]}"], wanted.p_1, atol=1e-9)
    assert [(label, type(label)) for label in fitted.label.tolist()] == [
        (coding[k], type(coding[k])) for k in wanted.label
    ]


@pytest.mark.parametrize("model", NOMINAL)
@pytest.mark.parametrize("items", [10, 400])
def test_anchors_settle_which_of_two_opposed_raters_is_right(model, items):
    truth = np.arange(items) % 2
    consensus = DawidSkene(model).fit(np.c_[truth, 1 - truth], anchors={0: 0, 1: 1}).consensus_
    assert list(consensus.confidence[:2]) == [1, 1]
    np.testing.assert_array_equal(consensus.label, truth)
    # MACE has no rater who is always wrong: to it, these two may as well both be guessing.
    assert consensus.confidence.min() > (0.5 if model == "mace" else 0.7)


@pytest.mark.parametrize("model", ["majority", "ordinal", "gaussian"])
def test_an_anchor_holds_against_every_rater(model):
    consensus = (
        DawidSkene(model, scale="ordinal").fit([[1, 1], [3, 3], [5, 5]], anchors={0: 5}).consensus_
    )
    assert consensus.loc[0, ["label", "confidence", "expected", "sd"]].tolist() == [5, 1, 5, 0]


def test_anchors_remove_a_bias_that_all_raters_share():
    truth = np.random.default_rng(0).normal(size=200)
    ratings = simulate_ratings(truth, noise=[0.3] * 3, bias=[1, 1.2, 0.8])
    consensus = DawidSkene().fit(ratings, anchors=pd.Series(truth[:30])).consensus_
    np.testing.assert_array_equal(consensus.expected[:30], truth[:30])
    assert abs((consensus.expected - truth)[30:].mean()) < 0.15


def test_the_plain_mean_comes_with_its_standard_error():
    consensus = DawidSkene("majority").fit([[0.5, 1.5], [2.5, 5.5], [7.5, np.nan]]).consensus_
    np.testing.assert_allclose(
        consensus[["expected", "sd"]].T, [[1, 4, 7.5], np.sqrt([1.25, 1.25, 2.5])]
    )


@pytest.mark.parametrize("model", MODELS)
def test_a_fitted_model_labels_new_ratings(model, grades):
    fitted = DawidSkene(model, max_iter=5).fit(grades)
    some = grades.to_frame().groupby("item").filter(lambda rows: rows.label.min() > 0).iloc[::-1]
    wanted = fitted.consensus_.iloc[sorted(some.item.unique())].reset_index(drop=True)
    pd.testing.assert_frame_equal(fitted.aggregate(some), wanted)
    np.testing.assert_array_equal(fitted.predict(some), wanted.label)
    restored = Consensus.from_state(fitted.model_.export_state())
    np.testing.assert_allclose(restored.predict(grades).probabilities, fitted.predict_proba(grades))


@pytest.mark.parametrize("model", [*NOMINAL, "shrunk", "gaussian"])
def test_an_empty_column_and_an_unseen_rater_both_get_the_prior(model, grades):
    sheet = (
        grades.to_frame().groupby(["item", "annotator"]).label.first().unstack().assign(idle=np.nan)
    )
    fitted = DawidSkene(model, max_iter=10, scale="ordinal").fit(sheet)
    probabilities = fitted.predict_proba(
        pd.DataFrame({"item": [0, 1], "annotator": ["idle", "new"], "label": 2})
    )
    np.testing.assert_allclose(probabilities[0], probabilities[1])
    assert probabilities[0].argmax() == 2
    assert fitted.audit().annotators.iloc[-1, :3].tolist() == ["idle", 0, "too few ratings to say"]


def test_declared_classes_keep_their_order_even_if_unused():
    ratings = Ratings.coerce(
        [["mild", "mild"], ["severe", "mild"]],
        classes=["mild", "moderate", "severe"],
        scale="ordinal",
    )
    columns = ["item", "label", "confidence", "p_mild", "p_moderate", "p_severe", "expected", "sd"]
    assert list(DawidSkene().fit(ratings).consensus_) == columns


@pytest.mark.parametrize(("items", "raters", "classes"), [(100_000, 5000, 3), (2000, 5000, 500)])
def test_no_items_by_raters_array_is_built_nor_matrices_for_many_classes(items, raters, classes):
    truth = np.arange(items) % classes
    ratings = simulate_ratings(truth, accuracy=[0.9] * raters, per_item=3)
    tracemalloc.start()
    with profile(profile_memory=True) as recorded:
        model = DawidSkene(max_iter=2, device="cpu").fit(ratings)
        model.audit()
    in_numpy = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert in_numpy < 2e8 and max(event.cpu_memory_usage for event in recorded.events()) < 1e8
    assert accuracy(model.consensus_.label, truth) > 0.95


@pytest.mark.parametrize("model", ["majority", "shrunk", "ordinal", "glad", "gaussian"])
def test_fitting_follows_its_inputs_device_and_leaves_them_alone(model, grades, meta_default):
    fitted = DawidSkene(model, max_iter=2, device="cpu").fit(grades).model_
    ratings, anchors = (
        fitted.recode(grades),
        torch.tensor([1.0] + [np.nan] * 399, dtype=torch.float64),
    )
    before = [values.clone() for values in (ratings.value, ratings.count, anchors)]
    with meta_default, torch.no_grad():
        fitted.latent.fit(ratings, anchors, Fitting(max_iter=2))
        assert np.isfinite(fitted.predict(grades, anchors).probabilities).all()
    torch.testing.assert_close([ratings.value, ratings.count, anchors], before, equal_nan=True)


def test_it_clones_and_accepts_a_single_class():
    assert list(clone(DawidSkene("mace", tol=0)).fit_predict([["a", "a"], ["a", None]])) == [
        "a",
        "a",
    ]


@pytest.mark.parametrize(
    ("model", "ratings", "anchors", "message"),
    [
        ("best", [[0, 1]], None, "Choose from"),
        ("ordinal", [["a", "b"]], None, "ordered grades"),
        ("mace", [[0.5, 1.5]], None, "needs classes"),
        ("mace", [0, 1], None, "name none"),
        ("auto", [[0, 1]], {7: 0}, "no rated item"),
        ("auto", [[0, 1]], {0: 2}, "not on the ratings' scale"),
    ],
)
def test_bad_input_is_refused(model, ratings, anchors, message):
    with pytest.raises(InputError, match=message):
        DawidSkene(model).fit(ratings, anchors=anchors)


def test_a_new_label_is_refused(grades):
    with pytest.raises(InputError, match="9 are not among the fitted classes"):
        DawidSkene(max_iter=1).fit(grades).predict([[9, 1]])


def test_public_sets(shared_data):
    scores = []
    for name in ("bird", "rte", "dog", "web", "product", "cf"):
        gold = pd.read_csv(shared_data / "votes" / name / "gold.csv").set_index("item").label
        consensus = (
            DawidSkene().fit(pd.read_csv(shared_data / "votes" / name / "ratings.csv")).consensus_
        )
        scores.append(accuracy(consensus.set_index("item").label.reindex(gold.index), gold))
    assert np.mean(scores) >= 0.882


def one_rating_each(truth, **raters):
    frame = simulate_ratings(truth, **raters).to_frame()
    return frame.sample(frac=1, random_state=0).drop_duplicates("item").sort_values("item")


@pytest.mark.parametrize("model", ["auto", "ordinal", "one_coin", "mace", "glad"])
@pytest.mark.parametrize("shares", [[0.25] * 4, [0.6, 0.3, 0.07, 0.03]], ids=["even", "skewed"])
def test_one_rating_an_item_is_the_label_and_no_certainty(model, shares, device):
    truth = np.random.default_rng(0).choice(4, 600, p=shares)
    frame = one_rating_each(truth, accuracy=[0.7] * 12)
    consensus = DawidSkene(model, device=device).fit(frame).consensus_.loc[frame["item"]]
    assert (consensus.label.to_numpy() == frame.label).mean() > 0.97
    assert consensus.confidence.mean() == pytest.approx(0.7, abs=0.1)


def test_anchors_still_tell_raters_apart_who_share_no_item():
    truth = np.random.default_rng(0).integers(3, size=3000)
    frame = one_rating_each(truth, accuracy=[0.95, 0.95, 0.35])
    consensus = DawidSkene().fit(frame, anchors=dict(enumerate(truth[:300]))).consensus_
    open_items = frame[frame["item"] >= 300]
    confidence = (
        consensus.confidence[open_items["item"]].groupby(open_items.annotator.to_numpy()).mean()
    )
    assert confidence[0] > 0.8 and confidence[2] < 0.55


@pytest.mark.parametrize("classes", [2, 3, 8])
def test_mixing_in_the_first_round_goes_as_far_as_keeps_the_label(classes):
    rng = np.random.default_rng(0)
    belief, other = torch.tensor(rng.dirichlet([0.4] * classes, (2, 2000)))
    mixed = _mix_keeping_label(belief.clone(), other, torch.full((2000,), 0.6).double())
    assert mixed.argmax(1).equal(belief.argmax(1))
    agree = belief.argmax(1) == other.argmax(1)
    torch.testing.assert_close(mixed[agree], belief.lerp(other, 0.6)[agree])


@pytest.mark.parametrize(("per_item", "missing"), [(3, 0.4), (40, 0)])
def test_a_large_sets_quick_rounds_end_where_exact_ones_do(per_item, missing, device, monkeypatch):
    skills = np.linspace(0.5, 0.99, 40)
    ratings = simulate_ratings(TRUTH, accuracy=skills, per_item=per_item, missing=missing)
    model = DawidSkene(max_iter=10, tol=0, calibrate=False, device=device)
    exact = model.fit(ratings, anchors={0: TRUTH[0]}).belief_.probabilities
    monkeypatch.setattr("torchcrowd.raters.dependence.SAMPLE_CELLS", 2 * len(ratings.item))
    quick = model.fit(ratings, anchors={0: TRUTH[0]}).belief_.probabilities
    assert quick.dtype == np.float64 and not np.array_equal(quick, exact)
    np.testing.assert_allclose(quick, exact, atol=1e-4)
