"""Growing a lexicon over rounds of `search`: what is offered, what is kept, and what carries over.

Ready-made frames keep most runs short.
"""

import json
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import yaml
from pympi import Eaf, TextGrid

from torchcrowd import search
from torchcrowd.data.audio import write_wav

RATE, LENGTH, WIDTH, RECORDINGS = 100, 20, 12, 30
STARTS = {"ba": 0.3, "la": 0.5, "pa": 1.0}  # "la" follows "ba" at once, and "pa" sounds like "ba"
PLACE = ["item", "start", "end", "label"]


@pytest.fixture(scope="module")
def tokens(tmp_path_factory):
    """Every word of every recording, as the rows of a manifest."""
    folder, rng = tmp_path_factory.mktemp("frames"), np.random.default_rng(0)
    ba, la, accent = rng.normal(size=(3, LENGTH, WIDTH))
    sounds, rows = {"ba": ba, "la": la, "pa": ba + 0.5 * accent}, []
    for number in range(RECORDINGS):
        frames, path = rng.normal(size=(160, WIDTH)), folder / f"u{number:02}.npy"
        for word, start in STARTS.items():
            frames[round(start * RATE) :][:LENGTH] = rng.normal(sounds[word], 0.4)
            rows.append((path, start, round(start + LENGTH / RATE, 2), word, path.stem))
        np.save(path, frames.astype("f4"))
    return pd.DataFrame(rows, columns=["path", "start", "end", "label", "recording"])


@pytest.fixture
def find(command, tokens, tmp_path):
    """Each query is a path or a table."""

    def run(*queries, **flags):
        paths = []
        for query in queries:
            if isinstance(query, pd.DataFrame):
                table, query = query, tmp_path / f"table{len(list(tmp_path.iterdir()))}.csv"
                table.drop(columns="recording").to_csv(query, index=False)
            paths.append(str(query))
        flags = {"audio": tokens.path[0].parent, "frame_rate": RATE, "report_audio": False} | flags
        return command("search", queries=json.dumps(paths), **flags)

    return run


def read(path):
    return pd.read_csv(path, keep_default_na=False).rename(columns={"query": "label"})


def places(spans):
    spans = spans.assign(item=spans.get("recording", spans.get("item"))).round(3)
    return set(spans[PLACE].itertuples(index=False, name=None))


def exported(run):
    found = set()
    for path in run.glob("annotations/audacity/*"):
        for start, end, label, *_ in map(str.split, path.read_text().splitlines()):
            found.add((path.name[:3], round(float(start), 3), round(float(end), 3), label))
    return found


def lie_on(spans, marks):
    both = spans.reset_index().merge(marks, left_on="item", right_on="recording")
    middle = (both.start_x + both.end_x) / 2
    return spans.index.isin(both["index"][middle.between(both.start_y, both.end_y)])


def test_transcribed_places_are_not_new_and_take_no_room_from_those_that_are(find, tokens):
    # Most of the best hits of "pa" are the tokens of "ba" that the tier has already.
    tier = pd.concat([tokens.query("label == 'ba'")[:26], tokens.query("label == 'pa'")[:1]])
    run = find(tier, top_k=35, export="audacity")
    hits = read(run / "hits.csv")
    assert places(hits[hits.own]) == places(tier)
    assert not lie_on(hits[~hits.own], tier).any()
    assert hits.groupby("label").size().tolist() == [35, 35]
    events = read(run / "events.csv")
    assert places(events[lie_on(events, tier)]) == places(tier)
    assert exported(run) == places(events)


def test_a_hit_across_two_transcribed_words_is_not_new(find, tokens):
    ba_la = tokens[:1].assign(start=0.4, end=0.6, label="ala")
    tier = pd.concat([ba_la, tokens[3:5]])
    hits = read(find(tier, top_k=RECORDINGS) / "hits.csv").query("label == 'ala'")
    found = hits[(hits.start - 0.4).abs() < 0.05]
    assert len(found) == RECORDINGS - 1 and "u01" not in set(found["item"])


def test_a_list_is_filled_however_many_of_its_best_hits_are_transcribed(find, tokens):
    tier = tokens.query("label != 'la'")[:-4].assign(label=lambda rows: rows.recording + rows.label)
    hits = read(find(tier, top_k=3) / "hits.csv")
    new = hits[~hits.own]
    assert new.groupby("label").size().tolist() == [2] * len(tier)
    assert set(new["item"]) == {"u28", "u29"}


@pytest.mark.parametrize("suffix", [".eaf", ".TextGrid"])
def test_a_copy_of_the_users_file_does_not_repeat_the_examples_that_it_has(
    suffix, find, tokens, tmp_path
):
    word = "ba\N{COMBINING ACUTE ACCENT}"
    mine = Eaf()
    mine.add_linked_file("u00.npy", mimetype="audio/*")
    mine.add_annotation("default", 300, 500, word)
    mine.add_tier("sentences")
    mine.add_annotation("sentences", 0, 1600, "all of it")
    (mine if suffix == ".eaf" else mine.to_textgrid()).to_file(str(tmp_path / f"u00{suffix}"))
    tier = tokens[:2].assign(label=[word, "la"])
    (copy,) = find(tier, add_to=tmp_path / f"u00{suffix}", top_k=1).glob("annotations/*/*")
    written = Eaf(str(copy)) if suffix == ".eaf" else TextGrid(str(copy)).to_eaf()
    assert written.get_annotation_data_for_tier("default") == [(300, 500, word)]
    added = written.get_annotation_data_for_tier("torchcrowd")
    assert added == [(500, 700, "la")]


def test_examples_without_labels_transcribe_nothing(find, tokens):
    examples = tokens.query("label == 'ba'")[:2].drop(columns="label")
    hits = read(find(examples, top_k=RECORDINGS) / "hits.csv")
    assert hits.groupby("label")["item"].nunique().tolist() == [RECORDINGS] * 2


def test_a_hit_that_was_given_another_label_counts_under_that_label(find, tokens):
    first = find(tokens[:1], top_k=RECORDINGS + 5)
    near = read(first / "hits.csv").query("start > 0.9")[:3].rename(columns={"item": "recording"})
    # As the page saves them.
    saved = near[["path", "start", "end", "recording"]].assign(query="ba", label="pa", verdict="no")
    second = find(first, saved, top_k=RECORDINGS - 3)
    hits = read(second / "hits.csv")
    assert places(hits[hits.verdict == "yes"]) == places(saved)
    assert (hits[lie_on(hits, saved)].label == "pa").all()
    new = hits[~hits.own & (hits.verdict == "")].query("label == 'pa'")
    assert len(new) == RECORDINGS - 3 and (new.start > 0.9).mean() > 0.9
    final = read(find(second, precision=1) / "events.csv")
    assert places(final) == places(tokens[:1]) | places(saved)


def test_the_default_top_k_is_ten_and_one_for_each_further_example_of_that_word(find, tokens):
    tier = pd.concat([tokens.query("label == 'ba'")[:8], tokens.query("label == 'la'")[:1]])
    assert read(find(tier) / "hits.csv").groupby("label").size().tolist() == [17, 10]
    recordings = [np.load(path) for path in tokens.path.unique()]
    hits = search([frames[30:50] for frames in recordings[:4]], recordings, labels=list("aaab"))
    assert hits.groupby("query").size().tolist() == [12, 10]


@pytest.mark.parametrize("seconds", [0.001, 0.009])
def test_a_word_that_is_too_short_is_named_and_kept_and_the_search_goes_on(
    seconds, study, command, tmp_path
):
    path = study / "audio/voice003.wav"
    tier = pd.DataFrame({"path": path, "start": [0.2, 0.1], "label": ["long", "à"]})
    tier.assign(end=[0.4, 0.1 + seconds]).to_csv(tmp_path / "tier.csv", index=False)
    flags = {"audio": path, "queries": tmp_path / "tier.csv", "report_audio": False}
    flags |= {"frame": 0.025, "hop": 0.02}
    run = command("search", **flags)
    (warning,) = json.loads((run / "metrics.json").read_bytes())["warnings"]
    assert f"à at 0.1-{0.1 + seconds:g} s of voice003.wav" in warning
    assert ("voice003", 0.1, round(0.1 + seconds, 3), "à") in places(read(run / "events.csv"))
    assert not read(run / "hits.csv").query("label == 'long'").own.all()

    tier.assign(end=0.1 + seconds)[1:].to_csv(tmp_path / "tier.csv", index=False)
    assert "no frame fits in à at 0.1" in command("search", refused=True, **flags)


@pytest.mark.parametrize(
    ("seconds", "box"),
    [(1e-5, (None, None)), (1e-4, (None, None)), (1e-5, (500, 3000)), (0.02, (1000, 1040))],
)
def test_a_slip_of_the_mouse_is_named_and_kept_through_a_second_round(
    seconds, box, study, command, tmp_path
):
    path = study / "audio/voice003.wav"
    rows = [(path, 0.2, 0.4, "long", None, None), (path, 0.1, 0.1 + seconds, "slip", *box)]
    tier = pd.DataFrame(rows, columns=["path", "start", "end", "label", "low_hz", "high_hz"])
    tier.to_csv(tmp_path / "tier.csv", index=False)
    queries = tmp_path / "tier.csv"
    for _ in range(2):
        queries = run = command("search", audio=path, queries=queries)
        warnings = json.loads((run / "metrics.json").read_bytes())["warnings"]
        assert any("not sought: slip at 0.1-0.1" in warning for warning in warnings)
        events = read(run / "events.csv").query("label == 'slip'")
        assert events.start.tolist() == [0.1] and (events.end > 0.1).all()
        assert not read(run / "hits.csv").query("label == 'long'").own.all()
    command("listen", run=run)

    tier[1:].to_csv(tmp_path / "tier.csv", index=False)
    refusal = command("search", audio=path, queries=tmp_path / "tier.csv", refused=True)
    assert "no frame fits in slip" in refusal or "too narrow to resolve" in refusal


def test_no_count_of_likely_hits_is_claimed_for_a_sound_that_fills_the_corpus(
    command, tmp_path, capsys
):
    rng = np.random.default_rng(0)
    call = rng.normal(size=(LENGTH, WIDTH)) + 2
    np.save(tmp_path / "song.npy", rng.normal(np.tile(call, (60, 1)), 0.5).astype("f4"))
    np.save(tmp_path / "call.npy", call.astype("f4"))
    flags = {"frame_rate": RATE, "report_audio": False, "top_k": 50}
    run = command("search", audio=tmp_path / "song.npy", queries=tmp_path / "call.npy", **flags)
    hits = read(run / "hits.csv")
    assert np.allclose((hits.start * RATE + 3) % LENGTH, 3, atol=3) and hits.score.max() < 0.5
    assert "likely" not in (run / "report.html").read_text() + (run / "metrics.json").read_text()


@pytest.mark.parametrize(
    ("given_as", "precision"), [("verdicts", "1"), ("verdicts", "0.9"), ("marks", "null")]
)
def test_confirmed_or_marked_words_that_overlap_are_both_kept(given_as, precision, find, tokens):
    neighbours = tokens[3:5].assign(end=[0.52, 0.7])
    confirmed = tokens[6:7].assign(verdict="yes")
    given = neighbours.assign(verdict="yes") if given_as == "verdicts" else neighbours
    run = find(tokens[:2], given, confirmed, precision=precision, export="audacity")
    assert places(neighbours) <= places(read(run / "events.csv")) == exported(run)


def test_a_lower_precision_adds_to_every_example_and_confirmed_hit(find, tokens):
    # Only "ba" has verdicts, so nothing is known of how far the hits of "la" can be trusted.
    tier = tokens[:12].query("label != 'pa'")
    heard = tokens[12:42].query("label != 'la'")
    heard = heard.assign(verdict=np.where(heard.label == "ba", "yes", "no"), label="ba")
    certain = places(tier) | places(heard[heard.verdict == "yes"])
    exact, wider = (find(tier, heard, precision=p, top_k=2 + 20 * (p < 1)) for p in (1, 0.9))
    for name in ("hits.csv", "review.csv", "events.csv"):
        assert places(read(exact / name)) == certain < places(read(wider / name))


def config(run):
    return yaml.safe_load((run / "config.yaml").read_text())


def test_a_round_keeps_its_runs_settings_unless_a_flag_says_otherwise(find, tokens, command):
    settings = {"distance": "euclidean", "steps": "classic", "feedback": 2}
    first = find(tokens[:1], top_k=3, **settings)
    audio = tokens.path[0].parent
    second = command("search", audio=audio, queries=first / "hits.csv")
    assert config(second).items() >= (settings | {"frame_rate": RATE, "top_k": None}).items()
    pd.testing.assert_frame_equal(read(second / "hits.csv")[:3], read(first / "hits.csv"))
    third = config(command("search", audio=audio, queries=second, steps="slope", feedback="null"))
    assert (third["distance"], third["steps"], third["feedback"]) == ("euclidean", "slope", None)


def test_a_round_keeps_its_encoder_and_drops_what_an_encoder_would_not_use(
    study, command, tmp_path
):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    front = {"conv_dim": [4] * 7, "num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2}
    model = transformers.Wav2Vec2Model(transformers.Wav2Vec2Config(**sizes, **front))
    for part in model, transformers.Wav2Vec2FeatureExtractor():
        part.save_pretrained(tmp_path / "tiny")
    path = study / "audio/voice003.wav"
    first = command("search", audio=path, queries=path, hop=0.005, report_audio=False)
    second = command("search", audio=path, queries=first, encoder=tmp_path / "tiny")
    third = config(command("search", audio=path, queries=second))
    assert (third["encoder"], third["hop"]) == (str((tmp_path / "tiny").resolve()), None)
    assert third["report_audio"] is False


def test_names_bring_the_settings_of_their_run(tokens, command, tmp_path):
    (tmp_path / "few.csv").write_text("path\n" + "\n".join(map(str, tokens.path.unique()[:4])))
    settings = {"frame_rate": RATE, "min_seconds": 0.15, "seed_quantile": 0.002}
    first = command("discover", audio=tmp_path / "few.csv", report_audio=False, **settings)
    second = command("discover", audio=tmp_path / "few.csv", names=first)
    assert len(read(first / "pairs.csv")) and config(second).items() >= settings.items()

    seconds = np.arange(32_000) / 16_000
    beeps = 0.3 * np.sin(2 * np.pi * 2000 * seconds) * (seconds % 0.25 < 0.1)
    write_wav(tmp_path / "beeps.wav", np.random.default_rng(0).normal(beeps, 1e-3), 16_000)
    first = command("segment", audio=tmp_path / "beeps.wav", band="[1000,3000]", report_audio=False)
    second = command("segment", audio=tmp_path / "beeps.wav", names=first)
    assert config(second)["band"] == [1000, 3000]


def test_a_run_that_imported_triton_as_encoders_do_ends_without_a_word_of_it():
    pytest.importorskip("triton")
    code = "import triton; from torchcrowd.cli import program; program()"
    done = subprocess.run([sys.executable, "-c", code, "--help"], capture_output=True, check=True)
    assert done.stdout and not done.stderr
