"""The flags of `torchcrowd discover`."""

from dataclasses import dataclass
from pathlib import Path

from torchcrowd.dtw.options import DiscoveryOptions
from torchcrowd.jobs.schema.corpus import CorpusOptions
from torchcrowd.options import option


@dataclass(frozen=True, kw_only=True)
class DiscoverConfig(CorpusOptions, DiscoveryOptions):
    phones: Path | None = option(None, "Phone alignments, used only to score the pairs by NED and coverage.")
