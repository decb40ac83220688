"""Consensus models on public ratings with gold: accuracy, calibration, and ordered or continuous
scales.

Usage: scripts/study consensus
"""

import warnings
from functools import partial
from unittest.mock import patch

import numpy as np
import pandas as pd
import torch
from benchmarks.harness import data_set
from crowdkit.aggregation import DawidSkene as PeerDawidSkene

from torchcrowd import DawidSkene, Ratings
from torchcrowd.evaluation.metrics import calibration_scores
from torchcrowd.raters.dependence import shared_error
from torchcrowd.raters.gaussian import Normal

DEVELOPMENT = [f"votes/{name}" for name in ("bird", "rte", "dog", "web", "product", "cf")]
MODELS = {
    "auto": DawidSkene(),
    "auto, uncalibrated": DawidSkene(calibrate=False),
    **{name: DawidSkene(name) for name in ("majority", "one_coin", "dawid_skene", "glad", "mace")},
}
FACTORS = (2, 4, 6, 8, 10, 12)
FOLDS = 5


def read(folder, scale=None):
    ratings = Ratings.from_frame(pd.read_csv(folder / "ratings.csv"), scale=scale)
    return ratings, pd.read_csv(folder / "gold.csv").set_index("item").label.reindex(ratings.items)


def scores(probabilities, ratings, gold):
    chances, truth = probabilities[gold.notna()], ratings.classes.get_indexer(gold.dropna())
    return {"accuracy": (chances.argmax(1) == truth).mean()} | calibration_scores(chances, truth)


def class_scores(folder):
    ratings, gold = read(folder)
    found = {name: model.fit(ratings).belief_.probabilities for name, model in MODELS.items()}
    peer = PeerDawidSkene().fit_predict_proba(
        ratings.to_frame().set_axis(["task", "worker", "label"], axis=1)
    )
    found["crowd-kit"] = peer.loc[ratings.items, ratings.classes].to_numpy()
    return pd.DataFrame(
        {name: scores(chances, ratings, gold) for name, chances in found.items()}
    ).stack()


def harder_versions(folder):
    """Accuracy when a set is made sparse, small or imbalanced."""
    frame, gold = (
        pd.read_csv(folder / "ratings.csv"),
        pd.read_csv(folder / "gold.csv").set_index("item").label,
    )
    gold = gold[gold.index.isin(frame.item)]
    rarer = gold[gold != gold.mode()[0]].sample(frac=0.85, random_state=0)
    versions = {
        "2 ratings an item": frame.sample(frac=1, random_state=0).groupby("item").head(2),
        "80 items": frame[frame.item.isin(gold.sample(80, random_state=0).index)],
        "85% of the rarer classes' items dropped": frame[~frame.item.isin(rarer.index)],
    }
    found = {}
    for version, part in versions.items():
        labels = {
            name: MODELS[name].fit(part).consensus_.set_index("item").label
            for name in ("auto", "majority")
        }
        labels["crowd-kit"] = PeerDawidSkene().fit_predict(
            part.set_axis(["task", "worker", "label"], axis=1)
        )
        known = gold[gold.index.isin(part.item)]
        found[version] = {
            name: (said[known.index] == known).mean() for name, said in labels.items()
        }
    return pd.DataFrame(found).stack()


def gap_to_peer(folder, rounds=10):
    """The largest difference between plain Dawid-Skene's posteriors and crowd-kit's, after the same
    rounds.
    """
    ratings, _ = read(folder)
    ours = (
        DawidSkene("dawid_skene", max_iter=rounds, tol=0, calibrate=False)
        .fit(ratings)
        .belief_.probabilities
    )
    frame = ratings.to_frame().set_axis(["task", "worker", "label"], axis=1)
    peer = (
        PeerDawidSkene(rounds, tol=-1e9)
        .fit_predict_proba(frame)
        .loc[ratings.items, ratings.classes]
    )
    return np.abs(ours - peer.to_numpy()).max()


def vote_counts(folder):
    """CREMA-D's ids spell the emotion that was acted."""
    model = DawidSkene().fit(Ratings.read(folder / "counts.csv", layout="counts"))
    acted = model.consensus_.item.str.split("_").str[2].str.lower()
    agreement = {name: found["value"] for name, found in model.audit().agreement.items()}
    return pd.Series(
        agreement | {"vote is the acted emotion": (model.consensus_.label.str[:3] == acted).mean()}
    )


def factor_scores(folder):
    """The scores under other values of the calibration's factor, which was chosen with gold."""
    ratings, gold = read(folder)
    found = {}
    for factor in FACTORS:
        with patch(
            "torchcrowd.models.consensus.shared_error", partial(shared_error, factor=factor)
        ):
            found[factor] = scores(DawidSkene().fit(ratings).belief_.probabilities, ratings, gold)
    return pd.DataFrame(found)


def confidence_gaps(folder):
    """Mean confidence less accuracy, with all the ratings and with a few an item."""
    frame, gold = (
        pd.read_csv(folder / "ratings.csv"),
        pd.read_csv(folder / "gold.csv").set_index("item").label,
    )
    found = {}
    for count in 2, 3, 5, "all":
        part = (
            frame
            if count == "all"
            else frame.sample(frac=1, random_state=0).groupby("item").head(count)
        )
        for name in "auto", "auto, uncalibrated":
            table = MODELS[name].fit(part).consensus_.join(gold.rename("gold"), on="item").dropna()
            found[name, count] = table.confidence.mean() - (table.label == table.gold).mean()
    return pd.Series(found)


def factor_left_out():
    """Each set's calibration under the factor with the least log loss on the other sets."""
    tables = {name: factor_scores(data_set(name)) for name in DEVELOPMENT}
    total = sum(table.loc["log_loss"] for table in tables.values())
    chosen = {name: (total - table.loc["log_loss"]).idxmin() for name, table in tables.items()}
    return pd.DataFrame(
        {name: {"factor": factor, **tables[name][factor]} for name, factor in chosen.items()}
    )


def held_out_likelihood(ratings, model):
    """Log probability per rating.

    A rater's ratings of an item are held out together, so no retest gives one away.
    """
    pair = pd.factorize((ratings.item * len(ratings.annotators) + ratings.annotator).numpy())[0]
    fold = torch.tensor(np.random.default_rng(0).permutation(pair.max() + 1)[pair] % FOLDS)
    total = 0.0
    for left_out in range(FOLDS):
        fit, held = (
            DawidSkene(model).fit(ratings.where(fold != left_out)),
            ratings.where(fold == left_out),
        )
        raters, belief = fit.model_.latent.raters, fit.belief_
        if model == "gaussian":
            total += raters.log_likelihood(
                held, Normal(torch.tensor(belief.expected), torch.tensor(belief.sd) ** 2)
            ).sum()
        else:
            chances = (
                raters.rating_terms(held.annotator, held.value)[0].exp()
                * torch.tensor(belief.probabilities)[held.item]
            )
            total += chances.sum(1).log().sum()
    return float(total) / len(fold)


def continuous_errors(folder):
    ratings, gold = read(folder, "continuous")
    errors = {
        model: DawidSkene(model).fit_predict(ratings) - gold for model in ("gaussian", "majority")
    }
    return {model: np.sqrt((error**2).mean()) for model, error in errors.items()}


def show(title, table):
    print(f"\n{title}\n{table.round(4).to_string()}")


@torch.no_grad()
def main():
    table = pd.DataFrame({name: class_scores(data_set(name)) for name in [*DEVELOPMENT, "music"]})
    show("Classes (the mean leaves out music)", table.assign(mean=table[DEVELOPMENT].mean(axis=1)))
    gaps = pd.DataFrame({name: confidence_gaps(data_set(name)) for name in [*DEVELOPMENT, "music"]})
    show(
        "Confidence less accuracy, by ratings an item",
        gaps.sort_index(level=0, sort_remaining=False),
    )
    harder = pd.DataFrame(
        {name: harder_versions(data_set(name)) for name in [*DEVELOPMENT, "music"]}
    )
    show("Harder versions: mean accuracy of the seven sets", harder.mean(axis=1).unstack())
    show(
        "Gap to crowd-kit, in millionths",
        pd.Series({name: 1e6 * gap_to_peer(data_set(name)) for name in DEVELOPMENT}),
    )
    show("CREMA-D", vote_counts(data_set("cremad")))
    left_out = factor_left_out()
    show(
        "The calibration factor, chosen without each set",
        left_out.assign(mean=left_out.mean(axis=1)),
    )

    web, gold = read(data_set("votes/web"), "ordinal")
    graded = {"pvqd": Ratings.read(data_set("pvqd") / "ratings.csv", scale="ordinal"), "web": web}
    models = ("ordinal", "shrunk", "dawid_skene", "gaussian")
    likelihoods = {
        name: {model: held_out_likelihood(ratings, model) for model in models}
        for name, ratings in graded.items()
    }
    show("Held-out log likelihood per rating", pd.DataFrame(likelihoods))
    show(
        "web as an ordinal scale",
        pd.Series(scores(DawidSkene().fit(web).belief_.probabilities, web, gold)),
    )
    show(
        "RMSE",
        pd.DataFrame(
            {name: continuous_errors(data_set(name)) for name in ("votes/emotion", "moviereviews")}
        ),
    )


if __name__ == "__main__":
    warnings.filterwarnings("ignore", module="crowdkit")
    main()
