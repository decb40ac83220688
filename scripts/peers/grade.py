"""The usual recipe for grading speech: openSMILE's emobase, then a tuned SVR on the raters' mean,
on all cores.

grade.py MANIFEST RATINGS MODEL prints the correlation with that mean on held-out groups, and saves
the model
"""

import sys
from pathlib import Path

import joblib
import numpy as np
import opensmile
import pandas as pd
import soundfile
from sklearn.model_selection import GridSearchCV, GroupKFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVR

manifest_path, ratings_path, model_path = sys.argv[1:]
manifest = pd.read_csv(manifest_path)
y = pd.read_csv(ratings_path).groupby("item").label.mean()[manifest["item"]].to_numpy()


def measure(paths):
    """libsndfile reads Opus in the process, where openSMILE's own reader would start a decoder for
    each file.
    """
    smile = opensmile.Smile(opensmile.FeatureSet.emobase)
    return [
        smile(*soundfile.read(Path(manifest_path).parent / path, dtype="float32")).ravel()
        for path in paths
    ]


def fit(rows):
    grid = {"svr__C": [0.3, 1, 3, 10], "svr__gamma": [0.25 / x.shape[1], 1 / x.shape[1]]}
    search = GridSearchCV(make_pipeline(StandardScaler(), SVR()), grid, cv=GroupKFold(5), n_jobs=-1)
    return search.fit(x[rows], y[rows], groups=manifest.group[rows])


shares = np.array_split(manifest.path.to_numpy(), joblib.cpu_count())
x = np.concatenate(joblib.Parallel(-1)(map(joblib.delayed(measure), shares)))
held_out = np.empty(len(y))
for train, test in GroupKFold(5).split(x, groups=manifest.group):
    held_out[test] = fit(train).predict(x[test])
print(np.corrcoef(held_out, y)[0, 1])
joblib.dump(fit(manifest.index), model_path)
