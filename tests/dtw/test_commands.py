import json
import shutil
import struct
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

from torchcrowd import InputError, discover, dtw, search
from torchcrowd.cli import main
from torchcrowd.data.audio import Clip, read_audio, write_wav
from torchcrowd.data.manifest import read_manifest
from torchcrowd.data.options import AudioOptions
from torchcrowd.data.tables import open_table
from torchcrowd.data.voices import RATE, synthesise_vowel
from torchcrowd.dtw import scan
from torchcrowd.features.frames import frames_of_files
from torchcrowd.features.options import FrameOptions
from torchcrowd.parallel import Runtime
from torchcrowd.retrieval import discover_corpus, read_corpus, search_corpus
from torchcrowd.retrieval.corpus import Corpus

WORDS = ["=1+1", "<script>alert(1)</script>", "ŋá"]
ITEMS = ["007", "NA", "=cmd", "u 3", "u4", "u5"]


def read(path):
    """Through our own reader, which undoes the escaping of text that a spreadsheet would run."""
    table = open_table(path, AudioOptions())
    texts = pd.DataFrame({column: table.text(column) for column in table.columns})
    return texts.astype(
        {column: float for column in texts if column.startswith(("start", "end", "cost"))}
    )


def metrics(run):
    return json.loads((run / "metrics.json").read_text())


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    """Six utterances of three words, each a run of vowels, with words.csv, and queries.csv marking
    the first's.
    """
    folder, rng, rows = tmp_path_factory.mktemp("corpus"), np.random.default_rng(0), []
    lexicon = {word: np.exp(rng.permutation(np.linspace(-0.7, 0.7, 7))) for word in WORDS}
    (folder / "audio").mkdir()
    for item in ITEMS:
        parts = [rng.normal(0, 1e-3, RATE // 2)]
        for word in rng.permutation(WORDS):
            start, pitch = sum(map(len, parts)) / RATE, rng.uniform(120, 140)
            for tract in lexicon[word]:
                parts.append(
                    synthesise_vowel(
                        rng, pitch=pitch, tract=tract, seconds=rng.uniform(0.07, 0.09), noise=0.1
                    )
                )
            rows.append((item, start, sum(map(len, parts)) / RATE, word))
            parts.append(rng.normal(0, 1e-3, RATE // 2))
        write_wav(folder / f"audio/{item}.wav", np.concatenate(parts), RATE)
    words = pd.DataFrame(rows, columns=["item", "start", "end", "word"])
    words.to_csv(folder / "words.csv", index=False)
    words.rename(columns={"word": "phone"}).to_csv(folder / "phones.csv", index=False)
    queries = (
        words[:3].assign(item=list("abc"), path="audio/007.wav").rename(columns={"word": "label"})
    )
    queries.to_csv(folder / "queries.csv", index=False)
    return folder


@pytest.fixture(scope="module")
def searched(corpus):
    flags = ["--queries", corpus / "queries.csv", "--words", corpus / "words.csv", "--top_k", 6]
    flags += ["--export", "[textgrid,elan,audacity,raven,zerospeech]", "--audio", corpus / "audio"]
    assert main(["search", *flags, "--out", corpus / "hits"]) == 0
    return corpus / "hits"


def word_at(corpus, spans, item="item"):
    words = read(corpus / "words.csv")
    both = spans.reset_index().merge(words, left_on=item, right_on="item", suffixes=("", "_word"))
    middle = (both.start + both.end) / 2
    return (
        both[(both.start_word < middle) & (middle < both.end_word)]
        .set_index("index")
        .word.reindex(spans.index)
    )


def test_search_finds_every_saying_and_marks_the_querys_own(corpus, searched):
    hits = read(searched / "hits.csv")
    assert list(hits) == [
        "query",
        "item",
        "start",
        "end",
        "cost",
        "own",
        "score",
        "verdict",
        "path",
        "digest",
    ]
    assert len(hits) == 18
    assert (word_at(corpus, hits) == hits["query"]).all() and set(hits["item"]) == set(ITEMS)
    assert hits["item"][hits.own == "True"].tolist() == ["007"] * 3
    assert metrics(searched)["mean_average_precision"] == 1
    page = (searched / "report.html").read_text()
    assert "<script>alert" not in page and page.count("<audio") == 18
    assert (
        "\n=" not in (searched / "hits.csv").read_text()
        and ",=" not in (searched / "review.csv").read_text()
    )


@pytest.mark.parametrize(
    "pattern", ["textgrid/*.TextGrid", "elan/*.eaf", "audacity/*.txt", "raven/*.txt"]
)
def test_exports_read_back_as_the_hits_and_serve_as_queries(pattern, corpus, searched, command):
    manifest = read_manifest(
        searched / "annotations" / pattern, AudioOptions(audio=corpus / "audio")
    )
    spans = [
        (c.path.stem, label, c.start, c.end)
        for c, label in zip(manifest.clips, manifest.table.label, strict=True)
    ]
    found, hits = (
        pd.DataFrame(sorted(rows))
        for rows in (
            spans,
            read(searched / "hits.csv")[["item", "query", "start", "end"]].itertuples(False, None),
        )
    )
    pd.testing.assert_frame_equal(found, hits, atol=1e-3)
    one_file = searched / "annotations" / pattern.replace("*", "u4*")
    again = command(
        "search",
        queries=one_file,
        audio=corpus / "audio",
        words=corpus / "words.csv",
        report_audio=False,
    )
    assert (
        metrics(again)["mean_average_precision"] == 1
        and "<audio" not in (again / "report.html").read_text()
    )


def test_confirmed_hits_alone_become_the_next_queries(corpus, searched, command, tmp_path):
    review, flags = (
        pd.read_csv(searched / "review.csv", dtype=str, keep_default_na=False),
        {"audio": corpus / "audio"},
    )
    review.to_csv(tmp_path / "judged.csv", index=False)
    assert "no row is confirmed" in command(
        "search", queries=tmp_path / "judged.csv", refused=True, **flags
    )
    review.loc[[0, 1, 2, 7], "verdict"] = ["yes", "Y", "no", "perhaps"]
    review.to_csv(tmp_path / "judged.csv", index=False, sep=";")
    assert "'perhaps' is not a verdict" in command(
        "search", queries=tmp_path / "judged.csv", refused=True, **flags
    )
    review.replace("perhaps", "").to_csv(tmp_path / "judged.csv", index=False, sep=";")
    hits = read(command("search", queries=tmp_path / "judged.csv", **flags) / "hits.csv")
    assert set(hits["query"]) == {read(searched / "hits.csv")["query"][0]}
    assert list(hits["item"][:2]) == list(review.recording[:2]) and len(hits) == 12


def test_precision_does_not_depend_on_how_many_hits_are_listed(corpus, command):
    flags = {
        "queries": corpus / "queries.csv",
        "audio": corpus / "audio",
        "words": corpus / "words.csv",
    }
    figures = metrics(command("search", top_k=2, report_audio=False, **flags))
    assert figures["mean_average_precision"] == 1 and figures["hits"] == 6
    assert sum("--encoder auto" in note for note in figures["notes"]) == 1


def test_hits_carry_their_speaker_and_may_be_the_best_of_each(corpus, command, tmp_path):
    speakers = dict(zip(ITEMS, ["ann", "ann", "ann", "ann", "bo", "=cy"], strict=True))
    manifest = pd.DataFrame(
        {"item": ITEMS, "path": [corpus / f"audio/{item}.wav" for item in ITEMS]}
    )
    manifest.assign(Speaker_ID=speakers.values()).to_csv(tmp_path / "audio.csv", index=False)
    flags = {
        "queries": corpus / "queries.csv",
        "audio": tmp_path / "audio.csv",
        "top_k": 1,
        "report_audio": False,
    }
    for per, count in [("speaker", 3), ("recording", 6)]:
        hits = read(command("search", per=per, feedback=2, **flags) / "hits.csv")
        assert len(hits) == 3 * count and (hits.group == hits["item"].map(speakers)).all()
        assert (word_at(corpus, hits) == hits["query"]).all() and hits.group.nunique() == 3
    assert "--per village: --audio has no such column" in command(
        "search", per="village", refused=True, **flags
    )


def test_a_query_may_be_a_file_and_times_in_segments_are_the_files(corpus, command, tmp_path):
    word = read(corpus / "words.csv").query("item == 'u5'").iloc[2]
    write_wav(
        tmp_path / "q.wav",
        read_audio(Clip("", corpus / "audio/u5.wav", word.start, word.end)),
        RATE,
    )
    (tmp_path / "late.csv").write_text(f"item,path,start,end\nlate,{corpus}/audio/u5.wav,1.2,\n")
    best = read(
        command("search", queries=tmp_path / "q.wav", audio=tmp_path / "late.csv") / "hits.csv"
    ).iloc[0]
    assert (best["query"], best["item"]) == ("q", "late")
    assert (best.start, best.end) == pytest.approx((word.start, word.end), abs=0.06)


def test_discovered_terms_are_the_words_and_train_a_model(corpus, command):
    run = command(
        "discover", audio=corpus / "audio", phones=corpus / "phones.csv", export="zerospeech"
    )
    terms, pairs = read(run / "terms.csv"), read(run / "pairs.csv")
    assert list(pairs) == ["item_a", "start_a", "end_a", "item_b", "start_b", "end_b", "cost"]
    counts = pd.crosstab(terms.label, word_at(corpus, terms, "recording")).to_numpy()
    assert sorted(counts.ravel()) == [0] * 6 + [6] * 3
    assert (metrics(run)["ned"], metrics(run)["coverage"]) == (0, 1)
    assert (run / "annotations/zerospeech.txt").read_text().count("Class ") == 3
    page = (run / "report.html").read_text()
    assert "data:image/png" in page and "<audio" in page
    trained = command("train", audio=run / "terms.csv", sets="[mfcc]", model="softmax", folds=2)
    assert len(read(trained / "held_out.csv")) == 18


def mfccs(corpus):
    """The items, and their frames."""
    paths = sorted((corpus / "audio").iterdir())
    frames = frames_of_files(paths, FrameOptions(rate=RATE), Runtime(device="cpu"))
    return np.array([path.stem for path in paths]), [each.values for each in frames]


def test_python_gives_the_commands_hits(corpus, searched):
    items, frames = mfccs(corpus)
    marked = read(corpus / "queries.csv")
    tracks = dtw.prepare(frames, mfcc=True, word_seconds=(marked.end - marked.start).median())
    queries = [tracks[0].cut(row.start, row.end) for row in marked.itertuples()]
    found, hits = search(queries, tracks, 6, labels=list(marked.label)), read(searched / "hits.csv")
    assert list(found["query"]) == list(hits["query"]) and list(items[found["item"]]) == list(
        hits["item"]
    )
    own, columns = hits.own == "True", ["start", "end", "cost"]
    np.testing.assert_allclose(found[~own][columns], hits[~own][columns], atol=1e-4)
    np.testing.assert_allclose(hits[own][columns], marked.assign(cost=0)[columns], atol=1e-4)


def test_python_gives_the_commands_pairs_and_terms(corpus, command):
    items, frames = mfccs(corpus)
    found = discover(dtw.prepare(frames, mfcc=True, task="discover"))
    run = command("discover", audio=corpus / "audio", report_audio=False)
    pairs = found.pairs.assign(item_a=items[found.pairs.item_a], item_b=items[found.pairs.item_b])
    assert len(pairs) > 10
    pd.testing.assert_frame_equal(pairs, read(run / "pairs.csv"), atol=1e-4, check_dtype=False)
    np.testing.assert_allclose(
        found.terms[["start", "end"]], read(run / "terms.csv")[["start", "end"]], atol=1e-4
    )


def test_overlapping_segments_do_not_match_themselves(corpus, command, tmp_path):
    path = corpus / "audio/u4.wav"
    (tmp_path / "twice.csv").write_text(f"item,path,start,end\na,{path},0,2.4\nb,{path},0.2,\n")
    run = command("discover", audio=tmp_path / "twice.csv")
    assert metrics(run)["pairs"] == 0 and "Nothing recurs" in metrics(run)["warnings"][0]


def test_an_interrupted_command_resumes(corpus, command, monkeypatch, tmp_path):
    monkeypatch.setattr(scan, "BLOCK_FRAMES", 256)
    scan_block, calls = scan.scan_block, []

    def stopping(block):
        if np.isfinite(block.criteria.seed):  # not the noise that is timed
            calls.append(block)
            if len(calls) == 5:
                raise KeyboardInterrupt
        return scan_block(block)

    expected = command("discover", audio=corpus / "audio", project="false")
    monkeypatch.setattr(scan, "scan_block", stopping)
    words = [
        "discover",
        "--audio",
        corpus / "audio",
        "--project",
        "false",
        "--out",
        tmp_path / "run",
    ]
    assert main(words) == 130 and not (tmp_path / "run").exists()
    assert main(words) == 0 and len(calls) == 5 + 3
    assert (tmp_path / "run/pairs.csv").read_bytes() == (expected / "pairs.csv").read_bytes()


def test_ready_made_frames_in_every_format(command, tmp_path):
    frames = np.random.default_rng(0).dirichlet(np.full(12, 0.1), (3, 300)).astype(np.float32)
    frames[1, 200:240] = frames[2, 20:60] = frames[0, 100:140]
    (folder := tmp_path / "frames").mkdir()
    np.save(folder / "a.npy", frames[0])
    np.savetxt(folder / "b.txt", frames[1])
    (folder / "c.htk").write_bytes(
        struct.pack(">iihH", 300, 200_000, 48, 9) + frames[2].astype(">f4").tobytes()
    )
    np.save(tmp_path / "q.npy", frames[0, 100:140])
    flags = {"audio": folder, "frame_rate": 50}
    hits = read(
        command("search", queries=tmp_path / "q.npy", top_k=3, distance="log_dot", **flags)
        / "hits.csv"
    )
    expected = [[2.0, 2.8], [4.0, 4.8], [0.4, 1.2]]
    np.testing.assert_allclose(hits.sort_values("item")[["start", "end"]], expected, atol=0.05)
    terms = read(command("discover", **flags) / "terms.csv")
    np.testing.assert_allclose(
        terms.sort_values("recording")[["start", "end"]], expected, atol=0.05
    )
    assert "Pass --frame_rate" in command("discover", audio=folder, refused=True)
    np.save(folder / "d.npy", frames[0, :, :5])
    assert "d.npy: frames of 5 values" in command("discover", refused=True, **flags)


@pytest.mark.parametrize(("posteriorgram", "width"), [("false", 16), ("false", 144), ("true", 16)])
def test_an_encoders_frames_find_the_querys_own_place(
    posteriorgram, width, corpus, command, tmp_path
):
    transformers = pytest.importorskip("transformers")
    transformers.set_seed(0)
    sizes = {
        "hidden_size": width,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "intermediate_size": 16,
    }
    front = {"conv_dim": [4] * 7, "num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2}
    config = transformers.Wav2Vec2Config(vocab_size=12, initializer_range=3.0, **sizes, **front)
    transformers.Wav2Vec2ForCTC(config).save_pretrained(tmp_path / "tiny")
    transformers.Wav2Vec2FeatureExtractor().save_pretrained(tmp_path / "tiny")
    flags = {
        "encoder": tmp_path / "tiny",
        "posteriorgram": posteriorgram,
        "audio": corpus / "audio",
    }
    hits = read(command("search", queries=corpus / "queries.csv", top_k=1, **flags) / "hits.csv")
    assert hits.own.tolist() == ["True"] * 3


def test_too_large_a_discovery_is_refused_before_decoding(corpus, command, monkeypatch, tmp_path):
    monkeypatch.setattr(Corpus, "tracks", None)
    write_wav(tmp_path / "long.wav", np.random.default_rng(0).normal(0, 0.1, 8000 * 600), 8000)
    rows = pd.DataFrame({"item": range(500), "path": "long.wav"})
    rows.to_csv(tmp_path / "days.csv", index=False)
    assert "one discovery may have 1e+14" in command(
        "discover", audio=tmp_path / "days.csv", refused=True
    )


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"queries": "null"}, "Pass --queries"),
        ({"top_k": 0}, "at least 1"),
        ({"distance": "log_dot"}, "compares probabilities"),
        ({"frame_rate": 100}, "ready-made frames"),
        ({"normalise_seconds": 0}, "above 0"),
    ],
)
def test_bad_flags_are_refused(flags, message, corpus, command):
    flags = {"queries": corpus / "queries.csv", "audio": corpus / "audio"} | flags
    assert message in command("search", refused=True, **flags)


def test_a_bad_recording_is_named_or_skipped(corpus, command, tmp_path):
    shutil.copytree(corpus / "audio", tmp_path / "audio")
    (tmp_path / "audio/empty.wav").touch()
    flags = {"queries": corpus / "queries.csv", "audio": tmp_path / "audio", "report_audio": False}
    assert "empty.wav: the file is empty" in command("search", refused=True, **flags)
    assert metrics(command("search", skip_bad=True, **flags))["hits"] == 30


def test_search_starts_without_the_libraries_of_other_commands():
    code = "import sys, torchcrowd.commands.search; print(*sys.modules)"
    loaded = subprocess.run(
        [sys.executable, "-c", code], check=True, capture_output=True, text=True
    ).stdout.split()
    assert not {"gpytorch", "pymoo", "sklearn", "matplotlib", "transformers", "scipy.linalg"} & set(
        loaded
    )


def assert_written(table, path, columns):
    written = read(path)
    assert len(written)
    pd.testing.assert_frame_equal(table[columns], written[columns], check_dtype=False)


def test_python_searches_in_rounds_as_the_command_does(corpus, command, tmp_path):
    flags = {"words": corpus / "words.csv", "top_k": 3}
    inputs = {"audio": corpus / "audio", "report_audio": False}
    recordings, examples = read_corpus(corpus / "audio"), read_corpus(corpus / "queries.csv").spans
    columns = ["query", "item", "start", "end", "cost", "verdict"]

    first = search_corpus(recordings, examples, **flags)
    run = command("search", queries=corpus / "queries.csv", **inputs, **flags)
    assert_written(first.hits, run / "hits.csv", columns)

    answers = ["", "yes", "no"] * 3
    pd.read_csv(run / "review.csv", dtype=str, keep_default_na=False).assign(
        verdict=answers
    ).to_csv(run / "review.csv", index=False)
    verdicts = first.hits.assign(verdict=answers)
    second = search_corpus(recordings, examples, verdicts, precision=0.3, **flags)
    run = command("search", queries=run, precision=0.3, **inputs, **flags)
    assert_written(second.hits, run / "hits.csv", columns)
    assert_written(second.events, run / "events.csv", ["item", "start", "end", "label"])
    assert second.figures == pytest.approx(metrics(run)["headline"])
    assert second.details["verdicts"] == {"yes": 3, "no": 3}
    with pytest.raises(InputError, match="A verdict must be"):
        search_corpus(recordings, examples, verdicts.assign(verdict="maybe"))
    with pytest.raises(InputError, match="verdicts must have the columns"):
        search_corpus(recordings, examples, verdicts.drop(columns="label"))
    for unfit in examples[:0], examples.drop(columns="item"):
        with pytest.raises(InputError, match="examples must have a row"):
            search_corpus(recordings, unfit)


def test_python_discovers_as_the_command_does(corpus, command):
    flags = {"words": corpus / "words.csv", "phones": corpus / "phones.csv"}
    results = discover_corpus(read_corpus(corpus / "audio"), **flags)
    run = command("discover", audio=corpus / "audio", report_audio=False, **flags)
    assert_written(results.pairs, run / "pairs.csv", list(results.pairs))
    terms = results.terms.rename(columns={"item": "recording"})
    assert_written(terms, run / "terms.csv", ["recording", "start", "end", "label"])
    assert results.figures == pytest.approx(metrics(run)["headline"])


def test_ready_made_frames_can_be_searched_again_with_the_same_result(tmp_path):
    np.save(tmp_path / "u.npy", np.random.default_rng(0).normal(3, 2, (300, 8)).astype("f4"))
    recordings = read_corpus(tmp_path / "u.npy", frame_rate=100, normalise=True)
    examples = pd.DataFrame({"item": ["q"], "path": tmp_path / "u.npy", "start": 1, "end": 1.3})
    first, second = (search_corpus(recordings, examples).hits for _ in range(2))
    assert first.own[0]
    pd.testing.assert_frame_equal(first, second)
