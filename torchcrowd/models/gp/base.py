"""What the GP estimators for one trait and for several have in common: everything but their signatures."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from torchcrowd.data.ratings import Ratings, Scale, class_levels
from torchcrowd.errors import InputError, listing
from torchcrowd.evaluation.prediction import Prediction
from torchcrowd.models.base import ClassWeight, FeatureEstimator, Target, align_ratings, anchor_tensor, fold_tensor
from torchcrowd.models.gp.cut_points import CutPoints, held_out_grades
from torchcrowd.models.gp.fit import Trait, fit_gp, pool_traits
from torchcrowd.models.gp.model import KERNELS, InducingBasis, Posterior, TruthPrior
from torchcrowd.raters.dependence import discount_retests
from torchcrowd.raters.gaussian import GaussianRaters, Normal, mass_between, sum_by_item


class GaussianEstimator(FeatureEstimator):
    """The private methods take and return lists, with an entry per trait. `CrowdGP` describes the parameters."""

    _mostly_float64 = True

    def __init__(
        self,
        *,
        kernel: str = "rbf",
        ard: bool = False,
        bias: bool = True,
        residual: bool = True,
        input_noise: bool = False,
        class_weight: ClassWeight = None,
        scale: Scale = "continuous",
        max_points: int = 1500,
        max_iter: int = 100,
        device: str = "auto",
        random_state: int | None = 0,
    ) -> None:
        self.kernel = kernel
        self.ard = ard
        self.bias = bias
        self.residual = residual
        self.input_noise = input_noise
        self.class_weight = class_weight
        self.scale = scale
        self.max_points = max_points
        self.max_iter = max_iter
        self.device = device
        self.random_state = random_state

    @torch.no_grad()
    def _fit_traits(self, X: Any, ys: Sequence[Any], anchors: Sequence[Any]) -> list[Prediction]:
        """Returns the consensus."""
        x = self._learn_features(X)
        sheets = [self._read(X, y, x.device) for y in ys]
        self._targets = [Target.of(ratings, self.class_weight) for ratings in sheets]
        self._annotators, self.items_ = [ratings.annotators for ratings in sheets], sheets[0].items
        covariates = 1 + x.shape[1] if self.input_noise else 0
        self._raters = [
            GaussianRaters.for_ratings(discount_retests(each), bias=self.bias, covariates=covariates) for each in sheets
        ]
        if self.input_noise and all(raters.fixed for raters in self._raters):
            raise InputError("input_noise models raters, but these are plain labels. Drop it, or give the ratings.")
        traits = self._traits(sheets, anchors)

        # Exact labels leave only the residual to take up the noise.
        residual = self.residual or any(raters.fixed for raters in self._raters)
        self.prior_ = self._new_prior(len(traits), residual)
        self._posterior, self._inputs = fit_gp(
            self.prior_, x, traits, self._choose_points(traits, x), input_noise=self.input_noise, max_iter=self.max_iter
        )
        reading = self.prior_.observe(pool_traits(traits, x, self._inputs))
        self._cut_points = self._learn_cut_points(x, [trait.ratings for trait in traits], reading)
        self._cuts = [
            self._cut_points[column].of_crowd(ratings.levels) if column in self._cut_points else x.new_zeros(0)
            for column, ratings in enumerate(sheets)
        ]
        if self.class_weight == "balanced":
            forecasts = self._describe(self._posterior.predict(x))
            self._targets = [
                target.balance(np.asarray(forecast.probabilities))
                for target, forecast in zip(self._targets, forecasts, strict=True)
            ]
        return self._describe(self._consensus(x, traits, reading))

    @torch.no_grad()
    def _forecast_traits(self, X: Any, sheets: Sequence[Ratings] | None) -> list[Prediction]:
        x = self._known_features(X)
        return self._forecasts(x, self._posterior.predict(x), sheets)

    @torch.no_grad()
    def _hold_out_traits(self, X: Any, ys: Sequence[Any], fold: Any, anchors: Sequence[Any]) -> list[Prediction]:
        check_is_fitted(self, "belief_")
        x = self._known_features(X)
        sheets = [self._read(X, y, x.device) for y in ys]
        reading = self.prior_.observe(pool_traits(self._traits(sheets, anchors), x, self._inputs))
        posterior = Posterior.condition(self._posterior.basis, x, reading)
        fold = fold_tensor(fold, sheets[0])
        return self._forecasts(x, posterior.held_out(x, reading, fold), sheets, fold)

    def _core_seconds(self, items: int, features: int) -> float:
        points = min(items, self.max_points)
        return points**2 * (20 * points + items) / 1e10

    def _export_traits(self) -> dict[str, Any]:
        return {
            "features": self._export_features(),
            "targets": [target.export() for target in self._targets],
            "residual": self.prior_.residual is not None,
            "prior": dict(self.prior_.state_dict()),
            "points": self._posterior.basis.points,
            "weights": self._posterior.weights,
            "root": self._posterior.root,
            "cuts": self._cuts,
        }

    def _load_traits(self, state: dict[str, Any]) -> None:
        self._load_features(state["features"])
        self._targets = [Target.load(target) for target in state["targets"]]
        self.prior_ = self._new_prior(len(self._targets), state["residual"])
        self.prior_.load_state_dict(state["prior"])
        points, weights, root = (state[name].to(self.prior_.mean.device) for name in ("points", "weights", "root"))
        self._posterior = Posterior(InducingBasis(self.prior_, points), weights, root)
        self._cuts = [cuts.to(points.device) for cuts in state["cuts"]]

    def _rater_tables(self) -> list[pd.DataFrame]:
        check_is_fitted(self, "belief_")
        tables = []
        for raters, names in zip(self._raters, self._annotators, strict=True):
            columns = {"bias": raters.bias, "noise": raters.variance.sqrt()}
            if self.input_noise:
                columns["noise_growth"] = (raters.noise_slope[:, 0] / 2).exp()
            values = {name: column.detach().cpu().numpy() for name, column in columns.items()}
            tables.append(pd.DataFrame({"annotator": names} | values))
        return tables

    def _read(self, X: Any, y: Any, device: torch.device) -> Ratings:
        ratings = align_ratings(X, y, self.scale).to(device)
        if ratings.scale != "nominal":
            return ratings
        if ratings.class_count > 2 and pd.to_numeric(ratings.classes, errors="coerce").isna().any():
            raise InputError(
                f"The GP needs numbers or ordered grades, not the classes {listing(np.asarray(ratings.classes))}. "
                "Pass --scale ordinal with --classes from low to high, or choose --model softmax or klr."
            )
        return replace(ratings, scale="ordinal")

    def _traits(self, sheets: Sequence[Ratings], anchors: Sequence[Any]) -> list[Trait]:
        traits = []
        for ratings, raters, given in zip(sheets, self._raters, anchors, strict=True):
            known = anchor_tensor(given, ratings)
            if known is not None and ratings.classes is not None:
                known = known.where(known.isnan(), ratings.levels[known.nan_to_num().long()])
            traits.append(Trait(discount_retests(ratings), raters, known))
        return traits

    def _new_prior(self, traits: int, residual: bool) -> TruthPrior:
        if self.kernel not in KERNELS:
            raise InputError(f"The GP has no kernel {self.kernel!r}. Choose from {listing(KERNELS)}.")
        relevances = self.n_features_in_ if self.ard else None
        prior = TruthPrior(traits, kernel=self.kernel, relevances=relevances, residual=residual)
        return prior.to(self.device_)

    def _choose_points(self, traits: Sequence[Trait], x: Tensor) -> Tensor:
        """The positions of all rated items, or of as many random ones as `max_points` allows."""
        rated, most = pool_traits(traits, x).precision.any(1).nonzero()[:, 0], self.max_points // len(traits)
        if most < 2:
            raise InputError(f"max_points is {self.max_points}. Give at least two for each trait.")
        self.notes_: list[str] = []
        if len(rated) <= most:
            return rated
        self.notes_.append(
            f"The GP is exact up to {most:,} rated items, and there are {len(rated):,}. It learns its kernel on "
            f"{most:,} random items, and uses them as inducing points for all the ratings."
        )
        chosen = np.random.default_rng(self.random_state).choice(len(rated), most, replace=False)
        return rated[rated.new_tensor(np.sort(chosen))]

    def _learn_cut_points(self, x: Tensor, sheets: Sequence[Ratings], reading: Normal) -> dict[int, CutPoints]:
        """For the traits that are graded, by position, from each item's leave-one-out forecast."""
        graded = {column: ratings for column, ratings in enumerate(sheets) if ratings.class_count > 1}
        if not graded:
            return {}
        beliefs = self._by_column(x, self._posterior.held_out(x, reading, torch.arange(len(x), device=x.device)))
        return {
            column: CutPoints(ratings).fit(ratings, self._raters[column].forecast(ratings, *beliefs[column]))
            for column, ratings in graded.items()
        }

    def _by_column(self, x: Tensor, truth: Normal) -> list[tuple[Normal, Tensor | None]]:
        """Each trait's belief, and the covariates of its raters' noise."""
        covariates = [None] * len(self._raters) if self._inputs is None else self._inputs.covariates(x, truth.mean)
        return list(zip(map(Normal, truth.mean.T, truth.variance.T), covariates, strict=True))

    def _consensus(self, x: Tensor, traits: Sequence[Trait], reading: Normal) -> Normal:
        truth = self._posterior.consensus(x, reading)
        for column, trait in enumerate(traits):
            if trait.anchors is not None:
                truth.mean[:, column] = trait.anchors.where(~trait.anchors.isnan(), truth.mean[:, column])
        return truth

    def _forecasts(
        self, x: Tensor, truth: Normal, sheets: Sequence[Ratings] | None, fold: Tensor | None = None
    ) -> list[Prediction]:
        forecasts = [target.weigh(each) for target, each in zip(self._targets, self._describe(truth), strict=True)]
        if sheets is None:
            return forecasts
        self._require_raters()
        for column, (ratings, belief) in enumerate(zip(sheets, self._by_column(x, truth), strict=True)):
            self._targets[column].check(ratings, len(x), self._annotators[column])
            scores = self._score(column, ratings.to(x.device), *belief, fold)
            forecasts[column] = replace(forecasts[column], log_likelihood=scores.cpu().numpy())
        return forecasts

    def _score(
        self, column: int, ratings: Ratings, belief: Normal, covariates: Tensor | None, fold: Tensor | None
    ) -> Tensor:
        """[items]: the summed log density of one trait's ratings; for grades, their log probability."""
        if column not in self._cut_points:
            return self._raters[column].log_likelihood(ratings, belief, covariates)
        expected = self._raters[column].forecast(ratings, belief, covariates)
        if fold is None:
            return sum_by_item(ratings, self._cut_points[column](ratings, expected)[0])
        return sum_by_item(ratings, held_out_grades(ratings, expected, fold))

    def _describe(self, truth: Normal) -> list[Prediction]:
        predictions = []
        for target, cuts, mean, variance in zip(self._targets, self._cuts, truth.mean.T, truth.variance.T, strict=True):
            probabilities = None
            if target.classes is not None:
                levels = mean.new_tensor(class_levels(target.classes))
                probabilities = mass_between(Normal(mean, variance), cuts).cpu().numpy()
                mean = mean.clamp(levels[0], levels[-1])
            expected, sd = mean.cpu().numpy(), variance.sqrt().cpu().numpy()
            predictions.append(Prediction(probabilities=probabilities, expected=expected, sd=sd))
        return predictions
