"""`torchcrowd discover`: which words recur?"""

from torchcrowd.data.annotations.writing import Exporter, labelled_manifest
from torchcrowd.dtw.options import DiscoveryOptions
from torchcrowd.errors import InputError, number_of
from torchcrowd.options import subset
from torchcrowd.report.page import Outcome
from torchcrowd.report.terms import term_sections
from torchcrowd.retrieval.corpus import CorpusSettings, read_corpus
from torchcrowd.retrieval.discovery import discover_corpus
from torchcrowd.review.clusters import carry_over, recall_clusters
from torchcrowd.runs.context import Context
from torchcrowd.runs.schema import DiscoverConfig


def run(config: DiscoverConfig, context: Context) -> Outcome:
    if config.audio is None:
        raise InputError("There are no recordings. Pass --audio: a file, a folder or a manifest.")
    corpus = read_corpus(runtime=context, **vars(subset(config, CorpusSettings)))
    exporter = Exporter(config, corpus.clips, context.warn)
    known = recall_clusters("discover", config, corpus.clips)

    results = discover_corpus(
        corpus,
        phones=config.phones,
        words=config.words,
        relabel=lambda terms: carry_over(terms, known, "discover", context.folder, context),
        checkpoint=context.scratch / "blocks",
        **vars(subset(config, DiscoveryOptions)),
    )

    exporter.write(results.terms, context.folder, config.out)
    return Outcome(
        f"{number_of(len(results.summary), 'terms')} from {number_of(len(results.pairs), 'pairs')}",
        {"pairs.csv": results.pairs, "terms.csv": labelled_manifest(results.terms, ["cluster"])},
        metrics=results.figures | results.details,
        sections=term_sections(results),
        headline=results.figures,
    )
