"""The usual recipe for a table of features: a tuned SVM in nested folds, on all cores.

classify_table.py TABLE prints the held-out accuracy
"""

import sys

import pandas as pd
from sklearn.model_selection import GridSearchCV, cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC

table = pd.read_csv(sys.argv[1], index_col="item")
y, x = table.pop("label").to_numpy(str), table.to_numpy()
grid = {"svc__C": [0.3, 1, 3, 10], "svc__gamma": [0.25 / x.shape[1], 1 / x.shape[1]]}
search = GridSearchCV(make_pipeline(StandardScaler(), SVC()), grid, cv=5, n_jobs=-1)
print((cross_val_predict(search.fit(x, y), x, y, cv=5) == y).mean())
