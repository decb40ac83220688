"""Rounds of `search`, with the alignments in the place of a listener who judges ten hits a word
each round.

Usage: scripts/study verdicts SET [--encoder auto] [--precision 0.8]

The set holds manifest.csv and words.csv, or only a manifest.csv of labelled spans. Judged hits
flatter any ranking, so each figure has a control that learns nothing from them:

- "all": confirmed hits come first and rejected ones are gone. The control hears as many, down the
  first round's list.
- "rest": the judged places are left out on both sides, and the control is the first round's list
  without them.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from benchmarks.harness import data_set

import torchcrowd
from torchcrowd.evaluation.purity import average_precisions

SHORTEST_WORD, MIN_TOKENS = 0.3, 5
ROUNDS, VERDICTS_A_ROUND, DEPTH = 2, 10, 200
PLACE = ["query", "item", "start", "end"]


def read(path: Path) -> pd.DataFrame:
    return pd.read_csv(
        path, keep_default_na=False, dtype=dict.fromkeys(["item", "word", "query", "verdict"], str)
    )


def read_corpus(folder: Path) -> tuple[pd.DataFrame, pd.DataFrame, pd.DataFrame]:
    """The recordings, the tokens, and one token of median length of each frequent word, as its
    example.
    """
    manifest = read(folder / "manifest.csv")
    manifest["path"] = [str(folder.absolute() / path) for path in manifest.path]
    if (folder / "words.csv").exists():
        tokens = (
            read(folder / "words.csv")
            .rename(columns={"word": "label"})
            .merge(manifest[["item", "path"]])
        )
        shortest = SHORTEST_WORD
    else:
        tokens, shortest = manifest.assign(item=[Path(path).stem for path in manifest.path]), 0
        manifest = tokens[["item", "path"]].drop_duplicates()
    lengths = tokens.assign(length=(tokens.end - tokens.start).round(6)).sort_values(
        "length", kind="stable"
    )
    by_word = lengths[lengths.length >= shortest].groupby("label")
    examples = pd.DataFrame(
        [said.iloc[len(said) // 2] for _, said in by_word if len(said) >= MIN_TOKENS]
    )
    return (
        manifest,
        tokens[["item", "start", "end", "label"]],
        examples.assign(query=examples.label),
    )


def overlapping(hits: pd.DataFrame, places: pd.DataFrame, half_of=np.minimum) -> np.ndarray:
    """Which hits share half of the shorter span, or of the longer, with a place of their query."""
    both = hits[PLACE].reset_index().merge(places[PLACE], on=["query", "item"])
    shared = np.minimum(both.end_x, both.end_y) - np.maximum(both.start_x, both.start_y)
    return hits.index.isin(
        both["index"][shared >= half_of(both.end_x - both.start_x, both.end_y - both.start_y) / 2]
    )


def replay(folder: Path, scratch: Path, precision: float | None = None, **flags) -> pd.DataFrame:
    """A row for each round.

    With `precision`, also how many new hits --precision keeps, and how many are right.
    """
    manifest, tokens, examples = read_corpus(folder)
    manifest.to_csv(scratch / "audio.csv", index=False)
    examples.assign(item=examples.label)[["item", "path", "start", "end"]].to_csv(
        scratch / "queries.csv", index=False
    )
    own, sought = examples[PLACE], {word: word for word in examples.label}

    def new_hits(queries: list[Path], out: Path, **more) -> pd.DataFrame:
        torchcrowd.run(
            "search", audio=scratch / "audio.csv", queries=queries, out=out, **flags, **more
        )
        hits = read(out / "hits.csv")
        hits = hits[~hits.own & (hits.verdict == "")]
        return hits.assign(right=overlapping(hits, tokens.assign(query=tokens.label), np.maximum))

    def with_judged(hits: pd.DataFrame, judged: pd.DataFrame) -> float:
        ranking = pd.concat(
            [judged[judged.right].assign(cost=-1.0), hits[~overlapping(hits, judged)]]
        )
        return average_precisions(ranking, sought, own, tokens).mean()

    def of_the_rest(hits: pd.DataFrame, judged: pd.DataFrame) -> float:
        given = pd.concat([own, judged.loc[judged.right, PLACE]])
        return average_precisions(hits[~overlapping(hits, judged)], sought, given, tokens).mean()

    first = hits = new_hits([scratch / "queries.csv"], scratch / "round0", top_k=DEPTH)
    judged = first[:0]
    rows = [{"all": with_judged(first, judged)}]
    for number in range(1, ROUNDS + 1):
        heard = hits.groupby("query").head(VERDICTS_A_ROUND)
        heard.assign(verdict=np.where(heard.right, "yes", "no")).to_csv(
            scratch / f"heard{number}.csv", index=False
        )
        judged = pd.concat([judged, heard], ignore_index=True)
        queries = [scratch / f"round{number - 1}", scratch / f"heard{number}.csv"]
        hits = new_hits(queries, scratch / f"round{number}", top_k=DEPTH)
        read_on = first.groupby("query").head(number * VERDICTS_A_ROUND)
        row = {
            "all": with_judged(hits, judged),
            "all, control": with_judged(first, read_on),
            "rest": of_the_rest(hits, judged),
            "rest, control": of_the_rest(first, judged),
            "confirmed": judged.right.sum(),
            "confirmed, control": read_on.right.sum(),
            "offered again": overlapping(hits, judged).sum(),
        }
        if precision is not None:
            kept = new_hits(queries, scratch / f"kept{number}", precision=precision)
            row |= {"kept": len(kept), "right": kept.right.sum()}
        rows.append(row)
    return pd.DataFrame(rows).rename_axis("round")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("corpus", type=data_set, metavar="SET")
    parser.add_argument("--encoder")
    parser.add_argument("--precision", type=float)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        flags = {"encoder": arguments.encoder, "report_audio": False}
        print(
            replay(arguments.corpus, Path(scratch), arguments.precision, **flags)
            .round(3)
            .to_string()
        )


if __name__ == "__main__":
    main()
