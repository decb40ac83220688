import contextlib
import re
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from torchcrowd import InputError
from torchcrowd.features.formulas.language import MAX_DEPTH, OPERATORS, Formula, X, check, parse


def constants(operator):
    return st.tuples(
        *(
            st.integers(one.low, one.high) if one.unit == "count" else st.floats(one.low, one.high)
            for one in operator.constants
        )
    )


@st.composite
def trees(draw, depth=4):
    """Any tree of operators with legal constants, well typed or not."""
    if not depth or not draw(st.integers(0, 5)):
        return X
    operator = draw(st.sampled_from(list(OPERATORS.values())))
    return Formula(
        operator,
        tuple(draw(trees(depth - 1)) for _ in range(operator.arity)),
        draw(constants(operator)),
    )


def structure(formula):
    return formula.operator, formula.constants, [structure(child) for child in formula.inputs]


@given(trees())
def test_printing_then_parsing_gives_the_same_tree(formula):
    for text in (formula.text, formula.text.replace(", ", "_"), formula.text.replace("(", " (\n ")):
        assert structure(parse(text)) == structure(formula)
    with contextlib.suppress(InputError):
        check(formula, 44100)


@settings(max_examples=200)
@given(
    trees(),
    st.integers(0, 80),
    st.integers(0, 5),
    st.text("x(),._-e019 Mean٣\0", max_size=4) | st.text(max_size=4),
)
def test_damaged_text_is_a_formula_or_an_input_error(formula, place, removed, added):
    try:
        damaged = parse(formula.text[:place] + added + formula.text[place + removed :])
    except InputError as error:
        assert str(error)
    else:
        assert parse(damaged.text) == damaged


def test_the_papers_spelling_is_read():
    assert (
        parse("Zcr(Skewness(SplitOverlap(x_32.0_0.5)))").text
        == "Zcr(Skewness(SplitOverlap(x, 32, 0.5)))"
    )
    assert (
        parse("Variance(PitchPraat(Abs(Bartlett(x))))").text
        == "Variance(PitchPraat(Abs(Bartlett(x)), 75, 600))"
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "expected x or an operator at character 1"),
        ("Mean(x", r"expected \) to close Mean at character 7"),
        ("Mean(x))", "expected the end"),
        ("Centriod(x)", "did you mean Centroid"),
        ("Mean(LpFilter(x))", "LpFilter's cutoff"),
        ("Mean(LpFilter(x, 1e999))", "must be from"),
        ("Mean(LpFilter(x, 9000))", r"below half the rate of its input \(8000 Hz\)"),
        ("Mean(BpFilter(x, 900, 800))", "first limit"),
        ("Nth(x, 1.5)", "a whole number"),
        ("Fft(x)", "gives frequency, not one number"),
        ("Mean(Mean(x))", "Mean acts on .* but is given a number"),
        ("Mean(MelBands(x, 8))", "acts on a frequency axis, but is given time"),
        ("Mean(Addition(x, Fft(x)))", "same axes"),
        ("Correlation(Part(x, 0, 0.5), Part(x, 0, 0.6))", "same axes and lengths"),
        ("Correlation(Fft(x), Spectrum(x, 4.096))", "same axes and lengths"),
        ("Mean(Mean(Split(x, 100)))", "frames of 1600000 points"),
        ("Mean(Autocorrelation(x, 3000))", "lags; the limit"),
        ("Mean(FilterBank(FilterBank(FilterBank(x, 2), 2), 2))", "4 axes"),
        (
            "Mean(Mean(Median(FilterBank(FilterBank(x, 64), 64))))",
            "operations per sample; the limit",
        ),
        ("Abs(" * MAX_DEPTH + "Mean(x)" + ")" * MAX_DEPTH, "deep"),
        ("Abs(" * 10**6, "characters, and the limit"),
    ],
    ids=lambda value: value[:40],
)
def test_faults_and_limits_are_named(text, message):
    with pytest.raises(InputError, match=message):
        check(parse(text), 16000)


def test_a_bushy_formula_is_refused():
    text = "Mean(x)"
    for _ in range(7):
        text = f"Addition({text},{text})"
    with pytest.raises(InputError, match="128 operators"):
        check(parse(text), 16000)


def test_the_manual_lists_every_operator_with_its_constants():
    manual = (Path(__file__).parents[3] / "docs" / "formulas.md").read_text(encoding="utf-8")
    first_cells = " ".join(re.findall(r"^\| ([^|]*)", manual, re.MULTILINE))
    listed = dict(re.findall(r"`(\w+)\((.*?)\)`", first_cells))
    assert listed == {
        name: ", ".join(
            ["v" if operator.arity == 1 else "a, b", *(one.name for one in operator.constants)]
        )
        for name, operator in OPERATORS.items()
    }
