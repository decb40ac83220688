"""The usual recipe for a small audio classifier: openSMILE's emobase, then a tuned SVM, scored on
held-out groups.

classify.py train MANIFEST MODEL    prints the held-out accuracy
classify.py predict MANIFEST MODEL  prints a label per recording
"""

import sys
from pathlib import Path

import joblib
import opensmile
import pandas as pd
from sklearn.model_selection import GridSearchCV, GroupKFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC

task, manifest_path, model_path = sys.argv[1:]
manifest = pd.read_csv(manifest_path)
smile = opensmile.Smile(opensmile.FeatureSet.emobase, num_workers=joblib.cpu_count())
x = smile.process_files(
    [str(Path(manifest_path).parent / path) for path in manifest.path]
).to_numpy()


def fit(rows):
    grid = {"svc__C": [1, 10, 100], "svc__gamma": [0.25 / x.shape[1], 1 / x.shape[1]]}
    search = GridSearchCV(make_pipeline(StandardScaler(), SVC()), grid, cv=GroupKFold(5), n_jobs=-1)
    return search.fit(x[rows], manifest.label[rows], groups=manifest.group[rows])


if task == "predict":
    print(*joblib.load(model_path).predict(x), sep="\n")
else:
    folds = GroupKFold(5).split(x, groups=manifest.group)
    print(
        sum((fit(train).predict(x[test]) == manifest.label[test]).sum() for train, test in folds)
        / len(x)
    )
    joblib.dump(fit(manifest.index), model_path)
