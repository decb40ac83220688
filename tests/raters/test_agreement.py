import krippendorff
import numpy as np
import pandas as pd
import pytest
from statsmodels.stats.inter_rater import aggregate_raters, fleiss_kappa

from torchcrowd import Ratings, simulate_ratings
from torchcrowd.raters.agreement import measure_agreement


def values(ratings):
    return {name: agreement["value"] for name, agreement in measure_agreement(ratings).items()}


def sheet(seed, missing=0.0):
    rng = np.random.default_rng(seed)
    grades = np.array([0.0, 1, 2, 5, 9])[
        (rng.integers(5, size=(40, 1)) + rng.integers(-1, 2, (40, 5))).clip(0, 4)
    ]
    return np.where(rng.random(grades.shape) < missing, np.nan, grades)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("scale", "level"), [("nominal",) * 2, ("ordinal",) * 2, ("continuous", "interval")]
)
def test_alpha_matches_the_krippendorff_package(seed, scale, level):
    table = sheet(seed, missing=0.5)
    wanted = krippendorff.alpha(table.T, level_of_measurement=level)
    assert values(Ratings.coerce(table, scale=scale))["krippendorff_alpha"] == pytest.approx(wanted)


def test_fleiss_kappa_matches_statsmodels_also_on_vote_counts():
    counts = aggregate_raters(sheet(0))[0]
    item, label = np.indices(counts.shape).reshape(2, -1)
    tallied = Ratings.from_frame(
        pd.DataFrame({"item": item, "label": label, "count": counts.ravel()})
    )
    assert values(tallied) == pytest.approx(values(Ratings.coerce(sheet(0))))
    assert values(tallied)["fleiss_kappa"] == pytest.approx(fleiss_kappa(counts))


def test_intraclass_correlations_match_an_analysis_of_variance():
    from statsmodels.api import stats
    from statsmodels.formula.api import ols

    ratings = Ratings.coerce(sheet(1) + np.arange(5) / 2, scale="continuous")
    items, raters, error = stats.anova_lm(
        ols("label ~ C(item) + C(annotator)", ratings.to_frame()).fit()
    ).mean_sq
    within = stats.anova_lm(ols("label ~ C(item)", ratings.to_frame()).fit()).mean_sq["Residual"]
    wanted = {
        "icc1": (items - within) / (items + 4 * within),
        "icc1k": (items - within) / items,
        "icc2": (items - error) / (items + 4 * error + 5 * (raters - error) / 40),
        "icc2k": (items - error) / (items + (raters - error) / 40),
        "icc3": (items - error) / (items + 4 * error),
        "icc3k": (items - error) / items,
    }
    assert {name: values(ratings)[name] for name in wanted} == pytest.approx(wanted)


def test_intervals_cover_the_true_reliability():
    rng, covered = np.random.default_rng(0), []
    for seed in range(60):
        ratings = simulate_ratings(rng.normal(size=80), noise=[1] * 4, missing=0.2, seed=seed)
        agreement = measure_agreement(ratings)
        covered.append(
            [
                agreement[name]["low"] < 0.5 < agreement[name]["high"]
                for name in ("icc1", "krippendorff_alpha")
            ]
        )
    assert "icc2" not in agreement
    assert 0.88 < np.mean(covered) < 1


@pytest.mark.parametrize("gap", [None, np.nan, ""])
def test_gaps_are_not_disagreement(gap):
    table = np.array([[1, 1, 2], [1, 1, gap], [gap, 1, 2]], dtype=object).T
    assert values(Ratings.coerce(table))["krippendorff_alpha"] == 1


@pytest.mark.parametrize(
    ("annotator", "reason"), [("aba", "are the same"), ("aaa", "no item has two raters")]
)
def test_undefined_alpha_gives_the_reason(annotator, reason):
    frame = pd.DataFrame({"item": [1, 1, 2], "annotator": list(annotator), "label": [1, 1, 2]})
    agreement = measure_agreement(Ratings.from_frame(frame))["krippendorff_alpha"]
    assert agreement["value"] is None and reason in agreement["reason"]


def test_retests_do_not_pass_for_agreement_between_raters():
    frame = Ratings.coerce(sheet(2)).to_frame()
    assert values(Ratings.from_frame(pd.concat([frame, frame]))) == pytest.approx(
        values(Ratings.from_frame(frame))
    )


@pytest.mark.parametrize("raters", [2, 4])
def test_two_way_intervals_cover_the_truth_when_raters_are_drawn_afresh(raters):
    rng, covered = np.random.default_rng(raters), []
    wanted = {
        "icc2": 1 / 2,
        "icc2k": 1 / (1 + 1 / raters),
        "icc3": 2 / 3,
        "icc3k": 1 / (1 + 0.5 / raters),
    }
    for _ in range(100):
        table = rng.normal(size=(60, 1)) + np.sqrt(0.5) * (
            rng.normal(size=raters) + rng.normal(size=(60, raters))
        )
        agreement = measure_agreement(Ratings.coerce(table))
        covered.append(
            [
                agreement[name]["low"] < truth < agreement[name]["high"]
                for name, truth in wanted.items()
            ]
        )
    assert np.mean(covered, 0).min() >= 0.88 and np.mean(covered) < 0.99
