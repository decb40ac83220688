import json
import shutil
import subprocess
import sys
from pathlib import Path
from typing import get_args

import numpy as np
import pandas as pd
import pytest

from torchcrowd import DawidSkene, simulate_ratings
from torchcrowd.cli import main
from torchcrowd.models.consensus import MODELS
from torchcrowd.runs.schema import Model

TRUTH = pd.Series(
    np.arange(80) % 4, pd.Index([f"v{k:02}" for k in range(80)], name="item"), name="label"
)
# Written by the first release. Never regenerate these: every later version must read them as they
# are.
FITTED_V1 = Path(__file__).with_name("fitted_v1")
NAMES = np.array(["none", "mild", "moderate", "severe"])


@pytest.fixture(autouse=True)
def sheet(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    frame = simulate_ratings(
        TRUTH, noise=[0.3, 0.4, 0.6, 1.2], classes=range(4), retest=0.2
    ).to_frame()
    frame["annotator"] = np.array(["ann", "<b>bo", "cy", "di"])[frame.annotator]
    frame.to_csv("ratings.csv", index=False)
    TRUTH.to_csv("gold.csv")
    return frame


@pytest.fixture
def aggregate(tmp_path):
    def run(*flags, out="out", labels="ratings.csv"):
        assert main(["aggregate", "--labels", labels, "--out", out, *flags]) == 0
        tables = {
            name: pd.read_csv(f"{out}/{name}.csv") for name in ("consensus", "annotators", "review")
        }
        metrics, report = (
            (tmp_path / out / name).read_text() for name in ("metrics.json", "report.html")
        )
        return tables | {"metrics": json.loads(metrics), "report": report}

    return run


def test_the_flag_offers_every_model():
    assert set(get_args(Model)) == set(MODELS)


@pytest.mark.parametrize("model", MODELS)
def test_the_command_agrees_with_python(model, sheet, aggregate):
    rounds = ["--max_iter", "5"] * (model != "majority")
    found = aggregate("--model", model, "--scale", "ordinal", *rounds, "--gold", "gold.csv")
    wanted = DawidSkene(model, scale="ordinal", max_iter=5).fit(sheet).consensus_
    pd.testing.assert_frame_equal(found["consensus"], wanted, check_dtype=False)
    assert (
        found["metrics"]["gold"]["scores"]["accuracy"]["value"]
        == (wanted.label.to_numpy() == TRUTH).mean()
    )
    assert list(found["annotators"].columns[:3]) == ["annotator", "ratings", "verdict"]
    assert "&lt;b&gt;bo" in found["report"] and "<b>bo" not in found["report"]


def test_gold_only_scores_and_anchors_are_not_scored(aggregate):
    (3 - TRUTH).to_csv("wrong.csv")
    (3 - TRUTH[:5]).to_csv("anchors.csv")
    pd.testing.assert_frame_equal(
        aggregate(out="a")["consensus"], aggregate("--gold", "wrong.csv")["consensus"]
    )
    anchored = aggregate("--anchors", "anchors.csv", "--gold", "gold.csv", out="b")
    assert anchored["consensus"][:5][["label", "confidence"]].to_numpy().tolist() == [
        [3 - k, 1] for k in TRUTH[:5]
    ]
    assert anchored["metrics"]["gold"]["items"] == 75
    assert (
        "Nothing is scored"
        in aggregate("--anchors", "gold.csv", "--gold", "gold.csv", out="c")["report"]
    )


def test_named_grades_and_merging(sheet, aggregate):
    sheet.assign(label=NAMES[sheet.label]).to_csv("named.csv", index=False)
    named = aggregate("--classes", ",".join(NAMES), "--scale", "ordinal", labels="named.csv")[
        "consensus"
    ]
    assert list(named.label) == list(
        NAMES[aggregate("--model", "ordinal", out="a")["consensus"].label]
    )
    merged = aggregate("--merge", "{low: [0,1], high: [2,3]}", "--gold", "gold.csv", out="b")
    assert (
        set(merged["consensus"].label) == {"low", "high"} and "sensitivity" in merged["annotators"]
    )
    assert merged["metrics"]["gold"]["scores"]["accuracy"]["value"] > 0.9


def test_each_trait_is_aggregated_as_if_alone(sheet, aggregate):
    sheet.assign(G=sheet.label, R=sheet.label // 2).drop(columns="label").to_csv(
        "traits.csv", index=False
    )
    both, alone = (
        aggregate("--traits", "[G,R]", labels="traits.csv"),
        aggregate(out="a")["consensus"],
    )
    pd.testing.assert_frame_equal(
        both["consensus"].query("trait == 'G'").drop(columns="trait"), alone
    )
    assert list(both["annotators"].columns[:3]) == ["annotator", "ratings", "trait"]
    assert set(both["review"].trait) == set(both["metrics"]["traits"]) == {"G", "R"}


def test_vote_counts(sheet, aggregate):
    counts = pd.crosstab(sheet.item, NAMES[sheet.label])
    counts.to_csv("counts.csv")
    found = aggregate("--layout", "counts", labels="counts.csv")
    np.testing.assert_allclose(found["consensus"].p_mild, counts.mild / counts.sum(axis=1))
    assert (
        found["annotators"].empty and found["metrics"]["agreement"]["fleiss_kappa"]["value"] > 0.2
    )


def test_the_summary_names_flagged_raters(sheet, aggregate, capsys):
    sheet.assign(label=sheet.label.where(sheet.annotator != "di", 0)).to_csv(
        "stuck.csv", index=False
    )
    assert aggregate(labels="stuck.csv")["metrics"]["flagged"] == {"di": "uninformative"}
    assert "1 of 4 raters are flagged as unreliable: di (uninformative)." in capsys.readouterr().out


def test_plain_labels_pass_through(aggregate):
    assert list(aggregate(labels="gold.csv")["consensus"].label) == list(TRUTH)


@pytest.mark.parametrize("scale", ["nominal", "ordinal", "continuous"])
def test_an_earlier_run_judges_new_ratings(scale, sheet, aggregate):
    first = aggregate("--scale", scale, out="first")["consensus"]
    stranger = pd.DataFrame({"item": ["w"], "annotator": "eve", "label": 0})
    pd.concat([sheet[sheet.item < "v02"], stranger]).to_csv("new.csv", index=False)
    again = aggregate("--fitted", "first", labels="new.csv")
    pd.testing.assert_frame_equal(again["consensus"][:2], first[:2])
    assert "prior: eve" in again["report"]


@pytest.mark.parametrize(
    "stored", sorted(FITTED_V1.glob("*.safetensors")), ids=lambda path: path.stem
)
def test_raters_stored_in_format_1_judge_as_they_did(stored, aggregate):
    Path("old").mkdir()
    shutil.copy(stored, "old/raters.safetensors")
    found = aggregate("--fitted", "old", labels=str(FITTED_V1 / "new.csv"))["consensus"]
    wanted = (
        pd.read_csv(FITTED_V1 / "consensus.csv", index_col="fixture")
        .loc[stored.stem]
        .dropna(axis=1)
    )
    pd.testing.assert_frame_equal(
        found, wanted.reset_index(drop=True), check_dtype=False, atol=1e-6
    )


def test_raters_stored_in_format_2_keep_their_panels_retests_and_labels(aggregate):
    stored = FITTED_V1.with_name("fitted_v2")
    found = aggregate("--fitted", str(stored), labels=str(stored / "new.csv"))["consensus"]
    pd.testing.assert_frame_equal(
        found, pd.read_csv(stored / "consensus.csv"), check_dtype=False, atol=1e-6
    )


def test_it_counts_the_retests_and_train_gives_the_same_audit(aggregate, sheet, capsys):
    wanted = aggregate("--scale", "ordinal")["annotators"]
    said = capsys.readouterr()
    assert (
        f"{sheet.duplicated(['item', 'annotator']).sum()} of {len(sheet):,} ratings"
        in said.out + said.err
    )
    TRUTH.add(np.random.default_rng(0).normal(size=len(TRUTH))).rename("x").to_csv("features.csv")
    flags = (
        "--labels ratings.csv --features features.csv --scale ordinal --model gp --folds 0 --out "
        "trained"
    )
    assert main(["train", *flags.split()]) == 0
    pd.testing.assert_frame_equal(pd.read_csv("trained/annotators.csv"), wanted, atol=1e-4)


def test_the_saved_config_reruns_it(aggregate):
    wanted = aggregate("--model", "mace", "--calibrate", "false")["consensus"]
    assert main(["run", "out/config.yaml", "--out", "again"]) == 0
    pd.testing.assert_frame_equal(pd.read_csv("again/consensus.csv"), wanted)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "needs --labels"),
        (
            "--labels ratings.csv --scale continuous --model glad",
            "ratings.csv: --model glad needs classes",
        ),
        ("--labels ratings.csv --max_iter 0", "max_iter"),
        ("--labels ratings.csv --fitted elsewhere", "holds no raters.safetensors"),
        ("--labels ratings.csv --fitted elsewhere --model mace", "--model would go unused"),
    ],
)
def test_bad_flags(flags, message, capsys, tmp_path):
    assert main(["aggregate", "--out", "out", *flags.split()]) == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def test_it_imports_no_heavy_library():
    heavy = {"gpytorch", "pymoo", "numba", "torchaudio", "sklearn", "scipy.stats"}
    script = (
        "import sys; from torchcrowd.cli import main\n"
        "assert main(['aggregate', '--labels', 'ratings.csv', '--gold', 'gold.csv']) == 0\n"
        f"assert not (loaded := {heavy} & set(sys.modules)), loaded"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
