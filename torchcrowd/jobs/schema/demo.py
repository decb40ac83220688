"""The flags of `demo`."""

from dataclasses import dataclass

from torchcrowd.jobs.schema.common import RunOptions
from torchcrowd.options import option


@dataclass(frozen=True, kw_only=True)
class DemoConfig(RunOptions):
    voices: int = option(120, "How many voices to synthesise.")
