"""`torchcrowd features` from the shell, beside a script that does the same with a peer: start-up
and decoding count.
"""

import inspect
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.signal import resample_poly

from benchmarks.features import RATE, librosa_mfcc, vowels
from benchmarks.harness import Measurement, data_set, timed

PEER_SCRIPT = f"""
import sys, pathlib, numpy as np, soundfile, soxr
RATE = {RATE}
def read(path):
    wave, rate = soundfile.read(path, dtype="float32", always_2d=True)
    return soxr.resample(wave @ np.full(wave.shape[1], 1 / wave.shape[1], "f4"), rate, RATE)
{{setup}}
paths = sorted(pathlib.Path(sys.argv[1]).iterdir())
np.savetxt(sys.argv[2], [np.ravel(measure(read(path))) for path in paths])
"""
PEERS = {
    "mfcc": ("librosa", inspect.getsource(librosa_mfcc) + "measure = librosa_mfcc"),
    "emobase": (
        "openSMILE",
        "import opensmile\n"
        "smile = opensmile.Smile(opensmile.FeatureSet.emobase)\n"
        "measure = lambda w: smile(w, RATE)",
    ),
}
# A child inherits its parent's peak memory, so a small process starts it.
LAUNCHER = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True, capture_output=True)
peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
print(peak / (1e9 if sys.platform == "darwin" else 1e6))
"""


def python(*words, **environment):
    """The seconds and peak gigabytes of one Python process."""
    command = [sys.executable, "-c", LAUNCHER, sys.executable, *map(str, words)]
    seconds, printed = timed(
        lambda: subprocess.check_output(command, env=os.environ | environment), 1, warm=False
    )
    return seconds, float(printed)


def compare(label, audio, name, device):
    peer, setup = PEERS[name]
    with tempfile.TemporaryDirectory() as folder:
        # The peers measure whole clips.
        flags = ["--audio", audio, "--sets", name, "--keep_pauses", "true", "--device", device]
        flags += ["--out", f"{folder}/run", "--overwrite"]
        cold, warm = (
            python("-m", "torchcrowd", "features", *flags, TORCHCROWD_CACHE=folder)
            for _ in range(2)
        )
        theirs = python("-c", PEER_SCRIPT.format(setup=setup), audio, f"{folder}/peer.txt")
        table = pd.read_csv(f"{folder}/run/features.csv", index_col="item")
        means = table.columns.str.fullmatch(r"mfcc\.c\d+_mean|emobase\.mfcc\d+_amean")
        wanted = np.loadtxt(f"{folder}/peer.txt", ndmin=2)[:, means]
    assert np.corrcoef(table.to_numpy()[:, means].ravel(), wanted.ravel())[0, 1] > 0.98
    yield Measurement(f"{name}, {label}", cold[0], theirs[0], peer)
    yield Measurement(f"{name}, {label}, cached", warm[0], theirs[0], peer)
    yield Measurement(f"{name}, {label}, peak memory", cold[1], theirs[1], peer, "GB")


def ravdess(device):
    for name in PEERS:
        yield from compare("RAVDESS", data_set("ravdess") / "audio", name, device)


def one_hour(device):
    import soundfile

    minute = resample_poly(np.resize(np.concatenate(vowels(25)), 60 * RATE), 441, 160)
    with tempfile.TemporaryDirectory() as folder:
        with soundfile.SoundFile(Path(folder, "hour.wav"), "w", 44100, 2) as file:
            for _ in range(60):
                file.write(np.column_stack([minute, minute / 2]))
        for name in PEERS:
            yield from compare("an hour", folder, name, device)


CASES = [ravdess, one_hour]
DEVICE_CHECKS = []
