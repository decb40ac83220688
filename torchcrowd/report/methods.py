"""A run's methods paragraph, from its config and from what it recorded in metrics.json."""

import platform
import tomllib
from collections.abc import Callable, Iterable, Iterator
from importlib.metadata import version
from pathlib import Path
from typing import Any

from torchcrowd import __version__
from torchcrowd.data.options import OTHER_ANSWERS
from torchcrowd.data.sheets.layouts import ONLY_TRAIT
from torchcrowd.errors import length_of, number_of
from torchcrowd.features.options import PAUSE_WORDS, is_birdnet
from torchcrowd.grading.options import TrainOptions

Metrics = dict[str, Any]
Sentences = Iterator[str]

REFERENCES = tomllib.loads(Path(__file__).with_name("references.toml").read_text("utf-8"))
FEATURE_SETS = {
    "mfcc": (
        "mel-frequency cepstral coefficients (Davis and Mermelstein, 1980) with energy and deltas"
    ),
    "voice": (
        "measures of pitch, jitter, shimmer, harmonicity (after Boersma, 1993) and spectral shape"
    ),
    "emobase": "a reimplementation of openSMILE's emobase set (Eyben et al., 2010)",
    "timing": (
        "the log duration of the loud sound, and the log count of the stretches that pauses break "
        "it into"
    ),
    "subband": "spectral centroid, bandwidth and critical-band energies",
    "lbp": "local binary patterns of the face",
    "lbp_top": "local binary patterns of the face on three orthogonal planes",
    "qlzm": "quantised local Zernike moments of the face",
    "formulas": "evolved acoustic formulas",
    "table": "measurements made elsewhere",
}
# Each as it learns from plain labels, and from raters.
MODELS = {
    "gp": (
        "Gaussian process regression",
        "a multi-annotator Gaussian process (after Groot et al., 2011)",
    ),
    "multitask gp": (
        "a multi-task Gaussian process",
        "a multi-task Gaussian process (after Groot et al., 2011)",
    ),
    "softmax": (
        "logistic regression",
        "logistic regression fitted with a rater model by EM (Raykar et al., 2010)",
    ),
    "klr": (
        "kernel logistic regression",
        "kernel logistic regression with a rater model (after Raykar et al., 2010)",
    ),
    "lda": (
        "shrunk linear discriminant analysis",
        "shrunk linear discriminant analysis of the raters' consensus",
    ),
    "majority": ("logistic regression", "logistic regression on the raters' plain vote"),
    "ensemble": ("an evolved ensemble of neural networks (after Ivanov et al., 2015)",) * 2,
}
RATER_MODELS = {
    "majority": "the plain vote or mean",
    "shrunk": (
        "EM, with a confusion matrix for each rater (Dawid and Skene, 1979) that is shrunk toward "
        "the crowd's"
    ),
    "dawid_skene": "EM, with a confusion matrix for each rater (Dawid and Skene, 1979)",
    "one_coin": "EM, with one accuracy for each rater",
    "ordinal": "EM, with cut points, noise and a rate of lapses for each rater",
    "gaussian": "EM, with a slope, a bias and a Gaussian noise variance for each rater",
    "glad": (
        "EM, with an ability for each rater and an ease for each item (after Whitehill et al., "
        "2009)"
    ),
    "mace": "EM, with a competence and habits of guessing for each rater (after Hovy et al., 2013)",
    "bradley_terry": (
        "variational EM on a model of paired comparisons (Bradley and Terry, 1952) with a keenness "
        "and a liking for one side for each rater, in which a tie is half a win"
    ),
    "word_vote": (
        "aligning each item's transcripts, and voting on each word (after Fiscus, 1997) with "
        "weights learnt for each transcriber and transcript"
    ),
}
BASELINES = {
    "control": "a linear model that learns from the plain vote or mean",
    "circumstances": "a model of metadata alone (duration, sample rate, folder)",
    "constant": "a constant",
}
AGREEMENT = {
    "krippendorff_alpha": "Krippendorff's alpha (Hayes and Krippendorff, 2007)",
    "fleiss_kappa": "Fleiss' kappa (Fleiss, 1971)",
    "icc1": "intraclass correlations (Shrout and Fleiss, 1979)",
}
OPTIMIZERS = {
    "nsga2": "NSGA-II (Deb et al., 2002)",
    "spea": "SPEA (Zitzler and Thiele, 1999)",
    "vega": "VEGA (Schaffer, 1985)",
    "coevolution": "competing islands of genetic algorithms",
    "selfcomoga": "a reconstruction of SelfCOMOGA (Ivanov et al., 2015)",
}
DISCOVERY = {
    "local": "local alignments grown from short matching windows",
    "two_threshold": (
        "paths that start under one threshold of frame distance and continue under another"
    ),
    "segmental": "segmental dynamic time warping (Park and Glass, 2005)",
    "locally_normalised": "locally normalised dynamic time warping (Muscariello et al., 2009)",
}
WARPING = {
    "subsequence": "subsequence dynamic time warping (Müller, 2007)",
    "window": "dynamic time warping against every window of the query's length",
}
STEPS = {"slope": "at half to twice its speed", "classic": "with steps (1,0), (0,1) and (1,1)"}
IMPORTANCE = (
    "A feature cluster's importance is the R² lost on held-out items, against the {target} of "
    "each item's labels, when its values are taken from other items (after Breiman, 2001); "
    "correlated or related columns are exchanged together."
)


def describe_run(command: str, config: Any, metrics: Metrics) -> list[str]:
    """The paragraph and then its references; nothing for a command that analyses nothing."""
    if command not in DESCRIBERS:
        return []
    sentences = [*DESCRIBERS[command](config, metrics), *_analysis(metrics)]
    if command in ("segment", "discover") and config.names:
        sentences.append("Names and corrections are carried over from an earlier run.")
    sentences += _by_trait(metrics, _scores)
    if command in ("train", "predict") and config.by:
        sentences.append(f"Results are also given for each {config.by}.")
    sentences += _software(command, config, metrics)
    paragraph = " ".join(sentences)
    return [paragraph, *(work for citation, work in REFERENCES.items() if citation in paragraph)]


def _detector(config: Any, metrics: Metrics) -> Sentences:
    yield (
        "A convolutional network learns to find the marked calls in {steps:,} steps, from "
        "noise-normalised mel spectrograms of {band[0]:.0f} to {band[1]:.0f} Hz."
    ).format(**metrics["detector"])
    if config.encoder:
        yield "Its scores are multiplied by those of logistic regression on BirdNET's embeddings."
    yield (
        f"Its threshold, {metrics['threshold']:g}, is chosen on held-out audio, where an event "
        "matches a mark at an intersection over union of 0.3."
    )


def _train(config: TrainOptions, metrics: Metrics) -> Sentences:
    if metrics["matched_marks"]:
        yield "The annotators' overlapping time marks are matched into events."
    if "detector" in metrics:
        yield from _detector(config, metrics)
        return
    yield from _by_trait(metrics, _data)
    if metrics["units"]:
        yield (
            "Several recordings share each rating. The model learns from each, and is scored by "
            "the mean of their predictions."
        )
    if metrics["preferences"]:
        yield (
            "The labels are scores from paired comparisons (Bradley and Terry, 1952), which each "
            "fold fits again without the comparisons of its held-out items."
        )
    yield from _by_trait(metrics, _agreement)
    if config.anchors is not None:
        yield "Items with a known answer (anchors) are fixed at it."
    if config.clip_seconds:
        yield f"Recordings are cut into clips of {config.clip_seconds:g} s."
    yield _features(metrics)
    if config.normalise_groups:
        yield "Features are first z-scored within each group."
    yield (
        "Filling of gaps by the median, z-scoring and clipping of outliers are learnt from the "
        "training items."
    )
    if config.select == "pca":
        most = f", up to {config.max_features:,}" if config.max_features else ""
        yield (
            f"The principal components that hold {config.pca_variance:.0%} of the variance are "
            f"kept{most}."
        )
    if config.evolves:
        sought = _present(features=config.select == "genetic", networks=config.model == "ensemble")
        yield (
            f"The {_and(sought)} are chosen on the training items by a genetic search with "
            f"{OPTIMIZERS[config.optimizer]}, of up to {config.generations:,} generations of "
            f"{config.population:,}."
        )
    if metrics["screening"]:
        yield from _screening(**metrics["screening"])
        if {"encoder", "emobase"} <= set(metrics["columns"]) and not config.sets:
            yield (
                "Models of the encoder and of the best other features are averaged, unless one "
                "screens better by two standard errors."
            )
    yield _models(metrics)
    if any(trait.get("denoises") for trait in _traits(metrics).values()):
        yield (
            "Before a recording is graded, the change that a room made to its features is "
            "estimated and subtracted, by kernel ridge regression on copies of training clips with "
            "added noise, reverberation or rumble."
        )
    if points := metrics["search_points"]:
        yield f"A Gaussian process learns its kernel on at most {points:,} random training items."
    if metrics["winsorised"]:
        yield (
            "Before a Gaussian process forecasts, each training item's mean rating is winsorised "
            "at two SDs from its leave-one-out forecast."
        )
    if config.class_weight:
        yield "Predicted probabilities are reweighted to balance the classes."
    yield from _by_trait(metrics, _final_model)
    if not any("scores" in trait for trait in _traits(metrics).values()):
        yield "The model is not scored on held-out items."


def _screening(items: int, ranks: bool, timing: bool) -> Sentences:
    forms = ", as z-scores or as the normal scores of their ranks," if ranks else ""
    yield (
        f"Within each training set, the features{forms} are screened by the R² of kernel ridge "
        f"regression in an inner cross-validation, on at most {items} items."
    )
    if timing:
        yield "Timing is added to the best only if it gains more than one standard error."


def _models(metrics: Metrics) -> str:
    models, compared = [], False
    for trait in _traits(metrics).values():
        models += [f"{MODELS[name][_has_raters(trait)]} [{name}]" for name in trait["estimators"]]
        compared |= len(trait["estimators"]) > 1
    listed = _and(dict.fromkeys(models))
    if not compared:
        return f"The model is {listed}."
    return (
        f"Fits of {listed} are compared by their likelihood in an inner cross-validation, and "
        "stacked (after Yao et al., 2018) only if that gains more than one standard error over the "
        "best. On large sets, a model that does poorly on a sample is not fitted."
    )


def _final_model(trait: Metrics) -> Sentences:
    if len(trait["model"]) > 1:
        members = _and(f"{name} (weight {weight:.2f})" for name, weight in trait["model"].items())
        yield f"On all items this gives {members}."
    elif "leaderboard" in trait:
        yield f"On all items this gives {_and(trait['model'])}."


def _demo(config: Any, metrics: Metrics) -> Sentences:
    yield "The voices are synthetic and the raters simulated."
    yield from _train(TrainOptions(), metrics)


def _time_marks(config: Any, metrics: Metrics) -> Sentences:
    yield (
        "The {marks:,} time marks of {raters:,} annotators are matched at an intersection over "
        "union of 0.5, or 0.3 if their labels agree, after removing each annotator's median "
        "offset. EM learns each one's recall, rate of false marks and confusion matrix (Dawid "
        "and Skene, 1979), given that an event is seen only if somebody marks it. The "
        "{events:,} events that are undisputed, or likelier than not, are kept. Agreement on "
        "events is the pairwise event F, with a 95% bootstrap interval over recordings."
    ).format(**metrics)
    if width := metrics["instant_width"]:
        yield f"An instant is matched as a span of {width:.3g} s."
    if config.anchors:
        yield "The true marks of some recordings (anchors) are fixed."
    yield from _agreement(metrics)


def _aggregate(config: Any, metrics: Metrics) -> Sentences:
    if "marks" in metrics:
        yield from _time_marks(config, metrics)
        return
    yield from _by_trait(metrics, _data)
    yield from _by_trait(metrics, _rater_model)
    models = {trait["model"] for trait in _traits(metrics).values()}
    if config.fitted is not None:
        yield "The raters' parameters are those of an earlier fit, and are not refitted."
    elif config.calibrate and models & {"shrunk", "dawid_skene", "one_coin", "ordinal", "mace"}:
        yield (
            "Confidence in a class is lowered where ratings are few, and as far as the raters err "
            "together."
        )
    if config.anchors is not None:
        yield "Known answers (anchors) are supplied for some items."
    yield from _by_trait(metrics, _agreement)
    yield from _by_trait(metrics, _gold)


def _rater_model(trait: Metrics) -> Sentences:
    yield f"The consensus is found by {RATER_MODELS[trait['model']]}."


def _gold(trait: Metrics) -> Sentences:
    if items := trait.get("gold", {}).get("items"):
        yield (
            f"The consensus is scored against the known answers of {items:,} items, which take no "
            "part in the fit."
        )


def _predict(config: Any, metrics: Metrics) -> Sentences:
    model = f"the model of the run {config.run.name}, whose own methods say how it was trained"
    if "threshold" in metrics:
        yield (
            f"Calls of confidence {metrics['threshold']:g} or more are found in "
            f"{number_of(metrics['recordings'], 'recordings')} by {model}."
        )
    elif config.detect:
        yield (
            f"Sounds in {number_of(metrics['recordings'], 'recordings')} are found by their "
            f"level, and graded by {model}."
        )
        if config.threshold:
            yield f"Those of confidence {config.threshold:g} or more are kept."
        if config.reject:
            yield (
                f"{number_of(metrics['rejected'], 'sounds are', 'sound is')} rejected as unlike "
                "every class."
            )
    else:
        yield f"{number_of(metrics['items'], 'items are', 'item is')} graded by {model}."
        yield f"Of these, {metrics['unfamiliar']:,} are marked as unlike the training data."


def _measure(config: Any, metrics: Metrics) -> Sentences:
    settings = metrics["settings"]
    sets = (settings["sets"] or []) + _present(formulas=config.formulas, table=config.features)
    described = _and(_feature_set(name, settings) for name in sets)
    yield (
        f"Each of {metrics['items']:,} clips is described by {metrics['features']:,} features: "
        f"{described}."
    )


def _segment(config: Any, metrics: Metrics) -> Sentences:
    band = " between {:g} and {:g} Hz".format(*config.band) if config.band else ""
    yield (
        f"Sounds in {number_of(metrics['recordings'], 'recordings')} are found{band} by the level "
        "of the frequency band that stands out most from each recording's own noise."
    )
    if metrics["sounds"]:
        chosen = "" if config.clusters else ", a number chosen by the silhouette"
        scale = "a time scale" if config.time_scale else "a typical length"
        yield (
            f"This gives {metrics['sounds']:,} sounds, at {scale} of {metrics['time_scale']:.3g} "
            "s, which Ward's clustering of their cepstra and durations puts in "
            f"{metrics['clusters']:,} groups{chosen}."
        )


def _search(config: Any, metrics: Metrics) -> Sentences:
    yield (
        f"Each query (n = {metrics['queries']:,}) is sought by {WARPING[config.method]}, "
        f"{STEPS[config.steps]}."
    )
    yield from _frames(config, metrics)
    confirmed, rejected = (metrics["verdicts"].get(verdict, 0) for verdict in ("yes", "no"))
    if confirmed or rejected:
        yield f"The queries learn from {confirmed:,} confirmed and {rejected:,} rejected hits."
    if best := metrics["feedback"]:
        yield (
            "A query without verdicts is sought again, with each example averaged with its "
            f"{best:,} best hits."
        )
    if config.precision:
        yield (
            "Hits are kept as far as a listener's verdicts show a precision of "
            f"{config.precision:g}."
        )
    limit = ""
    if config.threshold is not None:
        limit = f", at a mean frame distance of at most {config.threshold:g}"
    yield f"{number_of(metrics['hits'], 'hits are', 'hit is')} kept{limit}."


def _discover(config: Any, metrics: Metrics) -> Sentences:
    yield (
        f"Repeats of {config.min_seconds:g} to {config.max_seconds:g} s are sought in "
        f"{length_of(metrics['speech_seconds'])} of sound, by {DISCOVERY[config.method]}."
    )
    yield from _frames(config, metrics)
    if metrics["thresholds"]:
        seed, extend = metrics["thresholds"]
        yield f"The thresholds on the frame distance are {seed:.3g} and {extend:.3g}."
    yield (
        f"The spans of {metrics['pairs']:,} pairs are clustered by average linkage into "
        f"{number_of(metrics['terms'], 'terms')}."
    )


def _evolve(config: Any, metrics: Metrics) -> Sentences:
    yield (
        f"{len(metrics['formulas']):,} acoustic formulas that separate "
        f"{len(metrics['classes']):,} call types are evolved by genetic programming at "
        f"{metrics['rate']:,} Hz, in {metrics['evaluations']:,} evaluations, on up to "
        f"{config.calls_per_class:,} calls of each type out of {metrics['search_calls']:,}."
    )
    if config.robust:
        yield (
            "Formulas must ignore level and keep their units, and are favoured if they survive "
            "noise and shifts."
        )
    if metrics["held_out_calls"]:
        yield (
            f"Another {metrics['held_out_calls']:,} calls are held out from the search. On them, "
            f"{config.repeats:,} decision trees each learn from a random {config.train_share:.0%} "
            "and are scored on the rest."
        )
    else:
        yield "No calls are held out, so there is no score."


def _iris(config: Any, metrics: Metrics) -> Sentences:
    yield (
        "The experiments of Echeverri Valencia and Gil González, 2014, are each repeated "
        f"{config.repeats:,} times with simulated raters on the Iris data, and scored by "
        "cross-validation."
    )
    kinds = _present(softmax=config.accuracies, gp=config.variances)
    yield f"They fit {_and(MODELS[kind][True] for kind in kinds)}."


def _emotion_tables(config: Any, metrics: Metrics) -> Sentences:
    algorithms = _and(
        OPTIMIZERS[name] for name in dict.fromkeys([*config.selectors, *config.optimizers])
    )
    yield (
        "After Ivanov et al., 2015, features and ensembles of networks are chosen by a genetic "
        f"search with {algorithms}, inside each of {config.folds:,} folds."
    )


def _learning_curve(config: Any, metrics: Metrics) -> Sentences:
    yield (
        f"Kernel logistic regression ({_and(config.kernels)}) is compared with logistic "
        f"regression and a support vector machine on {config.repeats:,} random splits, as the "
        "training set grows."
    )


def _data(trait: Metrics) -> Sentences:
    scale = f"on {'an' if trait['scale'] == 'ordinal' else 'a'} {trait['scale']} scale"
    if trait["scale"] in OTHER_ANSWERS:
        yield (
            f"The data are {trait['ratings']:,} {OTHER_ANSWERS[trait['scale']]} concerning "
            f"{trait['items']:,} items, from {_raters(trait) or 'unnamed'} raters."
        )
    elif not _has_raters(trait):
        yield f"The data are {trait['items']:,} items with labels {scale}."
    else:
        raters = f" by {_raters(trait):,} raters" if _raters(trait) > 1 else ""
        yield (
            f"The data are {trait['ratings']:,} ratings of {trait['items']:,} items{raters}, "
            f"{scale}."
        )


def _raters(trait: Metrics) -> int:
    return trait["annotators"] if "annotators" in trait else trait["raters"]


def _has_raters(trait: Metrics) -> bool:
    return trait["ratings"] > trait["items"] or _raters(trait) > 1


def _agreement(trait: Metrics) -> Sentences:
    values = {name: statistic["value"] for name, statistic in trait.get("agreement", {}).items()}
    if used := [words for name, words in AGREEMENT.items() if values.get(name) is not None]:
        yield f"Agreement is measured by {_and(used)}, with 95% bootstrap intervals over items."


def _features(metrics: Metrics) -> str:
    columns = metrics["columns"]
    if list(columns) == ["table"]:
        return f"The features are {columns['table']:,} {FEATURE_SETS['table']}."
    sets = [
        f"{name} ({count:,} columns), {_feature_set(name, metrics['settings'])}"
        for name, count in columns.items()
    ]
    if len(sets) == 1:
        return f"The feature set is {sets[0]}."
    kind = "candidate " if metrics["screening"] else ""
    return f"The {kind}feature sets are {'; '.join(sets[:-1])}; and {sets[-1]}."


def _feature_set(name: str, settings: Metrics) -> str:
    if name != "encoder":
        return FEATURE_SETS[name]
    if is_birdnet(settings["encoder"]):
        return "the mean of BirdNET's embeddings of 3 s windows (Kahl et al., 2021)"
    layers = settings["layer"]
    states = "hidden states"
    if settings["posteriorgram"]:
        states = "output probabilities"
    elif isinstance(layers, list):
        states += f" of layers {_and(map(str, layers))}"
    elif layers is not None:
        states += f" of layer {layers}"
    pooled = "mean and SD" if settings["pooling"] == "mean_sd" else "mean"
    return f"the {pooled} over time of the pretrained encoder's {states}"


def _frames(config: Any, metrics: Metrics) -> Sentences:
    if "analysis" not in metrics:
        yield "The frames are supplied ready-made."
    elif config.encoder is None:
        yield f"The frames are {FEATURE_SETS['mfcc']}."
    else:
        states = "output probabilities" if config.posteriorgram else "states"
        yield f"The frames are the pretrained encoder's {states}."


def _analysis(metrics: Metrics) -> Sentences:
    if "analysis" not in metrics:
        return
    for analysis in metrics["analysis"], *metrics.get("other_analyses", []):
        low, high = analysis["band"]
        encoder = f", encoder {analysis['encoder']}" if analysis["encoder"] else ""
        yield (
            f"Recordings are analysed at {analysis['rate']} Hz, band {low:g}-{high:g} Hz{encoder}"
            f"{PAUSE_WORDS[analysis['pauses']]}."
        )


def _scores(trait: Metrics) -> Sentences:
    if trait.get("method"):  # what the command itself recorded of its scores and intervals
        yield trait["method"]
    if baselines := [BASELINES[name] for name in trait.get("differences", {})]:
        yield f"Paired differences on the same items compare the model with {_and(baselines)}."
    if "differences" in trait and "coverage" in trait["scores"]["model"]:
        yield (
            "The 90% prediction intervals are conformal, and their coverage is measured on items "
            "that did not set their width."
        )
    if "ceiling" in trait:
        against = "the known answers" if trait["scored_against"] == "gold" else "the other raters"
        yield f"For a human reference, each rater and the model are scored against {against}."
    if "importance" in trait:
        yield IMPORTANCE.format(target="class shares" if trait["scale"] == "nominal" else "mean")


def _software(command: str, config: Any, metrics: Metrics) -> Sentences:
    tried = {name for trait in _traits(metrics).values() for name in trait.get("estimators", [])}
    encoder = metrics.get("analysis", {}).get("encoder")
    libraries = [f"Python {platform.python_version()}", f"PyTorch {version('torch')}"]
    if tried & {"gp", "multitask gp"} or (command == "iris" and config.variances):
        libraries.append(f"GPyTorch {version('gpytorch')} (Gardner et al., 2018)")
    if command == "emotion_tables" or (command == "train" and config.evolves):
        libraries.append(f"pymoo {version('pymoo')} (Blank and Deb, 2020)")
    if is_birdnet(encoder):
        libraries.append(f"LiteRT {version('ai-edge-litert')}")
    elif encoder:
        libraries.append(f"Transformers {version('transformers')}")
        if "whisper" in encoder.lower():
            yield "Whisper is described by Radford et al., 2023."
    yield (
        f"The analysis uses torchcrowd {__version__} with {_and(libraries)}, and random seed "
        f"{config.seed}."
    )


def _present(**parts: object) -> list[str]:
    return [name for name, part in parts.items() if part]


def _traits(metrics: Metrics) -> dict[str, Metrics]:
    return metrics.get("traits", {ONLY_TRAIT: metrics})


def _by_trait(metrics: Metrics, describe: Callable[[Metrics], Iterable[str]]) -> Sentences:
    """What holds for every trait is said once, and anything else after its traits' names."""
    traits = _traits(metrics)
    holds_for: dict[str, list[str]] = {}
    for name, trait in traits.items():
        for sentence in describe(trait):
            holds_for.setdefault(sentence, []).append(name)
    for sentence, names in holds_for.items():
        yield sentence if len(names) == len(traits) else f"For {_and(names)}: {sentence}"


def _and(parts: Iterable[str]) -> str:
    *first, last = parts
    return f"{', '.join(first)} and {last}" if first else last


DESCRIBERS: dict[str, Callable[[Any, Metrics], Sentences]] = {
    "aggregate": _aggregate,
    "train": _train,
    "demo": _demo,
    "predict": _predict,
    "features": _measure,
    "segment": _segment,
    "search": _search,
    "discover": _discover,
    "evolve": _evolve,
    "iris": _iris,
    "emotion_tables": _emotion_tables,
    "learning_curve": _learning_curve,
}
