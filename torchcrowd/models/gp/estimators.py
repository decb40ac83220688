"""Gaussian processes that learn from raters: for one trait, and for several."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import zip_longest
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from gpytorch.kernels import Kernel
from sklearn.base import RegressorMixin
from sklearn.metrics import r2_score
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from torchcrowd.data.ratings import Ratings, Scale, class_levels, may_be_row_numbers
from torchcrowd.errors import InputError, listing
from torchcrowd.evaluation.prediction import Prediction
from torchcrowd.models.base import CrowdEstimator, Target, estimator
from torchcrowd.models.gp.fit import CutPoints, fit_gp, held_out_grades
from torchcrowd.models.gp.likelihood import Observations, RaterLikelihood
from torchcrowd.models.gp.model import PriorGP, check_kernel
from torchcrowd.models.gp.posterior import PosteriorGP
from torchcrowd.models.inputs import align_ratings, fold_tensor, group_array, per_item
from torchcrowd.options import check_range
from torchcrowd.raters.effects import sum_by_item
from torchcrowd.raters.gaussian import Normal, Pooled, mass_between

# Points whose kernel matrix is stored, to recognise a kernel that was given as an instance.
KERNEL_SAMPLE = 8
OUTLIER_SDS = 2.0


@estimator
class GaussianEstimator(CrowdEstimator):
    """A GP over a list of traits. `CrowdGP` describes the parameters.

    A subclass defines `_traits(X, y)` and `_anchors(anchors)`, which list those arguments by trait.
    """

    kernel: str | Kernel = "rbf"
    ard: bool = False
    bias: bool = True
    residual: bool = True
    input_noise: bool = False
    robust: bool = False
    scale: Scale = "continuous"
    max_points: int = 1500
    search_points: int | None = None
    max_iter: int = 100

    _mostly_float64 = True

    @torch.no_grad()
    def fit(self, X: Any, y: Any, groups: Any = None, anchors: Any = None) -> Self:
        """With `groups`, the signal and the residual are sized to forecast held-out groups."""
        x = self._learn_features(X)
        traits = [self._read(X, trait) for trait in self._traits(X, y)]
        observed = Observations.of(traits, self._anchors(anchors))
        self._targets = [Target.of(ratings, self.class_weight) for ratings in traits]
        self.items_ = traits[0].items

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
        self.prior_ = self._new_prior(residual=self.residual or any(exact_labels))
        inducing = self._choose_points(observed)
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
        held_out = self.predictor_.held_out(x, pooled)
        self._learn_cut_points(x, observed, held_out)
        if self.class_weight == "balanced":
            for trait, forecast in enumerate(self._describe(self.predictor_.predict(x))):
                self._targets[trait] = self._targets[trait].balance(forecast.probabilities)
        self.belief_ = self._shaped(self._consensus(x, observed, pooled, exact_labels))
        self.raters_ = self._shaped(self.likelihood_.raters)
        if self.robust:  # each mean rating is held near its forecast, lest a few bend the fit
            reach = OUTLIER_SDS * (held_out.variance + 1 / pooled.precision).sqrt()
            mean = pooled.mean.clamp(held_out.mean - reach, held_out.mean + reach)
            self.predictor_.condition(x, pooled._replace(mean=mean), same_noise=True)
        return self._name_classes(self._targets)

    @torch.no_grad()
    def forecast(self, X: Any, ratings: Any = None) -> Any:
        x = self._known_features(X)
        traits = None
        if ratings is not None:
            self._require_raters()
            traits = [align_ratings(X, y, self.scale) for y in self._traits(X, ratings)]
        return self._forecasts(x, self.predictor_.predict(x), traits)

    @torch.no_grad()
    def out_of_fold(self, X: Any, y: Any, fold: np.ndarray, anchors: Any = None) -> Any:
        """A held-out item loses the ratings of all its traits."""
        check_is_fitted(self, "belief_")
        x = self._known_features(X)
        traits = [self._read(X, trait) for trait in self._traits(X, y)]
        observed = Observations.of(traits, self._anchors(anchors))
        pooled = self._pool(x, observed)
        numbers = fold_tensor(fold, traits[0])
        posterior = PosteriorGP(self.prior_, self.predictor_.points).condition(x, pooled)
        return self._forecasts(x, posterior.held_out(x, pooled, numbers), traits, numbers)

    @torch.no_grad()
    def predict(self, X: Any, return_std: bool = False) -> Any:
        """[items]: the expected truth and, on request, its standard deviation."""
        x = self._known_features(X)  # first, since it says if the model is not fitted
        forecasts = self._describe(self.predictor_.predict(x))
        expected = self._shaped([forecast.expected for forecast in forecasts])
        sd = self._shaped([forecast.sd for forecast in forecasts])
        return (expected, sd) if return_std else expected

    @property
    def annotators_(self) -> Any:
        check_is_fitted(self, "belief_")
        tables = []
        for raters, target in zip(self.likelihood_.raters, self._targets, strict=True):
            columns = {"bias": raters.bias, "noise": raters.variance.sqrt(), "slope": raters.slope}
            if self.input_noise:
                columns["noise_growth"] = (raters.noise_slope[:, 0] / 2).exp()
            table = pd.DataFrame({"annotator": target.annotators})
            for name, column in columns.items():
                table[name] = np.nan if raters.fixed else column.detach().cpu().numpy()
            tables.append(table)
        return self._shaped(tables)

    def _read(self, X: Any, y: Any) -> Ratings:
        ratings = self._align(X, y)
        if ratings.scale != "nominal":
            return ratings
        if ratings.class_count > 2 and pd.to_numeric(ratings.classes, errors="coerce").isna().any():
            raise InputError(
                "The GP needs numbers or ordered grades, not the classes "
                f"{listing(np.asarray(ratings.classes))}. Pass --scale ordinal with --classes "
                "from low to high, or choose --model softmax or klr."
            )
        return replace(ratings, scale="ordinal")

    def _new_prior(self, residual: bool) -> PriorGP:
        ard_num_dims = self.n_features_in_ if self.ard else None
        return PriorGP(
            self.kernel, traits=len(self._targets), ard_num_dims=ard_num_dims, residual=residual
        ).to(self.device_)

    def _choose_points(self, observed: Observations) -> Tensor:
        """The positions of all rated items, or of as many random ones as `max_points` allows."""
        rated = self.likelihood_.pool(observed).precision.any(1).nonzero()[:, 0]
        limit = self.max_points // len(self._targets)
        if limit < 2:
            raise InputError(f"max_points is {self.max_points}. Give at least two for each trait.")
        if self.search_points is not None:
            check_range("search_points", self.search_points, 2)
        if len(rated) > limit:
            self.notes_.append(
                f"The GP is exact up to {limit:,} rated items, and there are {len(rated):,}. It "
                f"uses {limit:,} random items as inducing points for all the ratings."
            )
        return self._at_most(rated, limit)

    def _at_most(self, positions: Tensor, limit: int) -> Tensor:
        if len(positions) <= limit:
            return positions
        rng = np.random.default_rng(self.random_state)
        return positions[np.sort(rng.choice(len(positions), limit, replace=False))]

    def _pool(self, x: Tensor, observed: Observations) -> Pooled:
        covariates = self._noise_inputs.covariates(x) if self._noise_inputs else None
        return self.likelihood_.pool(observed, covariates)

    def _learn_cut_points(self, x: Tensor, observed: Observations, held_out: Normal) -> None:
        """For the traits that are graded, from each item's leave-one-out forecast."""
        self._cut_points = {}
        self._cuts = [x.new_zeros(0) for _ in self._targets]
        beliefs = self._by_trait(x, held_out)
        for trait, (raters, ratings, _) in enumerate(self.likelihood_.by_trait(observed)):
            if ratings.class_count > 1:
                expected = raters.forecast(ratings, *beliefs[trait])
                self._cut_points[trait] = CutPoints(ratings).fit(ratings, expected)
                self._cuts[trait] = self._cut_points[trait].of_crowd(ratings.levels)

    def _consensus(
        self, x: Tensor, observed: Observations, pooled: Pooled, exact_labels: list[bool]
    ) -> list[Prediction]:
        mean, variance = self.predictor_.consensus(x, pooled)
        # A single rater is fitted as exact only since their noise cannot be told from the residual.
        is_label = (pooled.precision > 0) & torch.tensor(exact_labels, device=x.device)
        mean = pooled.mean.where(is_label, mean)
        for trait, anchors in enumerate(observed.anchors):
            if anchors is not None:
                mean[:, trait] = anchors.where(~anchors.isnan(), mean[:, trait])
        sd = variance.sqrt().masked_fill(is_label, torch.nan).cpu().numpy()
        beliefs = self._describe(Normal(mean, variance))
        return [replace(belief, sd=sd[:, trait]) for trait, belief in enumerate(beliefs)]

    def _by_trait(self, x: Tensor, truth: Normal) -> list[tuple[Normal, Tensor | None]]:
        """Each trait's belief, and the covariates of its raters' noise."""
        beliefs = map(Normal, truth.mean.T, truth.variance.T)
        covariates = self._noise_inputs.covariates(x, truth.mean) if self._noise_inputs else []
        return list(zip_longest(beliefs, covariates))

    def _forecasts(
        self, x: Tensor, truth: Normal, traits: list[Ratings] | None, fold: Tensor | None = None
    ) -> Any:
        """The belief `truth` as predictions, which score the ratings in `traits`, if given."""
        forecasts = list(map(Target.weigh, self._targets, self._describe(truth)))
        if traits is None:
            return self._shaped(forecasts)
        for trait, (belief, covariates) in enumerate(self._by_trait(x, truth)):
            ratings = traits[trait].to(x.device)
            self._targets[trait].check(ratings, len(x))
            raters = self.likelihood_.raters[trait]
            if trait in self._cut_points:
                expected = raters.forecast(ratings, belief, covariates)
                if fold is None:
                    by_rating = self._cut_points[trait](ratings, expected)[0]
                else:
                    by_rating = held_out_grades(ratings, expected, fold)
                scores = sum_by_item(ratings, by_rating)
            else:
                scores = raters.log_likelihood(ratings, belief, covariates)
            forecasts[trait] = replace(forecasts[trait], log_likelihood=scores.cpu().numpy())
        return self._shaped(forecasts)

    def _describe(self, truth: Normal) -> list[Any]:
        predictions = []
        for target, cuts, mean, variance in zip(
            self._targets, self._cuts, truth.mean.T, truth.variance.T, strict=True
        ):
            expected = mean.cpu().numpy()
            probabilities = None
            if target.classes is not None:
                levels = class_levels(target.classes)
                expected = expected.clip(levels[0], levels[-1])
                probabilities = mass_between(Normal(mean, variance), cuts.to(mean)).cpu().numpy()
            sd = variance.sqrt().cpu().numpy()
            predictions.append(Prediction(probabilities=probabilities, expected=expected, sd=sd))
        return predictions

    def _core_seconds(self, items: int, features: int) -> float:
        points = min(items, self.max_points)
        return points**2 * (20 * points + items) / 1e10

    def _export_model(self) -> dict[str, Any]:
        return {
            "targets": [target.export() for target in self._targets],
            "residual": self.prior_.residual is not None,
            "prior": dict(self.prior_.state_dict()),
            "points": self.predictor_.points,
            "weights": self.predictor_.weights,
            "root": self.predictor_.root,
            "cuts": self._cuts,
            "kernel_sample": None if isinstance(self.kernel, str) else self._kernel_sample(),
        }

    def _load_model(self, state: dict[str, Any]) -> Self:
        self._targets = [Target.load(target) for target in state["targets"]]
        self.prior_ = self._new_prior(state["residual"])
        self.predictor_ = PosteriorGP(self.prior_, state["points"])
        self.predictor_.weights = state["weights"].to(self.device_)
        self.predictor_.root = state["root"].to(self.device_)
        self._cuts = [cuts.to(self.device_) for cuts in state["cuts"]]
        if not self._load_prior(state["prior"], state.get("kernel_sample")):
            raise InputError(
                f"This state was fitted with another kernel. Give {type(self).__name__} the "
                "kernel and ard of that fit."
            )
        with torch.no_grad():  # it keeps the kernel's factor, which an export then need not repeat
            self.predictor_.eval().expected(self.predictor_.points[:1])
        return self._name_classes(self._targets)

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


def _has_grades(model: "CrowdGP") -> bool:
    """Before `fit` it may have: `Ratings` bring their own scale."""
    if getattr(model, "scale_", None) == "continuous":
        raise InputError(
            'A continuous scale has no class probabilities. For grades, fit with scale="ordinal".'
        )
    return True


class CrowdGP(RegressorMixin, GaussianEstimator):
    """The truth is f(x) + a residual. Each rater sees it with their own slope, bias and noise.

    `kernel` is `rbf`, `matern` (5/2) or any GPyTorch kernel, of which a copy is fitted. `ard` gives
    a named kernel a length scale per feature. `bias` switches the biases and slopes, and `residual`
    the residual. `input_noise` lets each rater's noise depend on the item. `scale` is that of a `y`
    that is not `Ratings`: `ordinal` adds class probabilities, which `class_weight` (`balanced`, or
    a weight by class) reweighs. Above `max_points` rated items, that many become inducing points.
    With `search_points`, the evidence is maximised on at most that many of them, which is quicker.
    `robust` limits the pull of outlying items on the forecasts. `max_iter` caps L-BFGS.

    After `fit`: `predictor_` is the posterior GP, over `prior_`. `likelihood_` holds `raters_`, and
    `annotators_` has each rater's bias, noise SD and slope. With one rater these are NaN, as is the
    consensus' `sd`.
    """

    @available_if(_has_grades)
    def predict_proba(self, X: Any) -> np.ndarray:
        """[items, classes]: the probability that the truth is within each grade's cut points."""
        return self._sorted_probabilities(X)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """R² against the labels, or against the raters' plain mean."""
        ratings = align_ratings(X, y, self.scale)
        mean = ratings.mean().cpu().numpy()
        is_rated = ~np.isnan(mean)
        weights = 1.0 if sample_weight is None else per_item("weights", sample_weight, ratings)
        return r2_score(np.nan_to_num(mean), self.predict(X), sample_weight=is_rated * weights)

    def _traits(self, X: Any, y: Any) -> list[Any]:
        return [y]

    def _anchors(self, anchors: Any) -> list[Any]:
        return [anchors]


class MultiTaskGP(GaussianEstimator):
    """`CrowdGP` for traits that share a kernel, and whose signals and residuals are correlated.

    It has `CrowdGP`'s parameters, methods and attributes, but whatever belongs to one trait (`y`,
    `anchors`, ratings, predictions, `belief_`, `classes_` and so on) is a dict by trait. Each trait
    has its own raters and scale, and may leave items unrated. `max_points` counts items times
    traits.
    """

    def fit(self, X: Any, y: Mapping[str, Any], groups: Any = None, anchors: Any = None) -> Self:
        if not isinstance(y, Mapping) or not y:
            raise InputError(
                "y must map each trait's name to its labels or ratings. For one trait, use CrowdGP."
            )
        self.traits_ = list(y)
        return super().fit(X, y, groups, anchors)

    @property
    def consensus_(self) -> dict[str, pd.DataFrame]:
        check_is_fitted(self, "belief_")
        return {
            name: belief.to_frame(self.items_, self.declared_classes_[name])
            for name, belief in self.belief_.items()
        }

    @property
    def correlation_(self) -> pd.DataFrame:
        """Traits x traits: the correlation of the parts of the truths that the features explain."""
        check_is_fitted(self, "prior_")
        covariance = self.prior_.signal().detach().cpu().numpy()
        sd = np.sqrt(covariance.diagonal())
        return pd.DataFrame(covariance / np.outer(sd, sd), self.traits_, self.traits_)

    def export_state(self) -> dict[str, Any]:
        return super().export_state() | {"traits": self.traits_}

    def load_state(self, state: dict[str, Any]) -> Self:
        self.traits_ = state["traits"]
        return super().load_state(state)

    def _traits(self, X: Any, y: Mapping[str, Any]) -> list[Ratings]:
        """Each trait's ratings, on the same items in the same order."""
        if set(y) != set(self.traits_):
            raise InputError(
                f"The traits are {listing(y)}, but the model has {listing(self.traits_)}. Give "
                "those."
            )
        traits = [align_ratings(X, y[name], self.scale) for name in self.traits_]
        ids = [
            ratings.items.astype(str) for ratings in traits if not may_be_row_numbers(ratings.items)
        ]
        if not all(items.equals(ids[0]) for items in ids):
            raise InputError(
                "The traits list different items. Align them with Ratings.reindex, or give X with "
                "ids."
            )
        return traits

    def _anchors(self, anchors: Mapping[str, Any] | None) -> list[Any]:
        anchors = anchors or {}
        if unknown := set(anchors) - set(self.traits_):
            raise InputError(
                f"There are anchors for {listing(unknown)}, but the traits are "
                f"{listing(self.traits_)}."
            )
        return [anchors.get(name) for name in self.traits_]

    def _shaped(self, by_trait: Sequence[Any]) -> dict[str, Any]:
        return dict(zip(self.traits_, by_trait, strict=True))
