"""How a fitted model responds to its features: what drove each prediction, and how a measure moves
the grade.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from torchcrowd.data.ratings import class_levels
from torchcrowd.grading.blend import MULTITASK, Blend, Member, Predictions
from torchcrowd.grading.measures import Measures
from torchcrowd.models.preprocess import Inputs

ROWS = 1024  # that the model is given at once
DRIVERS = 3
CURVE_POINTS = 7
CURVE_ITEMS = 24  # over which each point is averaged
TINY = 1e-300


class _Prepared(Inputs):
    """The inputs of a member that is given values which are already filled, scaled and ranked."""

    def transform(self, x: Tensor) -> Tensor:
        return x if self.axes is None else x @ x.new_tensor(self.axes)


class Response:
    """A blend as a function of its members' prepared inputs, side by side: `x` is
    [items, `columns`], on the CPU.

    There a typical value is 0, and an item is prepared only once, however often its values are
    exchanged.
    """

    def __init__(self, blend: Blend) -> None:
        self.blend = blend
        self.columns: list[str] = []
        self._inputs: list[Inputs] = []
        self._members: list[tuple[Member, slice]] = []
        places: dict[int, slice] = {}  # members may share their inputs
        for member in blend.members:
            inputs = member.inputs
            if id(inputs) not in places:
                places[id(inputs)] = slice(
                    len(self.columns), len(self.columns) + len(inputs.columns)
                )
                self.columns += inputs.columns
                self._inputs.append(replace(inputs, axes=None))
            self._members.append(
                (replace(member, inputs=_Prepared(**vars(inputs))), places[id(inputs)])
            )

    def prepare(self, table: pd.DataFrame) -> Tensor:
        return torch.cat([torch.from_numpy(inputs(table)) for inputs in self._inputs], 1)

    def batches(self, table: pd.DataFrame) -> Iterator[Tensor]:
        """`prepare`, for `ROWS` items at a time."""
        return (
            self.prepare(table.iloc[start : start + ROWS]) for start in range(0, len(table), ROWS)
        )

    def __call__(self, x: Tensor) -> dict[str, Tensor]:
        """By trait, [items, outputs]: the classes' probabilities on a nominal scale, and else the
        expected value.
        """
        mixed: dict[str, Any] = dict.fromkeys(self.blend.weights, 0)
        for number, (member, place) in enumerate(self._members):
            own = x[:, place].to(member.estimator.device_)
            with _frozen(member.estimator.predictor_):
                outputs = member.differentiable(own, _levels(member, own))
            for trait, output in outputs.items():
                output = output.exp() if output.ndim == 2 else output[:, None]
                mixed[trait] = mixed[trait] + self.blend.weights[trait][number] * output.cpu()
        return mixed

    def grouping(self, measures: Measures) -> tuple[Tensor, pd.Index]:
        """[columns]: the position of each one's measure, and the measures' names."""
        position, names = pd.Index(
            [measures.name_of(column) for column in self.columns]
        ).factorize()
        return torch.from_numpy(position), names

    def contributions(self, x: Tensor, labels: dict[str, Tensor]) -> dict[str, Tensor]:
        """[items, columns]: how far each takes the expected value, or the log odds of a nominal
        trait's `labels`, from a typical item's. It is the gradient half-way there times the
        distance: exact up to a quadratic.
        """
        halfway = (x / 2).requires_grad_()
        with torch.enable_grad():
            scores = self(halfway)
            scores |= {trait: _log_odds(scores[trait], own) for trait, own in labels.items()}
            return {trait: slope(score, halfway) * x for trait, score in scores.items()}


def slope(values: Tensor, x: Tensor) -> Tensor:
    """[items, columns]: the gradient of each item's value."""
    # `grad_outputs` would import SymPy.
    (gradient,) = torch.autograd.grad(values.sum(), x, retain_graph=True)
    return gradient.nan_to_num(0, 0, 0)


def sum_by(values: Tensor, position: Tensor) -> Tensor:
    """[items, measures], from `values` [items, columns] and the `position` of each column's
    measure.
    """
    return values.new_zeros(len(values), int(position.max()) + 1).index_add_(1, position, values)


@dataclass(frozen=True)
class Drivers:
    """By trait, the measures that moved each prediction most, as in
    `voice.cpps (+0.42) voice.hnr (-0.13)`.

    `influence` is each measure's share of all the movement, summed over the traits.
    """

    texts: dict[str, list[str]]
    influence: pd.Series


def find_drivers(
    response: Response, batches: Iterable[Tensor], predictions: Predictions, measures: Measures
) -> Drivers:
    """`batches` are those of `Response.batches`, for the items of the `predictions`."""
    labels = {
        trait: torch.from_numpy(own.labels())
        for trait, own in predictions.items()
        if own.expected is None
    }
    position, names = response.grouping(measures)
    texts: dict[str, list[str]] = {trait: [] for trait in predictions}
    movement = {trait: np.zeros(len(names)) for trait in predictions}
    for number, x in enumerate(batches):
        batch_labels = {trait: own[number * ROWS :][:ROWS] for trait, own in labels.items()}
        for trait, by_column in response.contributions(x, batch_labels).items():
            moves = sum_by(by_column, position).numpy()
            movement[trait] += np.abs(moves).sum(0)
            texts[trait] += _describe(moves, names.to_numpy())
    influence = sum(moved / (moved.sum() or 1) for moved in movement.values())
    return Drivers(texts, pd.Series(influence, names))


def column_influence(blend: Blend, table: pd.DataFrame) -> pd.Series:
    """By column: its share of the contributions to these items' predictions, summed over the
    traits.
    """
    response = Response(blend)
    x = response.prepare(table)
    with torch.no_grad():
        labels = {
            trait: output.argmax(1) for trait, output in response(x).items() if output.shape[1] > 1
        }
    movements = [moves.abs().sum(0).numpy() for moves in response.contributions(x, labels).values()]
    influence = pd.Series(sum(moved / (moved.sum() or 1) for moved in movements), response.columns)
    return influence.groupby(level=0, sort=False).sum()


@torch.no_grad()
def effect_curve(
    response: Response, x: Tensor, leader: pd.Series, columns: list[str], trait: str
) -> pd.DataFrame:
    """Values of `leader` [items] x outputs: the mean prediction for items given the `columns` that
    go with that value.

    This is partial dependence, but the columns move together as they do in `x`, whose items are in
    random order.
    """
    values = leader.reset_index(drop=True).dropna()
    few = values.nunique() <= CURVE_POINTS
    bins = values if few else (values.rank(method="min") - 1) * CURVE_POINTS // len(values)
    moved = torch.from_numpy(pd.Index(response.columns).isin(columns))
    places, variants = [], []
    for _, alike in values.groupby(bins):
        usual = x[alike.index.tolist()][:, moved].quantile(0.5, dim=0)
        places.append(alike.median())
        variants.append(x[:CURVE_ITEMS].masked_scatter(moved, usual.repeat(CURVE_ITEMS)))
    if not places:
        return pd.DataFrame()
    outputs = response(torch.cat(variants))[trait]
    return pd.DataFrame(
        outputs.unflatten(0, (len(places), -1)).mean(1).numpy(), pd.Index(places, name=leader.name)
    )


def _describe(moves: np.ndarray, names: np.ndarray) -> list[str]:
    largest = torch.from_numpy(moves).abs().topk(min(DRIVERS, len(names))).indices.numpy()
    sizes = np.take_along_axis(moves, largest, 1)
    return [
        " ".join(
            f"{name} ({float(f'{size:.2g}'):+g})" for name, size in zip(*item, strict=True) if size
        )
        for item in zip(names[largest].tolist(), sizes.tolist(), strict=True)
    ]


def _log_odds(probabilities: Tensor, labels: Tensor) -> Tensor:
    """[items]. The other classes are summed, since 1 - p has no digits left for a sure answer."""
    own = probabilities.gather(1, labels[:, None])[:, 0]
    others = probabilities.scatter(1, labels[:, None], 0).sum(1)
    return own.clamp_min(TINY).log() - others.clamp_min(TINY).log()


def _levels(member: Member, like: Tensor) -> dict[str, Tensor | None]:
    """The values of each ordinal trait's grades."""
    scales, classes = member.estimator.scale_, member.estimator.declared_classes_
    if member.model != MULTITASK:
        scales, classes = (
            dict.fromkeys(member.traits, scales),
            dict.fromkeys(member.traits, classes),
        )
    return {
        trait: like.new_tensor(class_levels(pd.Index(classes[trait])))
        if scales[trait] == "ordinal"
        else None
        for trait in member.traits
    }


@contextmanager
def _frozen(predictor: torch.nn.Module) -> Iterator[None]:
    """A GP whose kernel takes no gradient need not factorise it again."""
    learning = [parameter for parameter in predictor.parameters() if parameter.requires_grad]
    for parameter in learning:
        parameter.requires_grad_(False)
    try:
        yield
    finally:
        for parameter in learning:
            parameter.requires_grad_(True)
