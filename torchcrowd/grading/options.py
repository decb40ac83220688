"""The flags that choose and shape the model."""

from dataclasses import dataclass
from typing import Literal

from torchcrowd.errors import InputError
from torchcrowd.evolve.options import EvolutionOptions
from torchcrowd.options import option

GP_SEARCH_POINTS = 400  # these settle a length scale; the rest would only make each step slower


@dataclass(frozen=True, kw_only=True)
class ModelOptions(EvolutionOptions):
    """A flag left at None takes the estimator's own default."""

    model: Literal["auto", "softmax", "gp", "klr", "lda", "ensemble", "majority"] = option(
        "auto", "auto compares the models that suit the scale, and keeps or blends the best."
    )
    select: Literal["pca", "genetic"] | None = option(
        None, "Reduce the features, inside each fold."
    )
    pca_variance: float = option(0.95, "Share of the variance that --select pca keeps.")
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
    search_points: int | None = option(
        None, "Learn gp's kernel on at most this many items. Default: all; --model auto uses 400."
    )
    multitask: bool = option(
        True, "With several traits, fit one gp that shares strength across them."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 0 < self.pca_variance <= 1:
            raise InputError(
                f"--pca_variance {self.pca_variance} is out of range. Pass a share above 0, up to "
                "1."
            )

    @property
    def evolves(self) -> bool:
        return self.select == "genetic" or self.model == "ensemble"
