"""Learning from verdicts, and `search` over several rounds.

Ready-made frames keep the runs short.
"""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
import yaml
from sklearn.linear_model import LogisticRegression

from torchcrowd import dtw, search
from torchcrowd.dtw import feedback
from torchcrowd.retrieval.search import is_covered
from torchcrowd.review.forms import hits_to_judge

LENGTH, WIDTH, RATE = 20, 12, 100
WORD_AT, DECOY_AT = 30, 90


def planted(seed=0, count=10):
    """An example in its speaker's accent, and recordings of the word without it, and of a decoy
    that has it.
    """
    rng = np.random.default_rng(seed)
    word, accent = rng.normal(size=(2, LENGTH, WIDTH))
    recordings = rng.normal(size=(count, 140, WIDTH))
    recordings[:, WORD_AT : WORD_AT + LENGTH] = word + 0.4 * rng.normal(size=(count, LENGTH, WIDTH))
    recordings[:, DECOY_AT : DECOY_AT + LENGTH] = accent + 0.4 * rng.normal(
        size=(count, LENGTH, WIDTH)
    )
    return (word + 1.15 * accent).astype(np.float32), list(recordings.astype(np.float32))


@pytest.mark.parametrize("distance", ["cosine", "euclidean"])
@pytest.mark.parametrize(("at", "right"), [(WORD_AT, True), (DECOY_AT, False)])
def test_either_kind_of_verdict_alone_puts_the_word_before_its_decoy(at, right, distance, device):
    example, recordings = planted()
    judged, others = [frames[at : at + LENGTH] for frames in recordings[:4]], recordings[4:]
    updated = dtw.learn_verdicts([example], judged, [right] * 4, distance=distance)
    before, after = (
        search(q, others, 6, distance=distance, device=device) for q in ([example], updated.queries)
    )
    assert (abs(before.start - DECOY_AT) < 5).mean() > 0.5
    assert (abs(after.start - WORD_AT) < 5).all()


def test_a_judged_hit_does_not_vouch_for_itself():
    example, recordings = planted()
    judged = [frames[WORD_AT : WORD_AT + LENGTH] for frames in recordings[:3]]
    held_out = dtw.learn_verdicts([example], judged, [True] * 3).held_out
    for k in range(3):
        queries = dtw.learn_verdicts([example], judged[:k] + judged[k + 1 :], [True] * 2).queries
        assert held_out[k] == pytest.approx(search(queries, [judged[k]], 1).cost[0], abs=1e-4)


def test_a_hit_that_no_path_reaches_teaches_nothing():
    example, recordings = planted()
    updated = dtw.learn_verdicts(
        [example], [recordings[0], recordings[0][:0]], [True, False], distance="euclidean"
    )
    np.testing.assert_allclose(updated.queries[0], example)
    assert np.isnan(updated.held_out).all()


def test_probabilities_stay_probabilities():
    example, *hits = np.random.default_rng(0).dirichlet(np.full(WIDTH, 0.3), (4, LENGTH))
    (query,) = dtw.learn_verdicts([example], hits, [True, False, False], distance="log_dot").queries
    assert query.min() >= 0 and np.allclose(query.sum(1), 1)


def test_least_scores_are_those_of_a_penalised_logistic_regression():
    rng = np.random.default_rng(0)
    query, score = rng.integers(2, size=300), rng.uniform(0.2, 0.8, 300)
    right = rng.logistic(size=300) < 15 * (score - 0.5) + query
    judged = pd.DataFrame({"query": np.array(["a", "b"])[query], "score": score, "right": right})
    least = feedback.least_scores(judged, ["a", "b"], 0.8)

    def design(score, query):
        slope, intercept = (
            feedback.SLOPE_SD * (score - judged.score.mean()),
            np.full(len(score), feedback.INTERCEPT_SD),
        )
        return np.column_stack([slope, intercept, feedback.OFFSET_SD * np.eye(2)[query]])

    oracle = LogisticRegression(fit_intercept=False, tol=1e-8).fit(design(score, query), right)
    np.testing.assert_allclose(
        oracle.predict_proba(design(least.to_numpy(), [0, 1]))[:, 1], 0.8, atol=1e-3
    )
    assert (feedback.least_scores(judged[right], ["a"], 0.5) == score[right].min()).all()
    assert np.isinf(feedback.least_scores(judged[~right], ["a"], 0.5)).all()


def test_a_span_is_covered_by_marks_of_its_file_channel_and_band_that_add_up_to_half():
    rng = np.random.default_rng(0)

    def draw():
        start, channel = rng.uniform(0, 20, 60), pd.array(rng.choice([None, 1, 2], 60), "Int64")
        spans = {"start": start, "end": start + rng.uniform(0.1, 2, 60), "channel": channel}
        low = rng.choice([np.nan, 1000, 1500, 2000], 60)
        spans |= {"low_hz": low, "high_hz": low + 1000}
        return pd.DataFrame({"path": rng.choice(["a.wav", "b.wav"], 60), **spans})

    def share(a, b):
        shared = max(min(a.end, b.end) - max(a.start, b.start), 0)
        heard = pd.isna(a.channel) or pd.isna(b.channel) or a.channel == b.channel
        if a.path != b.path or not heard or abs(a.low_hz - b.low_hz) >= 1000:
            return 0
        return shared / min(a.end - a.start, b.end - b.start)

    spans, marks = draw(), draw()
    assert list(is_covered(spans, marks)) == [
        sum(share(a, b) for b in marks.itertuples()) >= 0.5 for a in spans.itertuples()
    ]


@pytest.fixture
def find(command, tmp_path):
    example, recordings = planted()
    (tmp_path / "frames").mkdir()
    for number, frames in enumerate(recordings):
        np.save(tmp_path / f"frames/u{number}.npy", frames)
    np.save(tmp_path / "=word.npy", example)

    def run(*queries, **flags):
        listed = json.dumps([str(path) for path in queries or [tmp_path / "=word.npy"]])
        flags = {"audio": tmp_path / "frames", "frame_rate": RATE, "report_audio": False} | flags
        return command("search", queries=listed, **flags)

    return run


def read(path):
    return pd.read_csv(path, keep_default_na=False)


def is_word(hits):
    return abs(hits.start - WORD_AT / RATE) < 0.05


def judge(path, saved=None):
    """Answers every open row, in place or in a copy."""
    hits = read(path)
    hits.assign(verdict=np.where(is_word(hits), "yes", "no")).to_csv(saved or path, index=False)
    return hits


def test_rounds_keep_the_example_and_every_verdict_and_ask_nothing_twice(find, tmp_path):
    first = find(top_k=4)
    heard = [judge(first / "hits.csv")]
    second = find(first, top_k=4)
    asked = hits_to_judge(second)
    assert len(asked) == 4 and is_word(asked).all()
    heard.append(judge(second / "review.csv", tmp_path / "saved.csv"))
    third = find(second, tmp_path / "saved.csv", top_k=30)

    judged, hits = pd.concat(heard).drop_duplicates(["path", "start"]), read(third / "hits.csv")
    kept = read(third / "verdicts.csv")
    assert len(kept) == len(judged) == 8 and list(kept.verdict == "yes") == list(is_word(kept))
    assert (hits.verdict == "yes").sum() == is_word(judged).sum() and (
        hits.verdict == ""
    ).sum() == 30
    again = hits[hits.verdict == ""].merge(judged, on="path")
    assert (abs(again.start_x + again.end_x - again.start_y - again.end_y) / 2 > 0.05).all()
    assert (third / "examples.csv").read_text() == (first / "examples.csv").read_text()
    assert not (third / "events.csv").exists()


def test_a_later_verdict_wins_and_cannot_tell_is_not_asked_again(find, tmp_path):
    first = find(top_k=3)
    hits = read(first / "review.csv")
    hits.assign(verdict=["yes", "yes", "?"]).to_csv(first / "review.csv", index=False)
    hits.assign(verdict=["no", "?", ""], start=hits.start + 0.02).to_csv(
        tmp_path / "later.csv", index=False
    )
    second = find(first / "review.csv", tmp_path / "later.csv", top_k=20)
    kept = read(second / "verdicts.csv").set_index("path").verdict
    assert list(kept[hits.path]) == ["no", "?", "?"]
    assert (
        not is_covered(hits_to_judge(second), hits).any()
        and (read(second / "hits.csv").verdict == "?").sum() == 2
    )


def test_overwriting_loses_no_verdict(find, tmp_path):
    out = find(top_k=4)
    judge(out / "review.csv")
    find(out=out, overwrite=True, top_k=4)  # the first command again
    assert len(read(out / "verdicts.csv")) == 4
    judge(out / "hits.csv")
    find(out / "hits.csv", out=out, overwrite=True, top_k=4)
    assert len(read(out / "verdicts.csv")) == 8 and not (out / "verdicts.earlier.csv").exists()

    (tmp_path / "other").mkdir()
    np.save(tmp_path / "other/=word.npy", planted(seed=1)[0])
    for _ in range(2):  # another sound of the same name takes none over
        find(tmp_path / "other/=word.npy", out=out, overwrite=True)
        assert len(read(out / "verdicts.earlier.csv")) == 8 and not (out / "verdicts.csv").exists()
    shutil.copy(tmp_path / "=word.npy", out)
    assert "inside --out" in find(out / "=word.npy", out=out, overwrite=True, refused=True)


def test_precision_keeps_what_the_verdicts_vouch_for_and_1_only_the_confirmed(find, tmp_path):
    first = find(top_k=30)
    assert "needs verdicts" in find(first, precision=0.9, refused=True)
    hits = judge(first / "hits.csv", tmp_path / "saved.csv")
    read(tmp_path / "saved.csv")[hits["item"] < "u6"].to_csv(tmp_path / "saved.csv", index=False)
    kept = read(find(first, tmp_path / "saved.csv", precision=0.8) / "hits.csv")
    assert is_word(kept).all() and (kept.verdict == "").sum() >= 2
    confirmed = find(first, tmp_path / "saved.csv", precision=1, export="[audacity]")
    assert list(read(confirmed / "hits.csv").verdict) == ["yes"] * 6
    assert sorted(path.name[:2] for path in confirmed.glob("annotations/audacity/*")) == [
        f"u{k}" for k in range(6)
    ]


def test_events_hold_the_confirmed_hits_and_no_rejected_one(find, tmp_path):
    marked = {
        "path": ["frames/u0.npy"],
        "start": WORD_AT / RATE,
        "end": (WORD_AT + LENGTH) / RATE,
        "label": "word",
    }
    pd.DataFrame(marked).to_csv(tmp_path / "marked.csv", index=False)
    first = find(tmp_path / "marked.csv", top_k=3)
    hits = read(first / "hits.csv")
    hits.assign(verdict=["", "yes", "no"]).to_csv(first / "hits.csv", index=False)
    events = read(find(first) / "events.csv").set_index("item")
    assert (
        len(events) == 9
        and hits["item"][2] not in events.index
        and events.confidence[hits["item"][1]] == 1
    )
    assert sorted(read(find(first, precision=1) / "events.csv")["item"]) == sorted(hits["item"][:2])
    each = read(find(first, per="recording", top_k=1) / "hits.csv")
    assert len(each) == 12 and each[~each.own & (each.verdict == "")]["item"].is_unique


def test_verdicts_follow_moved_recordings_and_teach_a_search_of_others(find, tmp_path):
    first = find(top_k=4)
    rejected = judge(first / "hits.csv").query("start > 0.5")
    (tmp_path / "new").mkdir()
    for number in set(range(10)) - {int(item[1]) for item in read(first / "hits.csv")["item"]}:
        shutil.copy(tmp_path / f"frames/u{number}.npy", tmp_path / "new")
    assert is_word(read(find(first, audio=tmp_path / "new", top_k=5) / "hits.csv")).all()
    moved = (tmp_path / "frames").rename(tmp_path / "moved")
    hits = read(find(first, audio=moved, top_k=20) / "hits.csv")
    assert (
        len(rejected)
        and not (
            abs(hits[hits["item"].isin(rejected["item"])].start - DECOY_AT / RATE) < 0.05
        ).any()
    )


def test_a_run_of_the_first_release_gives_its_examples_and_verdicts(find, tmp_path):
    old = find(top_k=4)
    (old / "examples.csv").unlink()
    read(old / "hits.csv").iloc[:, :6].to_csv(old / "hits.csv", index=False)
    config = yaml.safe_load((old / "config.yaml").read_text()) | {
        "queries": str(tmp_path / "=word.npy")
    }
    (old / "config.yaml").write_text(yaml.safe_dump(config))
    assert len(hits_to_judge(old)) == 4
    judge(old / "review.csv")
    new = find(old / "review.csv")
    assert len(read(new / "verdicts.csv")) == 4 and read(new / "examples.csv").path[0].endswith(
        "=word.npy"
    )


def test_a_round_may_find_no_new_event(find, tmp_path):
    marked = {
        "path": ["frames/u0.npy"],
        "start": WORD_AT / RATE,
        "end": (WORD_AT + LENGTH) / RATE,
        "label": "word",
    }
    pd.DataFrame(marked).to_csv(tmp_path / "marked.csv", index=False)
    first = find(tmp_path / "marked.csv", top_k=10)
    judge(first / "hits.csv")
    second = find(first)
    assert list(read(second / "events.csv").confidence) == [1] * 10
    assert "learn from 10 confirmed and 0 rejected" in (second / "methods.txt").read_text(
        encoding="utf-8"
    )
