"""Synthetic sustained vowels: a source of uneven pulses and breath noise, through a vocal tract."""

import numpy as np

RATE = 16_000
OVERSAMPLING = 16  # pulses fall between samples, or rounding would add jitter of its own
FORMANTS = np.array([730.0, 1090.0, 2440.0, 3400.0])  # the vowel of "father"
BANDWIDTHS = np.array([90.0, 110.0, 160.0, 220.0])


def synthesise_vowel(
    rng: np.random.Generator,
    *,
    pitch: float = 150.0,
    jitter: float = 0.0,
    shimmer: float = 0.0,
    noise: float = 0.0,
    seconds: float = 1.0,
    tract: float = 1.0,
) -> np.ndarray:
    """Samples at `RATE`.

    `jitter` and `shimmer` are the relative SDs of the periods and of the pulses' heights, `noise`
    is the breath's RMS over the voice's, and `tract` scales the formants.
    """
    length = round(seconds * RATE)
    periods = 1 + jitter * rng.normal(size=int(seconds * pitch * 1.5))
    onsets = np.round(np.cumsum(periods) / pitch * RATE * OVERSAMPLING).astype(int)
    onsets = onsets[onsets < length * OVERSAMPLING]
    source = np.zeros(length * OVERSAMPLING)
    source[onsets] = 1 + shimmer * rng.normal(size=len(onsets))

    hertz = np.fft.rfftfreq(length, 1 / RATE)
    relative = 1j * hertz[:, None] / (FORMANTS * tract)
    resonance = (1 / (1 + relative * BANDWIDTHS / FORMANTS + relative**2)).prod(1)
    glottis_and_lips = 1j * hertz / (1 + 1j * hertz / 150) ** 2
    voice = np.fft.irfft(np.fft.rfft(source)[: len(hertz)] * glottis_and_lips * resonance, length)
    breath = np.fft.irfft(np.fft.rfft(rng.normal(size=length)) * np.abs(resonance) ** 0.5, length)
    samples = voice / voice.std() + noise * breath / breath.std()
    return 0.5 * samples / np.abs(samples).max()


def graded_vowel(rng: np.random.Generator, severity: float) -> np.ndarray:
    """A random speaker whose jitter, shimmer and breath grow loosely with `severity`, 0 to 3."""
    severities = severity + rng.normal(0, 0.45, 3)
    jitter, shimmer, noise = np.array([0.003, 0.02, 0.03]) * 2.1**severities
    return synthesise_vowel(
        rng,
        pitch=rng.uniform(100, 240),
        jitter=jitter,
        shimmer=shimmer,
        noise=noise,
        seconds=int(rng.integers(8, 13)) / 10,
        tract=rng.uniform(0.92, 1.15),
    )
