import json

import numpy as np
import pandas as pd
import pytest
from parselmouth.praat import call

from torchcrowd.data.audio import write_wav
from torchcrowd.data.manifest import read_manifest
from torchcrowd.data.options import AudioOptions
from torchcrowd.retrieval.search import best_labels

RATE = 32_000
SWEEPS = {"up": (2000, 5000), "down": (5000, 2000), "high": (6000, 7500)}


@pytest.fixture(scope="module")
def song(tmp_path_factory):
    """Two songs of 30 notes, more of each kind than a search lists.

    The first note of each kind is its example.
    """
    folder, rng, rows = tmp_path_factory.mktemp("song"), np.random.default_rng(0), []
    for name in ("a", "b"):
        parts = []
        for label in rng.permutation(list(SWEEPS) * 10):
            parts.append(np.zeros(round(rng.uniform(0.05, 0.1) * RATE)))
            start, size = sum(map(len, parts)) / RATE, round(rng.uniform(0.09, 0.11) * RATE)
            parts.append(
                0.3
                * np.hanning(size) ** 0.3
                * np.sin(2 * np.pi * np.linspace(*SWEEPS[label], size).cumsum() / RATE)
            )
            rows.append((f"{name}.wav", start, start + size / RATE, label))
        samples = np.concatenate([*parts, np.zeros(RATE // 10)])
        write_wav(folder / f"{name}.wav", samples + rng.normal(0, 3e-3, len(samples)), RATE)
    notes = pd.DataFrame(rows, columns=["path", "start", "end", "label"]).rename_axis("item")
    notes.to_csv(folder / "notes.csv")
    notes.drop_duplicates("label").to_csv(folder / "examples.csv")
    return folder


def test_every_note_is_found_once_under_its_label_and_added_to_the_users_grid(
    song, command, tmp_path
):
    call("Create TextGrid", 0, 5, "mine", "").save(str(tmp_path / "b.TextGrid"))
    flags = {"gold": song / "notes.csv", "add_to": tmp_path / "b.TextGrid"}
    run = command("search", audio=song, queries=song / "examples.csv", **flags)
    events, notes = pd.read_csv(run / "events.csv"), pd.read_csv(song / "notes.csv")
    assert list(events)[:5] == ["item", "start", "end", "label", "confidence"]
    assert events.label.tolist() == notes.label.tolist() and np.allclose(
        events.start, notes.start, atol=0.03
    )
    assert json.loads((run / "metrics.json").read_text())["labelled_event_f"] == 1
    (copy,) = run.glob("annotations/*/*")
    added = read_manifest(copy, AudioOptions(tier="torchcrowd", audio=song))
    assert (
        added.table.label.tolist()
        == events.label[events["item"] == "b"].tolist()[: len(added.clips)]
    )
    assert (
        len(added.clips) > 25
        and (run / "report.html").read_text().count('class="spectrogram"') > 10
    )


def test_the_score_leaves_out_the_examples_and_the_labels_not_sought(song, command, tmp_path):
    example = pd.read_csv(song / "examples.csv")[:1]
    example.assign(path=song / "a.wav").to_csv(tmp_path / "one.csv", index=False)
    run = command(
        "search", audio=song, queries=tmp_path / "one.csv", gold=song / "notes.csv", top_k=5
    )
    figures = json.loads((run / "metrics.json").read_text())
    assert (figures["events"], figures["precision"], figures["recall"]) == (
        5,
        1,
        pytest.approx(4 / 19),
    )


def test_examples_without_labels_give_no_events(song, command, tmp_path):
    pd.DataFrame({"path": [song / "a.wav"], "start": 0.1, "end": 0.2}).to_csv(
        tmp_path / "q.csv", index=False
    )
    flags = {"audio": song, "queries": tmp_path / "q.csv"}
    assert "need labelled examples" in command(
        "search", gold=song / "notes.csv", refused=True, **flags
    )
    assert not (command("search", **flags) / "events.csv").exists()


@pytest.mark.parametrize("seed", range(3))
def test_the_best_label_wins_unless_the_bands_are_apart(seed):
    rng = np.random.default_rng(seed)
    starts, lows = rng.uniform(0, 10, 200), rng.choice([0, 500, 4000], 200)
    hits = pd.DataFrame(
        {
            "item": rng.choice(["a", "b"], 200),
            "start": starts,
            "end": starts + rng.uniform(0.1, 1, 200),
        }
    )
    hits = hits.assign(cost=rng.random(200), low_hz=lows, high_hz=lows + 1000)
    kept = []
    for hit in hits.sort_values("cost").itertuples():
        rivals = [
            other
            for other in kept
            if other.item == hit.item and abs(other.low_hz - hit.low_hz) < 1000
        ]
        if all(other.end <= hit.start or hit.end <= other.start for other in rivals):
            kept.append(hit)
    assert sorted(best_labels(hits).cost) == [hit.cost for hit in kept]
