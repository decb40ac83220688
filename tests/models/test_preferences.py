import json

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.special import expit
from scipy.stats import bernoulli
from sklearn.linear_model import LogisticRegression

import torchcrowd
from torchcrowd import BradleyTerry, InputError, TrainOptions
from torchcrowd.grading.auto import Learner
from torchcrowd.nn import PreferenceRaters


def crowd(keenness, side=0.0, items=30, each=150, seed=0):
    rng = np.random.default_rng(seed)
    worth = rng.normal(size=items)
    rater = np.repeat(range(len(keenness)), each)
    left = rng.integers(items, size=len(rater))
    right = (left + rng.integers(1, items, len(rater))) % items
    lean = np.broadcast_to(side, len(keenness))[rater]
    wins = (
        rng.logistic(size=len(rater))
        < np.take(keenness, rater) * (worth[left] - worth[right]) + lean
    )
    label = np.where(wins, left, right)
    return pd.DataFrame({"annotator": rater, "left": left, "right": right, "label": label}), worth


def aggregate(folder, table, **flags):
    table.to_csv(folder / "answers.csv", index=False)
    out = folder / "out"
    torchcrowd.run("aggregate", labels=folder / "answers.csv", out=out, overwrite=True, **flags)
    return pd.read_csv(out / "consensus.csv", index_col="item").sort_index()


def test_the_module_is_a_logistic_likelihood():
    raters = PreferenceRaters(2)
    raters.keenness.data[1], raters.side.data[1] = -2, 0.5
    found = raters(torch.tensor([0, 1]), torch.tensor([0.3, 0.25]), torch.tensor([1.0, 0.0]))
    assert found.tolist() == pytest.approx(bernoulli.logpmf([1, 0], expit([0.3, 0])))


def test_with_much_data_the_fit_is_the_maximum_that_autograd_finds():
    answers, _ = crowd([1, 2, -1, 1], [0, 1, 0, -0.5], items=8, each=4000)
    model = BradleyTerry().fit(answers)
    annotator, left, right, label = torch.tensor(answers.to_numpy()).T
    raters, score = PreferenceRaters(4), torch.zeros(8, dtype=torch.float64, requires_grad=True)
    optimizer = torch.optim.LBFGS(
        [score, *raters.parameters()], max_iter=200, line_search_fn="strong_wolfe"
    )

    def loss():
        optimizer.zero_grad()
        value = -raters(annotator, score[left] - score[right], (label == left).double()).mean()
        value.backward()
        return value

    optimizer.step(loss)
    ours = model.raters_.keenness[:, None] * torch.tensor(model.consensus_.expected)
    theirs = raters.keenness[:, None] * (score - score.mean())
    torch.testing.assert_close(ours, theirs, atol=0.05, rtol=0.02)
    torch.testing.assert_close(model.raters_.side, raters.side, atol=0.01, rtol=0)


def test_one_rater_gives_the_scores_of_logistic_regression():
    answers, _ = crowd([1], items=8, each=5000)
    design = np.eye(8)[answers.left] - np.eye(8)[answers.right]
    theirs = LogisticRegression(C=1e3).fit(design, answers.label == answers.left).coef_[0]
    assert BradleyTerry().fit_predict(answers).to_numpy() == pytest.approx(theirs, abs=0.03)


def test_it_ranks_a_mixed_crowd_better_than_crowd_kit():
    from crowdkit.aggregation import NoisyBradleyTerry

    answers, worth = crowd([0, 0, -2, 1, 2, 3], [0, 3, 0, 0, 0, 0], each=100)
    theirs = NoisyBradleyTerry().fit_predict(answers.rename(columns={"annotator": "worker"}))
    ours = BradleyTerry().fit_predict(answers)
    truth = pd.Series(worth)
    assert ours.corr(truth, method="spearman") > max(theirs.corr(truth, method="spearman"), 0.9)


def test_the_audit_finds_guessers_reversers_and_a_liking_for_one_side():
    answers, worth = crowd([0, 0, -2, *[2] * 7], [0, 3, *[0] * 8], each=300)
    model = BradleyTerry().fit(answers)
    raters = model.audit().annotators
    faults = ["uninformative", "uninformative", "systematically swapped"]
    assert raters.verdict.tolist() == faults + ["informative"] * 7
    assert raters.side_low[1] > 1.5
    assert np.corrcoef(model.consensus_.expected, worth)[0, 1] > 0.98


def test_the_sd_covers_the_truth():
    covered = []
    for seed in range(8):
        answers, worth = crowd([1] * 10, each=60, seed=seed)
        fit = BradleyTerry().fit(answers).consensus_
        covered += list(abs(fit.expected - worth + worth.mean()) < 1.96 * fit.sd)
    assert 0.88 < np.mean(covered) < 0.99


def test_every_way_to_write_choices_and_ties_gives_the_same_scores(tmp_path):
    answers, _ = crowd([1, 2, 1])
    tie, won = answers.index % 7 == 0, answers.label == answers.left
    expected = BradleyTerry().fit_predict(
        answers.assign(label=answers.label.astype(object).mask(tie, "tie"))
    )
    words = answers.assign(label=np.select([tie, won], ["Same", "Left"], "right"))
    assert aggregate(tmp_path, words).expected.to_numpy() == pytest.approx(expected, abs=1e-6)
    renamed = words.rename(columns={"left": "x", "right": "y"})
    found = aggregate(tmp_path, renamed, scale="pairs", item_column=["x", "y"])
    assert found.expected.to_numpy() == pytest.approx(expected, abs=1e-6)
    loser = answers.left + answers.right - answers.label
    ordered = pd.DataFrame(
        {"rater": answers.annotator, "winner": answers.label, "loser": loser, "tie": tie}
    )
    assert aggregate(tmp_path, ordered).expected.to_numpy() == pytest.approx(expected, abs=0.1)
    assert "side" not in pd.read_csv(tmp_path / "out/annotators.csv")


def test_groups_that_never_meet_are_named_until_anchors_link_them(tmp_path):
    answers, worth = crowd([-2, -2, -2], items=10)
    apart = answers + np.array([0, 10, 10, 10])
    both, truth = pd.concat([answers, apart]), pd.Series(50 + 10 * np.r_[worth, worth + 3])
    with pytest.warns(UserWarning, match="2 groups that never meet"):
        assert aggregate(tmp_path, both).group.nunique() == 2
    truth.rename_axis("item").rename("label").to_csv(tmp_path / "gold.csv")
    anchors = truth[[worth.argmin(), worth.argmax(), 10]].rename_axis("item").rename("label")
    anchors.to_csv(tmp_path / "anchors.csv")
    found = aggregate(tmp_path, both, anchors=tmp_path / "anchors.csv", gold=tmp_path / "gold.csv")
    assert "group" not in found
    assert found.expected.to_numpy() == pytest.approx(truth, abs=6)
    gold = json.loads((tmp_path / "out/metrics.json").read_text())["gold"]
    assert gold["items"] == 17
    assert gold["scores"]["rank_correlation"]["value"] > 0.9
    assert "Bradley, R. A." in (tmp_path / "out/methods.txt").read_text()


def test_bad_input_is_refused(tmp_path):
    answers, _ = crowd([1, 1])
    with pytest.raises(InputError, match="--by does not apply to preferences"):
        aggregate(tmp_path, answers, by="system")
    aggregate(tmp_path, answers)
    with pytest.raises(InputError, match="holds no ratings"):
        torchcrowd.run("listen", run=tmp_path / "out", out=tmp_path / "page")
    answers.loc[3, ["left", "right", "label"]] = 1, 2, 3
    with pytest.raises(InputError, match=r"row 5 \(rater 0\), the choice 3 is neither 1 nor 2"):
        aggregate(tmp_path, answers)


def test_train_learns_from_preferences_and_no_fold_sees_a_held_out_comparison(
    tmp_path, monkeypatch
):
    answers, worth = crowd([2, 2, -2, 0], items=40, each=400)
    features = np.random.default_rng(1).normal(size=(40, 2)) * 0.3 + worth[:, None]
    pd.DataFrame(features, columns=["x", "y"]).rename_axis("item").to_csv(tmp_path / "x.csv")
    answers.to_csv(tmp_path / "y.csv", index=False)
    seen, fit = [], Learner.fit

    def spy(learner, examples, *more):
        seen.append(examples.traits["label"])
        return fit(learner, examples, *more)

    monkeypatch.setattr(Learner, "fit", spy)
    options = TrainOptions(
        features=tmp_path / "x.csv", labels=tmp_path / "y.csv", folds=5, model="gp"
    )
    held_out = torchcrowd.train(options)
    items = held_out.dataset.items.astype(int)
    assert np.corrcoef(held_out.evaluations["label"].prediction.expected, worth[items])[0, 1] > 0.9
    fold = min(seen, key=len)
    items = fold.items.astype(int)
    within = BradleyTerry().fit_predict(
        answers[answers.left.isin(items) & answers.right.isin(items)]
    )
    assert len(items) < 35
    assert fold.mean().numpy() == pytest.approx(within[items], abs=1e-6)


def test_a_grader_of_preferences_says_so_and_asks_for_no_ratings(tmp_path):
    answers, worth = crowd([2, 2])
    pd.DataFrame({"x": worth}).rename_axis("item").to_csv(tmp_path / "x.csv")
    answers.to_csv(tmp_path / "y.csv", index=False)
    flags = {"features": tmp_path / "x.csv", "labels": tmp_path / "y.csv", "model": "gp"}
    torchcrowd.run("train", out=tmp_path / "out", folds=0, **flags)
    assert "Bradley, R. A." in (tmp_path / "out/methods.txt").read_text()
    with pytest.raises(InputError, match="cannot ask for preferences"):
        torchcrowd.run("listen", run=tmp_path / "out", out=tmp_path / "page")


def test_the_report_ranks_the_items_and_python_reads_the_commands_headings(tmp_path):
    answers = pd.DataFrame({"item_a": ["worst", "middling"], "item_b": ["middling", "finest"]})
    answers["choice"] = "B"
    aggregate(tmp_path, answers)
    page = (tmp_path / "out/report.html").read_text()
    assert page.index(">finest<") < page.index(">middling<") < page.index(">worst<")
    assert BradleyTerry().fit_predict(answers).idxmax() == "finest"


def test_a_table_without_any_choice_is_refused(tmp_path):
    with pytest.raises(InputError, match="no answers"):
        aggregate(tmp_path, crowd([1])[0].assign(label=""))


def test_a_tournament_of_near_neighbours_is_ranked_from_end_to_end():
    answers, worth = crowd([1.5] * 20, each=300)
    rank = worth.argsort().argsort()
    near = answers[abs(rank[answers.left] - rank[answers.right]) <= 4]
    assert BradleyTerry().fit_predict(near).corr(pd.Series(worth), method="spearman") > 0.85
