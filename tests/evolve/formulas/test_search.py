import gc
import itertools
import pickle
from statistics import median_low

import numpy as np
import pytest
import torch
from sklearn.base import clone
from sklearn.metrics import f1_score
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.tree import DecisionTreeClassifier

from torchcrowd import FormulaEvolver, InputError
from torchcrowd.evolve.formulas.fitness import TreeFitness, coarsened
from torchcrowd.evolve.formulas.search import FormulaSearch, ForwardSelection, Pool
from torchcrowd.evolve.options import FormulaSearchOptions
from torchcrowd.features.formulas.language import X, analyse, parse
from torchcrowd.parallel import no_progress

SMALL = {"count": 3, "rate": 16000, "rounds": 2, "generations": 3, "population": 24}


def numbered(count):
    return [parse(f"Nth(x, {number})") for number in range(count)]


def scikit_scores(features, labels, fitness):
    scores = []
    for seed, (train, test) in enumerate(zip(fitness.train, fitness.test, strict=True)):
        tree = DecisionTreeClassifier(criterion="entropy", random_state=seed).fit(
            features.T[train], labels[train]
        )
        scores.append(f1_score(labels[test], tree.predict(features.T[test]), average="macro"))
    return np.array(scores)


def test_the_small_trees_are_scikit_learns():
    rng, labels = np.random.default_rng(0), np.arange(300) % 5
    features = (rng.normal(size=(3, 300)) + rng.normal(size=(3, 5))[:, labels] * 2).astype(
        np.float32
    )
    features[1] = features[1].round()
    fitness = TreeFitness(labels, None, 30, rng)
    for row in (0, 1):
        ours = fitness.by_split(features[[row]], features[:0])[0]
        np.testing.assert_allclose(ours, scikit_scores(features[[row]], labels, fitness))
    # With several features, each library settles equally good cuts at random.
    together = scikit_scores(features, labels, fitness).mean()
    assert fitness(features[2:], features[:2])[0] == pytest.approx(together, abs=0.015)


def test_a_feature_that_only_knows_the_group_is_unfit():
    rng, groups = np.random.default_rng(0), np.arange(400) // 10
    labels, group_code = groups % 2, rng.normal(size=40)[groups][None]
    assert TreeFitness(labels, groups, 50, rng)(group_code)[0] < 0.6
    fitness = TreeFitness(labels, groups, 50, rng)
    assert not any(
        set(groups[train]) & set(groups[test])
        for train, test in zip(fitness.train, fitness.test, strict=True)
    )


def test_selection_prefers_what_adds_to_what_is_strong_alone():
    rng, labels = np.random.default_rng(0), np.arange(240) % 6
    strong, twin, other = (
        code + rng.normal(0, 0.1, 240) for code in (labels // 2, labels // 2, labels % 2)
    )
    values, fitness = (
        np.array([rng.normal(size=240), strong, twin, other]),
        TreeFitness(labels, None, 30, rng),
    )
    pool = Pool(numbered(4), values, fitness(values))
    assert pool.alone[3] < pool.alone[1:3].min()
    selector = ForwardSelection(fitness, lambda formula, values: True)
    first, second = selector.extend(pool[:0], pool, 2).formulas
    assert first in pool.formulas[1:3] and second == pool.formulas[3]
    picky = ForwardSelection(fitness, lambda formula, values: not np.array_equal(values, other))
    assert sorted(picky.extend(pool[:0], pool, 4).formulas, key=str) == pool.formulas[:3]


def test_formulas_that_are_not_finite_rank_last():
    labels = np.arange(40) % 2
    values = np.array([np.r_[np.nan, labels[1:]], np.r_[np.inf, labels[1:]], np.arange(40) // 2])
    fitness = TreeFitness(labels, None, 8, np.random.default_rng(0))
    pool = Pool([X] * 3, values, fitness(values))
    assert pool.survivors(pool.alone, 3)[0] == 2 and len(pool.usable()) == 1


def test_a_silent_and_a_three_sample_clip_for_200_generations(make_calls, monkeypatch):
    monkeypatch.setattr("torchcrowd.devices.CPU_BUDGET", 2**20)
    waveforms, labels = make_calls(3, seconds=0.006)
    signals = [torch.zeros(100), torch.tensor([0.1, -0.2, 0.1]), *map(torch.tensor, waveforms[2:])]
    options = FormulaSearchOptions(count=4, rounds=1, generations=200, population=5)
    search, held = (
        FormulaSearch(signals, 16000, np.unique(labels, return_inverse=True)[1], None, options, 0),
        {},
    )

    def progress(stage, done, total):
        assert sum(batch.used for batch in search.evaluator._batches) <= 2**20
        if done in (100, 200):
            held[done] = sum(type(thing) is torch.Tensor for thing in gc.get_objects())

    found = search.run(progress=progress)
    assert found.formulas and search.evaluator(found.formulas).isfinite().all()
    assert held[200] - held[100] < 300  # each generation makes about 30 tensors


def test_rounding_error_is_not_a_feature(make_calls):
    waveforms, labels = make_calls(10)
    codes = np.unique(labels, return_inverse=True)[1]
    search = FormulaSearch(
        list(map(torch.tensor, waveforms)),
        16000,
        codes,
        None,
        FormulaSearchOptions(robust=False),
        0,
    )
    formulas = list(
        map(parse, ["Db(Sum(VMeanNormalization(x)))", "Max(Normalize(Abs(x)))", "Db(Rms(x))"])
    )
    assert list(map(search.is_sound, formulas, search.evaluator(formulas).numpy())) == [
        False,
        False,
        True,
    ]


def test_classes_that_differ_only_by_rounding_error_look_alike():
    labels, rng = np.arange(90) % 3, np.random.default_rng(0)
    values = np.where(labels == 0, rng.normal(50, 5, 90), labels * 1e-5)[None].astype(np.float32)
    fitness = TreeFitness(labels, None, 8, rng)
    assert fitness(values)[0] == 1 and fitness(coarsened(values))[0] < 0.7


def test_later_places_go_to_useful_formulas_and_not_to_harmless_noise(monkeypatch):
    rng, labels = np.random.default_rng(0), np.arange(240) % 4
    useful = [rng.permutation(4)[labels] + rng.normal(0, 0.3, 240) for _ in range(32)]
    values = np.r_[useful, rng.normal(size=(60, 240))]
    options = FormulaSearchOptions(count=8, robust=False)
    search = FormulaSearch([torch.ones(9)] * 240, 16000, labels, None, options, 0)
    search.winners = Pool(numbered(92), values, TreeFitness(labels, None, 30, rng)(values))
    monkeypatch.setattr(search, "is_sound", lambda formula, values: True)
    found = search._result(no_progress).formulas
    assert len(set(found)) == 8 and set(found[4:]) <= set(numbered(32))


def test_the_transformer_learns_in_a_pipeline(make_calls, device):
    waveforms, labels = make_calls(20)
    model = make_pipeline(
        FormulaEvolver(**SMALL, device=device), DecisionTreeClassifier(random_state=0)
    )
    assert cross_val_score(model, waveforms, labels, cv=2, error_score="raise").mean() > 0.9


def test_a_seed_fixes_the_result_and_an_interrupted_search_resumes_to_it(make_calls, tmp_path):
    (waveforms, labels), steps = make_calls(8), []
    copies = [waveform.copy() for waveform in waveforms]
    whole = FormulaEvolver(**SMALL).fit(waveforms, labels)
    assert (
        clone(whole).set_params(random_state=1).fit(waveforms, labels).formulas_ != whole.formulas_
    )

    def interrupt(stage, done, total):
        if done == 5:
            raise KeyboardInterrupt

    evolver = FormulaEvolver(**SMALL, checkpoint=tmp_path / "search")
    with pytest.raises(KeyboardInterrupt):
        evolver.fit(waveforms, labels, progress=interrupt)
    evolver.fit(waveforms, labels, progress=lambda stage, done, total: steps.append(done))
    assert (
        steps[0] == 4
        and evolver.formulas_ == whole.formulas_
        and evolver.scores_.equals(whole.scores_)
    )
    assert (
        list(whole.get_feature_names_out()) == ["formula.1", "formula.2", "formula.3"]
        and not whole.cut_short_
    )
    assert all(map(np.array_equal, waveforms, copies))


def test_a_fitted_transformer_can_be_pickled(make_calls):
    waveforms, labels = make_calls(8)
    evolver = FormulaEvolver(**SMALL).fit(waveforms, labels)
    copy = pickle.loads(pickle.dumps(evolver))
    assert copy.formulas_ == evolver.formulas_
    np.testing.assert_array_equal(copy.transform(waveforms), evolver.transform(waveforms))


def test_no_formula_costs_more_than_max_cost(make_calls):
    waveforms, labels = make_calls(8)
    samples = median_low(map(len, waveforms))

    def dearest(**limit):
        evolver = FormulaEvolver(**SMALL | {"count": 8}, **limit).fit(waveforms, labels)
        return max(analyse(formula, 16000, samples).cost for formula in evolver.formulas_.formulas)

    assert dearest(max_cost=10) <= 10 < dearest()


def test_the_search_gets_at_most_calls_per_class(make_calls, monkeypatch):
    searches, run = [], FormulaSearch.run
    monkeypatch.setattr(
        FormulaSearch, "run", lambda search, *rest: searches.append(search) or run(search, *rest)
    )
    waveforms, labels = make_calls(8)
    FormulaEvolver(**SMALL, calls_per_class=5, robust=False).fit(waveforms, labels)
    (search,) = searches
    assert np.bincount(search.labels).tolist() == [5] * len(set(labels))
    assert search.evaluator([]).shape[1] == len(search.labels)


def test_a_spent_time_budget_still_gives_formulas(make_calls):
    evolver = FormulaEvolver(**SMALL | {"generations": 1000, "time_budget": 0}).fit(*make_calls(8))
    assert (
        evolver.cut_short_ == "time_budget"
        and evolver.evaluations_ <= 24
        and len(evolver.formulas_) == 3
    )


def test_the_default_budget_is_of_work_so_a_slow_machine_finds_the_same(make_calls, monkeypatch):
    settings = SMALL | {"generations": 1000, "work_budget": 0.05}
    quick = FormulaEvolver(**settings).fit(*make_calls(8))
    monkeypatch.setattr("time.monotonic", itertools.count(step=10_000).__next__)
    slow = FormulaEvolver(**settings).fit(*make_calls(8))
    assert quick.cut_short_ == slow.cut_short_ == "work_budget" and 48 < quick.evaluations_ < 500
    assert quick.formulas_ == slow.formulas_


def test_several_raters_with_gaps_and_a_guesser(make_calls):
    (waveforms, labels), rng = make_calls(20), np.random.default_rng(0)
    said = np.column_stack([rng.permutation(labels), labels, labels, labels]).astype(object)
    said[rng.random(said.shape) < 0.15] = None
    said[0] = None
    evolver = FormulaEvolver(**SMALL).fit(waveforms, said)
    new_waveforms, new_labels = make_calls(20, seed=1)
    tree = DecisionTreeClassifier(random_state=0).fit(evolver.transform(waveforms), labels)
    assert tree.score(evolver.transform(new_waveforms), new_labels) > 0.9


@pytest.mark.parametrize(
    ("parameters", "calls", "labels", "message"),
    [
        ({}, [np.ones(9)] * 4, list("abab"), "rate="),
        ({"rate": 8000}, [np.ones(9)] * 4, list("aaab"), "two classes"),
        ({"rate": 8000}, [np.ones(9)] * 4, list("ab"), "4 rows"),
        ({"rate": 8000}, [np.ones(9)] * 4, [0.1, 0.2, 0.3, 0.4], "continuous"),
        ({"rate": 8000}, [np.ones(9), np.ones((2, 9)), [], [np.nan]], list("abab"), "rows 1, 2, 3"),
        ({"rate": 8000}, [np.ones(9), "a.wav"], list("ab"), "either paths"),
        ({"rate": 8000, "count": 0}, [np.ones(9)] * 4, list("abab"), "count 0"),
        (SMALL, [np.zeros(9)] * 4, list("abab"), "silent"),
    ],
)
def test_bad_input_is_refused(parameters, calls, labels, message):
    with pytest.raises(InputError, match=message):
        FormulaEvolver(**parameters).fit(calls, labels)
