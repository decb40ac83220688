"""A quick ranking of feature combinations by ridge regression, so that only the promising ones are fitted in full."""

import numpy as np
import torch
from torch import Tensor

from torchcrowd.data.ratings import Ratings
from torchcrowd.pipeline.preprocess import Combination, Examples, Inputs

MOST_ITEMS = 1500
PENALTIES = (0.1, 0.4, 1.6)  # times the features' total variance


def promising(examples: Examples, combinations: list[Combination], fold: np.ndarray, seed: int) -> list[Combination]:
    """`combinations`, and the best one that has parts narrowed to each of them, from the most promising down.

    Which of an encoder's layers tell most differs by task: the lower for voice quality, the upper for accent.
    """
    screen = Screen(examples, fold, seed)
    scores = {sets: screen.score(sets) for sets in combinations}
    divisible = max(filter(examples.narrowed, scores), key=scores.__getitem__)
    scores |= {sets: screen.score(sets) for sets in examples.narrowed(divisible)}
    return sorted(scores, key=scores.__getitem__, reverse=True)


class Screen:
    """Scores combinations on the inner folds `fold` [items]. Each set's Gram matrix is computed once."""

    def __init__(self, examples: Examples, fold: np.ndarray, seed: int) -> None:
        rows = np.random.default_rng(seed).permutation(len(examples))[:MOST_ITEMS]
        self.examples, self.fold = examples[rows], torch.as_tensor(fold[rows], device="cpu")
        self.grams: dict[str, Tensor] = {}

    def score(self, sets: Combination) -> float:
        """The held-out R² of the plain vote or mean, summed over the traits."""
        gram = torch.stack([self._gram(name) for name in sets]).mean(0)
        return sum(self._r_squared(gram, ratings) for ratings in self.examples.traits.values())

    def _gram(self, name: str) -> Tensor:
        """Per feature, so that sets weigh alike, as they do in a model's inputs."""
        if name not in self.grams:
            x = torch.from_numpy(Inputs.fit(self.examples, (name,))(self.examples.table)).float()
            self.grams[name] = x @ x.T / x.shape[1]
        return self.grams[name]

    def _r_squared(self, gram: Tensor, ratings: Ratings) -> float:
        rated = ratings.totals() > 0
        plain = ratings.votes() / ratings.totals()[:, None] if ratings.scale == "nominal" else ratings.mean()[:, None]
        target = plain[rated] - plain[rated].mean(0)
        if not (size := target.norm()) > 0:
            return 0.0
        target, gram, fold = (target / size).float(), gram[rated][:, rated], self.fold[rated]
        return 1 - min(held_out_error(gram, target, fold, penalty) for penalty in PENALTIES)


def held_out_error(gram: Tensor, target: Tensor, fold: Tensor, penalty: float) -> float:
    """Ridge regression's summed squared error on each `fold` [items] of `target` [items, outputs], from the others.

    One inverse serves all the folds (An, Liu and Venkatesh 2007).
    """
    ridged = gram.diagonal_scatter(gram.diagonal() + penalty)
    inverse = torch.cholesky_inverse(torch.linalg.cholesky(ridged))
    weights = inverse @ target
    folds = [fold == number for number in fold.unique()]
    return sum(float(torch.linalg.solve(inverse[held][:, held], weights[held]).square().sum()) for held in folds)
