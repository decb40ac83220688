"""The commands and their flags.

Nothing here imports a numerical library, so `--help` is quick.
"""

from itertools import chain
from pathlib import Path
from typing import Literal, NamedTuple

from torchcrowd.data.options import (
    GROUP_HELP,
    RECORDING_FLAGS,
    UNIT_HELP,
    AudioOptions,
    DatasetOptions,
    ExportOptions,
    LabelOptions,
)
from torchcrowd.dtw.options import DiscoveryOptions, PreprocessOptions, SearchOptions
from torchcrowd.errors import InputError
from torchcrowd.evolve.options import FormulaSearchOptions, GeneticOptions, Optimizer
from torchcrowd.features.options import FeatureOptions, FrameOptions, ScaleOptions, SegmentOptions
from torchcrowd.grading.options import TrainOptions
from torchcrowd.options import POSITIVE, Needs, Options, check_range, option

Model = Literal[
    "auto", "majority", "one_coin", "dawid_skene", "shrunk", "glad", "mace", "ordinal", "gaussian"
]
MAX_SEED = 2**32 - 1


class RunOptions(Options):
    out: Path | None = option(None, "The run folder to write. Default: runs/<command>.")
    overwrite: bool = option(
        False, "Replace an earlier run in --out, once the new one is complete."
    )
    seed: int = option(0, "Seeds every random choice.", within=(0, MAX_SEED))
    device: str = option(
        "auto",
        "cpu, cuda, cuda:N, cuda:all (a worker per GPU), or auto: a GPU for the stages that it "
        "speeds up.",
    )
    cluster: str | None = option(
        None, "The address of a running Dask scheduler, whose workers share the work."
    )
    report_audio: bool | None = option(
        None,
        "true embeds recordings in report.html; false shows no sound or spectrogram. Default: "
        "played from excerpts/.",
    )


class AggregateConfig(RunOptions, ExportOptions, LabelOptions):
    model: Model = option(
        "auto",
        "The rater model. auto is shrunk, ordinal or gaussian, by the scale. It is one_coin above "
        "20 million raters x classes², and majority without rater ids.",
    )
    gold: Path | None = option(None, "Known answers (`item,label`) that only score the consensus.")
    anchors: Path | None = option(
        None, "Known answers (`item,label`) that stay fixed, steer the fit and screen raters."
    )
    by: str | None = option(
        None, "Compare the values of this column, such as system, with intervals and contrasts."
    )
    group: str | None = option(
        None,
        "What pairs the items of --by, such as the patient: a column, `folder`, a pattern in the "
        "id, or `none`.",
    )
    fitted: Path | None = option(
        None, "An earlier aggregate run, whose raters judge these ratings without refitting."
    )
    calibrate: bool = option(
        True, "Lower the confidence for few ratings, and for raters who err together."
    )
    max_iter: int = option(100, "The most rounds of EM.")
    tol: float = option(
        1e-5, "EM stops when the beliefs move by less than this in a round; 0 runs every round."
    )
    higher_is_better: bool | None = option(
        None,
        "Whether high grades are praise or severity. Biased raters are then `harsh` or `lenient`, "
        "not `high` or `low`.",
    )

    def unmet_needs(self) -> Needs:
        if self.model == "gaussian" or self.scale == "continuous":
            yield "calibrate", "a --model of classes"
        if self.model == "majority":
            yield "max_iter tol calibrate", "a --model that is fitted"
        if self.fitted:
            yield "model calibrate max_iter tol", "a new fit, not --fitted"
        if self.by is None:
            yield "group", "--by"
        if self.scale == "nominal" and self.higher_is_better:  # stored configs spell out false
            yield "higher_is_better", "an ordered --scale"


class FeaturesConfig(RunOptions, FeatureOptions, AudioOptions):
    formulas: Path | None = option(
        None, "A formulas.json from `evolve`. Without --sets, they are the only columns."
    )
    features: Path | None = option(None, "A table of further features to join on `item`.")
    missing: list[str] | str | None = option(
        None, "Markers of a missing value in --features; [] if there is none."
    )
    skip_missing: bool = option(
        False, "Leave out recordings that --features lacks instead of stopping."
    )
    clip_seconds: float | None = option(
        None, "Cut each recording into clips of this length, listed in clips.csv."
    )

    def unmet_needs(self) -> Needs:
        if not self.features:
            yield "skip_missing", "--features"


class TrainConfig(TrainOptions, RunOptions):
    detect: bool = option(
        False, "Learn to find calls in whole recordings, from the marks in --audio."
    )
    steps: int | None = option(
        None, "Training steps of --detect. Default: 100 to 2000, by the marks.", within=(1, 10**6)
    )

    DETECTOR_FLAGS = ("folds", "group", "band", "encoder", "steps")

    def unmet_needs(self) -> Needs:
        if self.detect:
            used = {*vars(AudioOptions()), *self.DETECTOR_FLAGS, "labels"}
            yield " ".join(vars(TrainOptions()).keys() - used), "--detect false"
        else:
            yield "steps", "--detect true"


class EventOptions(ExportOptions, RunOptions):
    """What becomes of the sounds found in whole recordings."""

    gold: Path | None = option(
        None, "A manifest or annotation files, used only to score the sounds by event F."
    )
    background: list[str] | None = option(
        None,
        "Classes that --gold does not score, in upper or lower case; [] for none. Default: "
        "background, noise, other, silence, silent, sil and nocall.",
    )

    def unmet_needs(self) -> Needs:
        if not self.gold:
            yield "background", "--gold"


class NameOptions(ExportOptions, RunOptions):
    names: Path | list[Path] | None = option(
        None,
        "An earlier run, and any files that `listen` saved for it. Its ids, names and outliers "
        "carry over. A new member takes its cluster's name if at least two of the known members, "
        "and two thirds of them, have that name.",
    )


class SegmentConfig(NameOptions, EventOptions, SegmentOptions):
    pass


class PredictConfig(EventOptions, ScaleOptions, LabelOptions):
    run: Path | None = option(
        None, "The folder of a `train` run. It may also come first, without the flag."
    )
    features: Path | None = option(None, "Table of features, for a model that was trained on one.")
    gold: Path | None = option(
        None,
        "Known answers (`item,label`) that score the predictions. With --detect, a manifest or "
        "annotation files.",
    )
    by: str | None = option(
        None,
        "Rank the values of this column, such as system or site, into by_<column>.csv, and score "
        "each if there are answers. With --detect, count the sounds by a column or by `folder`.",
    )
    group: str | None = option(
        None, "The groups, as for `train`: for the scores, or for normalising within them."
    )
    unit: str | list[str] | None = option(None, UNIT_HELP)
    skip_missing: bool = option(
        False, "Leave out items that lack a recording or features instead of stopping."
    )
    clip_seconds: float | None = option(
        None, "Cut each recording into clips of this length. Default: as in training."
    )
    detect: bool = option(
        False, "Find the sounds in whole recordings and grade each, into events.csv."
    )
    reject: bool = option(
        True,
        "Move the sounds that are unlike every class from events.csv to rejected.csv. A model of "
        "release 0.1.0 moves only those whose features are unfamiliar.",
    )
    threshold: float | None = option(
        None,
        "The least confidence of a sound in events.csv. Default: the one that a detector chose.",
        within=(0, 1),
    )

    def unmet_needs(self) -> Needs:
        if not self.audio:
            yield RECORDING_FLAGS, "--audio"
        if not self.labels:
            yield (
                "layout scale classes ticks items annotator_column raters sheet columns",
                "--labels",
            )
            if not self.gold:
                yield "merge traits trait_column", "--labels or --gold"
            if not self.features:
                yield "skip_missing", "--features or --labels"
        if self.detect:
            yield "clip_seconds features labels unit", "--detect false"
        else:
            yield "time_scale reject threshold export add_to background", "--detect true"


class CorpusOptions(PreprocessOptions, FrameOptions, ExportOptions, RunOptions):
    """Posteriorgrams and ready-made frames are compared as they are, unless a flag says more."""

    frame_rate: float | None = option(
        None, "Frames a second in ready-made frames. HTK files give their own."
    )
    energy_column: int | None = option(
        None, "Column of ready-made frames, from 0, whose log energy shows the pauses."
    )


class SearchConfig(CorpusOptions, EventOptions, SearchOptions):
    queries: Path | list[Path] | None = option(
        None,
        "Spoken examples, in any form that --audio takes; a shared label pools them. Or a list, "
        "which may hold earlier runs and tables of verdicts.",
    )
    precision: float | None = option(
        None,
        "Keep the confirmed hits, and each other hit that the verdicts give this chance of being "
        "right. 1 keeps no others.",
        within=(0.01, 1),
    )
    query_tier: str | None = option(
        None, "Tier of a Praat or ELAN file that holds the queries. Default: --tier."
    )
    per: str | None = option(
        None, "Keep the best hits for each `speaker`, `recording`, or value of a manifest column."
    )
    words: Path | None = option(
        None, "Word alignments, used only to score the hits by mean average precision."
    )

    def unmet_needs(self) -> Needs:
        if self.threshold is not None and self.top_k is None:
            yield "per", "--top_k beside --threshold"


class DiscoverConfig(CorpusOptions, NameOptions, DiscoveryOptions):
    phones: Path | None = option(None, "Phone alignments, used only to score the pairs and terms.")
    words: Path | None = option(None, "Word alignments, used only to score the terms' purity.")


class EvolveConfig(RunOptions, FormulaSearchOptions, LabelOptions, AudioOptions):
    group: str | None = option(None, GROUP_HELP)
    ignore_columns: list[str] | None = option(
        None, "Columns that are no group or split, such as [split]."
    )
    skip_missing: bool = option(
        False, "Leave out labelled calls that have no recording instead of stopping."
    )
    rate: int | None = option(
        None, "Sample rate of the formulas, in Hz. Default: the recordings' lowest."
    )
    holdout: float = option(
        0.25,
        "About this share of the calls, in whole groups, is kept for scoring; 0 for none.",
        within=(0, 0.5),
    )
    train_share: float = option(
        0.1,
        "Share of the held-out calls on which each scoring tree is trained.",
        within=(0.001, 0.7),
    )
    repeats: int = option(
        50, "Scoring trees, each on a new draw of the held-out calls.", within=(1, 1000)
    )

    def unmet_needs(self) -> Needs:
        if not self.holdout:
            yield "train_share repeats", "a --holdout above 0"


class ListenConfig(RunOptions, AudioOptions):
    run: Path | None = option(
        None,
        "A run of train, aggregate, search, discover, segment or predict --detect. It may also "
        "come first, without the flag.",
    )
    annotator: str | None = option(
        None, "Who will listen, as the ratings name them. Default: the page asks."
    )
    count: int = option(50, "The most items, hits or clusters on the page.", within=(1, 10_000))
    panel: list[str] = option(
        [], "Everyone who rates in this round. Their pages share enough items to link them."
    )
    retests: int = option(
        0, "How many of the items are ones that this rater has rated.", within=(0, 10_000)
    )
    classes: list[str] | None = option(
        None, "The answers to choose from, in order. Default: those of the run."
    )
    range: tuple[float, float] | None = option(
        None, "A slider's ends, such as [0,100]. Default: those of the run."
    )
    traits: list[str] | None = option(
        None, "What a new study rates, if several things, such as [G,R,B]."
    )
    instructions: str | None = option(
        None, "Text to show above every item. Default: that of the last round."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.annotator is not None and not self.annotator.strip():
            raise InputError("--annotator is blank. Give a name, or drop the flag.")
        if self.range and self.range[0] >= self.range[1]:
            raise InputError(f"--range is {list(self.range)}. Give the lower end first.")
        for flag, names, least in (("classes", self.classes, 2), ("traits", self.traits, 1)):
            if names is not None and len({*map(str.strip, names)} - {""}) < max(len(names), least):
                raise InputError(
                    f"--{flag} is {names}. Give at least {least}, none blank and none twice."
                )

    def unmet_needs(self) -> Needs:
        if not self.audio:
            yield "tier media rename", "--audio"
        if self.run:
            yield "traits", "a new study, with no run"
        if not (self.run and self.annotator):
            yield "retests", "a run and an --annotator"


class DemoConfig(RunOptions):
    voices: int = option(120, "How many voices to synthesise.", within=(20, 100_000))


class IrisConfig(RunOptions):
    accuracies: list[list[float | Literal["muddled"]]] = option(
        [[0.8, 0.6, 0.4], [0.9, 0.8, "muddled"], [0.6, 0.4, "muddled"]],
        "EM experiments, each a list of its raters' accuracies. A muddled rater is a little worse "
        "than chance.",
    )
    variances: list[list[float]] = option(
        [[0.1, 0.2, 0.5], [0.9, 1.1, 6.5], [0.8, 6.2, 6.5]],
        "GP experiments, each a list of its raters' variances.",
    )
    repeats: int = option(10, "How often each experiment's raters are simulated afresh.")
    folds: int | Literal["loo"] = option(10, "Folds of the held-out score, or loo.")
    thesis_models: bool = option(
        False, "Use the thesis's plain models instead of torchcrowd's defaults."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        panels = self.accuracies + self.variances
        if self.repeats < 1 or not panels or not all(panels):
            raise InputError(
                "There is nothing to run. Pass --repeats from 1, and raters in --accuracies or "
                "--variances."
            )
        for variance in chain(*self.variances):
            check_range("variances", variance, *POSITIVE)
        for accuracy in {*chain(*self.accuracies)} - {"muddled"}:
            check_range("accuracies", accuracy, 0, 1)


class EmotionTablesConfig(DatasetOptions, FeatureOptions, GeneticOptions, RunOptions):
    folds: int = option(5, "Outer folds. Every search runs inside each.")
    selectors: list[Optimizer] = option(
        ["coevolution", "spea"], "Genetic algorithms that select features."
    )
    optimizers: list[Optimizer] = option(
        ["coevolution", "spea", "nsga2", "vega", "selfcomoga"],
        "Genetic algorithms that search networks.",
    )


class LearningCurveConfig(DatasetOptions, FeatureOptions, RunOptions):
    sizes: list[int] = option([10, 20, 30, 50, 70], "Training items per class.", within=POSITIVE)
    repeats: int = option(
        10, "Random splits, each of which tests on about a quarter of the groups.", within=POSITIVE
    )
    kernels: list[Literal["linear", "polynomial", "rbf"]] = option(
        ["linear", "polynomial", "rbf"],
        "Kernels of KLR and the SVM: x·x', (x·x' + 1)² and a Gaussian.",
    )
    sigma: float = option(
        2.0, "The rbf kernel's width, on features scaled from 0 to 1.", within=POSITIVE
    )
    penalty: list[float] | None = option(
        None, "Penalty of the logistic models, or a list. Default: chosen per fit.", within=POSITIVE
    )
    svm_costs: list[float] = option(
        [0.01, 1.0, 100.0], "The SVM's C, or a list to choose from.", within=POSITIVE
    )
    multiclass: Literal["multinomial", "pairwise"] = option(
        "multinomial", "How KLR treats more than two classes."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        for flag in "sizes", "kernels", "svm_costs", "penalty":
            if getattr(self, flag) == []:
                raise InputError(f"--{flag} is empty. Give at least one value.")


class Command(NamedTuple):
    """`module` has its `run(config, context)`.

    `everyday` has the flags that a plain `--help` shows, by heading.
    """

    summary: str
    config: type[RunOptions]
    module: str
    everyday: dict[str, str]


EVERYDAY_RUN_FLAGS = {"Run": "out overwrite device"}
COMMANDS = {
    "aggregate": Command(
        "Find a consensus and audit the raters, from a ratings sheet alone.",
        AggregateConfig,
        "commands.aggregate",
        {
            "Input": "labels layout scale classes traits missing",
            "Model": "model anchors",
            "Scoring": "gold by",
        },
    ),
    "segment": Command(
        "Find the sounds in whole recordings, and group them into a repertoire.",
        SegmentConfig,
        "commands.segment",
        {
            "Input": "audio names skip_bad",
            "Sounds": "time_scale band clusters",
            "Results": "gold export",
        },
    ),
    "features": Command(
        "Measure recordings, into a table.",
        FeaturesConfig,
        "commands.features",
        {
            "Input": "audio tier clip_seconds skip_bad",
            "Features": "sets encoder layer formulas rate",
        },
    ),
    "train": Command(
        "Learn to grade recordings from labels or disagreeing raters, and score the result.",
        TrainConfig,
        "commands.train",
        {
            "Input": "audio features labels scale group",
            "Model": "model sets encoder detect",
            "Scoring": "folds by gold",
        },
    ),
    "predict": Command(
        "Grade new recordings with a trained run.",
        PredictConfig,
        "commands.predict",
        {
            "Input": "run audio features tier clip_seconds skip_bad",
            "Scoring": "labels gold by",
            "Whole recordings": "detect threshold export",
        },
    ),
    "search": Command(
        "Find where spoken examples occur in untranscribed audio.",
        SearchConfig,
        "commands.search",
        {
            "Input": "audio queries tier",
            "Search": "encoder band top_k per threshold precision",
            "Results": "words gold export",
        },
    ),
    "discover": Command(
        "Find the words that recur in untranscribed audio.",
        DiscoverConfig,
        "commands.discover",
        {
            "Input": "audio names tier",
            "Search": "encoder band min_seconds max_seconds",
            "Results": "phones export",
        },
    ),
    "listen": Command(
        "Make a page on which to rate recordings, judge hits or name clusters.",
        ListenConfig,
        "commands.listen",
        {
            "Input": "run audio",
            "Observer": "annotator count panel retests",
            "Page": "classes range traits instructions",
        },
    ),
    "evolve": Command(
        "Evolve readable acoustic formulas that separate call types.",
        EvolveConfig,
        "commands.evolve",
        {
            "Input": "audio labels group",
            "Search": "count generations time_budget",
            "Scoring": "holdout",
        },
    ),
    "demo": Command(
        "Train on generated voices and simulated raters.",
        DemoConfig,
        "commands.demo",
        {"Study": "voices seed"},
    ),
    "iris": Command(
        "Repeat the voice thesis's experiments with simulated raters on Iris.",
        IrisConfig,
        "papers.iris",
        {"Experiments": "accuracies variances repeats folds thesis_models"},
    ),
    "emotion_tables": Command(
        "Compare feature selections, genetic algorithms and fusion rules on each feature set.",
        EmotionTablesConfig,
        "papers.emotion",
        {
            "Input": "audio labels group sets",
            "Experiments": "selectors optimizers generations folds",
        },
    ),
    "learning_curve": Command(
        "Compare kernel logistic regression with its rivals as the training set grows.",
        LearningCurveConfig,
        "papers.klr",
        {"Input": "audio labels group sets", "Experiments": "sizes repeats kernels"},
    ),
}
