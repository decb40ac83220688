import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import torchcrowd
from torchcrowd.cli import main
from torchcrowd.data.audio import write_wav

SMALL = ["--count", "5", "--rounds", "2", "--generations", "3", "--population", "24"]
CONFIGS = Path(__file__).parents[3] / "configs"


def write_recordings(folder, waveforms, labels, rate, each=12):
    """Calls end to end in recordings of `each` calls: their manifest."""
    rows = []
    for first in range(0, len(labels), each):
        calls, name = waveforms[first : first + each], f"take{first}.wav"
        write_wav(folder / name, np.concatenate(calls), rate)
        edges = np.cumsum([0, *map(len, calls)]) / rate
        rows += [
            (f"c{first + k}", name, edges[k], edges[k + 1], labels[first + k])
            for k in range(len(calls))
        ]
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
    assert (
        command(
            "evolve",
            "--audio",
            folder / "seen.csv",
            *SMALL,
            "--repeats",
            5,
            "--out",
            folder / "run",
        )
        == 0
    )
    return folder


def test_bat_calls_are_separated_at_their_own_rate_and_scored_on_other_recordings(bats):
    found, calls = metrics(bats / "run"), pd.read_csv(bats / "run" / "calls.csv")
    assert found["rate"] == 384000 and list(found["held_out"]) == [
        "4 formulas",
        "5 formulas",
        "20 MFCC statistics",
    ]
    assert (
        found["tree_accuracy"] > 0.9
        and found["held_out"]["4 formulas"]["macro_f_trained_on_searched"] > 0.9
    )
    assert np.sum(found["held_out"]["4 formulas"]["confusion"]["mean_calls"]) == pytest.approx(
        24 - 3
    )
    assert (
        calls.held_out.sum() == 24
        and calls.groupby(calls.index // 12).held_out.nunique().max() == 1
    )
    page = (bats / "run" / "report.html").read_text()
    assert page.count('<img alt="formula.') == 5 and page.count('<img alt="Spectrogram') == 3
    assert "predicted" in page and "&lt;b&gt;$level$" in page and "<b>$level" not in page
    assert (bats / "run" / "tree.txt").read_text().startswith("if formula.")


def test_the_report_leads_with_the_tree_beside_the_default_train(bats, tmp_path):
    found, page = metrics(bats / "run"), (bats / "run" / "report.html").read_text()
    assert (
        page.index("the tree in tree.txt")
        < page.index("the default train")
        < page.index("20 MFCC statistics")
    )
    assert found["formulas"][0]["meaning"] in page
    assert found["formulas"][0]["meaning"] in (bats / "run" / "tree.txt").read_text()

    manifest, held_out = (
        pd.read_csv(bats / "seen.csv"),
        pd.read_csv(bats / "run" / "calls.csv").held_out,
    )
    manifest.assign(path=[bats / path for path in manifest.path])[~held_out].to_csv(
        tmp_path / "m.csv", index=False
    )
    model = torchcrowd.load(
        torchcrowd.run("train", audio=tmp_path / "m.csv", folds=0, out=tmp_path / "model")
    )
    is_right = model.predict(audio=bats / "seen.csv").label.to_numpy() == manifest.label
    assert found["default_train_accuracy"] == pytest.approx(is_right[held_out].mean())


def test_held_out_calls_do_not_reach_the_search(bats, tmp_path):
    calls, manifest = pd.read_csv(bats / "run" / "calls.csv"), pd.read_csv(bats / "seen.csv")
    manifest.assign(path=[bats / path for path in manifest.path])[~calls.held_out].to_csv(
        tmp_path / "m.csv", index=False
    )
    assert (
        command(
            "evolve",
            "--audio",
            tmp_path / "m.csv",
            *SMALL,
            "--holdout",
            0,
            "--out",
            tmp_path / "run",
        )
        == 0
    )
    assert (tmp_path / "run" / "formulas.json").read_text() == (
        bats / "run" / "formulas.json"
    ).read_text()
    assert metrics(tmp_path / "run")["held_out"] == {}


def test_features_gives_just_the_formulas(bats, tmp_path):
    formulas = bats / "run" / "formulas.json"
    assert (
        command(
            "features",
            "--audio",
            bats / "seen.csv",
            "--formulas",
            formulas,
            "--out",
            tmp_path / "f",
        )
        == 0
    )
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
    assert (
        command(
            "predict", tmp_path / "model", "--audio", bats / "all.csv", "--out", tmp_path / "said"
        )
        == 0
    )
    assert (
        pd.read_csv(tmp_path / "said" / "predictions.csv").label
        == pd.read_csv(bats / "all.csv").label
    ).mean() > 0.9


def train_on(manifest, bats, folder):
    manifest.to_csv(folder / "calls.csv", index=False)
    flags = ["--formulas", bats / "run", "--model", "softmax", "--folds", 2]
    assert command("train", "--audio", folder / "calls.csv", *flags, "--out", folder / "model") == 0
    return folder / "model"


def searched_rows(bats):
    return np.flatnonzero(~pd.read_csv(bats / "run" / "calls.csv").held_out)


def test_train_knows_searched_calls_that_were_exported_renamed_and_regrouped(
    bats, make_calls, tmp_path
):
    (waveforms, labels), names = (
        make_calls(44, rate=384000, seconds=0.003),
        [f"new{k}" for k in range(132)],
    )
    for name, waveform in zip(names, waveforms, strict=True):
        write_wav(tmp_path / f"{name}.wav", waveform, 384000)
    manifest = pd.DataFrame(
        {"item": names, "path": [f"{name}.wav" for name in names], "label": labels, "group": names}
    )
    scored = pd.read_csv(train_on(manifest[::-1], bats, tmp_path) / "held_out.csv")["item"]
    assert set(scored) == set(manifest["item"].drop(searched_rows(bats)))


def test_train_does_not_score_new_calls_in_the_group_of_a_searched_one(bats, tmp_path):
    manifest, searched = pd.read_csv(bats / "all.csv"), searched_rows(bats)
    manifest = manifest.assign(
        path=[bats / path for path in manifest.path], group=manifest.index // 12
    )
    manifest.loc[120:, "group"] = manifest.group[searched[0]]
    scored = pd.read_csv(train_on(manifest, bats, tmp_path) / "held_out.csv")["item"]
    assert set(scored) == set(manifest["item"][:120].drop(searched))


def test_train_on_the_searched_calls_alone_gives_a_model_and_no_score(bats, tmp_path):
    manifest = pd.read_csv(bats / "all.csv").loc[searched_rows(bats)]
    run = train_on(manifest.assign(path=[bats / path for path in manifest.path]), bats, tmp_path)
    assert (run / "model").is_dir() and not (run / "held_out.csv").exists()
    assert any("no held-out score" in warning for warning in metrics(run)["warnings"])


def test_one_unseen_recording_is_not_said_to_be_evolved_on(bats, tmp_path):
    manifest = pd.read_csv(bats / "all.csv")
    manifest = manifest.assign(path=[bats / path for path in manifest.path], group=manifest.path)
    run = train_on(manifest.loc[[*searched_rows(bats), *range(120, 132)]], bats, tmp_path)
    assert any(
        "not evolved on 12 of these 84 items" in warning for warning in metrics(run)["warnings"]
    )


def test_a_table_of_formula_values_is_scored_only_where_its_record_clears_it(
    bats, tmp_path, capsys
):
    assert (
        command(
            "features",
            "--audio",
            bats / "all.csv",
            "--formulas",
            bats / "run",
            "--out",
            tmp_path / "f",
        )
        == 0
    )
    manifest, table = pd.read_csv(bats / "all.csv"), tmp_path / "f" / "features.csv"
    manifest[["item", "label"]].to_csv(tmp_path / "labels.csv", index=False)
    flags = ["--features", table, "--labels", tmp_path / "labels.csv", "--folds", 2]
    assert command("train", *flags, "--model", "softmax", "--out", tmp_path / "kept") == 0
    scored = pd.read_csv(tmp_path / "kept" / "held_out.csv")["item"]
    assert set(scored) == set(manifest["item"].drop(searched_rows(bats)))
    assert command("emotion_tables", *flags, "--out", tmp_path / "tables") == 2
    assert "evolved on 72" in " ".join(capsys.readouterr().err.split())

    (tmp_path / "f" / "evolved_on.csv").unlink()
    assert command("train", *flags, "--model", "softmax", "--out", tmp_path / "lost") == 0
    assert not (tmp_path / "lost" / "held_out.csv").exists()
    assert any("evolved_on.csv" in warning for warning in metrics(tmp_path / "lost")["warnings"])


def test_the_runs_own_table_trains_a_model_that_is_scored_on_the_held_out_calls(bats, tmp_path):
    table, flags = bats / "run" / "calls.csv", ["--model", "softmax", "--folds", 2]
    assert command("train", "--features", table, *flags, "--out", tmp_path / "model") == 0
    calls = pd.read_csv(table)
    assert set(pd.read_csv(tmp_path / "model" / "held_out.csv")["item"]) == set(
        calls["item"][calls.held_out]
    )
    assert (
        len(torchcrowd.load(tmp_path / "model").predict(features=calls.drop(columns="held_out")))
        == 96
    )


def test_a_raven_table_of_one_recording_under_a_louder_singer(make_calls, tmp_path):
    (waveforms, labels), rate = make_calls(24), 16000
    drowned = [
        call / 5 + 0.7 * np.sin(2 * np.pi * pitch / rate * np.arange(len(call)))
        for call, pitch in zip(waveforms, np.linspace(7000, 7800, len(waveforms)), strict=True)
    ]
    spans = write_recordings(tmp_path, drowned, labels, rate, each=72)
    table = {"Selection": range(1, 73), "Begin Time (s)": spans.start, "End Time (s)": spans.end}
    table |= {"Low Freq (Hz)": 800, "High Freq (Hz)": 6000, "Call type": labels}
    pd.DataFrame(table).to_csv(
        raven := tmp_path / "take0.Table.1.selections.txt", sep="\t", index=False
    )
    words = [
        "run",
        CONFIGS / "parrot_paper.yaml",
        "--audio",
        raven,
        "--label_column",
        "Call type",
        *SMALL[2:],
    ]
    assert command(*words, "--count", 2, "--out", tmp_path / "run") == 0
    found = metrics(tmp_path / "run")
    assert found["tree_accuracy"] > 0.9 and found["held_out_calls"] == 36
    assert "one group" in found["warnings"][0] and any(
        "72 calls are filtered" in note for note in found["notes"]
    )


def test_labels_from_several_raters(bats, tmp_path):
    truth = pd.read_csv(bats / "seen.csv")
    sheet = truth[["item"]].assign(
        ann=truth.label, bo=truth.label, cy=np.random.default_rng(0).permutation(truth.label)
    )
    sheet.to_csv(tmp_path / "sheet.csv", index=False)
    flags = ["--labels", tmp_path / "sheet.csv", *SMALL[2:], "--count", 1]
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
