"""What a person at a terminal sees of a run."""

import re
import shlex
import sys
from contextlib import nullcontext
from datetime import timedelta
from pathlib import Path

from rich.console import Console, Group
from rich.live import Live
from rich.progress import (
    BarColumn,
    MofNCompleteColumn,
    Progress,
    ProgressColumn,
    Task,
    TaskID,
    TextColumn,
)
from rich.text import Text

from torchcrowd.errors import plain_notes
from torchcrowd.parallel import Runtime
from torchcrowd.report.page import RUN, opening
from torchcrowd.runs.config import Request
from torchcrowd.runs.runner import launch

MAX_FINDINGS = 6
LATEST = 4  # notes, and warnings, above the bars: more might push those off the screen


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
    """Print the result, the warnings, the notes, the run folder and the next step, in that order.

    Notes and warnings go to standard error. Until the end, a terminal shows the latest above the
    progress bars. A log gets each at once instead, since its job may be killed.
    """
    screen = Console(stderr=True, markup=False, highlight=False, emoji=False)
    is_log = not screen.is_terminal
    title = TextColumn("{task.description}", markup=False)
    bars = Progress(title, BarColumn(), MofNCompleteColumn(), TimeLeft())
    # Found now, since the run may replace the working folder.
    working_folder = re.compile(rf"(?<![^\s']){re.escape(f'{Path.cwd()}/')}(?!-)")
    stages: dict[str, TaskID] = {}
    notes: list[str] = []
    warnings: list[str] = []

    def progress(stage: str, done: int, total: int) -> None:
        if stage not in stages:
            stages[stage] = bars.add_task(stage)
        elif not done:  # the stage begins again
            bars.reset(stages[stage])
        task = bars.tasks[stages[stage]]
        elapsed = task.elapsed or 0.0
        bars.update(task.id, completed=done, total=total, visible=done < total, reached_at=elapsed)

    def show(*lines: str) -> None:
        print(working_folder.sub("", "\n".join(lines)), flush=True)

    def show_warning(warning: str) -> None:
        screen.print(f"Warning: {warning}", style="yellow", soft_wrap=True)

    def show_note(note: str) -> None:
        screen.print(working_folder.sub("", f"Note: {note}"), soft_wrap=True)

    def say(note: str) -> None:
        if is_log and plain_notes([note]):
            show_note(note)
        else:
            notes.append(note)

    def tell(notes: list[str]) -> None:
        for warning in warnings:
            show_warning(warning)
        for note in notes:
            show_note(note)

    live = Live(
        get_renderable=lambda: Group(*notes[-LATEST:], *warnings[-LATEST:], bars),
        console=screen,
        transient=True,
        redirect_stdout=sys.stdout.isatty(),
    )
    runtime = Runtime(say=say, warn=show_warning if is_log else warnings.append, progress=progress)
    try:
        with nullcontext() if is_log else live:
            folder, outcome = launch(request, runtime)
    except BaseException:  # there is no report to hold them, and they may explain the error
        tell(notes)
        raise
    findings, advice = opening(outcome.sections, notes)
    if findings[MAX_FINDINGS:]:
        findings[MAX_FINDINGS:] = ["The report has the other results."]
    findings += [f"The exports are in {exports}." for exports in folder.glob("annotations")]
    show(*findings, "")
    tell(plain_notes(notes))
    show(
        f"Wrote {folder}. The details are in {folder / 'report.html'}.\n",
        f"Next: {advice.replace(RUN, shlex.quote(str(folder)))}",
    )
