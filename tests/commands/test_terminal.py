"""What a run prints: its result first, and its next step last."""

import contextlib
import io
import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from rich.console import Console
from rich.progress import Progress

from torchcrowd.cli import main
from torchcrowd.commands import aggregate
from torchcrowd.runs.terminal import TimeLeft


@pytest.fixture(autouse=True)
def tables(study, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(study / "ratings.csv", tmp_path)
    gold = pd.read_csv(shutil.copy(study / "gold.csv", tmp_path), index_col="item").label
    noise = np.random.default_rng(0).normal(0, 0.3, (2, len(gold)))
    pd.DataFrame({"x": gold + noise[0], "y": noise[1]}).to_csv("NEW_FEATURES.csv")


@pytest.fixture
def in_a_terminal(monkeypatch):
    """But without the bars, which are gone when a run ends."""
    monkeypatch.setattr(Console, "is_terminal", True)
    monkeypatch.setenv("TERM", "dumb")


def printed(line, status=0):
    """The lines of both streams that are not blank, as a terminal or a log would mix them."""
    text = io.StringIO()
    with contextlib.redirect_stdout(text), contextlib.redirect_stderr(text):
        assert main(shlex.split(line)) == status, text.getvalue()
    return list(filter(None, text.getvalue().splitlines()))


def test_train_leads_with_its_score_and_ends_with_a_command_that_runs(in_a_terminal):
    flags = "--features NEW_FEATURES.csv --labels ratings.csv --model lda --folds 2"
    result, *notes, wrote, _, command = printed(f"train {flags} --out 'my model'")
    assert re.match(r"Tested on 60 .* accuracy is 0\.\d+ \(.* to .*\), beside 0\.\d+ for a", result)
    assert all(note.startswith("Note: ") for note in notes)
    assert notes[0].startswith("Note: ratings.csv: ratings in the long layout")
    assert wrote == "Wrote my model. The details are in my model/report.html."
    assert command == "  torchcrowd predict 'my model' --features NEW_FEATURES.csv"
    assert printed(command.removeprefix("  torchcrowd"))[0].startswith("60 items were graded,")


def test_warnings_follow_the_result_and_details_stay_in_the_report(in_a_terminal):
    ratings = pd.read_csv("ratings.csv")
    ratings.assign(system=ratings["item"].str[-1].astype(int) % 2).to_csv("by.csv", index=False)
    lines = printed("aggregate --labels by.csv --scale continuous --by system --out run")
    assert lines[0].startswith("By system, the mean is highest")
    kinds = " ".join(line.split()[0] for line in lines)
    assert re.search(r"(Warning: )+(Note: )+Wrote Next:$", kinds)
    assert "Device:" not in "".join(lines) and "Device:" in Path("run/report.html").read_text()


def test_a_log_gets_each_note_and_warning_at_once_and_only_once(monkeypatch, capsys):
    early, run = [], aggregate.run

    def watched(config, context):
        context.warn("Mind the gap.")
        outcome = run(config, context)
        early.append(capsys.readouterr())
        return outcome

    monkeypatch.setattr(aggregate, "run", watched)
    assert main(["aggregate", "--labels", "ratings.csv"]) == 0
    assert early[0].err.startswith("Warning: Mind the gap.\nNote: ratings.csv: ratings in the long")
    late = capsys.readouterr()
    assert not early[0].out and not late.err
    assert late.out.startswith("60 items have a consensus.") and "Note:" not in late.out


def test_a_failed_run_shows_how_it_read_its_input():
    *notes, error = printed("aggregate --labels ratings.csv --gold absent.csv", status=2)
    assert "absent.csv" in error and "(item: item; rater: annotator; label: label)" in notes[0]


def test_a_sweep_names_its_extremes_and_the_next_step_of_a_run(in_a_terminal):
    Path("sweep.yaml").write_text(
        "job: aggregate\nlabels: ratings.csv\ngold: gold.csv\nsweep: {model: [majority, shrunk]}"
    )
    result, note, *_, command = printed("run sweep.yaml --out sweep")
    accuracy = pd.read_csv("sweep/comparison.csv", index_col="run").accuracy
    assert f"accuracy goes from {accuracy.max():.3f} in {accuracy.idxmax()} to" in result
    assert "(item: item; rater: annotator; label: label)" in note
    best = f"sweep/{accuracy.idxmax()}"
    assert command == f"  torchcrowd listen {best} --audio RECORDINGS --out {best}-page"

    error = "\n".join(printed("run sweep.yaml --gold absent.csv", status=2))
    assert "absent.csv" in error and "(item: item; rater: annotator; label: label)" in error


def test_a_sweep_leads_with_the_lowest_error():
    Path("sweep.yaml").write_text(
        "job: aggregate\nlabels: ratings.csv\ngold: gold.csv\nscale: continuous\n"
        "sweep: {model: [gaussian, majority]}"
    )
    *_, command = printed("run sweep.yaml --out sweep")
    assert pd.read_csv("sweep/comparison.csv", index_col="run").rmse.idxmin() in command


def test_a_sweep_on_grades_is_ranked_by_the_error_that_train_leads_with():
    Path("sweep.yaml").write_text(
        "job: train\nfeatures: NEW_FEATURES.csv\nlabels: ratings.csv\nscale: ordinal\nmodel: lda\n"
        "folds: 2\nsweep: {feature_columns: [[y], [x], [x, y]]}"
    )
    text = "\n".join(printed("run sweep.yaml --out sweep"))
    rmse = pd.read_csv("sweep/comparison.csv", index_col="run").rmse
    assert f"rmse goes from {rmse.min():.3f} in {rmse.idxmin()} to" in text
    assert f"predict sweep/{rmse.idxmin()} " in text


def test_a_sweep_of_equal_runs_goes_on_with_the_first():
    Path("sweep.yaml").write_text("job: aggregate\nlabels: ratings.csv\nsweep: {seed: [0, 1]}")
    assert "listen sweep/001-0 " in printed("run sweep.yaml --out sweep")[-1]


def test_one_system_is_not_both_highest_and_lowest():
    pd.read_csv("ratings.csv").assign(system="SJ").to_csv("by.csv", index=False)
    text = "\n".join(printed("aggregate --labels by.csv --scale continuous --by system"))
    assert re.search(r"By system, the mean is [\d.]+ for SJ\.", text)


def test_a_run_may_replace_the_working_folder(monkeypatch):
    printed("aggregate --labels ratings.csv --out run")
    monkeypatch.chdir("run")
    assert printed("run config.yaml --out . --overwrite true")[-2].startswith("Next: ")


def test_a_terminal_gets_the_same_result_after_its_bars(monkeypatch, capsys):
    words = ["aggregate", "--labels", "ratings.csv", "--overwrite", "true"]
    assert main(words) == 0
    plain = capsys.readouterr()
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    assert main(words) == 0
    live = capsys.readouterr()
    assert live.out == plain.out and "Device: cpu." in live.err and "Device:" not in plain.err


def test_one_slow_step_gives_an_estimate_that_counts_down():
    now = [0.0]
    bars = Progress(get_time=lambda: now[0], disable=True)
    stage = bars.add_task("Cross-validating", total=5)
    now[0] = 90.0
    assert TimeLeft().render(bars.tasks[0]).plain == "0:01:30 so far"
    bars.update(stage, completed=1, reached_at=100.0)
    now[0] = 130.0
    assert TimeLeft().render(bars.tasks[0]).plain == "about 0:06:10 left"
