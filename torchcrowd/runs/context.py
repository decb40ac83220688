"""What the runner gives a job, and what the job hands back, for one trait or several."""

from collections import defaultdict
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from torchcrowd.data.sheets.layouts import ONLY_TRAIT
from torchcrowd.data.tables import write_table
from torchcrowd.evaluation.prediction import of_trait, stack_traits
from torchcrowd.parallel import Runtime
from torchcrowd.report.page import Section, TraitResults


@dataclass(frozen=True, kw_only=True)
class Context(Runtime):
    """`folder` takes the outputs and starts empty.

    `scratch` takes checkpoints: it survives an interruption, is offered again only to the same
    config and inputs, and is deleted at the end. What is passed to `say` (how the input was read)
    and `warn` is printed after the result, and listed in the report.
    """

    device: str
    folder: Path
    scratch: Path


@dataclass(frozen=True, kw_only=True)
class Outcome:
    """`metrics` becomes metrics.json (NumPy values and NaN are fine); `sections` the report and
    what the terminal shows. `headline` holds the few figures by which a sweep compares its runs.
    """

    title: str
    metrics: dict[str, Any]
    sections: list[Section]
    headline: dict[str, Any] = field(default_factory=dict)


def write_traits(results: dict[str, TraitResults], title: str, folder: Path) -> Outcome:
    """Write each table with its traits stacked, and join the rest under the traits' names."""
    tables: dict[str, dict] = defaultdict(dict)
    sections, metrics = [], {}
    headline: dict[str, Any] = {}
    for trait, found in results.items():
        for name, table in found.tables.items():
            tables[name][trait] = table
        for section in found.sections:
            finding = section.finding and of_trait(trait, section.finding)
            sections.append(replace(section, title=of_trait(trait, section.title), finding=finding))
        headline |= {of_trait(trait, name): value for name, value in found.headline.items()}
        metrics[trait] = found.metrics
    for name, frames in tables.items():
        write_table(stack_traits(frames), folder / name)
    return Outcome(
        title=title,
        metrics=metrics[ONLY_TRAIT] if list(results) == [ONLY_TRAIT] else {"traits": metrics},
        sections=sections,
        headline=headline,
    )
