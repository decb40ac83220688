"""Consensus models beside crowd-kit's, agreement beside the krippendorff package, and ten million
ratings.
"""

import multiprocessing
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from subprocess import run

import numpy as np
import pandas as pd
import torch

from benchmarks.harness import Measurement, data_set, peak_gigabytes, run_command, timed
from torchcrowd import BradleyTerry, CrowdLoss, DawidSkene, Ratings, WordVote, simulate_ratings
from torchcrowd.cli import main
from torchcrowd.models.consensus import MODELS
from torchcrowd.raters.agreement import measure_agreement

ROUNDS = 20
PEER_SCRIPT = """
import sys, pandas
from crowdkit.aggregation import DawidSkene
table = pandas.read_csv(sys.argv[1]).set_axis(["task", "worker", "label"], axis=1)
DawidSkene().fit_predict_proba(table).to_csv(sys.argv[2])
"""


def crowd(items, raters, classes=5, per_item=5):
    rng = np.random.default_rng(0)
    truth = rng.integers(classes, size=items)
    return truth, simulate_ratings(
        truth, accuracy=rng.uniform(0.45, 0.9, raters), per_item=per_item
    ).to_frame()


def peer_models():
    from crowdkit import aggregation

    return {
        "auto": aggregation.DawidSkene(ROUNDS, tol=-1e9),
        "one_coin": aggregation.OneCoinDawidSkene(ROUNDS, tol=-1e9),
        "majority": aggregation.MajorityVote(),
        "glad": aggregation.GLAD(ROUNDS, tol=-1e9),
        "mace": aggregation.MACE(n_restarts=1, n_iter=ROUNDS),
    }


def against_crowd_kit(device, model, items, raters, classes=5):
    truth, frame = crowd(items, raters, classes)
    peer, peer_frame = peer_models()[model], frame.set_axis(["task", "worker", "label"], axis=1)
    theirs, labels = timed(lambda: peer.fit_predict(peer_frame), 1, warm=False)
    estimator = DawidSkene(model, max_iter=ROUNDS, tol=0, device=device)
    ours, said = timed(lambda: estimator.fit_predict(Ratings.from_frame(frame)))
    assert (said == truth).mean() >= (labels.sort_index() == truth).mean() - 0.01, (
        f"{model} is less accurate"
    )
    return Measurement(
        f"DawidSkene {model}, {len(frame):,} ratings, {classes} classes",
        ours,
        theirs,
        f"crowd-kit {type(peer).__name__}",
    )


def estimators(device):
    sizes = [
        ("auto", 200_000, 2000),
        ("auto", 100_000, 1000, 20),
        ("auto", 400, 20),
        ("one_coin", 20_000, 200),
        ("majority", 200_000, 2000),
    ]
    return [
        against_crowd_kit(device, *size)
        for size in [*sizes, ("glad", 1000, 20), ("mace", 4000, 40)]
    ]


def command(device):
    """From the shell, start-up included. Ours also audits the raters and writes a report."""
    for items, raters in (400, 20), (100_000, 1000):
        with tempfile.TemporaryDirectory() as folder:
            sheet, out = Path(folder, "ratings.csv"), Path(folder, "out")
            crowd(items, raters)[1].to_csv(sheet, index=False)
            flags = ("--labels", sheet, "--out", out, "--overwrite", "true", "--device", device)
            ours, _ = timed(partial(run_command, "aggregate", *flags), 1)
            peer = [sys.executable, "-c", PEER_SCRIPT, sheet, out / "peer.csv"]
            theirs, _ = timed(partial(run, peer, check=True, capture_output=True), 1, warm=False)
        yield Measurement(
            f"aggregate command, {items * 5:,} ratings", ours, theirs, "a crowd-kit script"
        )


def through_the_command(answers, *flags):
    """Seconds from the shell, with start-up, the audit and the report."""
    with tempfile.TemporaryDirectory() as folder:
        sheet, out = Path(folder, "answers.csv"), Path(folder, "out")
        answers.to_csv(sheet, index=False)
        flags = ("--labels", sheet, "--out", out, "--overwrite", "true", *flags)
        return timed(partial(run_command, "aggregate", *flags), 1, warm=False)[0]


def preferences(device, count=1_000_000):
    """The peer takes minutes, and its start-up is not counted."""
    from crowdkit.aggregation import NoisyBradleyTerry

    rng = np.random.default_rng(0)
    worth, keenness = rng.normal(size=1000), rng.normal(1.5, 1, 500)
    worker, left = rng.integers(500, size=count), rng.integers(1000, size=count)
    right = (left + rng.integers(1, 1000, count)) % 1000
    wins = rng.logistic(size=count) < keenness[worker] * (worth[left] - worth[right])
    label = np.where(wins, left, right)
    answers = pd.DataFrame({"worker": worker, "left": left, "right": right, "label": label})
    theirs, scores = timed(lambda: NoisyBradleyTerry().fit_predict(answers), 1, warm=False)
    ours, found = timed(lambda: BradleyTerry().fit_predict(answers), 1, warm=False)
    truth, peer = pd.Series(worth), "crowd-kit NoisyBradleyTerry"
    assert truth.corr(found, "spearman") > truth.corr(scores, "spearman") - 0.001
    yield Measurement(f"BradleyTerry, {count:,} comparisons", ours, theirs, peer)
    ours = through_the_command(answers)
    yield Measurement(f"aggregate command, {count:,} comparisons", ours, theirs, peer)


def transcripts(device):
    """The peer is given clean lower-case words, and its start-up is not counted."""
    from crowdkit.aggregation import ROVER

    answers = pd.read_csv(data_set("crowdspeech") / "ratings.csv", keep_default_na=False)
    clean = answers.label.str.lower().str.replace(r"[^a-z0-9'\s]", "", regex=True)
    frame = pd.DataFrame({"task": answers["item"], "worker": answers.annotator, "text": clean})
    theirs, _ = timed(lambda: ROVER(str.split, " ".join).fit_predict(frame), 1, warm=False)
    ours, _ = timed(lambda: WordVote().fit(answers), 1)
    yield Measurement("WordVote, crowdspeech", ours, theirs, "crowd-kit ROVER")
    ours = through_the_command(answers, "--scale", "text")
    yield Measurement("aggregate command, crowdspeech", ours, theirs, "crowd-kit ROVER")


def agreement(device):
    """Ours adds Fleiss' kappa and 1,000 bootstrap draws."""
    import krippendorff

    _, frame = crowd(100_000, 200)
    ratings = Ratings.from_frame(frame)
    wide = frame.pivot_table("label", "annotator", "item").to_numpy()
    theirs, alpha = timed(
        lambda: krippendorff.alpha(wide, level_of_measurement="nominal"), 1, warm=False
    )
    ours, found = timed(lambda: measure_agreement(ratings))
    assert abs(found["krippendorff_alpha"]["value"] - alpha) < 1e-9
    return [Measurement("Krippendorff's alpha, 500,000 ratings", ours, theirs, "krippendorff")]


def fit_in_fresh_process(items, device):
    """Seconds for one fit, and the process's peak memory, which includes the simulation and the
    audit.
    """
    _, frame = crowd(items, 5000)
    start = time.perf_counter()
    model = DawidSkene(max_iter=ROUNDS, tol=0, device=device).fit(Ratings.from_frame(frame))
    seconds = time.perf_counter() - start
    model.audit()
    return seconds, peak_gigabytes()


def ten_million(device):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        runs = [
            pool.submit(fit_in_fresh_process, items, device).result()
            for items in (100, 200_000, 2_000_000)
        ]
    (_, _), (tenth, _), (seconds, gigabytes) = runs
    return [
        Measurement("DawidSkene and audit, 10,000,000 ratings", gigabytes, 3.0, "limit", "GB"),
        Measurement(
            "DawidSkene, 10,000,000 ratings",
            seconds,
            10 * tenth,
            "ten times our time for 1,000,000",
        ),
    ]


def marks_in_fresh_process(path):
    start = time.perf_counter()
    main(["aggregate", "--labels", str(path), "--out", str(path.with_suffix(""))])
    return time.perf_counter() - start, peak_gigabytes()


def write_marks(path, panel, classes, recordings, count=1_000_000):
    """Each annotator of a recording misses a fifth of its calls, and mislabels a tenth."""
    rng = np.random.default_rng(0)
    call, seat = np.divmod(rng.choice(count * 5 // 4, count, replace=False), panel)
    place, recording = np.divmod(call, recordings)
    start = 1 + place + rng.normal(0, 0.02, count)
    kind = np.where(rng.random(count) < 0.1, rng.integers(classes, size=count), place % classes)
    marks = pd.DataFrame({"path": recording, "start": start, "label": kind})
    marks["path"] = marks.path.astype(str) + ".wav"
    marks["end"] = start + rng.uniform(0.25, 0.3, count)
    marks["annotator"] = (recording + seat) % 50
    marks.round(4).to_csv(path, index=False)


def million_marks(device):
    for panel, classes, recordings in [(3, 10, 20_000), (3, 90, 2000), (25, 10, 20)]:
        context = multiprocessing.get_context("spawn")
        with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(1, context) as pool:
            path = Path(folder, "marks.csv")
            write_marks(path, panel, classes, recordings)
            seconds, gigabytes = pool.submit(marks_in_fresh_process, path).result()
        name = f"aggregate, 1,000,000 marks of {classes} classes, {panel} annotators a recording"
        yield Measurement(name, seconds, 60, "limit")
        yield Measurement(name, gigabytes, 2, "limit", "GB")


def graded_ratings(items):
    rng = np.random.default_rng(1)
    noise = rng.uniform(0.3, 1.2, 200)
    return simulate_ratings(rng.integers(4, size=items), noise=noise, classes=range(4), per_item=5)


def consensus_check(model):
    def check(device):
        estimator = DawidSkene(model, max_iter=ROUNDS, tol=0, device=device)
        return estimator.fit(graded_ratings(50_000), anchors={0: 1}).belief_.probabilities

    check.__name__ = f"consensus_{model}"
    return check


def crowd_loss_on(device):
    loss = CrowdLoss(graded_ratings(20_000)).to(device)
    logits = (
        torch.randn(4096, 4, generator=torch.Generator().manual_seed(0)).to(device).requires_grad_()
    )
    loss(logits, torch.arange(4096, device=device)).backward()
    return 4096 * logits.grad.cpu().numpy()


CASES = [estimators, command, agreement, ten_million, million_marks, preferences, transcripts]
DEVICE_CHECKS = [consensus_check(model) for model in MODELS[1:]] + [crowd_loss_on]
