"""Voicing from the autocorrelation and pitch from the cepstrum, as emobase defines them."""

import numba
import numpy as np
import torch
from torch import Tensor

from torchcrowd.features.frontend import power_spectrum
from torchcrowd.features.ragged import Ragged

MAX_PITCH = 500.0
VOICING_CUTOFF = 0.55
PEAK_HEIGHT = 0.6
JUMP_TOLERANCE = 0.4


def voicing_and_pitch(frames: Tensor, rate: int) -> Tensor:
    """Windowed, zero-padded [frames, samples] to [frames, 2]: voicing probability, and raw pitch or 0."""
    lags = frames.shape[1] // 2
    shortest = min(max(int(rate / MAX_PITCH), 1), lags - 4)
    power = power_spectrum(frames)

    correlation = torch.fft.irfft(power)[:, :lags].abs()
    searched = correlation[:, shortest:]
    rising = (searched - correlation[:, shortest - 1 : -1]).sign_()
    voicing = rising.mul_(searched).amax(1).clamp_min(0) / correlation[:, 0].clamp_min(1e-30)

    power[:, 1:-1].clamp_min_(1e-30).log_()  # openSMILE leaves the two outer bins linear
    cepstrum = torch.fft.irfft(power)[:, :lags].abs()
    height = PEAK_HEIGHT * (cepstrum[:, shortest + 1 :].amax(1, keepdim=True) + cepstrum.mean(1, keepdim=True))
    to_beat = torch.maximum(cepstrum[:, shortest + 1 : -2], cepstrum[:, shortest + 3 :]).clamp_min_(height)
    is_peak = (cepstrum[:, shortest + 2 : -1] - to_beat).sign_()
    # The first high peak has the highest pitch. Signs and maxima are several times faster than masks and argmax.
    pitches = rate / torch.arange(shortest + 2, lags - 1, device=frames.device)
    pitch = is_peak.mul_(pitches).amax(1).clamp_min(0)
    return torch.stack([voicing, pitch * (voicing >= VOICING_CUTOFF)], dim=1)


def pitch_and_envelope(raw_pitch: Ragged) -> Tensor:
    """Raw pitch [frames] to [frames, 2]: the smoothed pitch, and a slow average that holds through pauses."""
    smoothed = _smooth(np.ascontiguousarray(raw_pitch.values.cpu().numpy()), np.array(raw_pitch.counts))
    return torch.from_numpy(smoothed).to(raw_pitch.values.device)


@numba.njit(cache=True, nogil=True)
def _smooth(raw: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Drop lone voiced frames, replace jumps by the running mean, and average the two frames before each."""
    result = np.zeros((len(raw), 2), np.float32)
    first = 0
    for count in counts:
        last = before_last = running = envelope = 0.0
        for frame in range(first, first + count):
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
        first += count
    return result
