"""The models by name: what each suits, and how flags become its parameters."""

from collections.abc import Iterable
from dataclasses import fields
from typing import Any

import torchcrowd
from torchcrowd.data.ratings import Scale
from torchcrowd.errors import InputError, listing
from torchcrowd.evolve.options import EvolutionOptions
from torchcrowd.pipeline.options import ModelOptions

# A saved model names its estimators by these keys, so it can never make us import anything else.
ESTIMATORS = {
    "softmax": "CrowdSoftmax",
    "gp": "CrowdGP",
    "multitask gp": "MultiTaskGP",
    "klr": "KernelLogistic",
    "lda": "CrowdDiscriminant",
    "ensemble": "ParetoEnsemble",
    "majority": "MajorityLogistic",
}
# What `auto` compares. The first of each also scouts the feature sets.
CONTENDERS: dict[Scale, tuple[str, ...]] = {
    "nominal": ("lda", "softmax", "klr"),
    "ordinal": ("gp", "softmax", "klr"),
    "continuous": ("gp",),
}
# With more classes than this, tuning a softmax takes from minutes to hours, so only a named model does it.
MOST_TUNED_CLASSES = 50
OWN_FLAGS = {
    "softmax": ("penalty", "rater_model"),
    "majority": ("penalty",),
    "lda": (),
    "klr": ("penalty", "rater_model", "kernel", "gamma", "multiclass"),
    "gp": ("kernel", "ard", "bias", "residual", "input_noise"),
}
PARAMETER_NAMES = {"rater_model": "raters"}  # as a flag, --raters picks columns of the sheet


def estimator_class(model: str) -> Any:
    return getattr(torchcrowd, ESTIMATORS[model])


def make_estimator(model: str, options: ModelOptions, device: str, seed: int) -> Any:
    if model == "ensemble":
        ensemble = estimator_class(model).from_options(options, device=device, random_state=seed)
        return ensemble.set_params(class_weight=options.class_weight)
    flags = ("class_weight", *OWN_FLAGS[model.removeprefix("multitask ")])
    given = {PARAMETER_NAMES.get(name, name): value for name in flags if (value := getattr(options, name)) is not None}
    single = {name: value[0] for name, value in given.items() if isinstance(value, list) and len(value) == 1}
    return estimator_class(model)(**given | single, device=device, random_state=seed)


def check_model_options(options: ModelOptions, scales: Iterable[Scale]) -> None:
    """Refuse a model that does not suit the scale, and flags that it would ignore."""
    options.check_evolution()
    scales = set(scales)
    if options.model == "gp" and "nominal" in scales:
        raise InputError("--model gp needs numbers or ordered grades. Pass --scale ordinal or continuous.")
    if options.model not in ("auto", "gp") and "continuous" in scales:
        raise InputError(f"--model {options.model} needs classes. Pass --model gp, or --scale ordinal or nominal.")
    if not 0 < options.pca_variance <= 1:
        raise InputError(f"--pca_variance {options.pca_variance} is out of range. Pass a share above 0, up to 1.")
    for name in dict.fromkeys(name for own in OWN_FLAGS.values() for name in own):
        if getattr(options, name) is not None and name not in OWN_FLAGS.get(options.model, ()):
            takers = " or ".join(model for model, own in OWN_FLAGS.items() if name in own)
            raise InputError(f"--{name} is a flag of --model {takers}. Name that model, or drop the flag.")
    if options.max_features is not None and options.select is None:
        raise InputError("--max_features caps a selection. Pass --select genetic or --select pca too.")
    defaults = EvolutionOptions()
    changed = [
        f"--{flag.name}" for flag in fields(defaults) if getattr(options, flag.name) != getattr(defaults, flag.name)
    ]
    if changed and options.select is None and options.model != "ensemble":
        raise InputError(f"{listing(changed)} would go unused. Pass --select genetic or --model ensemble too.")
