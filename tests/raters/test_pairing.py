import json

import numpy as np
import pandas as pd
import pytest
from scipy.stats import ttest_ind, ttest_rel

from torchcrowd import compare_systems
from torchcrowd.errors import InputError


def therapy_study(seed=0, patients=16):
    """Therapy does nothing, but a patient's five recordings at one visit vary together."""
    rng = np.random.default_rng(seed)
    levels = {
        "patient": range(patients),
        "visit": range(2),
        "exercise": range(5),
        "annotator": range(3),
    }
    frame = pd.MultiIndex.from_product(levels.values(), names=list(levels)).to_frame(index=False)
    label = (
        50
        + frame.annotator
        + rng.normal(0, 6, len(frame))
        + rng.normal(0, 12, patients)[frame.patient]
    )
    frame["label"] = label + rng.normal(0, 8, (patients, 2))[frame.patient, frame.visit]
    frame["visit"] = np.take(["before", "after"], frame.visit)
    frame["item"] = [f"P{row.patient}_{row.visit}_e{row.exercise}" for row in frame.itertuples()]
    return frame


def paired_width(frame):
    means = frame.groupby(["patient", "visit"]).label.mean().unstack()
    return np.ptp(ttest_rel(means.before, means.after).confidence_interval())


def width(contrasts):
    return (contrasts.difference_high - contrasts.difference_low).iloc[0]


@pytest.fixture
def aggregate(tmp_path, command):
    def run(frame, by="visit", **flags):
        frame.to_csv(tmp_path / "ratings.csv", index=False)
        return command(
            "aggregate", labels=tmp_path / "ratings.csv", scale="continuous", by=by, **flags
        )

    return run


def test_no_therapy_effect_is_found_where_there_is_none():
    studies = [therapy_study(seed) for seed in range(100)]
    found = [compare_systems(frame, frame.set_index("item").visit).contrasts for frame in studies]
    assert np.mean([contrasts.p[0] < 0.05 for contrasts in found]) <= 0.08
    ratios = [
        width(contrasts) / paired_width(frame)
        for contrasts, frame in zip(found, studies, strict=True)
    ]
    assert np.median(ratios) == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize(
    ("name", "flags", "paired_by"),
    [
        ("patient", {}, "patient"),
        ("Subject ID", {}, "Subject ID"),
        ("pid", {"group": "pid"}, "pid"),
        ("pid", {"group": "(?P<person>P[0-9]+)_"}, "person"),
        ("patient", {"item_column": "[patient,visit,exercise]"}, "patient"),
    ],
)
def test_items_are_paired_by_a_usual_name_or_the_flag(name, flags, paired_by, aggregate):
    frame = therapy_study()
    sheet = frame.drop(columns="item") if "item_column" in flags else frame
    run = aggregate(sheet.rename(columns={"patient": name}), **flags)
    assert width(pd.read_csv(run / "contrasts_visit.csv")) == pytest.approx(
        paired_width(frame), rel=0.1
    )
    assert json.loads((run / "metrics.json").read_text())["paired_by"] == paired_by
    assert f"paired by {paired_by}: 16 groups" in (run / "methods.txt").read_text()


@pytest.mark.parametrize(
    ("change", "evidence"),
    [
        (lambda frame: frame.rename(columns={"patient": "pid"}), "share a value of pid, exercise"),
        (
            lambda frame: frame.rename(columns={"exercise": "sentence"}),
            "columns patient and sentence group them",
        ),
        (
            lambda frame: frame.rename(columns={"exercise": "sentence", "patient": "pid"}),
            "sentence and pid group",
        ),
        (
            lambda frame: frame.assign(group=frame.patient % 2),
            "columns group and patient group them",
        ),
        (lambda frame: frame.drop(columns=["patient", "exercise"]), "ids have parts in common"),
    ],
)
def test_an_unclear_pairing_stops(change, evidence, aggregate):
    message = aggregate(change(therapy_study()), refused=True)
    assert evidence in message
    assert "--group" in message


def test_python_stops_on_related_ids_too():
    frame = therapy_study()
    bare, by_item = frame[["item", "annotator", "label"]], frame.set_index("item")
    with pytest.raises(InputError, match="ids have parts in common"):
        compare_systems(bare, by_item.visit)
    assert compare_systems(bare, by_item.visit, groups="none").group is None
    found = compare_systems(bare, by_item.visit, groups=by_item.patient)
    assert width(found.contrasts) == pytest.approx(paired_width(frame), rel=0.1)


def test_patients_in_two_arms_are_the_sample(aggregate):
    frame = therapy_study(patients=30).assign(
        group=lambda frame: np.take(["drug", "sham"], frame.patient % 2)
    )
    run = aggregate(frame, by="group")
    means = frame.groupby(["group", "patient"]).label.mean()
    expected = np.ptp(ttest_ind(means["drug"], means["sham"]).confidence_interval())
    assert width(pd.read_csv(run / "contrasts_group.csv")) == pytest.approx(expected, rel=0.1)


def test_the_names_of_the_systems_change_nothing(aggregate):
    rng = np.random.default_rng(0)
    rows = pd.MultiIndex.from_product(
        [range(5), range(1, 5), range(1, 4)], names=["rater", "trial", "system"]
    )
    frame = rows.to_frame(index=False)
    frame["score"] = 5 * frame.system + 15 * frame.trial + rng.normal(0, 3, len(frame))
    lettered = frame.assign(system=frame.system.map({1: "A", 2: "B", 3: "C"}))
    runs = [
        aggregate(sheet, by="system", item_column="[trial,system]") for sheet in (frame, lettered)
    ]
    numbers, letters = (pd.read_csv(run / "by_system.csv", index_col="system") for run in runs)
    np.testing.assert_allclose(numbers, letters)
    np.testing.assert_allclose(numbers["mean"], frame.groupby("system").score.mean()[numbers.index])


def test_a_sentence_column_pairs_systems_whatever_the_ids_spell(aggregate):
    frame = therapy_study().rename(columns={"patient": "sentence", "visit": "system"})
    run = aggregate(frame.assign(item=frame.system + "/" + frame["item"]), by="system")
    assert width(pd.read_csv(run / "contrasts_system.csv")) == pytest.approx(
        paired_width(therapy_study()), rel=0.1
    )


def test_unrelated_items_are_said_to_be_unpaired(aggregate):
    frame = therapy_study()
    frame = frame.assign(item=[f"clip{code}" for code in pd.factorize(frame["item"])[0]])
    run = aggregate(frame.drop(columns=["patient", "exercise"]))
    assert "No items are paired" in (run / "methods.txt").read_text()
