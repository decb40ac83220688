"""Class probabilities from a classifier for each pair of classes (Hastie and Tibshirani 1998)."""

import torch
from torch import Tensor

MAX_LOGIT = 30.0
ROUNDS = 100


def class_pairs(classes: int, device: torch.device) -> Tensor:
    """[pairs, 2], in the order that all pair axes follow."""
    return torch.triu_indices(classes, classes, 1, device=device).T


def couple(logits: Tensor, sizes: Tensor) -> Tensor:
    """The probabilities [..., classes, items] whose ratios agree best with the pairs' verdicts.

    `logits` [..., pairs, items] favour each pair's first class. `sizes` [..., classes] counts the training items of
    each class, by which the pairs are weighted.
    """
    classes = sizes.shape[-1]
    member = torch.eye(classes, dtype=logits.dtype, device=logits.device)[class_pairs(classes, logits.device)]
    first, second, either = member[:, 0].T, member[:, 1].T, member.sum(1).T
    logits, trials = logits.clamp(-MAX_LOGIT, MAX_LOGIT), either.T @ sizes[..., None]
    wins = first @ (trials * logits.sigmoid()) + second @ (trials * (-logits).sigmoid())
    # This start is exact for verdicts that are consistent; from a uniform one, a sure verdict is approached slowly.
    chances = 1 / (1 + first @ (-logits).exp() + second @ logits.exp())
    for _ in range(ROUNDS):
        chances = wins / (either @ (trials / (either.T @ chances)))
    return chances / chances.sum(-2, keepdim=True)
