"""The flags of `torchcrowd search`."""

from dataclasses import dataclass
from pathlib import Path

from torchcrowd.dtw.options import SearchOptions
from torchcrowd.jobs.schema.corpus import CorpusOptions
from torchcrowd.options import option


@dataclass(frozen=True, kw_only=True)
class SearchConfig(CorpusOptions, SearchOptions):
    queries: Path | None = option(None, "Spoken examples, in any form that --audio takes. A shared label pools them.")
    query_tier: str | None = option(None, "Tier of a Praat or ELAN file that holds the queries. Default: --tier.")
    words: Path | None = option(None, "Word alignments, used only to score the hits by mean average precision.")
