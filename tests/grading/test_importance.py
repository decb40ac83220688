import re
from collections import Counter

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.inspection import permutation_importance

import torchcrowd
from torchcrowd.data.ratings import Ratings
from torchcrowd.grading.auto import Learner
from torchcrowd.grading.explain import Explainer, find_clusters
from torchcrowd.grading.options import ModelOptions
from torchcrowd.models.preprocess import Examples

TRAIT = "y"


def noise(items, columns, seed=0):
    values = np.random.default_rng(seed).normal(size=(items, columns))
    return pd.DataFrame(values, [f"i{k}" for k in range(items)], [f"f{k}" for k in range(columns)])


def fitted(table, y, scale, model, device="cpu", **flags):
    """The examples, and a model of the first half of them."""
    examples = Examples(
        table, {"table": list(table)}, {TRAIT: Ratings.coerce(np.asarray(y), scale=scale)}
    )
    learner = Learner(ModelOptions(model=model, **flags), [("table",)], str(device))
    return examples, learner.fit(examples[np.arange(len(table) // 2)])


def explained(examples, blend, clusters):
    held = np.arange(len(examples) // 2, len(examples))
    explainer = Explainer(blend, clusters)
    fold = explainer.explain_fold(examples, held, 0)
    return explainer.join_folds([fold[TRAIT]], [held], examples, TRAIT, 0).table.set_index(
        "feature"
    )


def singly(table):
    return {column: column for column in table}


def parse(drivers):
    return {name: float(size) for name, size in re.findall(r"(\S+) \((.+?)\)", drivers)}


@pytest.mark.parametrize(
    ("scale", "model", "flags"),
    [("continuous", "gp", {}), ("nominal", "lda", {"select": "pca", "pca_variance": 1.0})],
)
def test_importance_is_scikit_learns(scale, model, flags):
    table = noise(400, 5)
    signal = table.f0 + 0.6 * table.f1 + 0.5 * table.f2**2 + 0.3 * noise(400, 1, seed=1).f0
    y = signal.to_numpy() if scale == "continuous" else np.digitize(signal, [0, 1])
    examples, blend = fitted(table, y, scale, model, **flags)
    target = y[:, None] if scale == "continuous" else np.eye(3)[y]

    def score(_, x, wanted):
        forecast = blend.forecast(x)[TRAIT]
        outputs = forecast.probabilities if scale == "nominal" else forecast.expected[:, None]
        return -((outputs - wanted) ** 2).sum(1).mean() / target.var(0).sum()

    estimator = blend.components[0].estimator
    peer = permutation_importance(
        estimator, table[200:], target[200:], scoring=score, n_repeats=15, random_state=0
    )
    importance = explained(examples, blend, singly(table)).importance[table.columns]
    np.testing.assert_allclose(importance, peer.importances_mean, rtol=0.15, atol=0.015)


def test_copies_count_as_one_cluster_and_a_cause_is_found_among_hundreds(device):
    table = noise(200, 300)
    copies = table.f7.to_numpy()[:, None] * [1, -1, 1] + 0.3 * table[["f1", "f2", "f3"]].to_numpy()
    y = (table.f7 + table.f200 > 0).to_numpy()
    table[["f1", "f2", "f3"]] = copies
    table = table.assign(constant=1.0, f9=table.f9.where(table.f9 > 0))
    examples, blend = fitted(table, y, "nominal", "lda", device)
    first, second = explained(examples, blend, find_clusters(blend, table, 0)).head(2).itertuples()
    assert {first.Index, *first[-1].split()} == {"f1", "f2", "f3", "f7"} and second.Index == "f200"


def test_layers_and_contours_are_clusters_and_chance_joins_nothing():
    names = [
        "encoder.layer1.h0_mean",
        "encoder.layer1.h1_sd",
        "encoder.layer12.h0_mean",
        "emobase.F0_max",
    ]
    names += ["emobase.F0_de_min", "emobase.F0env_max", "lbp_top.3", "encoder.h3_mean"]
    table = noise(12, 48).set_axis([*names, *(f"x{k}" for k in range(40))], axis=1)
    _, blend = fitted(table, np.arange(12) % 2, "nominal", "lda")
    sizes = Counter(find_clusters(blend, table, 0).values())
    expected = {
        "encoder.layer1": 2,
        "encoder.layer12": 1,
        "emobase.F0": 2,
        "emobase.F0env": 1,
        "lbp_top": 1,
    }
    assert sizes == expected | {"encoder": 1} | {f"x{k}": 1 for k in range(40)}


def test_drivers_and_curves_recover_a_planted_function(device):
    table = noise(240, 4)
    _, blend = fitted(table, 2 * table.f0 - table.f1, "continuous", "gp", device)
    new = pd.DataFrame([[1.0, 1.5, 0.5, -1.0]], columns=table.columns)
    explainer = Explainer(blend, singly(table))
    (text,) = explainer.drivers(explainer.attributions(new)[TRAIT])
    distance = new.iloc[0] - table[:120].mean()
    assert list(parse(text).values()) == pytest.approx([2 * distance.f0, -distance.f1, 0], abs=0.1)
    rising, falling = explainer.effect_curves(table, TRAIT, pd.Index(["f0", "unread", "f1"]), 0)
    slopes = [np.polyfit(curve.index, curve[0], 1)[0] for curve in (rising, falling)]
    assert slopes == pytest.approx([2, -1], abs=0.15)
    assert all(
        parameter.requires_grad
        for parameter in blend.components[0].estimator.prior_.kernel.parameters()
    )


def test_the_drivers_of_two_classes_add_up_to_the_log_odds():
    table = noise(100, 3)
    _, blend = fitted(table, table.f0 - table.f1 > 0, "nominal", "lda")
    explainer, forecast = Explainer(blend), blend.forecast(table)
    moves = explainer.attributions(table)[TRAIT].sum(1).numpy()
    logits = np.log(forecast[TRAIT].probabilities)
    typical = explainer(torch.zeros(1, 3, dtype=torch.float64))[TRAIT].log().detach().numpy()
    toward_second = (logits - typical) @ [-1, 1]
    np.testing.assert_allclose(
        moves, np.where(forecast[TRAIT].labels(), toward_second, -toward_second), atol=1e-6
    )


def test_train_and_predict_explain_each_trait(tmp_path):
    table = noise(90, 5).rename_axis("item").rename(columns={"f3": "=1+1"})
    table["copy"] = table.f0 + 0.2 * table.f4
    error = 0.3 * noise(90, 2, seed=1)
    labels = pd.DataFrame(
        {"rough": table.f0 + error.f0, "weak": (table["=1+1"] + error.f1).where(table.f1 < 1)}
    )
    table.to_csv(features := tmp_path / "features.csv")
    labels.rename_axis("item").to_csv(tmp_path / "labels.csv")
    flags = {"traits": ["rough", "weak"], "scale": "continuous", "model": "gp", "folds": 3}
    run = torchcrowd.run(
        "train", features=features, labels=tmp_path / "labels.csv", **flags, out=tmp_path / "run"
    )
    found = pd.read_csv(run / "importance.csv")
    top = found.groupby("trait").first()
    assert list(found.columns[:2]) == ["feature", "importance"]
    assert {top.feature["rough"], top["with"]["rough"]} == {"f0", "copy"} and top.feature[
        "weak"
    ] == "'=1+1"
    assert (run / "figures/weak-why-this-grade-effects.svg").is_file()

    predicted = torchcrowd.run("predict", run=run, features=features, out=tmp_path / "predicted")
    for file in (run / "held_out.csv", predicted / "predictions.csv"):
        rough = pd.read_csv(file).query("trait == 'rough'")
        moves = pd.DataFrame(map(parse, rough.drivers)).fillna(0)
        assert not {"f0", "copy"} <= set(moves)
        assert np.corrcoef(moves[top.feature["rough"]], table.f0[rough["item"]])[0, 1] > 0.95


def test_an_effect_curve_is_the_mean_over_all_items():
    table = noise(600, 3)
    classes = np.digitize(table.f0 + 0.3 * table.f1 + 0.7 * table.pop("f2"), [-1.5, -0.5, 0.5, 1.5])
    _, blend = fitted(table, classes, "nominal", "lda")
    (curve,) = Explainer(blend, singly(table)).effect_curves(table, TRAIT, pd.Index(["f1"]), 0)
    for value, drawn in curve.iterrows():
        exact = blend.forecast(table.assign(f1=value))[TRAIT].probabilities.mean(0)
        np.testing.assert_allclose(drawn, exact, atol=0.02)
