"""`torchcrowd search`: where else is this said?"""

from torchcrowd.data.annotations.writing import Exporter, labelled_manifest
from torchcrowd.data.locating import with_digests
from torchcrowd.data.sheets.answers import YES
from torchcrowd.data.spans import BOX_COLUMNS, as_manifest
from torchcrowd.dtw.options import SearchOptions
from torchcrowd.errors import Finding, InputError, number_of
from torchcrowd.events.scoring import Gold
from torchcrowd.options import subset
from torchcrowd.report.page import Outcome
from torchcrowd.report.terms import hit_sections, labelled_section
from torchcrowd.retrieval.corpus import CorpusSettings, read_corpus
from torchcrowd.retrieval.search import search_corpus
from torchcrowd.review.answers import recall_search
from torchcrowd.runs.context import Context
from torchcrowd.runs.schema import SearchConfig

HIT_COLUMNS = [
    "query",
    "item",
    "start",
    "end",
    "cost",
    "own",
    *BOX_COLUMNS,
    "score",
    "group",
    "verdict",
    "path",
    "channel",
]
EVENT_COLUMNS = ["item", "start", "end", "label", "confidence", "path", *BOX_COLUMNS, "channel"]


def run(config: SearchConfig, context: Context) -> Outcome:
    if config.audio is None or not config.queries:
        raise InputError(
            "Pass --queries, the spoken examples, and --audio, the recordings to search."
        )
    corpus = read_corpus(runtime=context, **vars(subset(config, CorpusSettings)))
    examples, verdicts = recall_search(config, corpus.clips, context)
    exporter = Exporter(config, corpus.clips, context.warn)
    if config.gold and (examples.label == "").all():
        raise InputError(
            "--gold scores events, which need labelled examples. Give each of --queries a label."
        )
    gold = config.gold and Gold(
        config.gold, corpus.clips, corpus.infos, config, config.background, context
    )
    by_label = bool(gold and gold.seek(examples["query"]))

    hits, events, summary, figures, details, examples = search_corpus(
        corpus,
        examples,
        verdicts,
        per=config.per,
        precision=config.precision,
        words=config.words,
        **vars(subset(config, SearchOptions)),
    )

    tables = {
        "hits.csv": with_digests(as_manifest(hits.filter(HIT_COLUMNS))),
        "review.csv": labelled_manifest(hits, ["cost", "score", "own", "verdict"]),
    }
    exporter.write(hits if events is None else events, context.folder, config.out)
    title = f"{number_of(len(hits), 'hits')} for {number_of(len(summary), 'queries', 'query')}"
    sections = hit_sections(summary, examples, hits, exported=bool(config.export or config.add_to))
    if events is not None:
        tables["events.csv"] = as_manifest(events[EVENT_COLUMNS])
        known = sum(events.own | (events.verdict == YES))
        context.say(
            Finding(
                f"events.csv has {number_of(len(events), 'sounds')}: {known:,} that were marked "
                f"or confirmed, and {len(events) - known:,} that nobody has checked."
            )
        )
        scores = {"events": figures["events"]}
        if gold:
            scores |= gold.score(events, labelled=by_label, examples=hits[hits.own])
        title = f"{number_of(len(events), 'events')} and {title}"
        sections.insert(0, labelled_section(events, scores))
        figures |= scores
    return Outcome(title, tables, figures | details, sections, headline=figures)
