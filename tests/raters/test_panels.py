"""Clinics with their own raters and their own mix of cases."""

from itertools import product

import numpy as np
import pandas as pd
import pytest

from torchcrowd import CrowdGP, CrowdSoftmax, DawidSkene, Ratings, simulate_ratings
from torchcrowd.models.consensus import Consensus
from torchcrowd.raters import panels
from torchcrowd.raters.panels import find_panels


def clinics(scale, *, count=2, grades=4, shared=0, offset=0.0, spread=0.0, seed=0):
    """Each has 100 items and 3 raters.

    Its raters are `spread` apart, and `offset` above the clinic before.
    """
    rng = np.random.default_rng(seed)
    truth = np.repeat(np.linspace(0.3, grades - 1.3, count), 100) + rng.normal(0, 0.6, 100 * count)
    truth = truth if scale == "continuous" else truth.round().clip(0, grades - 1)
    bias = offset * (np.arange(count) - (count - 1) / 2)[:, None] + spread * np.arange(-1, 2)
    answers = truth[:, None] + bias.ravel() + rng.normal(0, 0.4, (len(truth), 3 * count))
    answers = answers if scale == "continuous" else answers.round().clip(0, grades - 1)
    rated = np.arange(len(truth))[:, None] // 100 == np.arange(3 * count) // 3
    rated[rng.choice(len(truth), shared, replace=False)] = True
    return truth, Ratings.coerce(np.where(rated, answers, np.nan), scale=scale)


def error(consensus, truth):
    return np.abs(consensus.label - truth).mean()


@pytest.mark.parametrize("scale", ["nominal", "ordinal", "continuous"])
@pytest.mark.parametrize(
    "design", [{}, {"shared": 2}, {"count": 3, "grades": 7}, {"spread": 0.4}], ids=str
)
def test_a_mix_of_cases_is_not_taken_for_bias(scale, design):
    truth, ratings = clinics(scale, **design)
    plain = DawidSkene("majority").fit(ratings).consensus_
    assert error(DawidSkene().fit(ratings).consensus_, truth) < error(plain, truth) + 0.025


@pytest.mark.parametrize("scale", ["ordinal", "continuous"])
def test_shared_items_reveal_a_panels_bias(scale, device):
    truth, ratings = clinics(scale, grades=5, shared=40, offset=1.1)
    model, plain = DawidSkene(device=device).fit(ratings), DawidSkene("majority").fit(ratings)
    assert error(model.consensus_, truth) < 0.8 * error(plain.consensus_, truth)
    audit = model.audit()
    assert (
        audit.annotators.bias_high[:3].max() < -0.25 and audit.annotators.bias_low[3:].min() > 0.25
    )
    assert not audit.notes


@pytest.mark.parametrize("telling", [0.0, 1.0], ids=["noise", "features"])
@pytest.mark.parametrize(
    ("model", "scale", "spread"),
    [
        (CrowdSoftmax(1.0), "nominal", 0),
        (CrowdSoftmax(1.0), "ordinal", 0),
        (CrowdGP(), "continuous", 0.6),
    ],
)
def test_features_do_not_turn_a_mix_of_cases_into_bias(model, scale, spread, telling, device):
    truth, ratings = clinics(scale, spread=spread)
    x = telling * truth[:, None] + np.random.default_rng(1).normal(0, 2, (len(truth), 3))
    plain = DawidSkene("majority").fit(ratings).consensus_
    assert (
        error(model.set_params(device=device).fit(x, ratings).consensus_, truth)
        < error(plain, truth) + 0.04
    )


def test_good_features_reveal_the_bias_of_raters_who_share_nothing():
    rng = np.random.default_rng(0)
    x, rater = rng.normal(size=(150, 1)), np.arange(150) % 2
    answers = x[:, 0] + rater - 0.5 + rng.normal(0, 0.1, 150)
    ratings = Ratings.from_frame(
        pd.DataFrame({"item": range(150), "annotator": rater, "label": answers})
    )
    np.testing.assert_allclose(CrowdGP().fit(x, ratings).annotators_.bias, [-0.5, 0.5], atol=0.1)


@pytest.mark.parametrize(("shared", "words"), [(0, "not linked"), (2, "barely linked")])
def test_the_audit_names_unlinked_panels_and_accuses_nobody(shared, words):
    audit = DawidSkene().fit(clinics("ordinal", shared=shared)[1]).audit()
    assert words in audit.notes[0] and "0, 1, 2; 3, 4, 5" in audit.notes[0]
    assert set(audit.annotators.verdict) == {"informative"}


def test_a_visitor_does_not_join_two_panels_and_a_random_crowd_is_one():
    frame = clinics("ordinal")[1].to_frame()
    visits = pd.DataFrame({"item": [0, 1, 198, 199], "annotator": 6, "label": 1})
    panel = find_panels(Ratings.from_frame(pd.concat([frame, visits])))
    assert len(set(panel)) == 2 and len(set(panel[:3])) == len(set(panel[3:6])) == 1
    assert not find_panels(
        simulate_ratings(np.arange(2000) % 2, accuracy=[0.8] * 100, per_item=3)
    ).any()


def test_the_shortcut_for_one_crowd_changes_no_panels(monkeypatch):
    rng, is_one_crowd, verdicts = np.random.default_rng(0), panels._is_one_crowd, []

    def recorded(*arguments):
        verdicts.append(is_one_crowd(*arguments))
        return verdicts[-1]

    for visiting, share, per_item in product([0, 0.3, 0.6, 1], [0.01, 0.5], [2, 3, 5, 40]):
        item = np.repeat(np.arange(2000), rng.integers(1, per_item + 1, 2000))
        at_home = rng.random(len(item)) >= visiting
        site = np.where(at_home, item < 2000 * share, rng.integers(2, size=len(item)))
        rater = 30 * site + rng.integers(30, size=len(item))
        ratings = Ratings.from_frame(pd.DataFrame({"item": item, "annotator": rater, "label": 1}))
        ratings = ratings.where((ratings.annotator % 7 != 0).nonzero()[:, 0])  # some rate nothing
        monkeypatch.setattr(panels, "_is_one_crowd", recorded)
        found = find_panels(ratings)
        monkeypatch.setattr(panels, "_is_one_crowd", lambda *arguments: False)
        np.testing.assert_array_equal(found, find_panels(ratings))
    assert 4 <= sum(verdicts) <= 24
    monkeypatch.undo()
    assert find_panels(ratings.where(ratings.item[:0])).tolist() == list(range(60))


def test_stored_raters_keep_their_panels(device):
    ratings = clinics("ordinal")[1]
    model = DawidSkene(device=device).fit(ratings)
    stored = Consensus.from_state(model.model_.export_state())
    np.testing.assert_allclose(
        stored.predict(ratings.to(device)).probabilities, model.belief_.probabilities
    )
