import numpy as np
import pandas as pd
import pytest
from statsmodels.stats.proportion import proportion_confint

from torchcrowd import DawidSkene, InputError, Ratings, audit_raters, simulate_ratings
from torchcrowd.report.page import Card, render_page
from torchcrowd.report.raters import MAX_CARDS, rater_sections


def audited(ratings, **options):
    return DawidSkene().fit(ratings).audit(**options)


def coverage(tables, name):
    table = pd.concat(tables)
    return table.truth.between(table[f"{name}_low"], table[f"{name}_high"]).mean()


def test_with_known_truth_the_intervals_are_wilsons():
    truth = np.arange(80) % 2
    ratings = simulate_ratings(truth, confusion=[[[0.9, 0.1], [0.4, 0.6]]] * 2)
    rater = audit_raters(ratings, probabilities=np.eye(2)[truth]).annotators.iloc[0]
    right = ratings.to_frame().query("annotator == 0").label.to_numpy() == truth
    for name, trials in {
        "accuracy": right,
        "sensitivity": right[truth == 1],
        "specificity": right[truth == 0],
    }.items():
        wanted = (trials.mean(), *proportion_confint(trials.sum(), len(trials), method="wilson"))
        assert tuple(rater[[name, f"{name}_low", f"{name}_high"]]) == pytest.approx(wanted)


@pytest.mark.parametrize("classes", [2, 4])
def test_accuracy_intervals_cover_the_truth(classes):
    rng = np.random.default_rng(classes)
    accuracy = rng.uniform(0.6, 0.9, 400)
    ratings = simulate_ratings(
        rng.integers(classes, size=6000), accuracy=accuracy, per_item=5, retest=0.1
    )
    assert 0.9 <= coverage([audited(ratings).annotators.assign(truth=accuracy)], "accuracy") <= 0.98


def test_noise_and_bias_intervals_cover_the_truth():
    rng = np.random.default_rng(0)
    noise, bias = rng.uniform(0.4, 1.2, 400), rng.normal(0, 0.4, 400)
    table = audited(
        simulate_ratings(rng.normal(size=5000), noise=noise, bias=bias, per_item=5)
    ).annotators
    assert 0.9 <= coverage([table.assign(truth=noise)], "noise") <= 0.98
    assert 0.9 <= coverage([table.assign(truth=bias - bias.mean())], "bias") <= 0.98


def test_planted_raters_are_named():
    good = np.eye(3) * 0.75 + 0.25 / 3
    spammer, stuck, leaning = (
        np.full((3, 3), 1 / 3),
        np.eye(3)[[0, 0, 0]],
        [[1, 0, 0], [0.6, 0.4, 0], [0.1, 0, 0.9]],
    )
    confusion = [spammer, stuck, good[[1, 0, 2]], good[[1, 2, 0]], leaning, *[good] * 6]
    truth = np.array(["a", "b", "c"])[np.arange(300) % 3]
    newcomer = pd.DataFrame({"item": [0, 1], "annotator": 99, "label": "a"})
    table = audited(
        pd.concat([simulate_ratings(truth, confusion=confusion).to_frame(), newcomer])
    ).annotators
    wanted = (
        ["uninformative"] * 2
        + ["systematically swapped"] * 2
        + ["informative"] * 7
        + ["too few ratings to say"]
    )
    assert list(table.verdict) == wanted
    assert table.detail[1] == "always gives the same answer"
    assert table.detail[2] in ("says a for b", "says b for a")
    assert table.favours[4] == "a"
    assert table[["accuracy", "accuracy_low", "accuracy_high", "bias"]].notna().all(axis=None)


def test_a_rater_who_misnames_pairs_of_classes_is_not_called_uninformative():
    truth = np.random.default_rng(0).choice(4, 200, p=[0.42, 0.08, 0.08, 0.42])
    table = audited(
        simulate_ratings(truth, confusion=[np.eye(4)[[1, 1, 2, 2]], *[np.eye(4) * 0.8 + 0.05] * 4])
    )
    assert table.annotators.verdict[0] == "systematically swapped"
    assert table.annotators.detail[0] in ("says 1 for 0", "says 2 for 3")


def test_ordinal_raters_show_their_cut_points():
    bias = np.array([0.3, 0, -0.3])
    ratings = simulate_ratings(
        np.arange(1500) % 3, noise=[0.4, 0.4, 0.4, 30], bias=[*bias, 0], classes=range(3)
    )
    cuts = audited(ratings).annotators[["cut_1", "cut_2"]]
    np.testing.assert_allclose(cuts[:3], [0.5, 1.5] - bias[:, None], atol=0.1)
    assert cuts.loc[3].isna().all()


@pytest.mark.parametrize("classes", [None, range(5)])
def test_harsh_lenient_reversed_and_random_graders_are_named(classes):
    rng = np.random.default_rng(0)
    ratings = simulate_ratings(
        rng.integers(5, size=150), noise=[0.5] * 8, bias=[0.8, -0.8] + [0] * 6, classes=classes
    )
    sheet = ratings.to_frame().pivot_table("label", "item", "annotator")
    sheet[2], sheet[3], sheet[4] = 4 - sheet[2], rng.permutation(sheet[3]), 2.0
    model = DawidSkene(scale=ratings.scale).fit(sheet)
    wanted = ["harsh", "lenient", "systematically swapped", "uninformative", "uninformative"] + [
        "informative"
    ] * 3
    assert list(model.audit(higher_is_better=False).annotators.verdict) == wanted
    assert list(model.audit().annotators.verdict) == ["high", "low", *wanted[2:]]
    assert list(model.audit(higher_is_better=True).annotators.verdict[:2]) == ["lenient", "harsh"]


def test_retests_are_compared_with_the_rating_before():
    frame = pd.DataFrame(
        {
            "item": [1, 2, 1, 2, 1, 1, 2],
            "annotator": list("aaaaabb"),
            "label": [0, 3, 0, 1, 1, 0, 3],
        }
    )
    table = audited(Ratings.from_frame(frame, scale="ordinal")).annotators
    assert list(table.retests) == [3, 0]
    assert table.retest_agreement[0] == pytest.approx(1 / 3)
    assert table.retest_sd[0] == pytest.approx(np.sqrt((0 + 4 + 1) / 6))
    assert np.isnan(table.retest_sd[1])


def test_an_only_rater_gets_no_verdict():
    frame = pd.DataFrame({"item": range(50), "annotator": "ann", "label": [0, 1] * 25})
    assert list(audited(frame).annotators.verdict) == ["too few ratings to say"]


def test_review_starts_with_the_wrong_labels():
    truth = np.random.default_rng(0).integers(3, size=1000)
    review = audited(simulate_ratings(truth, accuracy=[0.6, 0.7, 0.8, 0.9], missing=0.2)).review
    wrong = review.label != truth[review.item]
    assert sorted(review.item) == list(range(1000))
    assert wrong[:100].mean() > 0.3 and wrong[500:].mean() < 0.04


def test_review_of_numbers_puts_scattered_and_singly_rated_items_first():
    sheet = np.arange(20.0)[:, None] + np.random.default_rng(0).normal(0, 0.1, (20, 4))
    sheet[3] += [1, -1, 1, -1]
    sheet[7, 1:] = np.nan
    assert set(audited(sheet).review.item[:2]) == {3, 7}


def test_a_consensus_of_the_wrong_shape_is_refused():
    with pytest.raises(InputError, match="2 items x 2 classes"):
        audit_raters(Ratings.coerce([[0, 1], [1, 1]]), probabilities=np.ones((3, 2)))
    with pytest.raises(InputError, match="expected and sd"):
        audit_raters(Ratings.coerce([[0.5, 1.5], [1.2, 1.1]]))


def test_a_big_crowd_gets_a_few_cards_with_the_flagged_first():
    ratings = simulate_ratings(np.arange(300) % 2, accuracy=[0.85] * 39 + [0.1], missing=0.5)
    sections = rater_sections(audited(ratings), ratings)
    cards = [block for section in sections for block in section.blocks if isinstance(block, Card)]
    assert len(cards) == MAX_CARDS
    assert (cards[0].title, cards[0].badge, cards[0].alert) == (
        "39",
        "systematically swapped",
        True,
    )
    assert "Specificity 0." in render_page("Audit", sections)


@pytest.mark.parametrize("model", ["ordinal", "gaussian", "majority"])
def test_bias_is_the_least_squares_effect_whichever_model_made_the_consensus(model):
    truth = np.arange(120) % 4
    frame = simulate_ratings(
        truth, noise=[0.5] * 4, bias=[0.4, 0, -0.2, 0], classes=range(4)
    ).to_frame()
    # One rater hears only severe cases.
    frame = frame[(frame.annotator < 3) | (truth[frame.item] > 1)]
    design = pd.get_dummies(frame[["item", "annotator"]].astype("category"), dtype=float)
    effects = np.linalg.lstsq(design, frame.label)[0][-4:]
    bias = DawidSkene(model, scale="ordinal").fit(frame).audit().annotators.bias
    np.testing.assert_allclose(bias, effects - effects.mean(), atol=2e-3)


def test_anchors_show_the_audit_a_bias_that_all_share():
    truth = np.random.default_rng(0).normal(size=100)
    ratings = simulate_ratings(truth, noise=[0.3] * 3, bias=[1.0] * 3)
    audit = DawidSkene().fit(ratings, anchors=dict(enumerate(truth[:30]))).audit()
    np.testing.assert_allclose(audit.annotators.bias, 1, atol=0.15)


@pytest.mark.parametrize("scale", ["ordinal", "continuous"])
def test_items_that_nobody_else_rated_accuse_no_rater(scale):
    rng = np.random.default_rng(0)
    item = np.r_[np.arange(800), np.arange(80)]
    rater = np.r_[np.arange(800) % 20, (np.arange(80) + rng.integers(1, 20, 80)) % 20]
    grade = (
        3 + rng.normal(0, 0.8, 800)[item] + rng.normal(0, 0.5, 20)[rater] + rng.normal(0, 0.6, 880)
    ).round()
    frame = pd.DataFrame({"item": item, "annotator": rater, "label": grade.clip(1, 5)})
    verdicts = audited(Ratings.coerce(frame, scale=scale)).annotators.verdict
    assert not verdicts.isin(["uninformative", "systematically swapped"]).any()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "design", [{"noise": [1], "retest": 0.5}, {"noise": [1, 2], "per_item": 1}]
)
def test_without_a_second_opinion_the_error_of_numbers_is_blank(design):
    model = DawidSkene().fit(simulate_ratings(np.arange(30.0), **design))
    review = model.audit().review
    assert model.consensus_.sd.isna().all()
    assert review[["sd", "doubt"]].isna().all(axis=None)
    assert (review.priority > 0).all()
