"""What a person at a terminal sees of a run."""

import sys
from datetime import timedelta

from rich import box
from rich.console import Console
from rich.progress import (
    BarColumn,
    MofNCompleteColumn,
    Progress,
    ProgressColumn,
    Task,
    TaskID,
    TextColumn,
)
from rich.table import Table
from rich.text import Text

from torchcrowd.parallel import Runtime
from torchcrowd.report.page import format_cell
from torchcrowd.runs.config import Request
from torchcrowd.runs.runner import launch

MAX_SUMMARY_ROWS = 25


class TimeLeft(ProgressColumn):
    """From the stage's mean pace.

    Rich's own column needs two steps within 30 s, so it stays blank on slow work.
    """

    def render(self, task: Task) -> Text:
        elapsed = task.elapsed or 0.0
        if not task.completed or not task.total:
            return Text(f"{timedelta(seconds=round(elapsed))} so far")
        pace = task.fields["reached_at"] / task.completed
        left = max(pace * task.total - elapsed, 0.0)
        return Text(f"about {timedelta(seconds=round(left))} left")


def run_in_terminal(request: Request) -> None:
    """Notes go to standard output. Warnings and progress bars go to standard error."""
    errors = _console(stderr=True)
    bars = Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TimeLeft(),
        console=errors,
        transient=True,
        disable=not errors.is_terminal,
        redirect_stdout=sys.stdout.isatty(),
    )
    stages: dict[str, TaskID] = {}

    def progress(stage: str, done: int, total: int) -> None:
        if stage not in stages:
            stages[stage] = bars.add_task(stage)
        elif not done:  # the stage begins again
            bars.reset(stages[stage])
        task = bars.tasks[stages[stage]]
        elapsed = task.elapsed or 0.0
        bars.update(task.id, completed=done, total=total, visible=done < total, reached_at=elapsed)

    runtime = Runtime(
        say=lambda text: print(text, flush=True),
        warn=lambda text: errors.print(f"Warning: {text}", style="yellow", soft_wrap=True),
        progress=progress,
    )
    with bars:
        folder, outcome = launch(request, runtime)
    summary = outcome.summary
    if summary is not None and len(summary):
        table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
        for heading in summary:
            table.add_column(str(heading), overflow="fold")
        for row in summary.head(MAX_SUMMARY_ROWS).itertuples(index=False):
            table.add_row(*map(format_cell, row))
        _console(stderr=False).print(table)
    page = "listen.html" if (folder / "listen.html").exists() else "report.html"
    print(f"Wrote {folder}. Open {page} in it.")


def _console(stderr: bool) -> Console:
    width = None if sys.stdout.isatty() else 200
    return Console(stderr=stderr, markup=False, highlight=False, emoji=False, width=width)
