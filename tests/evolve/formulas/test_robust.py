import numpy as np
import pytest
import torch
from oracles.formulas import evaluate_by_clip

from torchcrowd import FormulaEvolver
from torchcrowd.evolve.formulas.breeding import PLAIN, Breeder
from torchcrowd.evolve.formulas.fitness import TreeFitness, degraded
from torchcrowd.evolve.formulas.meaning import (
    PHRASES,
    ignores_level,
    in_words,
    keeps_units,
    unit_of,
)
from torchcrowd.evolve.formulas.search import FormulaSearch
from torchcrowd.evolve.options import FormulaSearchOptions
from torchcrowd.features.formulas.language import OPERATORS, parse

SCALE = 16000, 600  # the rate, and the samples in a call
CONTOUR = "Centroid(Spectrogram(x, 0.004))"


def bred(count, robust):
    breeder = Breeder(*SCALE, np.random.default_rng(0), FormulaSearchOptions(robust=robust))
    formulas = [breeder.new() for _ in range(count)]
    return (
        formulas
        + [breeder.mutate(formula) for formula in formulas]
        + breeder.offspring(formulas, count)
    )


def test_the_analysis_of_level_agrees_with_turning_the_gain_down():
    formulas, signal = bred(100, robust=False), np.random.default_rng(0).normal(0.02, 0.1, 700)
    near, far = np.asarray(evaluate_by_clip(formulas, [signal, 0.3 * signal], 16000)).T
    is_same = np.isclose(near, far, rtol=1e-6, atol=1e-12, equal_nan=True)
    is_said_same = np.array(list(map(ignores_level, formulas)))
    # The exceptions measure rounding error or a logarithm's floor, which the search tests for by
    # itself.
    assert (
        is_same[is_said_same].mean() > 0.95
        and is_said_same[is_same].mean() > 0.8
        and not is_same.all()
    )


@pytest.mark.parametrize(
    ("text", "unit", "is_level_free"),
    [
        ("Rms(x)", "amplitude", False),
        ("Variance(x)", "amplitude^2", False),
        ("Division(Variance(x), Rms(x))", "amplitude", False),
        ("Division(Max(x), Rms(x))", "", True),
        ("Mean(Db(Fft(x)))", "dB", False),
        ("Centroid(Db(Fft(x)))", "Hz", False),
        ("Slope(Db(Fft(x)))", "dB/Hz", True),
        ("Subtraction(Db(Max(x)), Db(Rms(x)))", "dB", True),
        ("Subtraction(Db(Variance(x)), Db(Rms(x)))", "dB", False),
        ("Zcr(x)", "1/s", True),
        (f"Slope({CONTOUR})", "Hz/s", True),
        (f"Nth(Hamming({CONTOUR}), 3)", "Hamming(Hz)", True),
    ],
)
def test_units_and_level(text, unit, is_level_free):
    assert (unit_of(parse(text), 16000), ignores_level(parse(text))) == (unit, is_level_free)


def test_durations_in_disguise_are_not_allowed_and_plain_formulas_are():
    disguises = [
        f"Nth(Hamming({CONTOUR}), 3)",
        f"Sum({CONTOUR})",
        f"Entropy({CONTOUR})",
        f"Centroid({CONTOUR})",
    ]
    disguises += ["Entropy(x)", "Norm(Normalize(x))", "Division(Length(x), Entropy(Fft(x)))"]
    assert not any(keeps_units(parse(text), 16000) for text in disguises)
    breeder = Breeder(*SCALE, np.random.default_rng(0), FormulaSearchOptions())
    assert all(breeder.allows(parse(text.format(frame=0.004))) for text in PLAIN)


def test_only_the_papers_search_separates_classes_by_level(make_calls):
    waveforms, _ = make_calls(10)
    labels = np.arange(30) % 2
    waveforms = [
        call / call.std() * (0.2 if label else 0.02)
        for call, label in zip(waveforms, labels, strict=True)
    ]
    small = {"count": 4, "rate": 16000, "rounds": 1, "generations": 2, "population": 32}
    paper = FormulaEvolver(**small, robust=False).fit(waveforms, labels)
    default = FormulaEvolver(**small).fit(waveforms, labels)
    assert paper.scores_.alone[0] == 1 and default.scores_.alone.max() < 0.9
    quiet = [call / 32 for call in waveforms]
    np.testing.assert_allclose(
        default.transform(quiet), default.transform(waveforms), rtol=1e-6, atol=1e-9
    )


def test_a_feature_that_fails_on_degraded_copies_is_less_fit_and_copies_never_train():
    rng, labels, copied = np.random.default_rng(0), np.arange(60) % 2, np.arange(0, 60, 3)
    fitness = TreeFitness(labels, np.arange(60) // 6, 20, rng, copied)
    sturdy, brittle = fitness(
        np.array([np.r_[labels, labels[copied]], np.r_[labels, np.zeros(20)]], dtype=float)
    )
    assert sturdy == 1 and brittle < 0.9 and fitness.train.max() < 60
    for test in fitness.test:
        assert set(copied[test[test >= 60] - 60]) == set(test) & set(copied)


def test_degraded_copies_are_noisy_and_cut_elsewhere(device):
    copies = degraded(
        [torch.tensor([1.0, -1.0] * 500, device=device)] * 40, np.random.default_rng(0)
    )
    lengths = [len(copy) for copy in copies]
    assert 800 <= min(lengths) < 950 and 1050 < max(lengths) <= 1200
    noise = [(copy.cpu()[200:700].abs() - 1).std() for copy in copies]
    assert min(noise) > 0.025 and max(noise) < 0.12


def test_pruning_keeps_only_the_operators_that_earn_something(make_calls):
    waveforms, labels = make_calls(12)
    codes, rng = np.unique(labels, return_inverse=True)[1], np.random.default_rng(0)
    search = FormulaSearch(
        list(map(torch.tensor, waveforms)), 16000, codes, None, FormulaSearchOptions(), 0
    )
    bloated = parse(
        "Slope(Smooth(Centroid(Blackman(Square(Band(Spectrogram(Hann(x), 0.004), 100, 7900)))), 1))"
    )
    selector = search._selector(rng)
    pruned = search._pruned(search.measure([bloated], selector.fitness), selector, rng)
    assert (
        pruned.formulas[0].size == 3
        and pruned.formulas[0].name == "Slope"
        and pruned.alone[0] > 0.95
    )


def test_every_formula_has_a_sentence():
    assert set(PHRASES) == set(OPERATORS)
    assert all(in_words(formula, 16000).endswith(".") for formula in bred(200, robust=False))
    assert in_words(parse("Slope(Centroid(Band(Spectrogram(x, 0.008), 500, 4000)))"), 16000) == (
        "The slope over time of the mean frequency of the 500 Hz to 4 kHz band of the spectrogram "
        "(8 ms frames) of the call."
    )
