"""What the GP estimators for one trait and for several have in common: everything but their
signatures.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from gpytorch.kernels import Kernel
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from torchcrowd.data.ratings import Ratings, Scale, class_levels
from torchcrowd.errors import InputError, listing
from torchcrowd.evaluation.prediction import Prediction
from torchcrowd.models.base import ClassWeight, FeatureEstimator, Target
from torchcrowd.models.gp.cut_points import CutPoints, held_out_grades
from torchcrowd.models.gp.fit import fit_gp
from torchcrowd.models.gp.kernels import check_kernel
from torchcrowd.models.gp.likelihood import Observations, RaterLikelihood
from torchcrowd.models.gp.model import PriorGP
from torchcrowd.models.gp.posterior import PosteriorGP
from torchcrowd.models.inputs import align_ratings, anchor_tensor, fold_tensor, group_array
from torchcrowd.options import check_range
from torchcrowd.pca import RowSpace
from torchcrowd.raters.effects import sum_by_item
from torchcrowd.raters.gaussian import Normal, Pooled, mass_between

# Points whose kernel matrix is stored, to recognise a kernel that was given as an instance.
KERNEL_SAMPLE = 8


class GaussianEstimator(FeatureEstimator):
    """The private methods take and return lists, with an entry per trait.

    `CrowdGP` describes the parameters.
    """

    _mostly_float64 = True

    def __init__(
        self,
        *,
        kernel: str | Kernel = "rbf",
        ard: bool = False,
        bias: bool = True,
        residual: bool = True,
        input_noise: bool = False,
        class_weight: ClassWeight = None,
        scale: Scale = "continuous",
        max_points: int = 1500,
        search_points: int | None = None,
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
        self.search_points = search_points
        self.max_iter = max_iter
        self.device = device
        self.random_state = random_state

    @torch.no_grad()
    def _fit_traits(
        self, X: Any, ys: Sequence[Any], groups: Any, anchors: Sequence[Any]
    ) -> list[Prediction]:
        """Returns the consensus."""
        x = self._learn_features(X)
        traits = [self._read(X, y, x.device) for y in ys]
        self._targets = [Target.of(ratings, self.class_weight) for ratings in traits]
        self._annotators = [ratings.annotators for ratings in traits]
        self.items_ = traits[0].items
        observed = _observations(traits, anchors)

        covariates = 1 + x.shape[1] if self.input_noise else 0
        self.likelihood_ = RaterLikelihood.for_ratings(
            observed, bias=self.bias, covariates=covariates
        )
        exact_labels = [raters.fixed for raters in self.likelihood_.raters]
        if self.input_noise and all(exact_labels):
            raise InputError(
                "input_noise models raters, but these are plain labels. Drop it, or give the "
                "ratings."
            )
        # Exact labels leave only the residual to take up the noise.
        self.prior_ = self._new_prior(len(traits), residual=self.residual or any(exact_labels))
        inducing = self._choose_points(observed)
        points = x[inducing]
        x = self._narrowed(x)
        self.predictor_, self._noise_inputs = fit_gp(
            self.prior_,
            self.likelihood_,
            x,
            observed,
            inducing,
            searched=self._at_most(inducing, self.search_points or len(inducing)),
            groups=group_array(groups, traits[0]),
            input_noise=self.input_noise,
            max_iter=self.max_iter,
        )

        pooled = self._pool(x, observed)
        is_graded = any(ratings.class_count > 1 for ratings in traits)
        self._cut_points = self._learn_cut_points(x, observed, pooled) if is_graded else {}
        self._cuts = [
            self._cut_points[column].of_crowd(ratings.levels)
            if column in self._cut_points
            else x.new_zeros(0)
            for column, ratings in enumerate(traits)
        ]
        if self.class_weight == "balanced":
            for column, forecast in enumerate(self._describe(self.predictor_.predict(x))):
                self._targets[column] = self._targets[column].balance(
                    np.asarray(forecast.probabilities)
                )

        truth = self.predictor_.consensus(x, pooled)
        # A lone rater is fitted as exact only because their noise cannot be told from the residual.
        is_label = (pooled.precision > 0) & torch.tensor(exact_labels, device=x.device)
        truth = Normal(pooled.mean.where(is_label, truth.mean), truth.variance)
        for column, known in enumerate(observed.anchors):
            if known is not None:
                truth.mean[:, column] = known.where(~known.isnan(), truth.mean[:, column])
        self.predictor_ = self.predictor_.moved_to(points)
        sd = truth.variance.sqrt().masked_fill(is_label, torch.nan).cpu().numpy()
        beliefs = self._describe(truth)
        return [replace(belief, sd=own) for belief, own in zip(beliefs, sd.T, strict=True)]

    @torch.no_grad()
    def _forecast_traits(self, X: Any, traits: Sequence[Ratings] | None) -> list[Prediction]:
        x = self._known_features(X)
        return self._forecasts(x, self.predictor_.predict(x), traits)

    @torch.no_grad()
    def _hold_out_traits(
        self, X: Any, ys: Sequence[Any], fold: Any, anchors: Sequence[Any]
    ) -> list[Prediction]:
        check_is_fitted(self, "belief_")
        x = self._known_features(X)
        traits = [self._read(X, y, x.device) for y in ys]
        pooled = self._pool(x, _observations(traits, anchors))
        fold = fold_tensor(fold, traits[0])
        points = self.predictor_.points
        if torch.equal(x, points):
            x = points = self._narrowed(x)
        posterior = PosteriorGP(self.prior_, points).condition(x, pooled)
        return self._forecasts(x, posterior.held_out(x, pooled, fold), traits, fold)

    def _narrowed(self, x: Tensor) -> Tensor:
        """Coordinates in the items' span, if only their distances count."""
        return RowSpace.of(x).coordinates if self.prior_.isotropic and not self.input_noise else x

    def _core_seconds(self, items: int, features: int) -> float:
        points = min(items, self.max_points)
        return points**2 * (20 * points + items) / 1e10

    def _export_traits(self) -> dict[str, Any]:
        return {
            "features": self._export_features(),
            "targets": [target.export() for target in self._targets],
            "residual": self.prior_.residual is not None,
            "prior": dict(self.prior_.state_dict()),
            "points": self.predictor_.points,
            "weights": self.predictor_.weights,
            "root": self.predictor_.root,
            "cuts": self._cuts,
            "kernel_sample": None if isinstance(self.kernel, str) else self._kernel_sample(),
        }

    def _load_traits(self, state: dict[str, Any]) -> None:
        self._load_features(state["features"])
        self._targets = [Target.load(target) for target in state["targets"]]
        self.prior_ = self._new_prior(len(self._targets), state["residual"])
        self.predictor_ = PosteriorGP(self.prior_, state["points"])
        self.predictor_.weights = state["weights"].to(self.device_)
        self.predictor_.root = state["root"].to(self.device_)
        self._cuts = [cuts.to(self.device_) for cuts in state["cuts"]]
        if not self._load_prior(state["prior"], state.get("kernel_sample")):
            raise InputError(
                f"This state was fitted with another kernel. Give {type(self).__name__} the "
                "kernel and ard of that fit."
            )

    def _load_prior(self, values: dict[str, Tensor], kernel_sample: Tensor | None) -> bool:
        """Whether the `values` are of this kernel.

        A state holds no code, so it cannot bring its own.
        """
        if kernel_sample is not None:
            # Some kernels make their buffers on first use.
            check_kernel(self.prior_.kernel, self.predictor_.points)
        try:
            self.prior_.load_state_dict(values)
        except RuntimeError:
            return False
        return kernel_sample is None or torch.allclose(
            self._kernel_sample(), kernel_sample.to(self.device_)
        )

    @torch.no_grad()
    def _kernel_sample(self) -> Tensor:
        points = self.predictor_.points[:KERNEL_SAMPLE]
        return self.prior_.similarity(points, points)

    def _rater_tables(self) -> list[pd.DataFrame]:
        check_is_fitted(self, "belief_")
        tables = []
        for raters, names in zip(self.likelihood_.raters, self._annotators, strict=True):
            columns = {"bias": raters.bias, "noise": raters.variance.sqrt(), "slope": raters.slope}
            if self.input_noise:
                columns["noise_growth"] = (raters.noise_slope[:, 0] / 2).exp()
            values = {name: column.detach().cpu().numpy() for name, column in columns.items()}
            if raters.fixed:
                values = dict.fromkeys(values, np.full(len(names), np.nan))
            tables.append(pd.DataFrame({"annotator": names} | values))
        return tables

    def _read(self, X: Any, y: Any, device: torch.device) -> Ratings:
        ratings = align_ratings(X, y, self.scale).to(device)
        self._note_full_table(y, ratings)
        if ratings.scale != "nominal":
            return ratings
        if ratings.class_count > 2 and pd.to_numeric(ratings.classes, errors="coerce").isna().any():
            raise InputError(
                "The GP needs numbers or ordered grades, not the classes "
                f"{listing(np.asarray(ratings.classes))}. Pass --scale ordinal with --classes "
                "from low to high, or choose --model softmax or klr."
            )
        return replace(ratings, scale="ordinal")

    def _new_prior(self, traits: int, residual: bool) -> PriorGP:
        ard_num_dims = self.n_features_in_ if self.ard else None
        return PriorGP(self.kernel, traits=traits, ard_num_dims=ard_num_dims, residual=residual).to(
            self.device_
        )

    def _pool(self, x: Tensor, observed: Observations) -> Pooled:
        return self.likelihood_.pool(
            observed, None if self._noise_inputs is None else self._noise_inputs.covariates(x)
        )

    def _choose_points(self, observed: Observations) -> Tensor:
        """The positions of all rated items, or of as many random ones as `max_points` allows."""
        rated = self.likelihood_.pool(observed).precision.any(1).nonzero()[:, 0]
        most = self.max_points // len(observed.ratings)
        if most < 2:
            raise InputError(f"max_points is {self.max_points}. Give at least two for each trait.")
        if self.search_points is not None:
            check_range("search_points", self.search_points, 2)
        self.notes_: list[str] = []
        if len(rated) > most:
            self.notes_.append(
                f"The GP is exact up to {most:,} rated items, and there are {len(rated):,}. It "
                f"uses {most:,} random items as inducing points for all the ratings."
            )
        return self._at_most(rated, most)

    def _at_most(self, positions: Tensor, most: int) -> Tensor:
        if len(positions) <= most:
            return positions
        chosen = np.random.default_rng(self.random_state).choice(
            len(positions), most, replace=False
        )
        return positions[positions.new_tensor(np.sort(chosen))]

    def _learn_cut_points(
        self, x: Tensor, observed: Observations, pooled: Pooled
    ) -> dict[int, CutPoints]:
        """For the traits that are graded, by position, from each item's leave-one-out forecast."""
        graded = {
            column: ratings
            for column, ratings in enumerate(observed.ratings)
            if ratings.class_count > 1
        }
        beliefs = self._by_column(x, self.predictor_.held_out(x, pooled))
        return {
            column: CutPoints(ratings).fit(
                ratings, self.likelihood_.raters[column].forecast(ratings, *beliefs[column])
            )
            for column, ratings in graded.items()
        }

    def _by_column(self, x: Tensor, truth: Normal) -> list[tuple[Normal, Tensor | None]]:
        """Each trait's belief, and the covariates of its raters' noise."""
        beliefs = [
            Normal(mean, variance)
            for mean, variance in zip(truth.mean.T, truth.variance.T, strict=True)
        ]
        if self._noise_inputs is None:
            return [(belief, None) for belief in beliefs]
        return list(zip(beliefs, self._noise_inputs.covariates(x, truth.mean), strict=True))

    def _forecasts(
        self, x: Tensor, truth: Normal, traits: Sequence[Ratings] | None, fold: Tensor | None = None
    ) -> list[Prediction]:
        forecasts = [
            target.weigh(each)
            for target, each in zip(self._targets, self._describe(truth), strict=True)
        ]
        if traits is None:
            return forecasts
        self._require_raters()
        for column, (ratings, belief) in enumerate(
            zip(traits, self._by_column(x, truth), strict=True)
        ):
            self._targets[column].check(ratings, len(x), self._annotators[column])
            scores = self._score(column, ratings.to(x.device), *belief, fold)
            forecasts[column] = replace(forecasts[column], log_likelihood=scores.cpu().numpy())
        return forecasts

    def _score(
        self,
        column: int,
        ratings: Ratings,
        belief: Normal,
        covariates: Tensor | None,
        fold: Tensor | None,
    ) -> Tensor:
        """[items]: the summed log density of one trait's ratings; for grades, their log
        probability.
        """
        raters = self.likelihood_.raters[column]
        if column not in self._cut_points:
            return raters.log_likelihood(ratings, belief, covariates)
        expected = raters.forecast(ratings, belief, covariates)
        if fold is None:
            return sum_by_item(ratings, self._cut_points[column](ratings, expected)[0])
        return sum_by_item(ratings, held_out_grades(ratings, expected, fold))

    def _describe(self, truth: Normal) -> list[Prediction]:
        predictions = []
        for target, cuts, mean, variance in zip(
            self._targets, self._cuts, truth.mean.T, truth.variance.T, strict=True
        ):
            probabilities = None
            if target.classes is not None:
                levels = mean.new_tensor(class_levels(target.classes))
                probabilities = mass_between(Normal(mean, variance), cuts).cpu().numpy()
                mean = mean.clamp(levels[0], levels[-1])
            expected = mean.cpu().numpy()
            sd = variance.sqrt().cpu().numpy()
            predictions.append(Prediction(probabilities=probabilities, expected=expected, sd=sd))
        return predictions


def _observations(traits: Sequence[Ratings], anchors: Sequence[Any]) -> Observations:
    """With the anchors as numbers on the ratings' scale."""
    numbers = []
    for ratings, answers in zip(traits, anchors, strict=True):
        known = anchor_tensor(answers, ratings)
        if known is not None and ratings.classes is not None:
            known = known.where(known.isnan(), ratings.levels[known.nan_to_num().long()])
        numbers.append(known)
    return replace(Observations.of(traits), anchors=numbers)
