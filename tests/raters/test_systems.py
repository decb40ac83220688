import json

import krippendorff
import numpy as np
import pandas as pd
import pytest
from statsmodels.regression.mixed_linear_model import MixedLM
from statsmodels.stats.multitest import multipletests
from studies.system_intervals import DESIGNS, SPREADS, coverage, listening_test

from torchcrowd import DawidSkene, compare_systems, simulate_ratings

MUSHRA = {"item_column": "[trial,stimulus]", "scale": "continuous", "by": "stimulus"}


def test_means_and_contrasts_match_a_mixed_model():
    frame = listening_test(np.random.default_rng(0), 20, 15, 0.3, True, SPREADS["offsets only"])
    result = compare_systems(frame, frame.set_index("item").system)
    random = {name: f"0 + C({name})" for name in ("annotator", "sentence")}
    peer = MixedLM.from_formula(
        "label ~ 0 + C(system)", frame, groups=np.ones(len(frame)), vc_formula=random
    ).fit()
    means, pairs = peer.fe_params.to_numpy(), result.contrasts
    np.testing.assert_allclose(result.means["mean"], means[result.means.system], atol=0.005)
    np.testing.assert_allclose(
        pairs.difference, means[pairs.system] - means[pairs.other], atol=0.005
    )
    np.testing.assert_allclose(pairs.p_holm, multipletests(pairs.p, method="holm")[1])


def test_intervals_cover():
    result = coverage(
        np.random.default_rng(0), DESIGNS["sparse, 6 listeners"], SPREADS["usual"], 60
    )
    assert result[["means", "contrasts"]].between(0.9, 0.985).all()


@pytest.fixture
def mushra(tmp_path):
    """Listeners differ by an offset, and L0 cannot find the reference."""
    rng = np.random.default_rng(0)
    rows = pd.MultiIndex.from_product(
        [range(8), range(10), ["ref", "A", "B"]], names=["rater", "trial", "stimulus"]
    )
    frame = rows.to_frame(index=False)
    score = (
        frame.stimulus.map({"A": 60, "B": 35})
        + 4 * (frame.rater - 4)
        + rng.normal(0, 4, len(frame))
    )
    reference = np.where(frame.rater == 0, 75, rng.integers(90, 101, len(frame)))
    frame = frame.assign(
        score=score.fillna(pd.Series(reference)), rater="L" + frame.rater.astype(str)
    )
    frame.to_csv(tmp_path / "mushra.csv", index=False)
    pd.DataFrame({"trial": range(10), "stimulus": "ref", "label": 100}).to_csv(
        tmp_path / "ref.csv", index=False
    )
    return frame


def test_a_hidden_reference_screens_and_shifts_nothing(mushra, tmp_path, command):
    plain = command("aggregate", labels=tmp_path / "mushra.csv", **MUSHRA)
    run = command(
        "aggregate", labels=tmp_path / "mushra.csv", anchors=tmp_path / "ref.csv", **MUSHRA
    )
    assert json.loads((run / "metrics.json").read_text())["flagged"] == {"L0": "fails the anchors"}
    means = pd.read_csv(run / "by_stimulus.csv", index_col="stimulus")["mean"]
    np.testing.assert_allclose(
        means, mushra[mushra.rater != "L0"].groupby("stimulus").score.mean()[means.index]
    )
    before, after = (
        pd.read_csv(out / "consensus.csv").query("not item.str.endswith('ref')")
        for out in (plain, run)
    )
    np.testing.assert_allclose(after.label, before.label)
    assert len(list((run / "figures").glob("*.svg"))) == 3  # means, noise and bias


def test_shares_of_several_traits_under_an_awkward_heading(mushra, tmp_path, command):
    frame = mushra.assign(
        good=mushra.score > 55, best=mushra.score > 80, item=mushra.stimulus + mushra.trial.map(str)
    )
    frame.rename(columns={"stimulus": "../a"}).to_csv(tmp_path / "tags.csv", index=False)
    run = command(
        "aggregate", labels=tmp_path / "tags.csv", traits="[good,best]", by="../a", group="trial"
    )
    shares = pd.read_csv(run / "by_a.csv").groupby(["trait", "../a"]).share
    np.testing.assert_allclose(shares.sum(), 1)
    assert shares.last()["good", "A"] == pytest.approx(frame.good[frame.stimulus == "A"].mean())
    assert "several values" in command(
        "aggregate", labels=tmp_path / "tags.csv", traits="good", by="score", refused=True
    )


@pytest.mark.parametrize(("scale", "level"), [("nominal", "nominal"), ("ordinal", "interval")])
def test_intra_rater_alpha_is_krippendorffs(scale, level):
    frame = simulate_ratings(
        np.arange(40) % 4, noise=[0.4, 0.8], classes=range(4), retest=1
    ).to_frame()
    result = DawidSkene(scale=scale).fit(frame).audit().annotators.retest_alpha
    for rater, answers in frame.groupby("annotator"):
        repeats = np.stack(answers.groupby("item").label.agg(list)).T
        assert result[rater] == pytest.approx(
            krippendorff.alpha(repeats, level_of_measurement=level)
        )


def test_intervals_of_continuous_means_stay_within_the_ratings():
    rows = pd.MultiIndex.from_product(
        [["A1", "A2", "B1", "B2"], ["ann", "bo"]], names=["item", "annotator"]
    )
    frame = rows.to_frame(index=False).assign(label=[5.5, 60, 40, 95, 20, 70, 30, 85])
    systems = {item: item[0] for item in frame["item"]}
    means = compare_systems(frame, systems, scale="continuous").means
    assert list(means.mean_low) == [5.5, 5.5] and list(means.mean_high) == [95, 95]
    np.testing.assert_allclose(means["mean"], [51.25, 50.125])


@pytest.mark.parametrize(("scale", "width"), [("ordinal", 3), ("continuous", 3), ("nominal", 1)])
def test_no_contrast_reaches_beyond_the_scale(scale, width):
    rows = pd.MultiIndex.from_product(
        [["A1", "A2", "B1", "B2"], ["ann", "bo"]], names=["item", "annotator"]
    )
    frame = rows.to_frame(index=False).assign(label=[2, 3, 3, 3, 4, 4, 5, 3])
    systems = {item: item[0] for item in frame["item"]}
    contrasts = compare_systems(frame, systems, scale=scale).contrasts
    assert (contrasts.difference_low.min(), contrasts.difference_high.max()) == (-width, width)
