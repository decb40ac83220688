"""Any form of `y` reaches the right rows of `X`, or is refused."""

from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.base import clone
from sklearn.model_selection import KFold, cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from torchcrowd import (
    CrowdDiscriminant,
    CrowdGP,
    CrowdLoss,
    CrowdSoftmax,
    DawidSkene,
    FormulaEvolver,
    GeneticSelector,
    InputError,
    KernelLogistic,
    MajorityLogistic,
    MultiTaskGP,
    ParetoEnsemble,
    Ratings,
    simulate_ratings,
)
from torchcrowd.models.inputs import align_ratings, per_item

RNG = np.random.default_rng(0)
IDS = pd.Index(RNG.permutation(40) + 1, name="item")
TRUTH = pd.Series(RNG.integers(2, size=40), IDS)
X = pd.DataFrame(RNG.normal(size=(40, 2)) + 8 * TRUTH.to_numpy()[:, None], IDS, ["f", "g"])
WIDE = pd.DataFrame(dict.fromkeys("ABC", TRUTH)).sort_index()
LONG = WIDE.reset_index().melt("item", var_name="annotator", value_name="label")
AS_TEXT = Ratings.from_frame(LONG.astype({"item": str}))
FORMS = {
    "ratings": Ratings.from_frame(LONG),
    "text ids": AS_TEXT,
    "padded ids": Ratings.from_frame(LONG.assign(item=LONG["item"].map("{:03}".format))),
    "float ids": LONG.astype({"item": float}),
    "file names": LONG.assign(item=LONG["item"].map("{}.wav".format)),
    "reindexed": AS_TEXT.reindex(IDS),
    "long": LONG,
    "usual names": LONG.set_axis(["task", "worker", "rating"], axis=1),
    "stacked": LONG.set_index(["item", "annotator"])["label"],
    "counts": LONG.groupby(["item", "label"]).size().reset_index(name="count"),
    "wide": WIDE,
    "wide with an item column": WIDE.reset_index(),
    "plain frame": TRUTH.sort_index().reset_index(name="label"),
    "series": TRUTH.sort_index(),
    "dict": TRUTH.sort_index().to_dict(),
    "row numbers": TRUTH.reset_index(drop=True),
    "array": WIDE.loc[IDS].to_numpy(),
    "tensor": torch.tensor(WIDE.loc[IDS].to_numpy()),
    "list": TRUTH.tolist(),
}
SEARCH = {"population": 6, "generations": 1, "search_folds": 2}
MODELS = [
    CrowdSoftmax(1.0),
    KernelLogistic(gamma=0.1, penalty=0.1),
    CrowdDiscriminant(cv=2),
    MajorityLogistic(1.0),
    CrowdGP(max_iter=5),
    ParetoEnsemble(**SEARCH, max_neurons=3, max_iterations=30),
]


@pytest.mark.parametrize("x", [X, X.reset_index()], ids=["index", "column"])
@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_y_reaches_its_rows(form, x):
    ratings = align_ratings(x, FORMS[form], None)
    assert ratings.mean().tolist() == TRUTH.tolist() and list(ratings.items) == list(IDS)


@pytest.mark.parametrize("model", MODELS, ids=lambda model: type(model).__name__)
@pytest.mark.parametrize("form", ["text ids", "long", "wide"])
def test_every_estimator_joins_by_id(model, form):
    y = FORMS[form]
    model = clone(model).fit(X, y)
    assert (model.predict(X).round() == TRUTH).all() and model.score(X, y) > 0.9
    ratings = Ratings.coerce(y, scale=getattr(model, "scale", None))
    scores = [model.forecast(X, given).log_likelihood for given in (ratings, ratings.reindex(IDS))]
    np.testing.assert_allclose(*scores)


@pytest.mark.parametrize("form", ["text ids", "long", "wide with an item column"])
def test_the_other_learners_read_the_same_forms(form):
    y = FORMS[form]
    loss = CrowdLoss(y)
    assert list(map(int, loss.items)) == list(WIDE.index) and loss.raters.confusion().shape[1:] == (
        3,
        2,
        2,
    )
    assert (
        loss.posterior(torch.zeros(40, 2), torch.arange(40)).argmax(1).tolist()
        == WIDE["A"].tolist()
    )
    assert DawidSkene().fit_predict(y).tolist() == WIDE["A"].tolist()
    assert GeneticSelector(**SEARCH).fit(X, y).front_["accuracy"].min() > 0.9
    both = MultiTaskGP(max_iter=5).fit(X, {"rated": y, "plain": TRUTH.to_numpy()})
    assert (both.predict(X)["rated"].round() == TRUTH).all()


def test_recordings_are_joined_by_name():
    paths = [Path("calls", f"{item}.wav") for item in IDS]
    assert align_ratings(paths, AS_TEXT, None).mean().tolist() == TRUTH.tolist()


def test_row_numbers_pair_by_position_as_in_scikit_learn():
    shuffled = pd.Series(TRUTH.to_numpy(), RNG.permutation(40))
    bare = X.reset_index(drop=True)
    for x, y in [(bare, shuffled), (X, shuffled), (bare, TRUTH), (bare, AS_TEXT.reindex(IDS))]:
        assert align_ratings(x, y, None).mean().tolist() == TRUTH.tolist()
        assert (cross_val_predict(CrowdSoftmax(1.0), x, y, cv=KFold(2)) == TRUTH).all()


@pytest.mark.parametrize("unnamed", ["X", "y", "both"])
def test_unnamed_numbers_in_two_orders_stop_and_both_remedies_work(unnamed):
    x = X if unnamed == "y" else X.rename_axis(None)
    y = WIDE if unnamed == "X" else WIDE.rename_axis(None)
    with pytest.raises(InputError, match="rename_axis"):
        align_ratings(x, y, None)
    assert (
        align_ratings(x.rename_axis("item"), y.rename_axis("item"), None).mean().tolist()
        == TRUTH.tolist()
    )
    assert align_ratings(x.to_numpy(), y.to_numpy(), None).mean().tolist() == WIDE["A"].tolist()


def test_ids_from_zero_pair_alike_by_id_and_by_position():
    long = LONG.assign(item=LONG["item"] - 1).sample(frac=1, random_state=0)
    assert align_ratings(np.ones((40, 2)), long, None).mean().tolist() == WIDE["A"].tolist()
    with pytest.raises(InputError, match="reindex"):
        align_ratings(np.ones((40, 2)), long[long["item"] != 5], None)


def test_ids_that_do_not_match_are_refused():
    for work, message in [
        (lambda: CrowdSoftmax().fit(X.set_axis(IDS + 100), AS_TEXT), "None of the ids"),
        (lambda: CrowdSoftmax().fit(X.set_axis(np.arange(100, 140)), LONG), "X names none"),
        (lambda: CrowdSoftmax().fit(X, TRUTH.set_axis(IDS + 100)), "None of the ids"),
        (lambda: CrowdSoftmax().fit(X.reset_index(drop=True), LONG), "X names none"),
        (lambda: CrowdSoftmax().fit(X[1:], AS_TEXT), "1 rated item has no row in X"),
        (
            lambda: align_ratings([Path(f"take{item}.wav") for item in IDS], TRUTH, None),
            "None of the ids",
        ),
        (lambda: AS_TEXT.reindex(IDS + 100), "None of the ids"),
        (lambda: Ratings.coerce({"01": 0, "1": 1}).reindex([1]), "cannot be told apart"),
    ]:
        with pytest.raises(InputError, match=message):
            work()
    assert Ratings.coerce({"01": 0, "2": 1}).reindex(["1", "2"]).totals().tolist() == [0, 1]


def test_a_long_table_or_dict_needs_ids_which_a_pipeline_can_keep():
    for y in (LONG, FORMS["stacked"], FORMS["counts"], FORMS["dict"]):
        pipeline = make_pipeline(StandardScaler(), CrowdSoftmax(1.0))
        with pytest.raises(InputError, match="reindex"):
            pipeline.fit(X, y)
        assert (
            cross_val_predict(pipeline, X, Ratings.coerce(y).reindex(X.index), cv=KFold(2)) == TRUTH
        ).all()
        assert (pipeline.set_output(transform="pandas").fit(X, y).predict(X) == TRUTH).all()


def test_a_pipeline_that_keeps_the_ids_joins_ratings_or_stops():
    pipeline = make_pipeline(StandardScaler(), CrowdSoftmax(1.0)).set_output(transform="pandas")
    for y in (AS_TEXT, WIDE, FORMS["series"]):
        assert (pipeline.fit(X, y).predict(X) == TRUTH).all()
        with pytest.raises(InputError, match="reindex"):
            cross_val_predict(pipeline, X, y, cv=KFold(2))


def test_an_array_follows_the_order_that_y_shows():
    x = X.sort_index().to_numpy()
    for y in (AS_TEXT, WIDE, FORMS["series"], FORMS["plain frame"]):
        assert (CrowdSoftmax(1.0).fit(x, y).predict(x) == WIDE["A"]).all()


def test_ids_that_could_be_the_row_numbers_of_a_frame_stop():
    ratings = replace(AS_TEXT, items=(IDS - 1).astype(str))
    with pytest.raises(InputError, match="rename_axis"):
        align_ratings(X.reset_index(drop=True), ratings, None)


def test_an_array_leaves_the_labels_their_own_index():
    y = TRUTH.rename_axis(None)
    model = CrowdSoftmax(1.0).fit(X.to_numpy(), y, anchors={7: 1 - y[7]})
    labels = model.consensus_.set_index("item")["label"]
    assert list(labels.index[labels.to_numpy() != y.to_numpy()]) == [7]


def test_recordings_of_one_name_are_not_joined_by_it():
    paths = [Path("north", "1.wav"), Path("south", "1.wav")]
    with pytest.raises(InputError, match="X names none"):
        align_ratings(paths, {"1.wav": "song"}, None)
    assert align_ratings(paths, [0, 1], None).mean().tolist() == [0, 1]


def test_a_series_of_anchors_holds_labels_whatever_its_index():
    y = TRUTH.to_numpy() + 1
    anchors = pd.Series(y).where(np.arange(40) < 20)
    model = CrowdSoftmax(1.0).fit(X.to_numpy(), np.c_[y, y], anchors=anchors)
    assert (model.consensus_["label"] == y).all()


def test_groups_and_folds_are_looked_up_by_id():
    ratings, speaker = (
        align_ratings(X, AS_TEXT, None),
        pd.Series({str(item): item % 4 for item in range(60)}),
    )
    assert per_item("groups", speaker, ratings).tolist() == list(IDS % 4)
    model = CrowdSoftmax([0.1, 1.0], cv=2)
    by_id, by_row = (clone(model).fit(X, AS_TEXT, groups) for groups in (speaker, IDS % 4))
    np.testing.assert_array_equal(
        *(each.cv_results_["mean_test_score"] for each in (by_id, by_row))
    )
    np.testing.assert_array_equal(
        *(by_id.out_of_fold(X, LONG, fold).probabilities for fold in (speaker, IDS % 4))
    )
    with pytest.raises(InputError, match="groups lack the items 7"):
        model.fit(X, AS_TEXT, speaker.drop("7"))


@pytest.mark.parametrize(
    "wrap",
    [
        dict,
        lambda known: pd.Series(known).rename_axis("item"),
        lambda known: pd.Series(known).reindex(IDS),
    ],
)
def test_anchors_are_answers_by_id(wrap):
    grades = Ratings.from_frame(LONG.astype({"item": str}).assign(label=LONG["label"] + 1))
    anchors = wrap({7: 2 - TRUTH[7]})  # against the raters
    for model in (
        CrowdSoftmax(1.0).fit(X, grades, anchors=anchors),
        DawidSkene().fit(grades, anchors=anchors),
    ):
        labels = model.consensus_.astype({"item": int}).set_index("item")["label"]
        assert list(labels.index[labels != TRUTH[labels.index] + 1]) == [7]


def test_fitted_raters_are_known_whatever_the_type_of_their_ids():
    frame = simulate_ratings(np.arange(90) % 3, accuracy=[0.95, 0.6, 0.3]).to_frame()
    model = DawidSkene().fit(frame)
    np.testing.assert_allclose(model.predict_proba(frame.astype(str)), model.predict_proba(frame))


def test_many_whole_numbers_are_classes_to_a_classifier_and_others_ask_for_the_scale():
    species = np.arange(150) % 30
    x = np.eye(30)[species] + RNG.normal(0, 0.05, (150, 30))
    votes = np.where(RNG.random((150, 4)) < 0.8, species[:, None], RNG.integers(30, size=(150, 4)))
    for y in (species, votes, votes * 7 + 100):
        assert len(CrowdDiscriminant(cv=2).fit(x, y).classes_) == 30
        for work in (DawidSkene().fit, CrowdLoss, partial(GeneticSelector(**SEARCH).fit, x)):
            with pytest.raises(InputError, match="scale="):
                work(y)
    assert len(DawidSkene(scale="nominal").fit(votes).classes_) == 30
    assert "accuracy" in GeneticSelector(**SEARCH, scale="nominal").fit(x, votes).front_
    assert CrowdLoss(votes, scale="continuous").classes is None
    assert "r2" in GeneticSelector(**SEARCH, scale="continuous").fit(x, votes).front_


@pytest.mark.parametrize("y", [AS_TEXT, TRUTH], ids=["ratings", "labels"])
def test_a_mistyped_choice_is_refused(y):
    models = [*MODELS, GeneticSelector(**SEARCH)]
    choices = [
        "scale",
        "raters",
        "kernel",
        "multiclass",
        "class_weight",
        "optimizer",
        "fusion",
        "seeding",
        "device",
    ]
    for model in models:
        for name in model.get_params().keys() & choices:
            with pytest.raises(InputError, match="typo"):
                clone(model).set_params(**{name: "typo"}).fit(X, y)
    for name in ("scale", "model"):
        with pytest.raises(InputError, match="typo"):
            DawidSkene(**{name: "typo"}).fit(y)
        with pytest.raises(InputError, match="typo"):
            CrowdLoss(y, **{name: "typo"})
    with pytest.raises(InputError, match="typo"):
        FormulaEvolver(rate=8000, device="typo").fit(np.ones((40, 99)), TRUTH)


@pytest.mark.parametrize("name", ["scale", "layout", "decimal"])
def test_a_mistyped_reading_option_is_refused(name, tmp_path):
    LONG.to_csv(tmp_path / "ratings.csv", index=False)
    with pytest.raises(InputError, match=f"{name} is 'typo'"):
        Ratings.read(tmp_path / "ratings.csv", **{name: "typo"})


def test_a_scale_that_is_asked_for_also_applies_to_ratings():
    assert CrowdSoftmax(1.0, scale="ordinal").fit(X, AS_TEXT).scale_ == "ordinal"
    means = (
        DawidSkene("majority", scale="continuous")
        .fit(Ratings.coerce([[1, 5], [5, 5]]))
        .consensus_["expected"]
    )
    assert means.tolist() == [3, 5]
    graded = pd.Categorical(["severe", "mild"], ["mild", "moderate", "severe"], ordered=True)
    assert Ratings.coerce(graded, scale="ordinal").value.tolist() == [2, 0]


def test_ties_share_the_credit_and_favour_no_class():
    model = CrowdSoftmax(1.0).fit(X, TRUTH)
    assert model.score(X[TRUTH == 0], [[0, 1]] * (TRUTH == 0).sum()) == 0.5
    np.testing.assert_allclose(
        MajorityLogistic(1.0).fit(X, [[0, 1]] * 40).predict_proba(X), 0.5, atol=1e-3
    )


@pytest.mark.parametrize(
    ("y", "message"),
    [
        (LONG.rename(columns={"annotator": "who"}), "unclear"),
        (LONG.drop(columns="item"), "unclear"),
        (LONG.set_axis(["what", "who", "said"], axis=1), "who numbers the rows or shares no label"),
        (WIDE.reset_index(names="Unnamed: 0"), "Unnamed: 0 numbers the rows"),
        ([[0, 1], [1]], "a cell per rater"),
    ],
)
def test_a_table_that_could_be_misread_is_refused(y, message):
    with pytest.raises(InputError, match=message):
        CrowdLoss(y)


def test_a_gap_in_a_list_of_words_is_no_class():
    assert list(Ratings.coerce([["a", np.nan], ["b", "a"]]).classes) == ["a", "b"]
