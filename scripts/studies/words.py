"""Score search and discovery on Mboshi: the defaults, other methods, and one joined file.

Usage: scripts/study words [search] [discover] [--encoder NAME]
"""

import argparse
import json
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
from benchmarks.harness import data_set

import torchcrowd
from torchcrowd.data.audio import Clip, read_audio, write_wav
from torchcrowd.evaluation.purity import average_precisions

RATE = 16_000
SHORTEST_WORD, MIN_TOKENS = 0.3, 5
SEARCHES = [
    {},
    {"steps": "classic"},
    {"method": "window"},
    {"project": False},
    {"project": False, "merge_frames": False},
]
DISCOVERIES = [
    {},
    *({"method": name} for name in ("two_threshold", "segmental", "locally_normalised")),
]
DISCOVERIES += [{"project": False}, {"skip_pauses": False}]
WITH_ENCODER = [{}, {"posteriorgram": True}]


def read(path: Path) -> pd.DataFrame:
    return pd.read_csv(path, keep_default_na=False)


def join_recordings(folder: Path, joined: Path) -> Path:
    """The corpus as one recording, with its alignments."""
    manifest = read(folder / "manifest.csv")
    waves = [read_audio(Clip("", folder / path), RATE) for path in manifest.path]
    offsets = pd.Series(np.cumsum([0, *map(len, waves[:-1])]) / RATE, manifest["item"])
    joined.mkdir()
    write_wav(joined / "all.wav", np.concatenate(waves), RATE)
    (joined / "manifest.csv").write_text("item,path\nall,all.wav\n")
    for name in ("words.csv", "phones.csv"):
        units = read(folder / name)
        units[["start", "end"]] += units["item"].map(offsets).to_numpy()[:, None]
        units.assign(item="all").to_csv(joined / name, index=False)
    return joined


def search_precision(folder: Path, out: Path, **flags) -> float:
    """Mean average precision of 100 hits, for a median example of each long and frequent word."""
    words, paths = read(folder / "words.csv"), read(folder / "manifest.csv").set_index("item").path
    words["length"] = (words.end - words.start).round(6)
    by_word = (
        words[words.length >= SHORTEST_WORD].sort_values("length", kind="stable").groupby("word")
    )
    queries = pd.DataFrame(
        [tokens.iloc[len(tokens) // 2] for _, tokens in by_word if len(tokens) >= MIN_TOKENS]
    )
    queries["path"] = [folder.absolute() / paths[item] for item in queries["item"]]
    queries.assign(item=queries.word)[["item", "path", "start", "end"]].to_csv(
        out.with_suffix(".csv"), index=False
    )
    inputs = {
        "queries": out.with_suffix(".csv"),
        "audio": folder / "manifest.csv",
    }
    torchcrowd.run("search", **inputs, top_k=100, out=out, report_audio=False, **flags)
    hits, sought = read(out / "hits.csv"), {word: word for word in queries.word}
    given, tokens = queries.assign(query=queries.word), words.assign(label=words.word)
    return average_precisions(hits[~hits.own], sought, given, tokens).mean()


def discovery_scores(folder: Path, out: Path, **flags) -> dict[str, float]:
    inputs = {"audio": folder / "manifest.csv", "phones": folder / "phones.csv"}
    torchcrowd.run("discover", **inputs, out=out, report_audio=False, **flags)
    return json.loads((out / "metrics.json").read_text())["headline"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", default=["search", "discover"])
    parser.add_argument("--encoder")
    arguments = parser.parse_args()
    jobs = {"search": (search_precision, SEARCHES), "discover": (discovery_scores, DISCOVERIES)}
    with tempfile.TemporaryDirectory() as scratch:
        split = data_set("mboshi")
        joined = join_recordings(split, Path(scratch, "joined"))
        for job in arguments.jobs:
            score, variants = jobs[job]
            runs = [*((split, flags) for flags in variants), (joined, {})]
            if arguments.encoder:
                # Whisper has no posteriorgrams.
                variants = [{}] if arguments.encoder == "auto" else WITH_ENCODER
                runs = [(split, flags | {"encoder": arguments.encoder}) for flags in variants]
            for number, (folder, flags) in enumerate(runs):
                start = time.process_time()
                found = score(folder, Path(scratch, f"{job}{number}"), **flags)
                print(
                    job,
                    folder.name,
                    flags,
                    found,
                    f"{time.process_time() - start:.1f} CPU s",
                    flush=True,
                )


if __name__ == "__main__":
    main()
