"""`train` and `predict` from the shell, start-up and an empty cache included, beside a script of
today's tools.
"""

import json
import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

import torchcrowd
from benchmarks.harness import Measurement, data_set, run_command, timed
from torchcrowd.commands.demo import write_study
from torchcrowd.data.audio import Clip, read_audio, write_wav
from torchcrowd.data.voices import RATE

PEERS = Path(__file__).parents[1] / "peers"
PEER_NAME = "openSMILE + SVM"


def run_peer(*words, script="classify.py"):
    return subprocess.run(
        [sys.executable, PEERS / script, *words], check=True, capture_output=True, text=True
    ).stdout


def run_cold(folder, *words):
    out = Path(tempfile.mkdtemp(dir=folder))
    os.environ["TORCHCROWD_CACHE"] = str(out / "cache")
    run_command(*words, "--out", out / "run")
    return out / "run"


def vowels(folder):
    write_study(folder, 200, seed=1)
    gold = pd.read_csv(folder / "gold.csv")
    return gold.assign(path="audio/" + gold.item + ".wav", group=gold.index // 5)


def ravdess(folder):
    """As WAV, which the peer reads fastest."""
    source = data_set("ravdess")
    manifest = pd.read_csv(source / "manifest.csv")
    for item, path in zip(manifest.item, manifest.path, strict=True):
        write_wav(folder / f"{item}.wav", read_audio(Clip(item, source / path), RATE), RATE)
    return manifest.assign(path=manifest.item + ".wav")


def race(write_corpus, name, device):
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        manifest, everything, one = write_corpus(folder), folder / "all.csv", folder / "one.csv"
        manifest.to_csv(everything, index=False)
        manifest[:1].to_csv(one, index=False)
        ours = partial(run_cold, folder)
        # compiles, once per install.
        ours("features", "--audio", one, "--sets", "voice,emobase", "--device", device)

        their_seconds, printed = timed(
            partial(run_peer, "train", everything, folder / "svm"), 1, warm=False
        )
        for model in "lda", "auto":
            words = [
                "train",
                "--audio",
                everything,
                "--sets",
                "emobase",
                "--model",
                model,
                "--device",
                device,
            ]
            our_seconds, run = timed(partial(ours, *words), 1, warm=False)
            accuracy = json.loads((run / "metrics.json").read_text())["headline"]["accuracy"]
            title = (
                f"train --model {model}, {name}: accuracy {accuracy:.3f} against "
                f"{float(printed):.3f}"
            )
            yield Measurement(title, our_seconds, their_seconds, PEER_NAME)
        for listed, title in (
            (one, f"predict, one clip of {name}"),
            (everything, f"predict, {name}"),
        ):
            their_seconds, _ = timed(
                partial(run_peer, "predict", listed, folder / "svm"), 1, warm=False
            )
            our_seconds, _ = timed(
                partial(ours, "predict", run, "--audio", listed, "--device", device), 1, warm=False
            )
            yield Measurement(title, our_seconds, their_seconds, PEER_NAME)


def small_corpus(device):
    yield from race(vowels, "200 vowels", device)


def large_corpus(device):
    yield from race(ravdess, "RAVDESS", device)


def default_grader(device):
    """The default `train`, which also scores baselines, audits the raters and writes a report."""
    source = data_set("speechocean")
    manifest, ratings = source / "manifest.csv", source / "ratings.csv"
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        write_study(folder, 40, seed=0)
        ours = partial(run_cold, folder, "train", "--scale", "ordinal", "--device", device)
        # compiles, once per install.
        ours("--audio", folder / "audio", "--labels", folder / "ratings.csv")

        our_seconds, run = timed(
            partial(ours, "--audio", manifest, "--labels", ratings), 1, warm=False
        )
        peer = partial(run_peer, manifest, ratings, folder / "svr", script="grade.py")
        their_seconds, printed = timed(peer, 1, warm=False)
        correlation = json.loads((run / "metrics.json").read_text())["headline"]["correlation"]
    title = f"train, speechocean: r {correlation:.3f} against {float(printed):.3f}"
    yield Measurement(title, our_seconds, their_seconds, "openSMILE + SVR")


def many_classes(device):
    """The default `train` on a table, where the quickest model is also the best."""
    rng = np.random.default_rng(0)
    for items, columns, classes in (2000, 30, 20), (5000, 60, 40):
        truth = np.arange(items) % classes
        x = rng.normal(0, 0.5, (classes, columns))[truth] + rng.normal(size=(items, columns))
        table = pd.DataFrame(x).add_prefix("f").add_prefix("i", axis=0).rename_axis("item")
        with tempfile.TemporaryDirectory() as scratch:
            path = Path(scratch, "table.csv")
            table.assign(label=[f"c{number}" for number in truth]).to_csv(path)
            ours = partial(run_cold, scratch, "train", "--features", path, "--device", device)
            our_seconds, run = timed(ours, 1, warm=False)
            peer = partial(run_peer, path, script="classify_table.py")
            their_seconds, printed = timed(peer, 1, warm=False)
            accuracy = json.loads((run / "metrics.json").read_text())["headline"]["accuracy"]
        title = f"train, {items:,} items in {classes} classes"
        title += f": accuracy {accuracy:.3f} against {float(printed):.3f}"
        yield Measurement(title, our_seconds, their_seconds, "tuned SVM")


def help_text(device):
    yield Measurement(
        "train --help", timed(partial(run_command, "train", "--help"))[0], 0.5, "the limit"
    )


def trained_grader(device):
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        os.environ["TORCHCROWD_CACHE"] = str(folder / "cache")
        write_study(folder, 80, seed=0)
        inputs = {"audio": folder / "audio", "labels": folder / "ratings.csv", "scale": "ordinal"}
        run = torchcrowd.run(
            "train", **inputs, model="gp", folds=2, device=str(device), out=folder / "run"
        )
        predicted = torchcrowd.load(run, device).predict(audio=folder / "audio")
        return np.r_[pd.read_csv(run / "held_out.csv").expected, predicted.expected]


CASES = [help_text, default_grader, many_classes, large_corpus, small_corpus]
DEVICE_CHECKS = [trained_grader]
