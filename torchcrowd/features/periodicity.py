"""How regularly a voice repeats, as Praat measures it.

Pitch and harmonicity follow Boersma's autocorrelation and cross-correlation methods. The pitch then
guides the search for glottal pulses, which give jitter and shimmer.
"""

import math

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import Buffer
from torch.nn.functional import pad

from torchcrowd.features.frontend import Framing, FrontEnd, padded, power_spectrum
from torchcrowd.features.pauses import compiled
from torchcrowd.features.ragged import Ragged, first_greatest, power_of_two

PERIODS_PER_FRAME = 3
# Praat's defaults.
SILENCE_THRESHOLD, VOICING_THRESHOLD = 0.03, 0.45
OCTAVE_COST, OCTAVE_JUMP_COST, VOICING_CHANGE_COST = 0.01, 0.35, 0.14
CANDIDATES = 10

SINC_REACH, SUBSTEPS = 12, 8
HIGHEST_CORRELATION = 1 - 1e-6  # 60 dB, the limit of float32

SHORTEST_STEP, LONGEST_STEP = 0.8, 1.25  # as shares of the tracked period
MIN_CORRELATION = 0.3
AMPLITUDE_REACH = 0.2  # of the period on either side

PERTURBATIONS = ("jitter_local", "jitter_ppq5", "shimmer_local", "shimmer_apq5")
# Neighbours that differ by more are a tracking fault or a break, not perturbation. Praat's
# defaults.
PERIOD_FACTOR, AMPLITUDE_FACTOR = 1.3, 1.6


class PitchTracker(nn.Module):
    """The best path through the peaks of each frame's window-corrected autocorrelation."""

    def __init__(self, rate: int, floor: float, ceiling: float, framing: Framing) -> None:
        super().__init__()
        self.size = framing.size
        self.shortest = rate / ceiling
        self.longest = math.ceil(rate / floor)
        # The costs are stated for frames 10 ms apart. A call so high that its frames are shorter
        # changes faster too.
        self.costs_scale = min(0.01 * rate, self.size) / framing.hop
        self.width = power_of_two(self.size + self.longest + 2)
        window = padded(torch.hann_window(self.size + 2, periodic=False)[1:-1], self.width)
        self.window = Buffer(window)
        self.window_correlation = Buffer(self._correlation(window[None])[0])

    def forward(self, front: FrontEnd, starts: Ragged) -> tuple[Tensor, ...]:
        """Three [frames]: the period, the peak amplitude, and that as a share of the clip's peak.

        The period is in samples, and NaN if the frame is unvoiced.
        """
        rows = front.map_frames(self._measure, starts, self.width).values
        peaks = rows[:, 0].clone()
        by_clip = front.by_clip(starts.like(peaks))
        level = peaks / by_clip.spread(by_clip.max()).clamp_min(1e-30)
        rows[:, 0] = level
        contours = starts.like(rows.cpu()).split()
        periods = [_track(contour.numpy(), self.shortest, self.costs_scale) for contour in contours]
        return rows.new_tensor(np.concatenate(periods)), peaks, level

    def _measure(self, frames: Tensor) -> Tensor:
        """The peak of each frame's middle period, then its correlations from lag 0."""
        frames -= frames[:, : self.size].mean(1, keepdim=True)
        peak = frames[:, self.size // 3 : 2 * self.size // 3].abs().amax(1)
        correlation = self._correlation(frames.mul_(self.window))
        return torch.column_stack([peak, correlation / self.window_correlation])

    def _correlation(self, frames: Tensor) -> Tensor:
        lags = torch.fft.irfft(power_spectrum(frames))[:, : self.longest + 2]
        return lags / lags[:, :1].clamp_min(1e-30)


@compiled
def _parabola_peak(before: float, middle: float, after: float) -> tuple[float, float]:
    """The top of the parabola through three points: its offset from the middle, and its height."""
    curvature = 2 * middle - before - after
    offset = (after - before) / (2 * curvature) if curvature > 0 else 0.0
    return offset, middle + (after - before) * offset / 4


@compiled
def _track(rows: np.ndarray, shortest: float, scale: float) -> np.ndarray:
    """Each frame's period on a clip's best path. A row has its level, then its correlations."""
    # Candidate 0 of every frame is "unvoiced". The others are placed by their octaves below the
    # ceiling.
    scores = np.full((len(rows), CANDIDATES), -np.inf)
    octaves = np.zeros_like(scores)
    for frame, row in enumerate(rows):
        quietness = 2 - row[0] * (1 + VOICING_THRESHOLD) / SILENCE_THRESHOLD
        scores[frame, 0] = VOICING_THRESHOLD + max(quietness, 0)
        _find_candidates(row[1:], shortest, scores[frame], octaves[frame])
    periods = np.empty(len(rows))
    for frame, choice in enumerate(_best_path(scores, octaves, scale)):
        periods[frame] = shortest * 2 ** octaves[frame, choice] if choice else np.nan
    return periods


@compiled
def _find_candidates(
    r: np.ndarray, shortest: float, scores: np.ndarray, octaves: np.ndarray
) -> None:
    """Fill positions 1 onwards with the best peaks of the correlation `r`."""
    for lag in range(max(int(shortest), 2), len(r) - 1):
        if r[lag] > VOICING_THRESHOLD / 2 and r[lag] > r[lag - 1] and r[lag] >= r[lag + 1]:
            offset, strength = _parabola_peak(r[lag - 1], r[lag], r[lag + 1])
            strength = min(strength, 1 / strength)  # the window's correction can overshoot 1
            octave = math.log2((lag + offset) / shortest)
            score = strength - OCTAVE_COST * octave
            weakest = 1 + scores[1:].argmin()
            if octave >= 0 and score > scores[weakest]:
                scores[weakest], octaves[weakest] = score, octave


@compiled
def _best_path(scores: np.ndarray, octaves: np.ndarray, scale: float) -> np.ndarray:
    """Viterbi: each frame's candidate. `scores` become running totals."""
    came_from = np.zeros(scores.shape, np.int64)
    for frame in range(1, len(scores)):
        for now in range(CANDIDATES):
            if scores[frame, now] == -np.inf:
                break
            best = -np.inf
            for before in range(CANDIDATES):
                if now and before:
                    cost = OCTAVE_JUMP_COST * abs(octaves[frame, now] - octaves[frame - 1, before])
                else:
                    cost = VOICING_CHANGE_COST if now or before else 0.0
                if scores[frame - 1, before] - scale * cost > best:
                    best = scores[frame - 1, before] - scale * cost
                    came_from[frame, now] = before
            scores[frame, now] += best
    path = np.full(len(scores), scores[-1].argmax())
    for frame in range(len(scores) - 1, 0, -1):
        path[frame - 1] = came_from[frame, path[frame]]
    return path


class Harmonicity(nn.Module):
    """[frames, width] to [frames]: the highest normalised cross-correlation in the pitch range."""

    def __init__(self, rate: int, floor: float, ceiling: float) -> None:
        super().__init__()
        self.size = math.ceil(rate / floor)
        self.shortest = max(int(rate / ceiling), 2)
        self.lags = self.size + SINC_REACH + 2
        self.span = self.size + self.lags - 1
        self.width = power_of_two(self.span)
        # A parabola through whole lags is too coarse for a clean voice, whose correlation is 0.999.
        offsets = torch.linspace(-1, 1, 2 * SUBSTEPS + 1)
        distance = torch.arange(-SINC_REACH, SINC_REACH + 1)[:, None] - offsets
        kernel = distance.sinc() * torch.cos(math.pi / 2 * distance / (SINC_REACH + 1)) ** 4
        self.interpolator = Buffer(kernel / kernel.sum(0))

    def forward(self, frames: Tensor) -> Tensor:
        frames -= frames[:, : self.span].mean(1, keepdim=True)
        frames[:, self.span :] = 0
        opening = torch.fft.rfft(frames[:, : self.size], self.width)
        spectra = torch.fft.rfft(frames).mul_(opening.conj_physical_())
        running = pad(frames[:, : self.span].square(), (1, 0)).cumsum_(1)
        energies = running[:, self.size :] - running[:, : self.lags]
        norms = energies.clamp_min_(1e-6 * running[:, -1:] + 1e-30).sqrt_()
        correlation = torch.fft.irfft(spectra)[:, : self.lags].div_(norms).div_(norms[:, :1])

        near = correlation[:, self.shortest - 1 : self.size + 2]
        best = self.shortest + first_greatest(_peak_heights(near))[:, None]
        around = (best + torch.arange(-SINC_REACH, SINC_REACH + 1, device=frames.device)).abs()
        return _peak_heights(correlation.gather(1, around) @ self.interpolator).amax(1)


def _peak_heights(values: Tensor) -> Tensor:
    """For each inner column, the top of the parabola through its neighbours; 0 if no peak."""
    before, middle, after = values[:, :-2], values[:, 1:-1], values[:, 2:]
    rise, fall = middle - before, middle - after
    heights = (rise - fall).square_().div_((rise + fall).clamp_min_(1e-12).mul_(8)).add_(middle)
    return heights.mul_(torch.minimum(rise, fall).sign_().add_(1).clamp_max_(1))


def hnr_decibels(correlation: Tensor) -> Tensor:
    """The ratio of the periodic share of the power to the rest.

    A correlation over 1 is reflected below it.
    """
    reflected = torch.minimum(correlation, 1 / correlation)
    share = reflected.clamp(1 - HIGHEST_CORRELATION, HIGHEST_CORRELATION)
    return 10 * (share / (1 - share)).log10()


@compiled
def find_pulses(
    wave: np.ndarray, periods: np.ndarray, top: int, centre: int, hop: int
) -> np.ndarray:
    """[pulses, 3]: each pulse's frame, the samples since the one before, and its amplitude.

    `periods` has each frame's, or NaN if it is unvoiced. The wave's first frame is number `top`,
    and is centred on sample `centre`. Periods and amplitudes are NaN where a voiced run begins or
    ends.
    """
    rows = []
    first = 0  # of the run
    for stop in range(len(periods) + 1):
        if stop < len(periods) and not math.isnan(periods[stop]):
            continue
        if stop > first:
            origin = centre + first * hop
            times = _run_pulses(wave, origin, periods[first:stop], hop)
            for k, time in enumerate(times):
                frame = min(max(first + round((time - origin) / hop), first), stop - 1)
                before = time - times[k - 1] if k else np.nan
                after = times[k + 1] - time if k + 1 < len(times) else np.nan
                rows.append((float(top + frame), before, _amplitude(wave, time, before, after)))
        first = stop + 1
    return np.array(rows) if rows else np.empty((0, 3))


@compiled
def _run_pulses(wave: np.ndarray, centre: float, periods: np.ndarray, hop: int) -> np.ndarray:
    """Pulse times in one voiced run, walking both ways from the highest sample near its middle."""
    middle = centre + (len(periods) - 1) * hop / 2
    half = periods[len(periods) // 2] / 2
    low, high = max(int(middle - half), 0), min(int(middle + half) + 2, len(wave))
    if low >= high:
        return np.empty(0)
    anchor = float(low + np.abs(wave[low:high]).argmax())
    times = [anchor]
    for direction in (1, -1):
        time = anchor
        while True:
            frame = min(max((time - centre) / hop, 0.0), len(periods) - 1.0)
            below = int(frame)
            above = min(below + 1, len(periods) - 1)
            period = periods[below] + (frame - below) * (periods[above] - periods[below])
            step, correlation = _best_step(wave, round(time), period, direction)
            time += direction * step
            if not -0.5 <= (time - centre) / hop <= len(periods) - 0.5:
                break
            if correlation > MIN_CORRELATION:
                times.append(time)
        times.reverse()  # so that the anchor comes last, and in the end the latest pulse
    return np.array(times)


@compiled
def _best_step(wave: np.ndarray, sample: int, period: float, direction: int) -> tuple[float, float]:
    """How far away the cycle at `sample` best repeats, and how well; (period, -1) if nowhere."""
    half = round(period / 2)
    nearest = int(SHORTEST_STEP * period)
    furthest = math.ceil(LONGEST_STEP * period)
    best_step, best = period, -1.0
    far = sample + direction * furthest
    if min(sample, far) < half or max(sample, far) + half >= len(wave):
        return best_step, best
    cycle = wave[sample - half : sample + half + 1]
    before = middle = np.inf
    for step in range(nearest, furthest + 1):
        start = sample + direction * step - half
        after = _correlation(cycle, wave[start : start + len(cycle)])
        if before <= middle >= after and middle < np.inf:
            offset, height = _parabola_peak(before, middle, after)
            if height > best:
                best_step, best = step - 1 + offset, height
        before, middle = middle, after
    return best_step, best


@compiled(fastmath=True)
def _correlation(a: np.ndarray, b: np.ndarray) -> float:
    ab = aa = bb = np.float32(0)
    for k in range(len(a)):
        ab += a[k] * b[k]
        aa += a[k] * a[k]
        bb += b[k] * b[k]
    return np.float64(ab) / math.sqrt(np.float64(aa) * bb) if aa > 0 and bb > 0 else 0.0


@compiled
def _amplitude(wave: np.ndarray, time: float, before: float, after: float) -> float:
    """The RMS under a Hann window around the pulse."""
    if math.isnan(before + after):
        return np.nan
    left, right = AMPLITUDE_REACH * before, AMPLITUDE_REACH * after
    energy = weight = 0.0
    for sample in range(max(math.ceil(time - left), 0), min(int(time + right) + 1, len(wave))):
        reach = left if sample < time else right
        window = 0.5 + 0.5 * math.cos(math.pi * (sample - time) / reach)
        energy += (window * wave[sample]) ** 2
        weight += window**2
    return math.sqrt(energy / weight) if energy > 0 else np.nan


def perturbation_sums(periods: Tensor, amplitudes: Tensor) -> Tensor:
    """[pulses, 12]: each pulse's share of the sums that `perturbations` takes.

    `periods[k]` ends at pulse k, and is NaN at the first pulse of a voiced run.
    """
    extended = pad(periods, (1, 1), value=torch.nan)
    before, after = extended[:-2], extended[2:]
    is_regular = _within(periods, after, PERIOD_FACTOR)
    periods = periods.where(is_regular | _within(periods, before, PERIOD_FACTOR), torch.nan)
    amplitudes = amplitudes.where(is_regular, torch.nan)
    columns = _terms(periods, PERIOD_FACTOR) + _terms(amplitudes, AMPLITUDE_FACTOR)
    terms = torch.stack(columns, dim=1)
    return torch.cat([terms.nan_to_num(0), terms.isfinite()], dim=1)


def perturbations(sums: Tensor) -> Tensor:
    """[clips, 12] to [clips, PERTURBATIONS]: mean differences as fractions of the mean size."""
    totals, counts = sums.chunk(2, dim=1)
    means = (totals / counts).view(-1, 2, 3)
    return (means[..., 1:] / means[..., :1]).flatten(1)


def _terms(values: Tensor, factor: float) -> list[Tensor]:
    """The values, the differences between neighbours, and those from the mean of five."""
    pairs, fives = _runs(values, 2, factor), _runs(values, 5, factor)
    return [values, (pairs[:, 1] - pairs[:, 0]).abs(), (fives[:, 2] - fives.mean(1)).abs()]


def _runs(values: Tensor, length: int, factor: float) -> Tensor:
    """[pulses, length]: the values that end at each pulse; NaN if neighbours differ too much."""
    runs = pad(values, (length, 0), value=torch.nan).unfold(0, length, 1)[1:]
    return runs.where(_within(runs[:, 1:], runs[:, :-1], factor).all(1, keepdim=True), torch.nan)


def _within(a: Tensor, b: Tensor, factor: float) -> Tensor:
    return (a <= factor * b) & (b <= factor * a)
