"""Which encoder to make the default: each at its default layer, pooled, under a ridge regression.

The tasks are PVQD's mean Grade, and the emotions of a quarter of RAVDESS with speakers held out.

Usage: python scripts/studies/encoders.py DATA_FOLDER [ENCODER ...]
"""

import sys
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.linear_model import RidgeClassifierCV, RidgeCV
from sklearn.model_selection import GroupKFold, KFold, cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from torchcrowd.data.audio import Clip
from torchcrowd.features.extract import extract_features
from torchcrowd.features.options import FeatureOptions

ENCODERS = ["facebook/wav2vec2-base-960h", "openai/whisper-tiny", "openai/whisper-base"]
PENALTIES = np.logspace(1, 5, 9)
SEEDS = range(3)


def pooled(paths, encoder):
    clips = [Clip(path.stem, path) for path in paths]
    return extract_features(clips, FeatureOptions(rate=16000, sets=["encoder"], encoder=encoder)).astype(float)


def grade_correlation(folder, encoder):
    table = pooled(sorted((folder / "audio").iterdir()), encoder)
    grades = pd.read_csv(folder / "ratings.csv").groupby("item").label.mean()[table.index]
    model = make_pipeline(StandardScaler(), RidgeCV(PENALTIES))
    splits = (KFold(5, shuffle=True, random_state=seed) for seed in SEEDS)
    return np.mean([np.corrcoef(cross_val_predict(model, table, grades, cv=cv), grades)[0, 1] for cv in splits])


def emotion_accuracy(folder, encoder):
    rows = pd.read_csv(folder / "manifest.csv").sample(frac=0.25, random_state=0)
    table = pooled([folder / path for path in rows.path], encoder)
    model = make_pipeline(StandardScaler(), RidgeClassifierCV(PENALTIES))
    splits = (GroupKFold(6, shuffle=True, random_state=seed) for seed in SEEDS)
    answers = (cross_val_predict(model, table, rows.label, groups=rows.group, cv=cv) for cv in splits)
    return np.mean([answer == rows.label.to_numpy() for answer in answers])


if __name__ == "__main__":
    data = Path(sys.argv[1])
    for name in sys.argv[2:] or ENCODERS:
        scores = grade_correlation(data / "pvqd", name), emotion_accuracy(data / "ravdess", name)
        print(f"| `{name}` | {scores[0]:.3f} | {scores[1]:.3f} |", flush=True)
