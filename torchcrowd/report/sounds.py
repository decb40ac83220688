"""Report sections about the sounds found in whole recordings.

Each `table` is a `sound_table` with a `label`.
"""

import pandas as pd

from torchcrowd.data.dataset import Dataset
from torchcrowd.events.segments import as_spans, sound_clips
from torchcrowd.report.page import Card, Section, Tabular
from torchcrowd.report.spans import close_ups, event_section

EXAMPLES = 3
MAX_PLAYED, MAX_DRAWN = 12, 24


def label_table(table: pd.DataFrame) -> pd.DataFrame:
    """A row per label, with its sounds' medians."""
    medians = {name: (name, "median") for name in ("seconds", "low_hz", "high_hz", "confidence")}
    sounds = table.assign(seconds=table.end - table.start)
    medians = {name: median for name, median in medians.items() if name in sounds}
    by_label = sounds.groupby([name for name in ("trait", "label") if name in sounds])
    return by_label.agg(
        sounds=("item", "size"), recordings=("item", "nunique"), **medians
    ).reset_index()


def repertoire_sections(
    table: pd.DataFrame, repertoire: pd.DataFrame, dataset: Dataset
) -> list[Section]:
    if table.empty:
        return []
    central = table.sort_values(["label", "distance"]).groupby("label").head(EXAMPLES)
    players = central.assign(
        clip=sound_clips(central, dataset), rank=central.groupby("label").cumcount() + 1
    )
    examples = players.pivot(index="label", columns="rank", values="clip").add_prefix("example ")
    advice = (
        "Each cluster's most typical sounds. To name a cluster, replace its label in segments.csv; "
        "give two clusters one name to join them, and delete the rows of those that are noise."
    )
    clusters = enumerate(as_spans(central, dataset).groupby("label"))
    cards = [
        Card(str(label), close_ups(spans, colour))
        for colour, (label, spans) in clusters
        if colour < MAX_DRAWN
    ]
    return [
        Section("Repertoire", [advice, Tabular(repertoire.join(examples, on="label")), *cards]),
        event_section(as_spans(table, dataset)),
    ]


def detection_sections(
    found: pd.DataFrame, rejected: pd.DataFrame, recordings: pd.DataFrame, dataset: Dataset
) -> list[Section]:
    sections = [Section("Recordings", [Tabular(recordings)])]
    if len(found):
        sections.append(event_section(as_spans(found, dataset)))
        doubt = -found["confidence"] if "confidence" in found else found["sd"]
        doubtful = _playable(found.loc[doubt.nlargest(MAX_PLAYED).index], dataset)
        sections += [
            Section("Labels", [Tabular(label_table(found))]),
            Section("The least certain", [Tabular(doubtful)]),
        ]
    if len(rejected):
        sample = rejected.iloc[:: len(rejected) // MAX_PLAYED + 1]
        count = (
            f"{len(rejected):,} sounds are unlike every class, and are in rejected.csv. Here are "
            "some."
        )
        sections.append(
            Section(
                "Rejected",
                [count, Tabular(_playable(sample, dataset)), *close_ups(as_spans(sample, dataset))],
            )
        )
    return sections


def _playable(table: pd.DataFrame, dataset: Dataset) -> pd.DataFrame:
    shown = table.filter(["item", "start", "end", "label", "confidence", "sd", "unfamiliar"])
    return shown.assign(listen=sound_clips(table, dataset))
