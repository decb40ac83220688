"""Report sections about the sounds found in whole recordings. Each `table` is a `sound_table` with a `label`."""

import pandas as pd

from torchcrowd.data.dataset import Dataset
from torchcrowd.pipeline.segments import sound_clips
from torchcrowd.report.page import Section, Tabular

EXAMPLES = 3
MOST_PLAYED = 12


def describe_scores(scores: dict[str, float]) -> str:
    labelled = f", and {scores['labelled_event_f']:.3f} with the labels" if "labelled_event_f" in scores else ""
    return (
        f"Against the annotations, event F is {scores['event_f']:.3f} (precision {scores['precision']:.3f}, "
        f"recall {scores['recall']:.3f}){labelled}."
    )


def label_table(table: pd.DataFrame) -> pd.DataFrame:
    """A row per label, with its sounds' medians."""
    medians = {name: (name, "median") for name in ("seconds", "low_hz", "high_hz", "confidence")}
    sounds = table.assign(seconds=table.end - table.start)
    medians = {name: median for name, median in medians.items() if name in sounds}
    by_label = sounds.groupby([name for name in ("trait", "label") if name in sounds])
    return by_label.agg(sounds=("item", "size"), recordings=("item", "nunique"), **medians).reset_index()


def repertoire_sections(table: pd.DataFrame, repertoire: pd.DataFrame, dataset: Dataset) -> list[Section]:
    if table.empty:
        return []
    central = table.sort_values(["label", "distance"]).groupby("label").head(EXAMPLES)
    players = central.assign(clip=sound_clips(central, dataset), rank=central.groupby("label").cumcount() + 1)
    examples = players.pivot(index="label", columns="rank", values="clip").add_prefix("example ")
    advice = (
        "Each cluster's most typical sounds. To name a cluster, replace its label in segments.csv; "
        "give two clusters one name to join them, and delete the rows of those that are noise."
    )
    return [Section("Repertoire", [advice, Tabular(repertoire.join(examples, on="label"))])]


def detection_sections(
    found: pd.DataFrame, rejected: pd.DataFrame, summary: pd.DataFrame, recordings: pd.DataFrame, dataset: Dataset
) -> list[Section]:
    sections = [Section("Recordings", [Tabular(recordings)])]
    if len(found):
        doubt = -found["confidence"] if "confidence" in found else found["sd"]
        doubtful = _playable(found.loc[doubt.nlargest(MOST_PLAYED).index], dataset)
        sections += [Section("Sounds", [Tabular(summary)]), Section("The least certain", [Tabular(doubtful)])]
    if len(rejected):
        sample = _playable(rejected.iloc[:: len(rejected) // MOST_PLAYED + 1], dataset)
        count = f"{len(rejected):,} sounds are unlike every class, and are in rejected.csv. Here are some."
        sections.append(Section("Rejected", [count, Tabular(sample)]))
    return sections


def _playable(table: pd.DataFrame, dataset: Dataset) -> pd.DataFrame:
    shown = table.filter(["item", "start", "end", "trait", "label", "confidence", "sd", "unfamiliar"])
    return shown.assign(listen=sound_clips(table, dataset))
