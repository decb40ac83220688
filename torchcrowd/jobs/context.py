"""What the runner gives a job, and what the job hands back."""

from collections.abc import Callable
from concurrent.futures import Executor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pandas as pd

from torchcrowd.parallel import Progress
from torchcrowd.report.page import Section


@dataclass(frozen=True, kw_only=True)
class Context:
    """`folder` takes the outputs and starts empty. `scratch` takes checkpoints: it survives an interruption, is offered
    again only to the same config and inputs, and is deleted at the end. What is passed to `say` (what was inferred)
    and `warn` is printed and listed in the report. `device` may be `auto`, which each stage resolves by its own size.
    """

    folder: Path
    scratch: Path
    device: str
    executor: Executor | None
    progress: Progress
    say: Callable[[str], None]
    warn: Callable[[str], None]


@dataclass(frozen=True, kw_only=True)
class Outcome:
    """`metrics` becomes metrics.json (NumPy values and NaN are fine); `sections` the report; `summary` is printed.
    `headline` holds the few figures by which a sweep compares its runs.
    """

    title: str
    metrics: dict[str, Any]
    sections: list[Section]
    summary: pd.DataFrame | None = None
    headline: dict[str, Any] = field(default_factory=dict)
