"""How far a room raises the grades of healthy voices that the model never heard.

Usage: scripts/study rooms
"""

import warnings
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
from benchmarks.harness import data_set
from scipy.signal import butter, fftconvolve, sosfilt

import torchcrowd
from torchcrowd.data.audio import Clip, read_audio

RATE = 16000
rng = np.random.default_rng(0)


def recordings(name, step):
    paths = sorted((data_set(name) / "audio").iterdir())[::step]
    return [read_audio(Clip(path.stem, path), RATE) for path in paths]


def coloured(size, slope):
    tilt = np.fft.rfftfreq(size, 1 / RATE).clip(20) ** (-slope / 2)
    return np.fft.irfft(np.fft.rfft(rng.normal(size=size)) * tilt, size)


def excerpt(waves, size):
    wave = waves[rng.integers(len(waves))]
    return np.resize(np.roll(wave, rng.integers(len(wave))), size) / wave.std()


def hum(size):
    phase = 2 * np.pi * 50 * np.arange(size) / RATE
    return sum(np.sin(k * phase + rng.uniform(0, 6)) / k for k in range(1, 8))


def reflections(voice):
    """Single echoes that grow denser and fade in half a second."""
    response = np.zeros(RATE // 2)
    delays = 50 + (rng.random(1500) ** 0.4 * (len(response) - 60)).astype(int)
    np.add.at(response, delays, rng.choice([-1, 1], 1500) * 10 ** (-6 * delays / RATE) / delays)
    response = sosfilt(butter(1, 3000, fs=RATE, output="sos"), response)
    return fftconvolve(voice, response)[: len(voice)]


def main():
    warnings.simplefilter("ignore")
    pvqd = data_set("pvqd")
    ratings = pd.read_csv(pvqd / "ratings.csv")
    mean = ratings.groupby("item").label.mean()
    paths = [path for path in sorted((pvqd / "audio").iterdir()) if mean[path.stem] < 0.5][::2]
    with TemporaryDirectory() as folder:
        labels = Path(folder, "ratings.csv")
        ratings[~ratings["item"].isin([path.stem for path in paths])].to_csv(labels, index=False)
        flags = {"audio": pvqd / "audio", "labels": labels, "scale": "ordinal", "folds": 0}
        plain, default = (
            torchcrowd.train(
                torchcrowd.TrainOptions(**flags, skip_missing=True, denoise=denoise)
            ).grader
            for denoise in (False, None)
        )

    talk, field = recordings("an4", 12), recordings("soundscape", 25)
    lowpass = butter(4, 80, fs=RATE, output="sos")
    rooms = {
        ("pink noise", 20): lambda voice: coloured(len(voice), 1),
        ("pink noise", 10): lambda voice: coloured(len(voice), 1),
        ("white noise", 30): lambda voice: coloured(len(voice), 0),
        ("mains hum", 20): lambda voice: hum(len(voice)),
        ("rumble under 80 Hz", 5): lambda voice: sosfilt(lowpass, rng.normal(size=len(voice))),
        ("reflections", 6): reflections,
        ("field recordings", 20): lambda voice: excerpt(field, len(voice)),
        ("six talkers", 20): lambda voice: sum(excerpt(talk, len(voice)) for _ in range(6)),
    }
    voices = [read_audio(Clip(path.stem, path), RATE) for path in paths]
    clean = [model.predict(voices, rate=RATE) for model in (plain, default)]
    print(f"{len(voices)} voices, {(clean[1].unfamiliar != '').mean():.0%} marked when clean")
    for (name, snr), room in rooms.items():
        pairs = zip(voices, map(room, voices), strict=True)
        noisy = [
            voice + noise * voice.std() / noise.std() / 10 ** (snr / 20) for voice, noise in pairs
        ]
        before = (plain.predict(noisy, rate=RATE).expected - clean[0].expected).mean()
        graded = default.predict(noisy, rate=RATE)
        after = (graded.expected - clean[1].expected).mean()
        marked = (graded.unfamiliar != "").mean()
        print(f"| {name} | {snr} | {before:.2f} | {after:.2f} | {marked:.0%} |")


if __name__ == "__main__":
    main()
