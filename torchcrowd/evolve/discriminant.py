"""The closed-form linear model that scores feature subsets: shrunk linear discriminants, or ridge regression."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from torchcrowd.devices import batch_slices
from torchcrowd.evolve.splits import Split

# The ridge grows with features per item, as the noise in a covariance does.
LEAST_RIDGE, RIDGE_PER_RATIO = 0.02, 0.6
# Subsets are padded to the largest of their batch; this bounds the waste.
SIZE_BUCKET = 24
PCA_VARIANCE = 0.95


class Discriminant:
    """The moments of one training set, from which the model of any subset is one small solve.

    `x` is [items, features], centred. `targets` is [items, classes] probabilities, or [items, 1] numbers.
    """

    def __init__(self, x: Tensor, targets: Tensor) -> None:
        self.items, self.features = x.shape
        self.mean_target = targets.mean(0)
        self.regression = targets.shape[1] == 1
        scatter, self.cross = x.T @ x / len(x), x.T @ targets / len(x)
        if not self.regression:
            self.cross = self.cross / self.mean_target.clamp_min(1e-12)  # the class means
            scatter = scatter - (self.cross * self.mean_target) @ self.cross.T
        # One more feature, always zero, pads the smaller subsets of a batch.
        self.scatter, self.cross = pad(scatter, (0, 1, 0, 1)), pad(self.cross, (0, 0, 0, 1))

    def weights(self, columns: Tensor) -> Tensor:
        """[subsets, size, outputs] for `columns` [subsets, size], where the number of features marks padding."""
        scatter = self.scatter[columns[:, :, None], columns[:, None, :]]
        ridge = LEAST_RIDGE + RIDGE_PER_RATIO * (columns < self.features).sum(1, keepdim=True) / self.items
        scatter.diagonal(dim1=1, dim2=2).add_(ridge)
        factor = torch.linalg.cholesky_ex(scatter.mT).L
        half = torch.linalg.solve_triangular(factor, self.cross[columns], upper=False)
        return torch.linalg.solve_triangular(factor.mT, half, upper=True)

    def predict(self, columns: Tensor, x: Tensor) -> Tensor:
        """[subsets, outputs, items]: logits or numbers for `x` [items, features]."""
        weights = self.weights(columns)
        offset = self.mean_target
        if not self.regression:
            offset = self.mean_target.log() - (weights * self.cross[columns]).sum(1) / 2
        dense = weights.new_zeros(len(columns), weights.shape[2], self.features + 1)
        dense.scatter_(2, columns[:, None].expand_as(weights.mT), weights.mT)
        return dense[..., :-1] @ x.T + offset[..., None]


class SubsetScorer:
    """Cross-validated accuracy (R² for numbers) of many feature subsets at once. `x` is [items, features]."""

    def __init__(self, x: Tensor, splits: Sequence[Split]) -> None:
        self.splits, self.models, self.held = splits, [], []
        for split in splits:
            train, held = standardise(x[split.train], x[split.held])
            self.models.append(Discriminant(train, split.targets))
            self.held.append(held)

    def __call__(self, masks: Tensor) -> Tensor:
        """[subsets] from `masks` [subsets, features] on the CPU, where the batches are planned."""
        device, counts = self.held[0].device, masks.sum(1)
        columns = torch.where(masks, torch.arange(masks.shape[1], device="cpu"), masks.shape[1]).sort(1).values
        outputs = max(split.held_targets.numel() for split in self.splits) + self.models[0].cross.numel()
        scores = self.held[0].new_empty(len(masks))
        for bucket in (counts // SIZE_BUCKET).unique():
            rows = (counts // SIZE_BUCKET == bucket).nonzero()[:, 0]
            size = int(counts[rows].max())
            for batch in batch_slices(len(rows), 12 * size**2 + 12 * outputs, device):
                chosen = columns[rows[batch], :size].to(device)
                folds = zip(self.splits, self.models, self.held, strict=True)
                credits = [split.credit(model.predict(chosen, held)) for split, model, held in folds]
                scores[rows[batch]] = torch.stack(credits).sum(0)
        return scores


def standardise(train: Tensor, held: Tensor) -> tuple[Tensor, Tensor]:
    """Both as float32 z-scores of the training items. A feature that is constant there becomes zero."""
    sd, mean = torch.std_mean(train, 0, correction=0)
    scale = torch.where(sd > 1e-9 * mean.abs(), 1 / sd, 0)
    return ((train - mean) * scale).float(), ((held - mean) * scale).float()


def score_baselines(x: Tensor, splits: Sequence[Split]) -> dict[str, tuple[float, float]]:
    """The feature count and score of PCA and of all features, with the model that scores the subsets.

    The model ignores rotations, so all features are scored as all principal components: at most one per item.
    """
    scores, kept = x.new_zeros(2), []
    for split in splits:
        train, held = standardise(x[split.train], x[split.held])
        _, singular, axes = torch.linalg.svd(train, full_matrices=False)
        explained = singular.square().cumsum(0)
        kept.append(int((explained < PCA_VARIANCE * explained[-1]).sum()) + 1)
        model = Discriminant(train @ axes.T, split.targets)
        for baseline, size in enumerate((kept[-1], len(axes))):
            columns = torch.arange(size, device=x.device)[None]
            scores[baseline] += split.credit(model.predict(columns, held @ axes.T))[0]
    return {"pca": (round(sum(kept) / len(kept)), float(scores[0])), "all": (x.shape[1], float(scores[1]))}
