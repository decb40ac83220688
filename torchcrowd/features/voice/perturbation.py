"""Jitter and shimmer: how much each cycle's length and amplitude differ from its neighbours'."""

import torch
from torch import Tensor
from torch.nn.functional import pad

PERTURBATIONS = ("jitter_local", "jitter_ppq5", "shimmer_local", "shimmer_apq5")
# Neighbours that differ by more are a tracking fault or a break, not perturbation. Praat's defaults.
PERIOD_FACTOR, AMPLITUDE_FACTOR = 1.3, 1.6


def perturbation_sums(periods: Tensor, amplitudes: Tensor) -> Tensor:
    """[pulses, 12]: each pulse's share of the sums that `perturbations` takes.

    `periods[k]` ends at pulse k, and is NaN at the first pulse of a stretch.
    """
    before, after = pad(periods, (1, 0), value=torch.nan)[:-1], pad(periods, (0, 1), value=torch.nan)[1:]
    is_regular = _within(periods, after, PERIOD_FACTOR)
    periods = periods.where(is_regular | _within(periods, before, PERIOD_FACTOR), torch.nan)
    amplitudes = amplitudes.where(is_regular, torch.nan)
    terms = torch.stack(_terms(periods, PERIOD_FACTOR) + _terms(amplitudes, AMPLITUDE_FACTOR), dim=1)
    return torch.cat([terms.nan_to_num(0), terms.isfinite()], dim=1)


def perturbations(sums: Tensor) -> Tensor:
    """[clips, 12] to [clips, PERTURBATIONS]: mean differences as fractions of the mean size."""
    totals, counts = sums.chunk(2, dim=1)
    means = (totals / counts).view(-1, 2, 3)
    return (means[..., 1:] / means[..., :1]).flatten(1)


def _terms(values: Tensor, factor: float) -> list[Tensor]:
    """The values, the differences between neighbours, and each one's difference from the mean of five."""
    pairs, fives = _runs(values, 2, factor), _runs(values, 5, factor)
    return [values, (pairs[:, 1] - pairs[:, 0]).abs(), (fives[:, 2] - fives.mean(1)).abs()]


def _runs(values: Tensor, length: int, factor: float) -> Tensor:
    """[pulses, length]: the values that end at each pulse, or NaN if two neighbours among them differ too much."""
    runs = pad(values, (length, 0), value=torch.nan).unfold(0, length, 1)[1:]
    return runs.where(_within(runs[:, 1:], runs[:, :-1], factor).all(1, keepdim=True), torch.nan)


def _within(a: Tensor, b: Tensor, factor: float) -> Tensor:
    return (a <= factor * b) & (b <= factor * a)
