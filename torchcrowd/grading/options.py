"""The flags of `train`: those that choose and shape the model, and those that score it."""

from pathlib import Path
from typing import Literal

from torchcrowd.data.options import DatasetOptions, Scale
from torchcrowd.errors import InputError
from torchcrowd.evolve.options import EvolutionOptions
from torchcrowd.features.options import FeatureOptions
from torchcrowd.options import Needs, option

GP_SEARCH_POINTS = 400  # these settle a length scale; the rest would only make each step slower
# Flags, and the models that use them.
MODEL_FLAGS = {
    "penalty": "softmax or majority or klr",
    "rater_model": "softmax or klr",
    "gamma multiclass": "klr",
    "kernel": "klr or gp",
    "ard bias residual input_noise robust search_points": "gp",
    "multitask": "gp or auto",
    "max_neurons max_iterations max_inputs weight_decays": "ensemble",
    "fusion network_space max_networks": "ensemble",
}


class ModelOptions(EvolutionOptions):
    """A flag left at None takes the estimator's own default."""

    model: Literal["auto", "softmax", "gp", "klr", "lda", "ensemble", "majority"] = option(
        "auto", "auto compares the models that suit the scale, and keeps or blends the best."
    )
    select: Literal["pca", "genetic"] | None = option(
        None, "Reduce the features, inside each fold."
    )
    pca_variance: float = option(
        0.95, "Share of the variance that --select pca keeps.", within=(1e-6, 1)
    )
    class_weight: Literal["balanced"] | None = option(None, "Favour rare classes when predicting.")
    penalty: list[float] | None = option(
        None, "Ridge penalty of softmax, klr or majority, or a list to choose from."
    )
    rater_model: Literal["shrunk", "ordinal", "dawid_skene", "one_coin", "glad", "mace"] | None = (
        option(
            None,
            "How softmax or klr models its raters. Default: ordinal on an ordinal scale, else "
            "shrunk.",
        )
    )
    kernel: Literal["rbf", "matern", "linear", "polynomial"] | None = option(
        None, "For gp: rbf (default) or matern. For klr: rbf (default), linear or polynomial."
    )
    gamma: list[float] | None = option(
        None, "klr's kernel is exp(-gamma |x-x'|²): a value, or a list to choose from."
    )
    multiclass: Literal["multinomial", "pairwise"] | None = option(
        None, "How klr treats more than two classes."
    )
    ard: bool | None = option(None, "Give gp a length scale per feature. Default: false.")
    bias: bool | None = option(None, "Give each of gp's raters a bias and a slope. Default: true.")
    residual: bool | None = option(
        None, "Let gp's truth depart from what the features explain. Default: true."
    )
    input_noise: bool | None = option(
        None, "Let the noise of gp's raters depend on the item. Default: false."
    )
    robust: bool | None = option(
        None, "Winsorise the ratings from which gp forecasts. Default: false; --model auto does."
    )
    search_points: int | None = option(
        None, "Learn gp's kernel on at most this many items. Default: all; --model auto uses 400."
    )
    denoise: bool | None = option(
        None,
        "Discount a room's noise, echo and rumble in new recordings. Default: with --model auto, "
        "unless that lowers the held-out score.",
    )
    multitask: bool = option(
        True, "With several traits, fit one gp that shares strength across them."
    )

    def unmet_needs(self) -> Needs:
        for flags, models in MODEL_FLAGS.items():
            if self.model not in models.split():
                yield flags, f"--model {models}"
        if self.select is None:
            yield "max_features", "--select genetic or pca"
        if self.select != "pca":
            yield "pca_variance", "--select pca"
        if self.select != "genetic":
            yield "seeding tie_margin", "--select genetic"
        if not self.evolves:
            yield (
                "optimizer population generations crossover mutation search_folds",
                "--select genetic or --model ensemble",
            )
        if self.optimizer not in ("selfcomoga", "coevolution"):
            yield (
                "adaptation_interval island_penalty island_floor",
                "--optimizer selfcomoga or coevolution",
            )
            if self.optimizer != "spea":
                yield "archive_size", "--optimizer spea, selfcomoga or coevolution"

    @property
    def evolves(self) -> bool:
        return self.select == "genetic" or self.model == "ensemble"

    def check_scale(self, scale: Scale) -> None:
        if self.model == "gp" and scale == "nominal":
            raise InputError(
                "--model gp needs numbers or ordered grades. Pass --scale ordinal or continuous."
            )
        if self.model not in ("auto", "gp") and scale == "continuous":
            raise InputError(
                f"--model {self.model} needs classes. Pass --model gp, or --scale ordinal or "
                "nominal."
            )


class TrainOptions(DatasetOptions, FeatureOptions, ModelOptions):
    folds: int | str = option(
        5,
        "Folds of the held-out score: a number, a column of your own, loo to leave one group out, "
        "or 0 for no score.",
    )
    by: str | None = option(
        None, "Also score each value of this column, such as site or sex, into by_<column>.csv."
    )
    gold: Path | None = option(None, "Known answers (`item,label`) that only score the model.")
    anchors: Path | None = option(
        None, "Known answers (`item,label`) that stay fixed and steer the fit."
    )
    formulas: Path | None = option(
        None, "A formulas.json from `evolve`. Without --sets, they are the only features."
    )
    normalise_groups: bool = option(
        False, "Z-score features within each group. New groups then need several clips."
    )
    higher_is_better: bool | None = option(
        None,
        "Whether high grades are praise or severity. Biased raters are then `harsh` or `lenient`, "
        "not `high` or `low`.",
    )

    def unmet_needs(self) -> Needs:
        if not self.can_denoise:
            yield "denoise", "--audio, without --select or --normalise_groups"
        if not self.labels:
            yield "unit", "--labels"
        if self.folds == 0:
            yield "by", "--folds other than 0"
        if self.scale == "nominal" and self.higher_is_better:  # stored configs spell out false
            yield "higher_is_better", "an ordered --scale"

    @property
    def can_denoise(self) -> bool:
        return bool(self.audio) and not (self.select or self.normalise_groups)

    @property
    def parts(self) -> dict[str, str]:
        """The columns or patterns that --folds and --by name."""
        parts = {} if self.by is None else {"by": self.by}
        if isinstance(self.folds, str) and self.folds != "loo":
            parts["folds"] = self.folds
        return parts
