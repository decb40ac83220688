from dataclasses import replace
from itertools import product

import numpy as np
import pandas as pd
import pytest
from benchmarks.replay import Crowd, check_outlook, first_reached, ratings_needed
from hypothesis import given
from hypothesis import strategies as st

from torchcrowd import Ratings, first_items, simulate_ratings
from torchcrowd.models.consensus import fit_consensus
from torchcrowd.raters.priority import label_posterior
from torchcrowd.review.queue import linking_items, next_round

TRUTH = np.random.default_rng(0).integers(3, size=400)


def posterior_of(ratings, model="auto", anchors=None):
    fitted, belief = fit_consensus(ratings, model)
    return replace(fitted.audit(ratings, belief).posterior, anchors=anchors)


def crowd(per_item, truth=TRUTH):
    return simulate_ratings(truth, accuracy=np.linspace(0.55, 0.85, 12), per_item=per_item)


def test_priority_is_the_expected_fall_in_the_brier_score():
    posterior = posterior_of(crowd(2))
    confusion = posterior._confusion(3)
    falls = np.zeros(20)
    for item, truth, answer in product(range(20), range(3), range(3)):
        before = posterior.belief[item]
        after = before * confusion[:, answer] / (before @ confusion[:, answer])
        losses = [np.sum((belief - np.eye(3)[truth]) ** 2) for belief in (before, after)]
        falls[item] += before[truth] * confusion[truth, answer] * (losses[0] - losses[1])
    third_rating = 3 / 1.2 - 2 / 1.1
    assert posterior.value_of_information(3)[:20] == pytest.approx(third_rating * falls)


def test_a_rater_gets_the_classes_that_they_can_tell_apart():
    truth = np.arange(800) % 4
    frame = simulate_ratings(truth, accuracy=[0.7] * 2).to_frame()
    coin = np.random.default_rng(0).integers(2, size=400)
    known = truth[:400]
    answers = {2: np.where(known < 2, known, 2 + coin), 3: np.where(known < 2, coin, known)}
    experts = [
        pd.DataFrame({"item": range(400), "annotator": name, "label": said})
        for name, said in answers.items()
    ]
    posterior = posterior_of(Ratings.from_frame(pd.concat([frame, *experts])))
    torn = frame.groupby("item").label.agg(set)[400:]
    low, high = (torn.index[torn == pair] for pair in ({0, 1}, {2, 3}))
    assert (
        posterior.value_of_information(2)[low].mean()
        > 2 * posterior.value_of_information(2)[high].mean()
    )
    assert (
        posterior.value_of_information(3)[high].mean()
        > 2 * posterior.value_of_information(3)[low].mean()
    )


@pytest.mark.parametrize("per_item", [2, 4])
def test_the_number_of_wrong_labels_is_roughly_right(per_item):
    posterior = posterior_of(crowd(per_item))
    assert posterior.expected_gain()["wrong"] == pytest.approx(
        (posterior.labels != TRUTH).sum(), rel=0.5
    )


@pytest.mark.parametrize("scale", ["nominal", "ordinal"])
def test_doubt_is_one_less_the_confidence(scale):
    ratings = crowd(3).with_scale(scale)
    review = posterior_of(ratings).review().set_index("item")
    consensus = fit_consensus(ratings)[1].to_frame(ratings.items, ratings.classes).set_index("item")
    np.testing.assert_allclose(review.doubt[consensus.index], 1 - consensus.confidence)


@pytest.mark.parametrize("per_item", [2, 3, 6])
def test_plain_votes_are_doubted_as_far_as_they_are_wrong(per_item):
    ratings = crowd(per_item)
    posterior = posterior_of(ratings, "majority")
    assert posterior.review().doubt.mean() == pytest.approx(
        (posterior.labels != TRUTH).mean(), abs=0.06
    )


def test_a_forecast_does_not_tell_how_often_a_lone_rater_errs():
    labels = Ratings.from_frame(
        pd.DataFrame({"item": range(400), "annotator": "ann", "label": TRUTH}), scale="continuous"
    )
    posterior = label_posterior(
        labels, expected=TRUTH * 1.0, sd=np.full(400, 0.01), forecast=TRUTH + 0.1
    )
    assert posterior.expected_gain() is None


def test_one_rating_an_item_is_not_trusted_and_gives_no_outlook():
    posterior = posterior_of(crowd(1))
    assert posterior.review().doubt.mean() == pytest.approx(
        (posterior.labels != TRUTH).mean(), abs=0.1
    )
    assert posterior.expected_gain() is None


def test_a_held_out_forecast_finds_wrong_plain_labels():
    labels = np.where(np.arange(400) < 20, (TRUTH + 1) % 3, TRUTH)
    forecast = 0.85 * np.eye(3)[TRUTH] + 0.05
    review = label_posterior(
        Ratings.coerce(labels), probabilities=np.eye(3)[labels], forecast=forecast
    ).review()
    assert set(review.item[:20]) == set(range(20))


@pytest.mark.parametrize("scale", ["nominal", "ordinal", "continuous"])
def test_unrated_items_come_first_and_anchors_last(scale):
    ratings = crowd(3).with_scale(scale).reindex(range(403))
    anchors = np.where(np.arange(403) < 50, np.resize(TRUTH, 403), np.nan)
    posterior = posterior_of(ratings, anchors=anchors)
    review = posterior.review()
    assert set(review.item[:3]) == {400, 401, 402}
    assert set(review.item[-50:]) == set(range(50))
    assert np.isfinite(list(posterior.expected_gain().values())).all()


def test_many_classes_need_no_matrix():
    truth = np.arange(600) % 150
    posterior = posterior_of(simulate_ratings(truth, accuracy=[0.8] * 3))
    wrong = (posterior.labels != truth)[posterior.review().item]
    assert wrong[:100].mean() > 5 * wrong[100:].mean()
    assert 0 < posterior.expected_gain()["wrong_after"] < posterior.expected_gain()["wrong"]


def test_few_items_share_the_hundred_ratings():
    ratings = simulate_ratings(np.arange(10.0), noise=[1.0] * 4)
    outlook = label_posterior(
        ratings, expected=ratings.mean().numpy(), sd=np.full(10, 0.5)
    ).expected_gain()
    assert outlook["rmse_after"] == pytest.approx(14**-0.5, rel=0.15)


def test_the_priority_saves_ratings_in_a_replay():
    (to_three,) = ratings_needed(Crowd("simulated", crowd(5), TRUTH.astype(float)), seeds=1)
    assert to_three.ours < 0.9 * to_three.theirs
    assert first_reached([(10, 0.5), (20, 0.3), (30, 0.1)], 0.25) == pytest.approx(22.5)


@pytest.mark.parametrize("scale", ["nominal", "continuous"])
def test_the_forecast_gain_is_what_a_replay_gains(scale):
    truth = TRUTH if scale == "nominal" else np.random.default_rng(0).normal(size=400)
    ratings = (
        crowd(8) if scale == "nominal" else simulate_ratings(truth, noise=[0.7] * 12, per_item=8)
    )
    _, gain = check_outlook(Crowd("simulated", ratings, truth.astype(float)), seeds=4, start=3)
    assert gain.ours == pytest.approx(gain.theirs, rel=0.5)


@given(st.integers(1, 40), st.integers(0, 1000))
def test_a_round_is_the_best_choice_that_has_its_share_of_links(count, seed):
    rng = np.random.default_rng(seed)
    priority, offered, links = rng.random(30), rng.random(30) < 0.8, rng.random(30) < 0.2
    links &= offered  # so the rater has heard no link yet
    rows, only_links = next_round(
        priority, offered, links, np.zeros(30), count, rng.random(30), ~offered
    )
    best = sorted(np.flatnonzero(offered), key=lambda row: -priority[row])
    shared = [row for row in best if links[row]][: -(-2 * count // 5)]
    assert sorted(rows) == sorted((shared + [row for row in best if row not in shared])[:count])
    assert set(rows[only_links]) == set(rows) - set(best[:count])


def test_links_lead_to_another_panel():
    rows = [
        (item, rater, item % 2)
        for item in range(40)
        for rater in (("a", "b") if item < 20 else ("c", "d"))
    ]
    ratings = Ratings.from_frame(pd.DataFrame(rows, columns=["item", "annotator", "label"]))
    assert list(np.flatnonzero(linking_items(ratings, ratings.annotators == "a"))) == list(
        range(20, 40)
    )
    assert linking_items(ratings, ratings.annotators == "new").all()


def test_a_new_study_covers_the_items_and_shares_two_fifths():
    items, panel = [f"clip{k}" for k in range(100)], ["cy", "ann", "ben"]
    ann, ben, cy = (set(first_items(items, name, 50, panel=panel).item) for name in sorted(panel))
    assert len(ann & ben & cy) == 20 and ann | ben | cy == set(items)
    alone = [first_items(items, name, 20) for name in panel]
    assert (
        len(set.intersection(*(set(queue.item) for queue in alone))) >= 4
        and pd.concat(alone).item.nunique() > 30
    )
    assert first_items(items[::-1], "cy", 20).equals(alone[0])
    shared = [set(first_items(items, "cy", 20, seed=seed).item[:4]) for seed in range(200)]
    assert set.union(*shared) == set(items)
    assert sorted(first_items(["b", "a"], None, 20).item) == ["a", "b"]
