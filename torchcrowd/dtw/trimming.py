"""Finding a lone word or call in a file of its own.

`speech_mask` will not do: where no silence surrounds a word, it takes the word's weakest sounds for the noise.
Here a pause is a quiet, steady stretch at an edge of the file. Lengths count frames, which are shorter for short calls.
"""

import numpy as np

from torchcrowd.dtw.speech import SPEECH_LEVEL, runs_of

# A pause's least frames, least depth below the peak, and widest spread between its quartiles, both in dB.
# The shorter or less steady it is, the quieter it must be, or a word's fading end would pass for one.
PAUSES = ((24, 6, 1.5), (24, 20, 10), (24, 35, np.inf), (8, 15, 1))
SOUND_OVER_NOISE = 4  # dB
CLICK_FRAMES = 6


def sound_extent(log_spectrum: np.ndarray) -> tuple[int, int]:
    """The sound's first frame, and the one after its last, from log energies [frames, bands]."""
    digital_silence = (log_spectrum == log_spectrum.min()).all(1)
    if digital_silence.all():
        return 0, len(log_spectrum)
    heard = _without_clicks(runs_of(~digital_silence))
    first, end = int(heard[0, 0]), int(heard[-1, 1])
    power = np.exp(log_spectrum[first:end], dtype=np.float64)
    before, after = _opening_pause(power), _opening_pause(power[::-1])
    return (first + before, end - after) if before + after < len(power) else (first, end)


def _opening_pause(power: np.ndarray) -> int:
    """How many frames come before the sound. Each band has its own noise, so that hiss hides no vowel."""
    total = power.sum(1)
    for frames, depth, spread in PAUSES:
        noise = np.median(power[:frames], axis=0)
        levels = _decibels((power / noise).mean(1))
        runs = _without_clicks(runs_of(levels > SOUND_OVER_NOISE))
        if not len(runs) or _decibels(max(total[start:end].max() for start, end in runs) / noise.sum()) < depth:
            continue
        peaks = np.array([levels[start:end].max() for start, end in runs])
        onset = runs[peaks >= SPEECH_LEVEL * peaks.max()][0, 0]
        if onset >= frames and np.ptp(np.quantile(levels[:onset], [0.25, 0.75])) <= spread:
            return int(onset)
    return 0


def _decibels(ratio: np.ndarray) -> np.ndarray:
    return 10 * np.log10(ratio)


def _without_clicks(runs: np.ndarray) -> np.ndarray:
    """A click is brief, and under a third as long as the longest sound. So a call that is made of clicks stays."""
    lengths = runs[:, 1] - runs[:, 0]
    return runs[(lengths > CLICK_FRAMES) | (3 * lengths >= lengths.max(initial=0))]
