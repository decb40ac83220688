"""`demo`: a `train` run on synthetic voices and simulated raters."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from torchcrowd.commands import train
from torchcrowd.data.audio import write_wav
from torchcrowd.data.tables import write_table
from torchcrowd.data.voices import RATE, graded_vowel
from torchcrowd.errors import Detail
from torchcrowd.raters.simulate import simulate_ratings
from torchcrowd.report.page import Outcome
from torchcrowd.runs.context import Context
from torchcrowd.runs.schema import DemoConfig, TrainConfig

GRADES = [0, 1, 2, 3]
RATERS = pd.DataFrame(
    {"noise": [0.25, 0.45, 0.3, 0.3, 1.2], "bias": [0.0, 0.0, 0.6, -0.6, 0.0]},
    index=["careful", "average", "strict", "mild", "erratic"],
)


def run(config: DemoConfig, context: Context) -> Outcome:
    context.warn(
        "This demo's voices are synthetic and its raters simulated. Its scores say nothing about "
        "real voices."
    )
    data = context.folder / "data"
    write_study(data, config.voices, config.seed)
    training = TrainConfig(
        audio=data / "audio",
        labels=data / "ratings.csv",
        gold=data / "gold.csv",
        scale="ordinal",
        sets=["mfcc", "voice"],
        model="gp",
        seed=config.seed,
    )
    # Nobody need check how files that were just generated are read.
    outcome = train.run(training, replace(context, say=lambda note: context.say(Detail(note))))
    return replace(outcome, title="Demo: a grader for synthetic voices")


def write_study(folder: Path, voices: int, seed: int) -> None:
    """`audio/`, `ratings.csv`, and the true grades in `gold.csv`."""
    rng = np.random.default_rng(seed)
    items = pd.Index([f"voice{number:03d}" for number in range(voices)], name="item")
    severity = pd.Series(rng.uniform(-0.4, 3.4, voices), items)
    (folder / "audio").mkdir(parents=True)
    for item, level in severity.items():
        write_wav(folder / "audio" / f"{item}.wav", graded_vowel(rng, level), RATE)
    ratings = simulate_ratings(
        severity,
        noise=RATERS.noise,
        bias=RATERS.bias,
        classes=GRADES,
        missing=0.1,
        retest=0.25,
        seed=seed,
    )
    write_table(replace(ratings, annotators=RATERS.index).to_frame(), folder / "ratings.csv")
    write_table(severity.round().astype(int).reset_index(name="label"), folder / "gold.csv")
