"""Run every command once on synthetic voices, with no extra installed.

This is how a new Python is tried.
"""

import contextlib
import io
import os
import platform
import tempfile

from torchcrowd.cli import main
from torchcrowd.runs.schema import COMMANDS

AUDIO, LABELS = "--audio demo/data/audio", "--labels demo/data/ratings.csv"
CLASSES = "--features features/features.csv --labels demo/data/gold.csv --scale nominal"
SHORT_SEARCH = "--generations 2 --population 8"
FLAGS = {
    "demo": "--voices 48",
    "aggregate": LABELS,
    "segment": f"{AUDIO} --export raven",
    "features": f"{AUDIO} --sets mfcc,subband",
    "train": f"{AUDIO} {LABELS} --folds 2",
    "predict": f"train {AUDIO} --detect true",
    "search": f"{AUDIO} --queries demo/data/audio/voice000.wav --export elan,raven,textgrid",
    "discover": AUDIO,
    "listen": "train --annotator new --count 5",
    "evolve": f"{AUDIO} {LABELS} --rate 4000 --count 4 --rounds 2 {SHORT_SEARCH}",
    "iris": "--repeats 1 --folds 2",
    "emotion_tables": (
        f"{CLASSES} --folds 2 --optimizers nsga2 --max_neurons 4 --max_iterations 5 {SHORT_SEARCH}"
    ),
    "learning_curve": f"{CLASSES} --sizes 3 --repeats 1",
}

if __name__ == "__main__":
    assert FLAGS.keys() == COMMANDS.keys(), "a command is not listed here"
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        os.environ["TORCHCROWD_CACHE"] = f"{folder}/cache"
        for command, flags in FLAGS.items():
            with contextlib.redirect_stdout(io.StringIO()):
                status = main([command, *flags.split(), "--out", command])
            assert status == 0, f"{command} failed"
    print(f"All {len(FLAGS)} commands ran on Python {platform.python_version()}.")
