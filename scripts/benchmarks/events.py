"""`segment` and `predict --detect` on an hour of 48 kHz audio, beside a SciPy script."""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import soundfile
import torch
from scipy import ndimage, signal

import torchcrowd
from benchmarks.harness import LIMIT, Measurement, timed
from torchcrowd.events.scoring import score_events

RATE, MINUTES = 48_000, 60
CALLS_A_MINUTE = 60
SWEEPS = {"rise": (2000, 4000), "fall": (6000, 3000), "flat": (5000, 5100)}


def write_recording(path: Path, minutes: int) -> pd.DataFrame:
    """A minute of calls in noise, over and over at changing gain; and its manifest."""
    rng = np.random.default_rng(0)
    minute, calls = rng.normal(0, 0.003, 60 * RATE).astype(np.float32), []
    for start in (
        (np.arange(CALLS_A_MINUTE) + rng.uniform(0.1, 0.6, CALLS_A_MINUTE)) * 60 / CALLS_A_MINUTE
    ):
        label, seconds = rng.choice(list(SWEEPS)), rng.uniform(0.08, 0.16)
        times = np.arange(round(seconds * RATE)) / RATE
        first, last = np.array(SWEEPS[label]) * rng.uniform(0.95, 1.05)
        call = signal.chirp(times, first, seconds, last) * signal.windows.tukey(len(times), 0.2)
        minute[round(start * RATE) :][: len(call)] += rng.uniform(0.05, 0.3) * call
        calls.append((start, start + seconds, label))
    with soundfile.SoundFile(path, "w", RATE, 1, "PCM_16") as file:
        for gain in np.linspace(1, 0.7, minutes):
            file.write(minute * np.float32(gain))
    rows = [
        (path, 60 * k + start, 60 * k + end, label)
        for k in range(minutes)
        for start, end, label in calls
    ]
    return pd.DataFrame(rows, columns=["path", "start", "end", "label"])


def segment_with_scipy(path: Path) -> pd.DataFrame:
    """The usual script: a spectrogram's band energy, smoothed, above its median.

    It reads a minute at a time.
    """
    energy = []
    for block in soundfile.blocks(path, 60 * RATE, dtype="float32"):
        hertz, _, power = signal.spectrogram(block, RATE, "hann", nperseg=192, noverlap=0)
        energy.append(power[hertz > 500].sum(0))
    level = 10 * np.log10(ndimage.uniform_filter1d(np.concatenate(energy), 3))
    edges = np.flatnonzero(np.diff(level > np.median(level) + 10, prepend=False, append=False))
    return pd.DataFrame(edges.reshape(-1, 2) * 192 / RATE, columns=["start", "end"])


def peak_megabytes(*words: object) -> float:
    """Of one command. The child reads its own peak, since `ru_maxrss` starts from this process's
    size.
    """
    script = (
        "import sys; from torchcrowd.cli import main; main(sys.argv[1:]); "
        "print(open('/proc/self/status').read())"
    )
    done = subprocess.run(
        [sys.executable, "-c", script, *map(str, words)], check=True, capture_output=True, text=True
    )
    return int(done.stdout.split("VmHWM:")[1].split()[0]) / 1000


def an_hour(device: torch.device) -> list[Measurement]:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        hour, short = folder / "hour.wav", folder / "short.wav"
        truth = write_recording(hour, MINUTES).assign(item="hour")
        write_recording(short, MINUTES // 6)[:CALLS_A_MINUTE].to_csv(
            folder / "calls.csv", index=False
        )
        torchcrowd.run(
            "train", audio=folder / "calls.csv", folds=0, group="none", out=folder / "model"
        )
        model = torchcrowd.load(folder / "model", device)

        theirs, by_script = timed(lambda: segment_with_scipy(hour), 1, warm=False)
        segmenting, segments = timed(lambda: torchcrowd.segment(hour), 1, warm=False)
        detecting, events = timed(lambda: model.detect(hour), 1, warm=False)
        for found, labelled in [(by_script, False), (segments, False), (events, True)]:
            assert (
                score_events(found.assign(item="hour"), truth, labelled=labelled)["event_f"] > 0.95
            )
        seconds = 60 * MINUTES
        measurements = [
            Measurement(
                "segment and cluster an hour", segmenting, theirs, "SciPy, without clusters"
            ),
            Measurement(
                "segment an hour, against 1,000 times real time", segmenting, seconds / 1000, LIMIT
            ),
            Measurement(
                f"detect {len(truth):,} calls, against 200 times real time",
                detecting,
                seconds / 200,
                LIMIT,
            ),
        ]
        if sys.platform == "linux":
            peaks = [
                peak_megabytes("segment", "--audio", path, "--out", folder / path.stem)
                for path in (hour, short)
            ]
            measurements.append(
                Measurement(
                    "memory, an hour against ten minutes", peaks[0], 1.15 * peaks[1], LIMIT, "MB"
                )
            )
        return measurements


CASES = [an_hour]
DEVICE_CHECKS = []
