import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from torchcrowd.cli import main
from torchcrowd.data.audio import write_wav

SMALL = ["--count", "5", "--rounds", "2", "--generations", "3", "--population", "24", "--repeats", "5"]
CONFIGS = Path(__file__).parents[3] / "configs"


def write_recordings(folder, waveforms, labels, rate, each=12):
    """Calls end to end in recordings of `each` calls: their manifest."""
    rows = []
    for first in range(0, len(labels), each):
        calls, name = waveforms[first : first + each], f"take{first}.wav"
        write_wav(folder / name, np.concatenate(calls), rate)
        edges = np.cumsum([0, *map(len, calls)]) / rate
        rows += [(f"c{first + k}", name, edges[k], edges[k + 1], labels[first + k]) for k in range(len(calls))]
    return pd.DataFrame(rows, columns=["item", "path", "start", "end", "label"])


def command(*words):
    return main(list(map(str, words)))


def metrics(folder):
    return json.loads((folder / "metrics.json").read_text())


@pytest.fixture(scope="module")
def bats(tmp_path_factory, make_calls):
    """3 ms calls at 384 kHz, and a run on the first 96 of them."""
    folder = tmp_path_factory.mktemp("bats")
    manifest = write_recordings(folder, *make_calls(44, rate=384000, seconds=0.003), 384000)
    manifest["label"] = manifest.label.replace("level", "<b>$level$")
    manifest.to_csv(folder / "all.csv", index=False)
    manifest[:96].to_csv(folder / "seen.csv", index=False)
    assert command("evolve", "--audio", folder / "seen.csv", *SMALL, "--out", folder / "run") == 0
    return folder


def test_bat_calls_are_separated_at_their_own_rate_and_scored_on_other_recordings(bats):
    found, calls = metrics(bats / "run"), pd.read_csv(bats / "run" / "calls.csv")
    assert found["rate"] == 384000 and list(found["held_out"]) == ["4 formulas", "5 formulas", "20 MFCC statistics"]
    assert found["tree_accuracy"] > 0.9 and found["held_out"]["4 formulas"]["macro_f_trained_on_searched"] > 0.9
    assert np.sum(found["held_out"]["4 formulas"]["confusion"]["mean_calls"]) == pytest.approx(24 - 3)
    assert calls.held_out.sum() == 24 and calls.groupby(calls.index // 12).held_out.nunique().max() == 1
    page = (bats / "run" / "report.html").read_text()
    assert page.count("<img") == 5 and "predicted" in page and "&lt;b&gt;$level$" in page and "<b>$level" not in page
    assert (bats / "run" / "tree.txt").read_text().startswith("if formula.")


def test_held_out_calls_do_not_reach_the_search(bats, tmp_path):
    calls, manifest = pd.read_csv(bats / "run" / "calls.csv"), pd.read_csv(bats / "seen.csv")
    manifest.assign(path=[bats / path for path in manifest.path])[~calls.held_out].to_csv(
        tmp_path / "m.csv", index=False
    )
    assert command("evolve", "--audio", tmp_path / "m.csv", *SMALL, "--holdout", 0, "--out", tmp_path / "run") == 0
    assert (tmp_path / "run" / "formulas.json").read_text() == (bats / "run" / "formulas.json").read_text()
    assert metrics(tmp_path / "run")["held_out"] == {}


def test_features_gives_just_the_formulas(bats, tmp_path):
    formulas = bats / "run" / "formulas.json"
    assert command("features", "--audio", bats / "seen.csv", "--formulas", formulas, "--out", tmp_path / "f") == 0
    expected = pd.read_csv(bats / "run" / "calls.csv").drop(columns=["label", "held_out"])
    pd.testing.assert_frame_equal(pd.read_csv(tmp_path / "f" / "features.csv"), expected)


def test_train_scores_only_unseen_calls_and_its_model_carries_the_formulas(bats, tmp_path):
    formulas, calls = tmp_path / "formulas.json", pd.read_csv(bats / "run" / "calls.csv")
    formulas.write_text((bats / "run" / "formulas.json").read_text())
    flags = ["--formulas", formulas, "--model", "softmax", "--folds", 2]
    assert command("train", "--audio", bats / "all.csv", *flags, "--out", tmp_path / "model") == 0
    scored = set(pd.read_csv(tmp_path / "model" / "held_out.csv")["item"])
    assert len(scored) == 60 and not scored & set(calls["item"][~calls.held_out])
    formulas.unlink()
    assert command("predict", tmp_path / "model", "--audio", bats / "all.csv", "--out", tmp_path / "said") == 0
    assert (
        pd.read_csv(tmp_path / "said" / "predictions.csv").label == pd.read_csv(bats / "all.csv").label
    ).mean() > 0.9


def test_a_raven_table_of_one_recording_under_a_louder_singer(make_calls, tmp_path):
    (waveforms, labels), rate = make_calls(24), 16000
    drowned = [call / 5 + 0.7 * np.sin(2 * np.pi * 7500 / rate * np.arange(len(call))) for call in waveforms]
    spans = write_recordings(tmp_path, drowned, labels, rate, each=72)
    table = {"Selection": range(1, 73), "Begin Time (s)": spans.start, "End Time (s)": spans.end}
    table |= {"Low Freq (Hz)": 800, "High Freq (Hz)": 6000, "Call type": labels}
    pd.DataFrame(table).to_csv(raven := tmp_path / "take0.Table.1.selections.txt", sep="\t", index=False)
    words = ["run", CONFIGS / "parrot_paper.yaml", "--audio", raven, "--label_column", "Call type", *SMALL]
    assert command(*words, "--count", 2, "--out", tmp_path / "run") == 0
    found = metrics(tmp_path / "run")
    assert found["tree_accuracy"] > 0.9 and found["held_out_calls"] == 36
    assert "one group" in found["warnings"][0] and any("72 calls are filtered" in note for note in found["notes"])


def test_labels_from_several_raters(bats, tmp_path):
    truth = pd.read_csv(bats / "seen.csv")
    sheet = truth[["item"]].assign(
        ann=truth.label, bo=truth.label, cy=np.random.default_rng(0).permutation(truth.label)
    )
    sheet.to_csv(tmp_path / "sheet.csv", index=False)
    flags = ["--labels", tmp_path / "sheet.csv", *SMALL, "--count", 1]
    assert command("evolve", "--audio", bats / "seen.csv", *flags, "--out", tmp_path / "run") == 0
    assert pd.read_csv(tmp_path / "run" / "calls.csv").label.equals(truth.label)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--group", "label"], "--holdout 0"),
        (["--holdout", 0.9], "0.5"),
        (["--rate", 1], "--rate"),
        (["--count", 0], "--count"),
    ],
)
def test_bad_flags_are_refused(bats, tmp_path, capsys, flags, message):
    assert command("evolve", "--audio", bats / "seen.csv", *flags, "--out", tmp_path / "run") == 2
    assert message in " ".join(capsys.readouterr().err.split()) and not (tmp_path / "run").exists()
