"""Each tutorial's own commands are run, and what its page says of their results is checked."""

import json
import re
from pathlib import Path

import pandas as pd
import pytest
from examples import ROOT, blocks, enter_checkout, run_shell
from pympi import Eaf, TextGrid
from test_docs import assert_links_lead_somewhere
from tutorials.answer import heard


def wording(text):
    """Without its numbers, which may differ a little between machines, or its line breaks."""
    return " ".join(re.sub(r"\d[\d.,]*\d|\d", "#", text).split())


@pytest.fixture
def follow(tmp_path, monkeypatch, capsys):
    """Runs a page's `bash` blocks. A `text` block must quote what the one before it printed."""

    def run(name):
        page = ROOT / "docs/tutorials" / f"{name}.md"
        text, printed = page.read_text(encoding="utf-8"), ""
        assert_links_lead_somewhere(page, text)
        monkeypatch.chdir(tmp_path)
        enter_checkout(tmp_path)
        for language, _, block in blocks(text):
            if language == "bash":
                run_shell(block)
                printed = wording(capsys.readouterr().out)
            else:
                assert language == "text"
                assert wording(block) in printed
        for path in re.findall(r"`(\w+/[\w./]*)`", text):
            assert Path(path).exists() or (ROOT / path).exists(), path
        return pd.read_csv("truth.csv")

    return run


def metrics(run):
    return json.loads(Path(run, "metrics.json").read_bytes())


def test_the_clinic(follow):
    truth = follow("clinic").set_index("item").label

    alpha = metrics("audit")["agreement"]["krippendorff_alpha"]["value"]
    assert alpha == pytest.approx(0.6, abs=0.05)
    raters = pd.read_csv("audit/annotators.csv", index_col="annotator")
    assert list(raters.index[raters.verdict == "harsh"]) == ["carla"]
    assert raters.noise.idxmax() == "dev"

    scores = metrics("model")["scores"]
    correlation = {model: scores[model]["correlation"]["value"] for model in ("model", "control")}
    assert correlation == pytest.approx({"model": 0.9, "control": 0.9}, abs=0.05)
    assert scores["model"]["coverage"]["value"] == pytest.approx(0.9, abs=0.07)

    new = pd.read_csv("graded/predictions.csv", index_col="item")
    assert list(new.unfamiliar.dropna().index) == ["noisy", "short"]
    assert "noise" in new.unfamiliar["noisy"]
    assert "duration" in new.unfamiliar["short"]
    assert truth[new.index].between(new.low, new.high).mean() >= 5 / 6

    before, after = (metrics(run)["doubt"]["in_doubt"] for run in ("model", "model2"))
    assert before == pytest.approx(10, abs=4)
    assert after < before


def test_the_survey(follow):
    truth = follow("survey")

    assert metrics("detector")["event_f"] > 0.9
    first, second = (
        pd.read_csv(f"{run}/by_folder.csv", index_col=["by_folder", "label"]).sounds
        for run in ("scan", "final")
    )
    assert first["farm", "whistle"] > 30
    assert second["farm", "whistle"] < first["farm", "whistle"] / 2
    assert second["wood", "whistle"] == pytest.approx((truth.label == "whistle").sum(), abs=3)
    rejected = pd.read_csv("answers.csv").query("verdict == 'no'").to_dict("records")
    assert pd.Series([heard(row, truth) for row in rejected]).mode()[0] == "gate"

    before, after = metrics("before"), metrics("after")
    assert before["precision"] == pytest.approx(0.7, abs=0.1)
    assert after["precision"] > max(0.8, before["precision"] + 0.05)
    assert min(before["recall"], after["recall"]) > 0.9

    tables = [pd.read_csv(path, sep="\t") for path in Path("final/annotations").rglob("*.txt")]
    assert len(tables) == 12
    assert sum(map(len, tables)) == second.sum()
    assert set(pd.read_csv("final/hourly.csv").hour) == set(range(4, 10))


def test_the_corpus(follow):
    truth = follow("corpus")
    sought = {"malu", "nemi", "sino"}
    assert truth.label.nunique() == 12

    def judged(run):
        hits = pd.read_csv(f"{run}/hits.csv")
        return hits.assign(right=[heard(hit, truth) == hit["query"] for _, hit in hits.iterrows()])

    first, second = judged("hits"), judged("checked")
    assert first["query"].value_counts().to_dict() == dict.fromkeys(sought, 20)
    assert first.right[first.score > 0.4].mean() > 0.9
    assert (first.score[~first.right] <= 0.4).mean() > 0.5
    assert second.right.mean() >= 0.9
    found = second[second.right]["query"].value_counts()
    assert (found / truth.label.value_counts()[found.index]).min() > 0.75

    own, copy = Eaf("corpus/ama.eaf"), Eaf("checked/annotations/elan/ama.torchcrowd.eaf")
    assert list(own.get_tier_names()) == ["words"]
    assert copy.get_annotation_data_for_tier("words") == own.get_annotation_data_for_tier("words")
    assert {label for *_, label in copy.get_annotation_data_for_tier("torchcrowd")} == sought

    assert pd.read_csv("terms/terms.csv").label.nunique() > 24
    grids = [TextGrid(path) for path in Path("named/annotations/textgrid").iterdir()]
    labels = {text for grid in grids for tier in grid.tiers for *_, text in tier.get_intervals()}
    assert len(grids) == 3
    assert len(labels & set(truth.label) - sought) >= 3
    assert any(label.startswith("term") for label in labels)
