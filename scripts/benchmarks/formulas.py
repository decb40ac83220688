"""Evaluating a population of formulas, beside a NumPy loop over the clips; scoring it, beside
scikit-learn's trees.
"""

import time
from functools import partial
from pathlib import Path

import numpy as np
import torch
from oracles.formulas import evaluate_by_clip
from sklearn.metrics import f1_score
from sklearn.tree import DecisionTreeClassifier

from benchmarks.harness import Measurement, timed
from torchcrowd.evolve.formulas.breeding import Breeder
from torchcrowd.evolve.formulas.fitness import TreeFitness
from torchcrowd.evolve.options import FormulaSearchOptions
from torchcrowd.features.formulas.formula_set import Evaluator, FormulaSet

DEFAULTS = FormulaSearchOptions()
EVERY_OPERATOR = Path(__file__).resolve().parents[2] / "tests/features/formulas/formulas_v1.json"


def chirps(count, seconds, rate):
    rng, signals = np.random.default_rng(0), []
    for length in (rng.uniform(0.6, 1.4, count) * seconds * rate).astype(int):
        cycles = np.linspace(*rng.uniform(0.03, 0.3, 2), length).cumsum()
        signals.append(
            (0.2 * np.sin(2 * np.pi * cycles) + rng.normal(0, 0.02, length)).astype(np.float32)
        )
    return signals


def two_generations(signals, rate):
    """A first generation, and the offspring of its first quarter."""
    breeder = Breeder(
        rate, len(signals[0]), np.random.default_rng(0), FormulaSearchOptions(robust=False)
    )
    first = breeder.offspring([], DEFAULTS.population)
    return first, breeder.offspring(first[: len(first) // 4], DEFAULTS.population)


def evaluation(name, signals, rate, device):
    """Batching the clips and filling the cache count towards the first generation's time."""
    generations, tensors = (
        two_generations(signals, rate),
        [torch.from_numpy(s).to(device) for s in signals],
    )
    ours = []
    for _ in range(3):
        marks, evaluator, values = [time.perf_counter()], Evaluator(tensors, rate), []
        for formulas in generations:
            values.append(evaluator(formulas).cpu().numpy())
            marks.append(time.perf_counter())
        ours.append(np.diff(marks))
    measurements = []
    for label, formulas, found, seconds in zip(
        ("first", "next"), generations, values, np.median(ours, 0), strict=True
    ):
        by_clip = partial(evaluate_by_clip, formulas, signals, rate)
        theirs, expected = timed(by_clip, repeats=1, warm=False)
        # In float32, a few random formulas are mostly rounding error.
        assert np.isclose(found, expected, rtol=1e-2, atol=1e-6, equal_nan=True).mean() > 0.9
        measurements.append(
            Measurement(f"{name}, {label} generation", seconds, theirs, "NumPy loop")
        )
    return measurements


def bird_calls(device):
    return evaluation(
        "formulas on 400 calls of 80 ms at 32 kHz", chirps(400, 0.08, 32000), 32000, device
    )


def bat_calls(device):
    return evaluation(
        "formulas on 1,000 calls of 3 ms at 384 kHz", chirps(1000, 0.003, 384000), 384000, device
    )


def long_calls(device):
    return evaluation(
        "formulas on 100 calls of 1 s at 44.1 kHz", chirps(100, 1.0, 44100), 44100, device
    )


def tree_fitness(device):
    rng, labels = np.random.default_rng(0), np.arange(400) % 9
    values = (rng.normal(size=(64, 400)) + 2 * rng.normal(size=(64, 9))[:, labels]).astype(
        np.float32
    )
    fitness = TreeFitness(labels, None, 24, rng)

    def one_by_one():
        scores = np.empty((len(values), len(fitness.train)))
        for row, split in np.ndindex(scores.shape):
            column, train, test = values[row, :, None], fitness.train[split], fitness.test[split]
            tree = DecisionTreeClassifier(criterion="entropy").fit(column[train], labels[train])
            scores[row, split] = f1_score(labels[test], tree.predict(column[test]), average="macro")
        return scores.mean(1)

    (ours, found), (theirs, expected) = (
        timed(lambda: fitness(values)),
        timed(one_by_one, repeats=1, warm=False),
    )
    np.testing.assert_allclose(found, expected, atol=2e-3)
    return [Measurement("fitness of 64 formulas, 24 trees each", ours, theirs, "scikit-learn")]


def formula_values(device):
    """Every operator, from the file that the tests keep for format 1, on calls that fill FFTs of
    2,048 to 16,384.
    """
    formulas = FormulaSet.read(EVERY_OPERATOR)
    calls = [
        call for size in (2000, 8000) for call in chirps(100, size / formulas.rate, formulas.rate)
    ]
    return formulas.apply([torch.from_numpy(call + 0.05) for call in calls], device=device)


CASES = [bird_calls, bat_calls, long_calls, tree_fitness]
DEVICE_CHECKS = [formula_values]
