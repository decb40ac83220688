"""Flags that do nothing beside the others given, and so are refused. One at its default counts as not given."""

from collections.abc import Callable
from dataclasses import MISSING, fields
from typing import Any, NamedTuple

from torchcrowd.errors import InputError
from torchcrowd.jobs.commands import build_config
from torchcrowd.jobs.config import Request
from torchcrowd.jobs.schema import RunOptions

ISLANDS = {"selfcomoga", "coevolution"}
WITH_ARCHIVE = {"spea", *ISLANDS}


class Rule(NamedTuple):
    """In these `commands`, the `flags` are used only `when` the config passes; `needs` says so in words."""

    commands: str
    flags: str
    needs: str
    when: Callable[[Any], bool]


def _measures(*sets: str) -> Callable[[Any], bool]:
    """Whether one of these feature sets may be measured."""

    def measures(config: Any) -> bool:
        if config.sets is not None:
            return bool(set(sets) & set(config.sets))
        if config.encoder is not None and getattr(config, "model", None) != "auto":
            return "encoder" in sets
        return config.encoder is not None or getattr(config, "formulas", None) is None

    return measures


def _evolves(config: Any) -> bool:
    return config.select == "genetic" or config.model == "ensemble"


MEASURING = "features train emotion_tables learning_curve"
RULES = [
    Rule(MEASURING, "pitch_range", "the voice set", _measures("voice")),
    Rule(MEASURING, "mfcc_count", "the mfcc set", _measures("mfcc")),
    Rule(MEASURING, "mel_bands", "the mfcc or emobase set", _measures("mfcc", "emobase")),
    Rule(MEASURING, "pooling", "the mfcc or encoder set", _measures("mfcc", "encoder")),
    Rule(MEASURING, "frame", "the mfcc, subband or emobase set", _measures("mfcc", "subband", "emobase")),
    Rule(MEASURING, "hop band", "a set other than encoder", _measures("mfcc", "subband", "emobase", "voice")),
    Rule("search discover", "frame hop mfcc_count mel_bands", "MFCCs, not --encoder", lambda c: c.encoder is None),
    Rule("search discover", "normalise_seconds", "--normalise true", lambda c: c.normalise is not False),
    Rule("features predict", "skip_missing", "--features", lambda c: c.features is not None),
    Rule("train predict", "tier skip_bad min_samples clip_seconds", "--audio", lambda c: c.audio is not None),
    Rule("train", "pca_variance", "--select pca", lambda c: c.select == "pca"),
    Rule("train", "seeding tie_margin", "--select genetic", lambda c: c.select == "genetic"),
    Rule(
        "train",
        "max_neurons max_iterations max_inputs weight_decays fusion",
        "--model ensemble",
        lambda c: c.model == "ensemble",
    ),
    Rule(
        "train",
        "optimizer population generations crossover mutation search_folds",
        "--select genetic or --model ensemble",
        _evolves,
    ),
    Rule("train", "archive_size", "--optimizer spea, selfcomoga or coevolution", lambda c: c.optimizer in WITH_ARCHIVE),
    Rule(
        "train",
        "adaptation_interval island_penalty island_floor",
        "--optimizer selfcomoga or coevolution",
        lambda c: c.optimizer in ISLANDS,
    ),
    Rule("train", "multitask", "--model gp or auto", lambda c: c.model in ("auto", "gp")),
    Rule("train aggregate", "higher_is_better", "an ordered --scale", lambda c: c.scale != "nominal"),
    Rule("aggregate", "max_iter tol calibrate", "a --model that is fitted", lambda c: c.model != "majority"),
    Rule("aggregate", "calibrate", "a --model of classes", lambda c: c.model != "gaussian" and c.scale != "continuous"),
    Rule("evolve", "train_share repeats", "a --holdout above 0", lambda c: c.holdout > 0),
]


def check_flags_apply(request: Request) -> None:
    """In a sweep, it is enough that one run uses a flag."""
    configs = [build_config(request.command, request.flags | swept) for swept in request.combinations()]
    if configs[0].cluster and request.command in ("aggregate", "evolve") and not request.sweep:
        raise InputError(f"--cluster would go unused: one {request.command} is a single task. Drop it, or run a sweep.")
    for rule in RULES:
        if request.command not in rule.commands.split():
            continue
        for flag in rule.flags.split():
            given = [config for config in configs if _is_given(config, flag)]
            if given and not any(map(rule.when, given)):
                raise InputError(f"--{flag} would go unused: it needs {rule.needs}. Add that, or drop the flag.")


def _is_given(config: RunOptions, flag: str) -> bool:
    entry = next(entry for entry in fields(config) if entry.name == flag)
    return getattr(config, flag) != (entry.default if entry.default_factory is MISSING else entry.default_factory())
