"""One GP for all five GRBAS traits against a GP for each, on the raters' means of the PVQD voices.

Usage: scripts/study multitask_gp
"""

import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from benchmarks.harness import data_set
from sklearn.model_selection import KFold

import torchcrowd
from torchcrowd.models.preprocess import Scaler

TRAITS = list("GRBAS")
REPEATS = 2
SCARCE = 30  # in the second design, only this many training voices have any trait but G


def measure(folder):
    with tempfile.TemporaryDirectory() as scratch:
        run = torchcrowd.run(
            "features", audio=folder / "audio", sets=["voice"], out=Path(scratch, "features")
        )
        return pd.read_csv(run / "features.csv", index_col="item")


def held_out(features, means, scarce, seed):
    """A table of predictions for each model, every hyperparameter being learnt inside the fold."""
    found = {"separate": means * np.nan, "multi-task": means * np.nan}
    for training, test in KFold(5, shuffle=True, random_state=seed).split(features):
        scaler = Scaler.fit(features[training])
        x, test_x, known = (
            scaler.transform(features[training]),
            scaler.transform(features[test]),
            means.iloc[training],
        )
        if scarce:
            known = known[["G"]].join(known.drop(columns="G").sample(SCARCE, random_state=seed))
        y = {trait: known[trait].to_numpy() for trait in TRAITS}
        separate = {
            trait: torchcrowd.CrowdGP().fit(x, y[trait]).predict(test_x) for trait in TRAITS
        }
        found["separate"].iloc[test] = pd.DataFrame(separate)
        found["multi-task"].iloc[test] = pd.DataFrame(
            torchcrowd.MultiTaskGP().fit(x, y).predict(test_x)
        )
    return found


def main(folder):
    features = measure(folder)
    sheet = pd.read_csv(folder / "grbas_means.csv", index_col="item").loc[features.index]
    means = sheet[[f"Average_{trait}" for trait in TRAITS]].set_axis(TRAITS, axis=1)
    rows = []
    for design, scarce in {"all rated": False, f"{SCARCE} rated": True}.items():
        for seed in range(REPEATS):
            for model, found in held_out(features.to_numpy(), means, scarce, seed).items():
                scores = {"r": found.corrwith(means), "rmse": ((found - means) ** 2).mean() ** 0.5}
                rows += [
                    {"design": design, "score": name, "model": model, **each}
                    for name, each in scores.items()
                ]
    table = pd.DataFrame(rows).groupby(["design", "score", "model"], sort=False).mean()
    print(table.assign(mean=table.mean(axis=1)).sort_index().round(3).to_string())


if __name__ == "__main__":
    main(data_set("pvqd"))
