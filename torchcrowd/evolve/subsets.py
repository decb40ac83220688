"""Scoring many feature subsets at once, each by a linear model in closed form."""

from collections.abc import Sequence

import torch
from torch import Tensor

from torchcrowd.devices import batch_slices
from torchcrowd.models.discriminant import Discriminant
from torchcrowd.models.splits import Split

# Subsets are padded to the largest of their batch; this bounds the waste.
SIZE_BUCKET = 24
PCA_VARIANCE = 0.95


class SubsetScorer:
    """Cross-validated accuracy (R² for numbers) of many feature subsets at once. `x` is [items, features]."""

    def __init__(self, x: Tensor, splits: Sequence[Split], tie_margin: float = 0.0) -> None:
        self.splits, self.tie_margin, self.models, self.held = splits, tie_margin, [], []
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
                credits = [split.credit(model.predict(chosen, held), self.tie_margin) for split, model, held in folds]
                scores[rows[batch]] = torch.stack(credits).sum(0)
        return scores


def standardise(train: Tensor, held: Tensor) -> tuple[Tensor, Tensor]:
    """Both as float32 z-scores of the training items. A feature that is constant there becomes zero."""
    sd, mean = torch.std_mean(train, 0, correction=0)
    scale = torch.where(sd > 1e-9 * mean.abs(), 1 / sd, 0)
    return ((train - mean) * scale).float(), ((held - mean) * scale).float()


def score_baselines(x: Tensor, splits: Sequence[Split], tie_margin: float = 0.0) -> dict[str, tuple[float, float]]:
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
            scores[baseline] += split.credit(model.predict(columns, held @ axes.T), tie_margin)[0]
    return {"pca": (round(sum(kept) / len(kept)), float(scores[0])), "all": (x.shape[1], float(scores[1]))}
