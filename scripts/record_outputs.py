"""Record what every command writes on small real inputs, to show that a refactoring changes
nothing.

Usage: python scripts/record_outputs.py OUT [JOB ...] [--against EARLIER]

TORCHCROWD_DATA names the folder of public data. Tables, scores and exports must agree with those
under EARLIER. Pages and messages that differ are only listed, since their words may be improved.
"""

import argparse
import contextlib
import io
import os
import re
import shlex
import shutil
import sys
from pathlib import Path

import numpy as np
import pandas as pd

from torchcrowd.cli import main

DATA = Path(os.environ.get("TORCHCROWD_DATA", "DATA")).resolve()
NUMBER = re.compile(r"(-?\d+\.\d+(?:e-?\d+)?)")
WORDY = ("console.txt", "methods.txt", ".html", ".svg", ".yaml")
UNSTABLE = (".torchcrowd.json", ".safetensors", ".mp3", ".png", ".log")
# What a run says in words, or of its own machine, versions and speed.
UNSTABLE_LINE = re.compile(
    r'^\s*"[^"]*"(: "[^"]*)? [^"]*",?$|"(\w*seconds\w*|version|format)":|DATE='
)


def run(name, command):
    console = io.StringIO()
    with contextlib.redirect_stdout(console), contextlib.redirect_stderr(console):
        status = main([*shlex.split(command), "--out", name])
    if status:
        sys.exit(f"{name} failed:\n{console.getvalue()}")
    Path(f"{name}.console.txt").write_text(console.getvalue())


def manifest(name, data_set, rows, drop=()):
    table = pd.read_csv(DATA / data_set / "manifest.csv")
    table["path"] = [DATA / data_set / path for path in table.path]
    table = table.iloc[rows].drop(columns=list(drop))
    table.to_csv(name, index=False)
    return table


def voices():
    """Ratings of every third voice, and a manifest that also has unrated ones."""
    paths = sorted((DATA / "pvqd/audio").iterdir())
    ratings = pd.read_csv(DATA / "pvqd/ratings.csv")
    for name, chosen in ("rated.csv", paths[::3]), ("rated_new.csv", paths[1::12]):
        ratings[ratings.item.isin([path.stem for path in chosen])].to_csv(name, index=False)
    for name, chosen in ("voices.csv", paths[::3] + paths[1::12]), ("new.csv", paths[1::12]):
        table = pd.DataFrame({"item": [path.stem for path in chosen], "path": chosen})
        table.to_csv(name, index=False)


def aggregate():
    voices()
    votes = DATA / "votes"
    run("classes", f"aggregate --labels {votes}/cf/ratings.csv --gold {votes}/cf/gold.csv")
    run("refitted", f"aggregate --labels {votes}/cf/ratings.csv --fitted classes")
    run("numbers", f"aggregate --labels {votes}/emotion/ratings.csv --scale continuous")
    run("counts", f"aggregate --labels {DATA}/cremad/counts.csv --layout counts")
    run("grades", "aggregate --labels rated.csv --scale ordinal")
    run("page", "listen grades --audio voices.csv --annotator slot1 --count 6 --retests 1")
    run("start", "listen --audio new.csv --range [0,100] --count 4 --annotator a --panel [a,b]")
    pd.read_csv(DATA / "vcc2018/ratings.csv")[::10].to_csv("test.csv", index=False)
    run("systems", "aggregate --labels test.csv --scale ordinal --by system")


def features():
    manifest("clips.csv", "ravdess", slice(0, None, 180))
    run("audio", "features --audio clips.csv --sets voice,mfcc,subband,emobase,timing")
    run("faces", f"features --audio {DATA}/video/01-01-01-01-01-01-01.mp4 --sets lbp")


def grades():
    voices()
    run("model", "train --audio voices.csv --labels rated.csv --scale ordinal --folds 2")
    run("tested", "predict model --audio new.csv --labels rated_new.csv")
    run("page", "listen model --annotator dana --count 5")


def tables():
    music = f"--features {DATA}/music/train.csv --labels {DATA}/music/ratings.csv"
    run("softmax", f"train {music} --model softmax --penalty 15 --folds 2")
    run("genres", f"predict softmax --features {DATA}/music/test.csv --gold {DATA}/music/gold.csv")
    reviews = pd.read_csv(DATA / "moviereviews/train.csv")[:200]
    reviews.to_csv("reviews.csv", index=False)
    ratings = pd.read_csv(DATA / "moviereviews/ratings.csv")
    ratings[ratings.item.isin(reviews.item)].to_csv("stars.csv", index=False)
    run("gp", "train --features reviews.csv --labels stars.csv --scale continuous --folds 2")
    pd.read_csv(DATA / "strings/features.csv")[::4].to_csv("strings.csv", index=False)
    strings = f"--features strings.csv --labels {DATA}/strings/labels.csv --skip_missing true"
    run("auto", f"train {strings} --folds 2")
    short = "--generations 2 --population 8 --folds 2"
    run("selected", f"train {strings} --model lda --select genetic {short}")
    run("ensemble", f"train {strings} --model ensemble --max_neurons 4 --max_iterations 20 {short}")


def songs():
    marks = manifest("marks.csv", "finch", slice(0, 200))
    marks[["path"]].drop_duplicates().to_csv("songs.csv", index=False)
    marks[["path"]].drop_duplicates()[:12].to_csv("some.csv", index=False)
    return marks


def events():
    songs()
    exports = "--gold marks.csv --export raven,elan,textgrid,audacity"
    run("sounds", f"segment --audio some.csv {exports}")
    run("page", "listen sounds")
    found = pd.read_csv("sounds/segments.csv").drop(index=[3, 8])
    found.replace({"label": {"type01": "chirp"}}).to_csv("sounds/segments.csv", index=False)
    run("more", "segment --audio songs.csv --names sounds")
    run("model", "train --audio marks.csv --sets mfcc --model lda --folds 2")
    run("detected", f"predict model --audio songs.csv --detect {exports}")
    run("spans", "predict model --audio marks.csv")


def search():
    corpus = manifest("corpus.csv", "mboshi", slice(0, None, 8))
    words = pd.read_csv(DATA / "mboshi/words.csv").merge(corpus)
    words[["item", "start", "end", "word"]].to_csv("words.csv", index=False)
    common = words[words.word.isin(words.word[words.word.str.len() > 3].value_counts().index[:3])]
    queries = common.groupby("word").head(1).rename(columns={"word": "label"})
    queries[["path", "start", "end", "label"]].to_csv("queries.csv", index=False)
    run("hits", "search --audio corpus.csv --queries queries.csv --words words.csv --top_k 8")
    run("page", "listen hits --count 6")
    hits = pd.read_csv("hits/hits.csv")
    hits["verdict"] = np.resize(["yes", "no", "", "no", "?"], len(hits))
    hits.to_csv("hits/hits.csv", index=False)
    run("more", "search --audio corpus.csv --queries hits --words words.csv --export elan")
    run("final", "search --audio corpus.csv --queries more --precision 0.9 --per speaker")
    songs().groupby("label").head(2).to_csv("examples.csv", index=False)
    run("events", "search --audio some.csv --queries examples.csv --gold marks.csv --export raven")
    manifest("bats.csv", "bats", slice(0, 8), drop=["start", "end", "label"])
    manifest("call.csv", "bats", slice(0, 1))
    run("bats", "search --audio bats.csv --queries call.csv --top_k 3")


def discover():
    corpus = manifest("corpus.csv", "mboshi", slice(0, 90))
    for name in "words", "phones":
        alignment = pd.read_csv(DATA / f"mboshi/{name}.csv")
        alignment[alignment.item.isin(corpus.item)].to_csv(f"{name}.csv", index=False)
    run("terms", "discover --audio corpus.csv --words words.csv --phones phones.csv --export elan")
    run("page", "listen terms --count 3")
    terms = pd.read_csv("terms/terms.csv").drop(index=[1])
    terms.replace({"label": {terms.label[0]: "word"}}).to_csv("terms/terms.csv", index=False)
    run("more", "discover --audio corpus.csv --names terms")


def evolve():
    manifest("calls.csv", "finch", slice(0, 120))
    run("formulas", "evolve --audio calls.csv --count 4 --rounds 2 --generations 2 --population 8")
    run("values", "features --audio calls.csv --formulas formulas/formulas.json")
    run("iris", "iris --repeats 1 --folds 2")


JOBS = {
    job.__name__: job
    for job in (aggregate, features, grades, tables, events, search, discover, evolve)
}


def agree(first, second):
    """Whether two texts are equal, up to the rounding error of their numbers."""
    parts = NUMBER.split(first), NUMBER.split(second)
    if parts[0][::2] != parts[1][::2]:
        return False
    numbers = [np.array(part[1::2], float) for part in parts]
    return np.allclose(*numbers, rtol=1e-4, atol=1e-6)


def contents(folder):
    files = [path for path in folder.rglob("*") if path.is_file()]
    texts = {}
    for path in files:
        if path.name.endswith(UNSTABLE):
            continue
        lines = path.read_text(errors="replace").replace(str(folder), "").splitlines()
        stable = [line for line in lines if not UNSTABLE_LINE.search(line)]
        texts[str(path.relative_to(folder))] = "\n".join(stable)
    return texts


def compare(folder, earlier):
    """Prints the differences, and returns whether the results agree."""
    new, old = contents(folder), contents(earlier)
    differing = [name for name in sorted(old) if name not in new or not agree(new[name], old[name])]
    reworded = [name for name in differing if name in new and name.endswith(WORDY)]
    changed = [name for name in differing if name not in reworded]
    added = sorted(new.keys() - old.keys())
    print(f"{folder.name}: {len(old) - len(differing)} of {len(old)} files agree")
    for kind, names in ("CHANGED", changed), ("reworded", reworded), ("added", added):
        if names:
            print(f"  {kind}:", *names)
    return not changed


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=lambda text: Path(text).resolve())
    parser.add_argument("jobs", nargs="*", help=", ".join(JOBS))
    parser.add_argument("--against", type=lambda text: Path(text).resolve())
    arguments = parser.parse_args()
    same = True
    for name in arguments.jobs or JOBS:
        folder = arguments.out / name
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        os.environ["TORCHCROWD_CACHE"] = str(arguments.out / "cache")
        with contextlib.chdir(folder):
            JOBS[name]()
        shutil.rmtree(arguments.out / "cache", ignore_errors=True)
        if arguments.against:
            same &= compare(folder, arguments.against / name)
    sys.exit(not same)
