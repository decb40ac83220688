import numpy as np
import pytest
import torch
from oracles.formulas import evaluate_by_clip

from torchcrowd.evolve.formulas import meaning
from torchcrowd.evolve.formulas.breeding import PATTERNS, Breeder, operators_in
from torchcrowd.evolve.options import FormulaSearchOptions
from torchcrowd.features.formulas.formula_set import Evaluator
from torchcrowd.features.formulas.language import OPERATORS, analyse, check, parse


def new_breeder(rate=16000, samples=600, seed=0, max_size=10):
    options = FormulaSearchOptions(max_operators=max_size, robust=False)
    return Breeder(rate, samples, np.random.default_rng(seed), options)


def lineage(breeder, count):
    formulas = [breeder.new() for _ in range(count)]
    for _ in range(count):
        formulas.append(breeder.mutate(breeder.pick(formulas)))
        formulas.append(breeder.cross(breeder.pick(formulas), breeder.pick(formulas)))
    return formulas


def noise(*lengths):
    return [np.random.default_rng(length).normal(0.02, 0.1, length) for length in lengths]


@pytest.mark.parametrize(
    ("rate", "samples"), [(16000, 600), (384000, 1152), (44100, 44100), (1000, 3)]
)
def test_every_bred_formula_type_checks_parses_back_and_gives_one_value_per_clip(rate, samples):
    formulas = lineage(new_breeder(rate, samples, seed=rate), 80)
    for formula in formulas:
        check(formula, rate)
        assert (
            parse(formula.text) == formula
            and formula.size <= 10
            and analyse(formula, rate, samples).cost <= 60
        )
    signals = [torch.tensor(samples) for samples in noise(1, 3, 700, 1000)]
    assert Evaluator(signals, rate)(formulas).shape == (240, 4)


def test_bred_formulas_agree_batched_alone_and_in_numpy():
    formulas, signals = lineage(new_breeder(seed=1), 60), noise(513, 700, 1024, 300)
    tensors = list(map(torch.tensor, signals))
    batched = Evaluator(tensors, 16000)(formulas).numpy()
    alone = np.hstack([Evaluator([tensor], 16000)(formulas) for tensor in tensors])
    # A few measure only rounding error, such as the sign of a centred signal's sum. The search
    # discards those.
    for other in (alone, evaluate_by_clip(formulas, signals, 16000)):
        assert np.isclose(batched, other, rtol=1e-6, atol=1e-9, equal_nan=True).all(1).mean() > 0.95


def test_the_search_can_reach_every_operator():
    assert all(
        operators_in(word)
        for pattern in PATTERNS
        for word in pattern.replace("?", "").replace("|", " ").split()
    )
    used = {
        node.operator.name
        for formula in lineage(new_breeder(), 600)
        for node in formula.walk()
        if node.operator
    }
    assert used == set(OPERATORS)


def test_tuning_changes_one_constant_and_crossover_takes_from_both_parents():
    breeder, mother = new_breeder(), parse("Centroid(Band(Spectrum(x, 0.004), 1000, 4000))")
    for _ in range(20):
        pairs = list(zip(mother.walk(), breeder.tune(mother).walk(), strict=True))
        assert all(old.operator is new.operator for old, new in pairs)
        assert (
            sum(
                a != b
                for old, new in pairs
                for a, b in zip(old.constants, new.constants, strict=True)
            )
            <= 1
        )
    assert len({breeder.tune(mother) for _ in range(20)}) > 5
    children = {breeder.exchange(mother, parse("Max(Fft(Hann(x)))")).text for _ in range(40)}
    assert {
        "Centroid(Fft(Hann(x)))",
        "Centroid(Band(Spectrum(Hann(x), 0.004), 1000, 4000))",
    } <= children


def test_rule_tables_name_real_operators():
    assert set().union(
        meaning.IGNORES_SCALE,
        meaning.IGNORES_OFFSET,
        meaning.POSITIONS,
        meaning.FIXED_UNITS,
        meaning.KEEPS_OFFSET,
        meaning.REWEIGHTS,
        meaning.MEASURES,
    ) <= set(OPERATORS)


def test_unlike_units_are_never_added():
    assert meaning.unit_of(parse("Slope(Centroid(Spectrogram(x, 0.01)))"), 16000) == "Hz/s"
    assert meaning.adds_like_to_like(
        parse("Subtraction(SpectralCentroid(x), MaxPos(Fft(x)))"), 16000
    )
    breeder, length, peak = new_breeder(), parse("Length(x)"), parse("MaxPos(Fft(x))")
    joined = {
        child.operator.name
        for _ in range(200)
        if len((child := breeder.cross(length, peak)).inputs) == 2
    }
    assert joined == {"Multiplication", "Division"}


def test_a_limit_of_one_operator_is_kept():
    assert {formula.size for formula in lineage(new_breeder(max_size=1), 10)} == {1}
