"""Search a corpus with word alignments, and see what the hits' scores say of present and absent
words.

Usage: scripts/study hits SET [--encoder auto]
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from benchmarks.harness import data_set

import torchcrowd

SHORTEST_WORD, MIN_TOKENS = 0.3, 5
HITS_READ = 10
SCORES = (0.3, 0.4, 0.5, 0.6)


def read(path: Path) -> pd.DataFrame:
    return pd.read_csv(path, keep_default_na=False, dtype={"item": str, "word": str, "query": str})


def first_hits(queries: pd.DataFrame, manifest: pd.DataFrame, out: Path, **flags) -> pd.DataFrame:
    """The first hits of each query, its own place aside."""
    out.mkdir()
    queries.assign(item=queries.word)[["item", "path", "start", "end"]].to_csv(
        out / "queries.csv", index=False
    )
    manifest.to_csv(out / "audio.csv", index=False)
    inputs = {"queries": out / "queries.csv", "audio": out / "audio.csv"}
    torchcrowd.run(
        "search", **inputs, top_k=HITS_READ + 1, out=out / "run", report_audio=False, **flags
    )
    hits = read(out / "run/hits.csv")
    return hits[~hits.own].groupby("query").head(HITS_READ)


def are_right(hits: pd.DataFrame, words: pd.DataFrame) -> np.ndarray:
    both = hits.reset_index().merge(words, left_on=["query", "item"], right_on=["word", "item"])
    overlap = np.minimum(both.end_x, both.end_y) - np.maximum(both.start_x, both.start_y)
    longer = np.maximum(both.end_x - both.start_x, both.end_y - both.start_y)
    return hits.index.isin(both["index"][overlap >= longer / 2])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=data_set, metavar="SET")
    parser.add_argument("--encoder")
    arguments = parser.parse_args()
    manifest, words = read(arguments.corpus / "manifest.csv"), read(arguments.corpus / "words.csv")
    manifest["path"] = [arguments.corpus / path for path in manifest.path]
    tokens = words.merge(manifest[["item", "path"]]).assign(
        length=(words.end - words.start).round(6)
    )
    by_word = (
        tokens[tokens.length >= SHORTEST_WORD].sort_values("length", kind="stable").groupby("word")
    )
    typical = pd.DataFrame([group.iloc[len(group) // 2] for _, group in by_word])
    frequent = typical[typical.word.map(by_word.size()) >= MIN_TOKENS]
    # The rarest words are made absent, by leaving out the recordings that hold them.
    shuffled = typical.sample(frac=1, random_state=0)
    rare = shuffled.sort_values(
        "word", key=lambda word: word.map(words.word.value_counts()), kind="stable"
    )
    rare = rare.head(len(frequent))
    without = manifest[~manifest["item"].isin(words["item"][words.word.isin(rare.word)])]

    with tempfile.TemporaryDirectory() as scratch:
        present = first_hits(
            frequent, manifest, Path(scratch, "present"), encoder=arguments.encoder
        )
        absent = first_hits(rare, without, Path(scratch, "absent"), encoder=arguments.encoder)
    right = are_right(present, words)
    print(
        f"{len(frequent)} words of each kind; {right.mean():.2f} of the present words' hits are "
        "right"
    )
    for score in SCORES:
        kept, false = (present.score >= score).to_numpy(), absent[absent.score >= score]
        misled = false["query"].nunique() / len(rare)
        print(
            f"score >= {score}: precision {right[kept].sum() / max(kept.sum(), 1):.2f}, "
            f"with absent words {right[kept].sum() / max(kept.sum() + len(false), 1):.2f}, "
            f"right hits kept {kept[right].mean():.2f}, absent words with a hit {misled:.2f}"
        )


if __name__ == "__main__":
    main()
