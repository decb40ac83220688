"""The `emobase` set: 26 contours and their deltas, 19 statistics of each."""

import math
from functools import partial, reduce

import numpy as np
import torch
from torch import Tensor
from torch.nn import Buffer

from torchcrowd.features.analysis import FeatureSet
from torchcrowd.features.frontend import (
    Framing,
    FrontEnd,
    LogMel,
    block_samples,
    by_blocks,
    padded,
    power_spectrum,
)
from torchcrowd.features.options import FeatureOptions
from torchcrowd.features.pauses import compiled
from torchcrowd.features.ragged import Ragged, power_of_two, quantiles, take_logs
from torchcrowd.features.spectral import cosine_basis

ORDER = 8  # of the linear predictor
CONTOURS = (
    "intensity",
    "loudness",
    *(f"mfcc{k}" for k in range(1, 13)),
    *(f"lsp{k}" for k in range(ORDER)),
    "zcr",
    "voiceProb",
    "F0",
    "F0env",
)
FUNCTIONALS = (
    "max", "min", "range", "maxPos", "minPos", "amean",
    "linregc1", "linregc2", "linregerrA", "linregerrQ",
    "stddev", "skewness", "kurtosis",
    "quartile1", "quartile2", "quartile3", "iqr1-2", "iqr2-3", "iqr1-3",
)  # fmt: skip

MAX_PITCH = 500.0
VOICING_CUTOFF = 0.55
PEAK_HEIGHT = 0.6
JUMP_TOLERANCE = 0.4
PITCH_FRAME_RATIO = 40 / 25
LIFTER = 22
LOG_MEL_FLOOR = -2 * math.log(32767)  # HTK's: one step of 16-bit audio
REFERENCE_INTENSITY = 1e-6
SIZES_PER_OCTAVE = 2


class Emobase(FeatureSet):
    """Columns are `<contour>_<functional>`, then `<contour>_de_<functional>`, as in openSMILE."""

    sample_seconds = 6e-8

    def __init__(self, settings: FeatureOptions) -> None:
        super().__init__(settings)
        self.log_mel = LogMel(settings)
        size = self.log_mel.framing.size
        self.framing = Framing(round(size * PITCH_FRAME_RATIO), self.log_mel.framing.hop)
        self.reach = self.framing.fft_size
        self.key = ("emobase", self.rate, self.log_mel.key)
        self.names = [
            f"{name}{delta}_{each}"
            for delta in ("", "_de")
            for name in CONTOURS
            for each in FUNCTIONALS
        ]

        window = torch.hamming_window(size, periodic=False)
        self.width = power_of_two(size + ORDER)
        # The first lags of the autocorrelation are cosine sums over the power spectrum.
        angles = 2 * math.pi * torch.fft.rfftfreq(self.width)
        cosines = angles.outer(torch.arange(ORDER + 1.0)).cos()
        cosines[1:-1] *= 2
        lifter = 1 + LIFTER / 2 * torch.sin(math.pi * torch.arange(1, 13) / LIFTER)
        pitch_window = torch.hamming_window(self.framing.size, periodic=False)
        self.weights = Buffer(window / window.sum())
        self.cosines = Buffer(cosines.repeat_interleave(2, dim=0).T.contiguous())
        self.liftered_basis = Buffer(cosine_basis(12, settings.mel_bands) * lifter)
        self.pitch_window = Buffer(padded(pitch_window, self.reach))

    def measure(self, front: FrontEnd) -> Ragged:
        """The contours before smoothing, with the raw pitch last and no envelope: [frames, 25]."""

        def short_frames(starts: Tensor) -> Tensor:
            frames = front.frames(starts, len(self.weights))
            crossings = _zero_crossing_rate(frames)
            lags = self._lags(front.emphasised_frames(starts, self.width))
            return torch.column_stack([frames.square_() @ self.weights, crossings, lags])

        def pitch_frames(starts: Tensor) -> Tensor:
            frames = front.frames(starts, self.reach).mul_(self.pitch_window)
            return _voicing_and_pitch(frames, self.rate)

        starts = front.starts(self.framing)
        short = by_blocks(short_frames, starts, self.width).values
        intensity, crossings, lags = short.split([1, 1, ORDER + 1], 1)
        spectra = self.log_mel(front)  # its frames are shorter, so it may have more
        log_mel = spectra.values.index_select(0, starts.spread(spectra.firsts) + starts.positions())
        contours = [
            intensity,
            (intensity / REFERENCE_INTENSITY) ** 0.3,
            log_mel[:, :-1].clamp_min(LOG_MEL_FLOOR) @ self.liftered_basis,
            line_spectral_frequencies(lags),
            crossings,
            by_blocks(pitch_frames, starts, 2 * self.reach).values,
        ]
        return starts.like(torch.cat(contours, dim=1))

    def _lags(self, frames: Tensor) -> Tensor:
        """[frames, 9]. The line spectral frequencies magnify rounding, so the order of these sums
        is part of the values that saved models know.
        """
        frames[:, len(self.weights) :] = 0
        squares = torch.view_as_real(torch.fft.rfft(frames)).square_().flatten(1)
        return reduce(torch.add, map(torch.mm, self.cosines.chunk(4, dim=1), squares.T.chunk(4))).T

    def contours(self, rows: Ragged) -> Ragged:
        """The 26 smoothed contours, from what `measure` gave."""
        raw_pitch = rows.values[:, -1].contiguous().cpu().numpy()
        pitch = _pitch_and_envelope(raw_pitch, rows.positions().cpu().numpy())
        contours = torch.hstack([rows.values[:, :-1], rows.values.new_tensor(pitch)])
        return rows.like(contours).filtered((1 / 3, 1 / 3, 1 / 3))

    def summarise(self, rows: Ragged) -> Tensor:
        contours = self.contours(rows)
        return torch.cat([functionals(contours), functionals(contours.deltas())], dim=1).flatten(1)


def _voicing_and_pitch(frames: Tensor, rate: int) -> Tensor:
    """Windowed, padded [frames, samples] to [frames, 2]: voicing probability, and pitch or 0."""
    lags = frames.shape[1] // 2
    shortest = min(max(int(rate / MAX_PITCH), 1), lags - 4)
    power = power_spectrum(frames)

    correlation = torch.fft.irfft(power)[:, :lags].abs()
    searched = correlation[:, shortest:]
    rising = (searched - correlation[:, shortest - 1 : -1]).sign_()
    voicing = rising.mul_(searched).amax(1).clamp_min(0) / correlation[:, 0].clamp_min(1e-30)

    take_logs(power[:, 1:-1])  # openSMILE leaves the two outer bins linear
    cepstrum = torch.fft.irfft(power)[:, :lags].abs()
    highest = cepstrum[:, shortest + 1 :].amax(1, keepdim=True)
    height = PEAK_HEIGHT * (highest + cepstrum.mean(1, keepdim=True))
    neighbours = torch.maximum(cepstrum[:, shortest + 1 : -2], cepstrum[:, shortest + 3 :])
    to_beat = neighbours.clamp_min_(height)
    is_peak = (cepstrum[:, shortest + 2 : -1] - to_beat).sign_()
    # The first high peak has the highest pitch. Signs and maxima are several times faster than
    # masks and argmax.
    pitches = rate / torch.arange(shortest + 2, lags - 1, device=frames.device)
    pitch = is_peak.mul_(pitches).amax(1).clamp_min(0)
    return torch.stack([voicing, pitch * (voicing >= VOICING_CUTOFF)], dim=1)


@compiled
def _pitch_and_envelope(raw: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """[frames, 2]: the smoothed pitch, and a slow average of it that holds through pauses.

    Smoothing drops isolated voiced frames, replaces jumps by the running mean, and averages the two
    frames before each. It starts afresh with each segment, where `positions` is 0.
    """
    result = np.zeros((len(raw), 2), np.float32)
    for frame, position in enumerate(positions):
        if not position:
            last = before_last = running = envelope = 0.0
        pitch = float(raw[frame])
        if pitch > 0:
            running = running or pitch
            is_jump = abs(pitch - running) >= JUMP_TOLERANCE * running
            step = (0.1 if is_jump else 0.3) * (pitch - running)
            pitch = running if is_jump else pitch
            running += step
        elif before_last == 0:
            last = 0.0
        smoothed = (last + before_last) / 2 if last and before_last else last
        if smoothed:
            envelope += 0.25 * (smoothed - envelope)
        result[frame, 0], result[frame, 1] = smoothed, envelope
        before_last, last = last, pitch
    return result


def functionals(contours: Ragged) -> Tensor:
    """[clips, contours, 19]. A constant has skewness and kurtosis 0.

    Time is counted in frames from the start of each segment, so a sound repeated after a pause
    keeps its slope and positions.
    """
    values, time = contours.values, contours.positions().float()
    result = values.new_empty(len(contours.counts), values.shape[1], len(FUNCTIONALS))
    # Clips of like length are described together, a shorter one's last frame repeated.
    sizes = (SIZES_PER_OCTAVE * contours.lengths.log2()).long()
    for clips in sizes == sizes.unique()[:, None]:
        lengths = contours.lengths[clips, None]
        steps = torch.arange(int(lengths.max()), device=values.device)
        rows = contours.firsts[clips, None] + steps.minimum(lengths - 1)
        # A long clip goes a few contours at a time.
        parts = values[rows].mT.split(max(1, block_samples(values.device) // rows.numel()), dim=1)
        describe = partial(_describe, time[rows[:, None]], (steps < lengths)[:, None])
        result[clips] = torch.hstack([describe(part.contiguous()) for part in parts])
    return result


def _describe(time: Tensor, is_inside: Tensor, values: Tensor) -> Tensor:
    """`values` is [clips, contours, frames], and the others are [clips, 1, frames]."""
    inside = is_inside.float()
    count = is_inside.sum(2)
    highest, highest_at = values.max(2)
    lowest, lowest_at = values.min(2)

    # Working in units of the range keeps the fourth power of a faint contour within float32.
    span = highest - lowest
    centred = (values - lowest[..., None]).div_(span.clamp_min(1e-30)[..., None]).mul_(inside)
    level = centred.sum(2) / count
    centred.sub_(level[..., None]).mul_(inside)
    squares = centred.square()
    variance = squares.sum(2) / count
    skewness = (squares * centred).sum(2) / count / variance.clamp_min(1e-12) ** 1.5
    kurtosis = squares.square_().sum(2) / count / variance.clamp_min(1e-12) ** 2

    middle = (time * inside).sum(2) / count
    offset_time = (time - middle[..., None]) * inside
    slope = (centred * offset_time).sum(2) / offset_time.square().sum(2).clamp_min(0.5)
    errors = centred.addcmul_(slope[..., None], offset_time, value=-1).abs_()
    mean = lowest + span * level
    fit = [slope * span, mean - slope * span * middle, errors.sum(2) / count * span]
    fit.append(errors.square_().sum(2) / count * span.square())

    unpadded = values.where(is_inside, torch.nan)
    q1, q2, q3 = quantiles(unpadded, count[..., None], 0.25, 0.5, 0.75).unbind(2)
    shape = [variance.sqrt() * span, skewness, kurtosis, q1, q2, q3, q2 - q1, q3 - q2, q3 - q1]
    positions = [time[:, 0].gather(1, frame) for frame in (highest_at, lowest_at)]
    return torch.stack([highest, lowest, span, *positions, mean, *fit, *shape], dim=2)


def line_spectral_frequencies(autocorrelation: Tensor) -> Tensor:
    """[frames, 9] lags to [frames, 8] rising angles in (0, pi).

    Silence gives evenly spaced ones.
    """
    predictor = _levinson(autocorrelation.double().T.contiguous())
    cosines = []
    for sign in (1, -1):
        # A(z) +- A(1/z) / z^9, divided by its trivial root, is symmetric: five coefficients
        # describe it.
        half = [predictor[0]]
        for k in range(1, 5):
            half.append(predictor[k] + sign * (predictor[ORDER + 1 - k] - half[-1]))
        # On the unit circle it is this quartic in x = 2 cos(angle).
        quartic = half[1], half[2] - 4, half[3] - 3 * half[1], half[4] - 2 * half[2] + 2
        cosines.append(_real_quartic_roots(*quartic) / 2)
    # The two polynomials' roots alternate.
    return torch.stack(cosines, dim=1).flatten(0, 1).clamp(-1, 1).acos().T.float()


def _levinson(lags: Tensor) -> Tensor:
    """[9, frames] lags to the inverse filter's coefficients, the first of them 1."""
    predictor = torch.zeros_like(lags)
    predictor[0] = 1
    error = lags[0].clamp_min(1e-30)
    for order in range(1, ORDER + 1):
        reflection = -(predictor[:order] * lags[1 : order + 1].flip(0)).sum(0) / error
        # Rounding must not make the filter unstable.
        reflection = reflection.clamp(-0.999999, 0.999999)
        predictor[1 : order + 1] += reflection * predictor[:order].flip(0)
        error = error * (1 - reflection.square())
    return predictor


def _real_quartic_roots(a: Tensor, b: Tensor, c: Tensor, d: Tensor) -> Tensor:
    """The roots of x^4 + a x^3 + b x^2 + c x + d, known to be real, largest first: [4, frames].

    Euler's method.
    """
    p = b - 3 * a**2 / 8
    q = c - a * b / 2 + a**3 / 8
    r = d - a * c / 4 + a**2 * b / 16 - 3 * (a**2) ** 2 / 256
    # The resolvent cubic z^3 + 2 p z^2 + (p^2 - 4 r) z - q^2 has three real roots, so it is solved
    # by cosines.
    radius = ((p**2 + 12 * r).clamp_min(1e-30) / 9).sqrt()
    angle = ((2 * p**3 / 27 - 8 * p * r / 3 + q**2) / (2 * radius**3)).clamp(-1, 1).acos() / 3
    large, middle, small = (
        (2 * radius * (angle - 2 * math.pi * k / 3).cos() - 2 * p / 3).clamp_min(0).sqrt()
        for k in range(3)
    )
    small = small.copysign(-q)
    roots = [
        large + middle + small,
        large - middle - small,
        middle - large - small,
        small - large - middle,
    ]
    return torch.stack(roots) / 2 - a / 4


def _zero_crossing_rate(frames: Tensor) -> Tensor:
    """As in openSMILE, a sample of 0 is a crossing unless its neighbours are on one side."""
    signs = frames.sign()
    before, here, after = signs[:, :-2], signs[:, 1:-1], signs[:, 2:]
    strict = -(before * here).clamp_max_(0).sum(1)
    through_zero = (before * after).clamp_min_(0).sub_(1).mul_(here.abs().sub_(1)).sum(1)
    return (strict + through_zero) / frames.shape[1]
