"""What the runner gives a job, and how the job joins what it finds of several traits."""

from collections import defaultdict
from dataclasses import dataclass, replace
from pathlib import Path

from torchcrowd.data.sheets.layouts import ONLY_TRAIT
from torchcrowd.evaluation.prediction import of_trait, stack_traits
from torchcrowd.parallel import Runtime
from torchcrowd.report.page import Outcome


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


def join_traits(results: dict[str, Outcome], title: str) -> Outcome:
    """Each table with its traits stacked, and the rest under the traits' names."""
    if list(results) == [ONLY_TRAIT]:
        return replace(results[ONLY_TRAIT], title=title)
    joined = Outcome(title, metrics={"traits": {name: results[name].metrics for name in results}})
    tables: dict[str, dict] = defaultdict(dict)
    for trait, found in results.items():
        for name, table in found.tables.items():
            tables[name][trait] = table
        for section in found.sections:
            finding = section.finding and of_trait(trait, section.finding)
            title = of_trait(trait, section.title)
            joined.sections.append(section._replace(title=title, finding=finding))
        joined.headline |= {of_trait(trait, name): value for name, value in found.headline.items()}
    joined.tables = {name: stack_traits(frames) for name, frames in tables.items()}
    return joined
