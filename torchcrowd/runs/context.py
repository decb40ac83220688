"""What the runner gives a job, and what the job hands back, for one trait or several."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import pandas as pd

from torchcrowd.data.sheets.layouts import ONLY_TRAIT
from torchcrowd.data.tables import write_table
from torchcrowd.evaluation.prediction import of_trait, stack_traits
from torchcrowd.parallel import Runtime
from torchcrowd.report.page import Section, TraitResults


@dataclass(frozen=True, kw_only=True)
class Context(Runtime):
    """`folder` takes the outputs and starts empty.

    `scratch` takes checkpoints: it survives an interruption, is offered again only to the same
    config and inputs, and is deleted at the end. What is passed to `say` (what was inferred) and
    `warn` is printed and listed in the report.
    """

    device: str
    folder: Path
    scratch: Path


@dataclass(frozen=True, kw_only=True)
class Outcome:
    """`metrics` becomes metrics.json (NumPy values and NaN are fine); `sections` the report;
    `summary` is printed. `headline` holds the few figures by which a sweep compares its runs.
    """

    title: str
    metrics: dict[str, Any]
    sections: list[Section]
    summary: pd.DataFrame | None = None
    headline: dict[str, Any] = field(default_factory=dict)


def write_traits(results: dict[str, TraitResults], title: str, folder: Path) -> Outcome:
    """Write each table with its traits stacked, and join the rest under the traits' names."""
    for name in dict.fromkeys(name for found in results.values() for name in found.tables):
        frames = {
            trait: found.tables[name] for trait, found in results.items() if name in found.tables
        }
        write_table(stack_traits(frames), folder / name)
    sections = []
    headline: dict[str, Any] = {}
    for trait, found in results.items():
        sections += [
            replace(section, title=of_trait(trait, section.title), trait=trait)
            for section in found.sections
        ]
        headline |= {of_trait(trait, name): value for name, value in found.headline.items()}
    summaries = {
        trait: found.summary for trait, found in results.items() if found.summary is not None
    }
    metrics = {trait: found.metrics for trait, found in results.items()}
    return Outcome(
        title=title,
        metrics=metrics[ONLY_TRAIT] if list(results) == [ONLY_TRAIT] else {"traits": metrics},
        sections=sections,
        summary=stack_traits(summaries) if summaries else None,
        headline=headline,
    )
