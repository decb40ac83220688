"""Numbers that stand for "no value", such as -99 or 999: those that --missing names, and those that it should."""

from collections.abc import Callable, Collection

import numpy as np

from torchcrowd.errors import InputError

# What SPSS, Stata and REDCap code books use for "missing", "refused" and "not applicable".
_NINES = [float("9" * digits) for digits in range(2, 10)]
_LARGE = [*_NINES, 99.9, 99.99, 999.9, 999.99, 9999.9, 777, 888, 997, 998, 7777, 8888, 9997, 9998]
FEATURE_CODES = (*_LARGE, *(-code for code in _LARGE), -9, -1)
RATING_CODES = (*FEATURE_CODES, 9, 77, 88, 97, 98, -7, -8, -77, -88, -97, -98)

OFTEN = 3  # uses of one value that are no accident
ENOUGH_VALUES = 10  # to show a column's range


def unmistakable(code: float) -> bool:
    """Few measurements come to exactly this, whereas 9, 99 and -1 are everyday values."""
    return code <= -99 or code >= 999


def codes_among_ratings(values: np.ndarray, uses: np.ndarray, *, nominal: bool) -> list[float]:
    """The usual codes that lie off the scale of the other ratings. `uses` counts each of the `values`."""
    said = ~np.isnan(values)
    values, position = np.unique(values[said], return_inverse=True)
    uses = np.bincount(position, uses[said])
    # Classes may be numbered in any way, so only the plainest codes count among them.
    usual = np.isin(values, [code for code in RATING_CODES if not nominal or code <= -9 or code >= 99])
    scale, scale_uses = values[~usual], uses[~usual]
    if len(scale) < 2:
        return []
    # Taken from the inside out, so that a real 88 brings a real 99 within reach.
    suspects = sorted(zip(values[usual], uses[usual], strict=True), key=lambda pair: _gap(pair[0], scale))
    codes = []
    for code, count in suspects:
        gap, nearest = _gap(code, scale), np.abs(scale - code).argmin()
        far = gap >= np.ptp(scale) and gap > np.diff(np.sort(scale)).max()
        # On a scale whose every grade is used, such as 1 to 7, a much-used 9 has skipped one.
        full = len(scale) == np.ptp(scale) + 1 and not (scale % 1).any()
        skips = full and gap > 1 and min(count, scale_uses[nearest]) > OFTEN
        known_range = uses.sum() >= ENOUGH_VALUES or unmistakable(code)
        # The uses of a scale from -3 to 3 may simply peter out at -1.
        zeros, ones = scale_uses[scale == 0].sum(), scale_uses[scale == 1].sum()
        peters_out = code == -1 and count < zeros < 0.8 * ones
        if known_range and (far or skips or (_lone_negative(code, count, scale) and not peters_out)):
            codes.append(float(code))
        else:
            scale, scale_uses = np.append(scale, code), np.append(scale_uses, count)
    return codes


def codes_in_feature(column: np.ndarray, named: Collection[float]) -> list[float]:
    """The usual codes, and the `named` ones, that do not belong with a feature's other values.

    A named marker may be meant for the ratings: --missing 9 must not blank a count of nine.
    """
    suspect = np.isin(column, [*FEATURE_CODES, *named])
    others = column[~suspect & ~np.isnan(column)]
    found = zip(*np.unique(column[suspect], return_counts=True), strict=True)
    return [float(code) for code, count in found if _is_feature_code(code, count, others, code in named)]


def _is_feature_code(code: float, count: int, others: np.ndarray, is_named: bool) -> bool:
    distinct, uses = np.unique(others, return_counts=True)
    if unmistakable(code) and (is_named or len(distinct) < 2):
        return True
    if len(distinct) < 2 or (len(others) < ENOUGH_VALUES and not (is_named or unmistakable(code))):
        return False
    gap, spread, fractional = _gap(code, distinct), np.ptp(distinct), (others % 1 != 0).mean() > 0.5
    if is_named:
        exact_hit = fractional and code != 0
        if exact_hit or gap > spread / 2:
            return True
    # Counts, and differences of them, may well dip to -1.
    if _lone_negative(code, count, distinct) and (code != -1 or fractional or is_named):
        return True
    if abs(code) < 99:
        return count >= OFTEN and fractional and gap > spread
    if fractional:
        spike = abs(code) >= 999 and count >= OFTEN * uses.max()
        return spike or gap > (spread / 4 if count >= OFTEN else spread)
    # A long-tailed count can reach 99 or 999 by itself, though not several times.
    long_tailed = np.ptp(np.percentile(others, [5, 95])) < spread / 2
    return gap > spread if count >= OFTEN else gap > spread * (20 if long_tailed else 2)


def _gap(code: float, values: np.ndarray) -> float:
    """How far outside the values' range the code lies."""
    return float(max(values.min() - code, code - values.max(), 0))


def _lone_negative(code: float, count: float, values: np.ndarray) -> bool:
    """A scale with two poles would have other negative values, or be as short as -1, 0, 1."""
    if code >= 0 or values.min() < 0:
        return False
    return code <= -99 or (count >= OFTEN and values.max() >= 3)


def refuse_codes(codes: list[float], locate: Callable[[float], str], named: Collection[object]) -> None:
    """`locate` gives the place of a code's first use; `named` are the markers that --missing has already."""
    if codes:
        spelt = [f"{code:.12g}" for code in codes]
        raise InputError(
            f"{locate(codes[0])}: {spelt[0]} does not fit the other values, and looks like a code for "
            f'`missing`. If it is, pass --missing "[{",".join([*map(str, named), *spelt])}]"; if every value is real, '
            'pass --missing "[]".'
        )
