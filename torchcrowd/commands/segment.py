"""`segment`: find the sounds in whole recordings, and group them into a repertoire."""

from dataclasses import replace

from torchcrowd.commands.exports import Exporter
from torchcrowd.commands.gold import Gold
from torchcrowd.data.dataset import load_dataset
from torchcrowd.data.options import DatasetOptions
from torchcrowd.data.tables import write_table
from torchcrowd.errors import InputError, listing
from torchcrowd.events.segments import as_spans, find_segments
from torchcrowd.features.options import SegmentOptions
from torchcrowd.options import subset
from torchcrowd.report import sounds as pages
from torchcrowd.review.clusters import Names
from torchcrowd.runs.context import Context, Outcome
from torchcrowd.runs.schema import SegmentConfig


def run(config: SegmentConfig, context: Context) -> Outcome:
    if config.audio is None:
        raise InputError("There are no recordings. Pass --audio: a file, a folder or a manifest.")
    dataset = load_dataset(subset(config, DatasetOptions), labelled=False)
    for note in dataset.notes:
        context.say(note)
    gold = config.gold and Gold(config, dataset.clips or [], dataset.infos or [], context)
    exporter = Exporter(config, context, dataset.clips or [])
    names = Names("segment", config, context, dataset.clips or [])

    segments = find_segments(
        dataset, subset(config, SegmentOptions), config.seed, context.executor, context.progress
    )
    table = segments.table
    if config.time_scale is None and len(table):
        context.say(
            f"A typical sound lasts {segments.time_scale:.3g} s. For longer or shorter units, "
            "pass --time_scale."
        )
    if len(empty := dataset.items.difference(table["item"])):
        tell = context.say if len(table) else context.warn
        tell(
            f"Nothing stands out from the noise in {len(empty):,} recordings "
            f"({listing(empty, 5)}). For faint sounds, pass their --band."
        )
    table = names.carry_over(table).reset_index(drop=True)
    write_table(
        replace(segments, table=table).manifest.assign(cluster=table.cluster),
        context.folder / "segments.csv",
    )
    exporter.write(as_spans(table, dataset))

    scores = gold.score(table, labelled=False) if gold else {}
    headline = {"sounds": len(table), "clusters": table.label.nunique()} | scores
    repertoire = pages.label_table(table)
    return Outcome(
        title=f"{len(table):,} sounds in {len(dataset.items):,} recordings",
        metrics=headline | {"recordings": len(dataset.items), "time_scale": segments.time_scale},
        sections=pages.repertoire_sections(table, repertoire, dataset),
        summary=repertoire if len(table) else None,
        headline=headline,
    )
