import numpy as np
import pytest
import torch
from oracles.formulas import evaluate_by_clip, value_of
from scipy import fft, signal, stats

from torchcrowd.features.formulas.formula_set import Evaluator
from torchcrowd.features.formulas.language import OPERATORS, analyse, parse
from torchcrowd.features.formulas.series import FormulaError, Series

RATE = 16000
CONSTANTS = {
    "Hz": (700, 3100),
    "seconds": (0.0025,),
    "fraction": (0.3, 0.7),
    "count": (5,),
    "number": (1.5,),
}
# Ragged and fixed last axes of every kind, with the ragged axis in each place.
INPUTS = [
    "x",
    "Split(x, 0.004)",
    "FilterBank(x, 2)",
    "Fft(x)",
    "Band(Spectrogram(x, 0.004), 500, 6000)",
    "Mean(x)",
]


def noise(*lengths, seed=0):
    rng = np.random.default_rng(seed)
    return [rng.normal(size=length) * 10.0 ** -(row % 4) for row, length in enumerate(lengths)]


def applications(operator):
    values = [
        CONSTANTS[one.unit][k % len(CONSTANTS[one.unit])]
        for k, one in enumerate(operator.constants)
    ]
    for inner in INPUTS:
        arguments = [inner, *[f"Tanh(Abs({inner}))"] * (operator.arity - 1), *map(str, values)]
        formula = parse(f"{operator.name}({', '.join(arguments)})")
        try:
            analyse(formula, RATE)
        except FormulaError:
            continue
        yield formula


def batched(formula, batch):
    if formula.operator is None:
        return batch
    return formula.operator(
        *(batched(child, batch) for child in formula.inputs), *formula.constants
    )


def number(text, samples, rate=RATE):
    return Evaluator([torch.tensor(samples)], rate)([parse(text)]).item()


def test_there_are_at_least_fifty_operators():
    assert len(OPERATORS) >= 50


@pytest.mark.parametrize("name", OPERATORS)
@pytest.mark.parametrize("lengths", [(512, 257, 300, 431), (3, 4)])
def test_every_value_of_a_ragged_batch_matches_numpy_on_the_clip_alone(
    name, lengths, device, meta_default
):
    signals, formulas = noise(*lengths), list(applications(OPERATORS[name]))
    tensors = [torch.tensor(samples, device=device) for samples in signals]
    assert formulas
    for formula in formulas:
        with meta_default:
            result = batched(formula, Series.from_signals(tensors, RATE))
        for row, samples in enumerate(signals):
            with np.errstate(all="ignore"):
                expected = value_of(formula, samples, RATE).data
            sizes = [
                int(result.extent.lengths[row]) if axis.ragged else axis.size
                for axis in result.shape
            ]
            actual = result.values[row][tuple(map(slice, sizes))].cpu().numpy()
            np.testing.assert_allclose(
                actual, expected, rtol=1e-6, atol=1e-9, strict=True, err_msg=formula.text
            )
        assert all(
            np.array_equal(tensor.cpu(), samples)
            for tensor, samples in zip(tensors, signals, strict=True)
        )


@pytest.mark.parametrize("name", OPERATORS)
def test_operators_leave_their_cached_inputs_unchanged(name):
    batch = Series.from_signals([torch.tensor(samples) for samples in noise(300, 400)], RATE)
    for formula in applications(OPERATORS[name]):
        inputs = [batched(child, batch) for child in formula.inputs]
        before = [series.values.clone() for series in inputs]
        formula.operator(*inputs, *formula.constants)
        for series, values in zip(inputs, before, strict=True):
            torch.testing.assert_close(series.values, values, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("text", "reference"),
    [
        ("Skewness(x)", stats.skew),
        ("Kurtosis(x)", stats.kurtosis),
        ("Iqr(x)", stats.iqr),
        ("Entropy(x)", lambda x: stats.entropy(abs(x))),
        ("Flatness(x)", lambda x: stats.gmean(abs(x)) / abs(x).mean()),
        ("Slope(x)", lambda x: stats.linregress(np.arange(len(x)) / RATE, x).slope),
        ("Cosine(x, 3)", lambda x: fft.dct(x)[3] / (2 * len(x))),
        ("Correlation(x, Square(x))", lambda x: stats.pearsonr(x, x**2).statistic),
        ("Nth(Autocorrelation(x, 0.01), 7)", lambda x: (c := x - x.mean())[7:] @ c[:-7] / (c @ c)),
        (
            "Nth(Spectrum(x, 0.004), 5)",
            lambda x: (
                np.hanning(64).sum()
                * np.sqrt(
                    signal.welch(x, window=np.hanning(64), detrend=False, scaling="spectrum")[1][5]
                    / 2
                )
            ),
        ),
    ],
)
def test_statistics_match_scipys_own(text, reference):
    (samples,) = noise(1000)
    assert number(text, samples) == pytest.approx(reference(samples), rel=1e-9)


@pytest.mark.parametrize(
    ("rate", "seconds", "hertz"), [(16000, 0.5, 220), (48000, 0.5, 220), (384000, 0.003, 45000)]
)
def test_frequencies_are_in_hertz_and_times_in_seconds_at_any_rate(rate, seconds, hertz):
    tone = np.sin(2 * np.pi * hertz * np.arange(round(rate * seconds)) / rate)
    limits = f"{hertz / 2}, {hertz * 2}"
    for text in (f"Pitch(x, {limits})", f"Median(PitchPraat(x, {limits}))", "MaxPos(Fft(x))"):
        assert number(text, tone, rate) == pytest.approx(hertz, rel=0.02), text
    assert number("Zcr(x)", tone, rate) == pytest.approx(2 * hertz, rel=0.01)
    assert number("Length(x)", tone, rate) == pytest.approx(seconds)
    assert number(f"Rms(BpFilter(x, {limits}))", tone, rate) == pytest.approx(0.5**0.5, rel=0.02)
    assert number(f"Rms(HpFilter(x, {hertz * 2}))", tone, rate) < 0.03


def test_the_cache_stays_within_its_bytes_and_changes_no_value():
    signals = noise(*range(200, 1400, 100))
    formulas = [
        parse(f"Centroid(Db(MelBands(Spectrum(x, 0.004), {bands})))") for bands in range(2, 40)
    ]
    tensors = list(map(torch.tensor, signals))
    small = Evaluator(tensors, RATE, cache_bytes=50_000)
    for evaluator in (
        small,
        small,
        Evaluator(tensors, RATE, cache_bytes=0),
        Evaluator(tensors, RATE),
    ):
        np.testing.assert_allclose(evaluator(formulas), evaluate_by_clip(formulas, signals, RATE))
    assert 0 < sum(batch.used for batch in small._batches) <= 50_000


def test_a_shared_subexpression_is_computed_once(monkeypatch):
    transforms, rfft = [], torch.fft.rfft
    monkeypatch.setattr(
        torch.fft, "rfft", lambda *arguments: transforms.append(1) or rfft(*arguments)
    )
    evaluator = Evaluator(list(map(torch.tensor, noise(300, 400))), RATE)
    evaluator([parse("Centroid(Fft(x))"), parse("Max(Db(Fft(x)))")])
    evaluator([parse("Entropy(Fft(x))")])
    assert len(transforms) == 1


def test_a_small_memory_budget_changes_no_value(monkeypatch, meta_default):
    monkeypatch.setattr("torchcrowd.devices.CPU_BUDGET", 300_000)
    signals, formulas = (
        noise(*range(300, 1000, 50)),
        [parse("Max(Rms(FilterBank(x, 8)))"), parse("Rms(x)")],
    )
    tensors = list(map(torch.tensor, signals))
    with meta_default:
        values = Evaluator(tensors, RATE)(formulas)
    np.testing.assert_allclose(values, evaluate_by_clip(formulas, signals, RATE))


def test_a_clip_too_long_for_a_formula_is_refused_before_it_is_computed():
    with pytest.raises(ValueError, match=r"262 s is too long .* manifest"):
        Evaluator([torch.zeros(2**22)], RATE)([parse("Max(Rms(FilterBank(x, 64)))")])
