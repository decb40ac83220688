"""Every flag is set by some test.

Those that belong to no other file show their effect here, through a command.
"""

import json
import re
from dataclasses import fields

import numpy as np
import pandas as pd
import pytest
from sklearn.datasets import make_circles

from torchcrowd.cli import POSITIONAL
from torchcrowd.data.audio import write_wav
from torchcrowd.runs.schema import COMMANDS


def test_every_flag_is_set_by_some_test(request):
    """As `--flag`, a keyword or a key. Showing only that a flag is refused does not count."""
    files = [
        path
        for path in request.config.rootpath.glob("tests/**/*.py")
        if path.name != "test_unused_flags.py"
    ]
    text = "\n".join(path.read_text("utf-8") for path in files)
    used = {"".join(parts) for parts in re.findall(r'--(\w+)|\b(\w+)=(?!=)|"(\w+)":', text)}
    flags = {entry.name for command in COMMANDS.values() for entry in fields(command.config)}
    unset = sorted(flags - used - {POSITIONAL})
    assert not unset, f"No test sets {unset}"


def metrics(run):
    return json.loads((run / "metrics.json").read_text())


def saved(frame, path):
    frame.to_csv(path, index=False)
    return path


@pytest.fixture
def table(tmp_path):
    """Three classes, which many columns each tell a little of."""
    rng, y = np.random.default_rng(0), np.arange(60) % 3
    X = rng.normal(size=(60, 24)) + 0.6 * rng.normal(size=(3, 24))[y]
    frame = (
        pd.DataFrame(X)
        .add_prefix("f")
        .assign(item=[f"i{k}" for k in range(60)], label=np.array(list("abc"))[y])
    )
    return saved(frame, tmp_path / "table.csv")


@pytest.mark.parametrize(
    ("optimizer", "one", "other"),
    [
        ("nsga2", {"crossover": 0}, {}),
        ("spea", {"archive_size": 1}, {}),
        (
            "selfcomoga",
            {"island_penalty": 0.9, "adaptation_interval": 1},
            {"adaptation_interval": 1},
        ),
        ("selfcomoga", {"island_floor": 1, "island_penalty": 0.9}, {"island_penalty": 0.9}),
    ],
)
def test_genetic_operators_steer_the_search(command, table, optimizer, one, other):
    flags = {
        "features": table,
        "model": "lda",
        "select": "genetic",
        "folds": 0,
        "population": 18,
        "generations": 8,
    }
    runs = [
        command("train", **flags, optimizer=optimizer, seeding="random", **extra)
        for extra in (one, other)
    ]
    assert len({(run / "front.csv").read_text() for run in runs}) == 2


def test_max_inputs_bounds_what_the_networks_read(command, table):
    flags = {
        "features": table,
        "model": "ensemble",
        "folds": 0,
        "population": 6,
        "generations": 1,
        "max_iterations": 5,
    }
    runs = [command("train", **flags, max_neurons=3, max_inputs=most) for most in (1, 24)]
    narrow, wide = ((run / "model/weights.safetensors").stat().st_size for run in runs)
    assert narrow < wide


def test_pca_variance_sets_the_number_of_components(command, table):
    runs = [
        command("train", features=table, model="lda", folds=0, select="pca", pca_variance=v)
        for v in (0.3, 0.99)
    ]
    few, many = ((run / "model/weights.safetensors").stat().st_size for run in runs)
    assert few < many


@pytest.fixture
def panel(table, tmp_path):
    """Three raters' grades on two related traits."""
    rng, frame = np.random.default_rng(1), pd.read_csv(table)
    sheets = [frame[["item"]].assign(annotator=name) for name in "xyz"]
    rated = [
        sheet.assign(**{trait: frame.f0 + rng.normal(0, 0.5, 60) for trait in "GR"})
        for sheet in sheets
    ]
    return pd.concat(rated).assign(label=lambda rows: np.digitize(rows.G, [-0.5, 0.5]))


def test_rater_model_changes_the_fit(command, table, panel, tmp_path):
    labels = saved(panel[["item", "annotator", "label"]], tmp_path / "ratings.csv")
    flags = {"features": table, "labels": labels, "model": "softmax", "penalty": 1, "folds": 2}
    runs = [command("train", **flags, rater_model=name) for name in ("one_coin", "dawid_skene")]
    assert len({(run / "held_out.csv").read_text() for run in runs}) == 2


def test_multitask_shares_one_gp_between_traits(command, table, panel, tmp_path):
    labels = saved(panel.drop(columns="label"), tmp_path / "ratings.csv")
    flags = {"features": table, "labels": labels, "traits": "[G,R]", "model": "gp", "folds": 0}
    runs = [command("train", **flags, multitask=shared) for shared in ("true", "false")]
    assert ["multitask gp" in (run / "report.html").read_text("utf-8") for run in runs] == [
        True,
        False,
    ]


def test_selectors_are_the_rows_of_the_selection_table(command, table):
    flags = {
        "features": table,
        "folds": 2,
        "population": 6,
        "generations": 1,
        "max_neurons": 2,
        "max_iterations": 2,
    }
    run = command("emotion_tables", **flags, selectors="[vega]", optimizers="[nsga2]")
    methods = set(pd.read_csv(run / "table2.csv").method)
    assert "vega" in methods and not methods & {"spea", "coevolution"}


def test_sigma_and_svm_costs_can_each_flatten_a_curve(command, tmp_path):
    x, y = make_circles(80, noise=0.05, factor=0.4, random_state=0)
    rings = pd.DataFrame(
        {"item": [f"n{k}" for k in range(80)], "a": x[:, 0], "b": x[:, 1], "label": y}
    )
    flags = {
        "features": saved(rings, tmp_path / "rings.csv"),
        "sizes": "[25]",
        "repeats": 1,
        "kernels": "[rbf]",
    }

    def svm_accuracy(**more):
        curve = pd.read_csv(command("learning_curve", **flags, penalty=1, **more) / "curve.csv")
        return curve.accuracy[curve.model == "svm"].item()

    best = svm_accuracy(sigma=2, svm_costs=10_000)
    assert best > 0.95 and best > max(
        svm_accuracy(sigma=500, svm_costs=10_000), svm_accuracy(sigma=2, svm_costs=0.01)
    )


@pytest.fixture
def calls(tmp_path):
    rng, time = np.random.default_rng(0), np.arange(400) / 8000
    for k in range(48):
        sound = np.sin(2 * np.pi * rng.normal(900 + 200 * (k % 2), 150) * time) / 2 + rng.normal(
            0, 0.1, 400
        )
        write_wav(tmp_path / f"{k}.wav", sound, 8000)
    manifest = pd.DataFrame(
        {"path": [f"{k}.wav" for k in range(48)], "label": ["low", "high"] * 24}
    )
    return {
        "audio": saved(manifest, tmp_path / "calls.csv"),
        "count": 3,
        "rounds": 1,
        "generations": 2,
        "population": 16,
    }


def test_max_cost_and_calls_per_class_change_the_formulas_and_train_share_the_trees(command, calls):
    extras = [{}, {"max_cost": 10}, {"calls_per_class": 3, "train_share": 0.5}]
    runs = [command("evolve", **calls, repeats=2, **extra) for extra in extras]
    assert len({(run / "formulas.json").read_text() for run in runs}) == 3
    tested = [
        np.sum(next(iter(metrics(run)["held_out"].values()))["confusion"]["mean_calls"])
        for run in runs
    ]
    assert (tested[0], tested[2]) == pytest.approx((10, 6))


@pytest.fixture
def frames(tmp_path):
    """Four seconds of ready-made frames, whose first value shows a pause in the last; and a shifted
    excerpt.
    """
    values = np.random.default_rng(0).normal(size=(400, 8)).astype("f4")
    values[300:, 0] -= 30
    np.save(tmp_path / "corpus.npy", values)
    np.save(tmp_path / "query.npy", values[101:161] + 5)
    return {"audio": tmp_path / "corpus.npy", "frame_rate": 100}


def test_normalise_removes_an_offset_and_merge_frames_blurs_a_copy(command, frames, tmp_path):
    def best(**flags):
        run = command("search", **frames, queries=tmp_path / "query.npy", top_k=1, **flags)
        return pd.read_csv(run / "hits.csv").iloc[0]

    fine = best(normalise="true", project="false", energy_column=0)
    assert fine.start == pytest.approx(1.01, abs=0.006) and abs(best().start - 1.01) > 0.1
    np.save(tmp_path / "query.npy", np.load(frames["audio"])[101:161])
    # Pairs of frames are now out of step.
    assert best().cost < 1e-3 < best(merge_frames="true").cost


def test_energy_column_shows_the_pauses_unless_skip_pauses_is_off(command, frames):
    extras = [{}, {"energy_column": 0}, {"energy_column": 0, "skip_pauses": "false"}]
    compared = [
        metrics(command("discover", **frames, **extra))["speech_seconds"] for extra in extras
    ]
    assert compared == pytest.approx([4, 3, 4], abs=0.25)
