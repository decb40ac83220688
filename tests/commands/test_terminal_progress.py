"""The estimate beside a progress bar."""

from rich.progress import Progress

from torchcrowd.runs.terminal import TimeLeft


def test_one_slow_step_gives_an_estimate_that_counts_down():
    now = [0.0]
    bars = Progress(get_time=lambda: now[0], disable=True)
    stage = bars.add_task("Cross-validating", total=5)
    now[0] = 90.0
    assert TimeLeft().render(bars.tasks[0]).plain == "0:01:30 so far"
    bars.update(stage, completed=1, reached_at=100.0)
    now[0] = 130.0
    assert TimeLeft().render(bars.tasks[0]).plain == "about 0:06:10 left"
