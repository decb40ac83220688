import errno
import os
import shutil
import warnings
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import pytest
from filelock import FileLock

from torchcrowd import InputError
from torchcrowd.runs.folder import is_run, writing_run


@contextmanager
def working(out, key, overwrite=False, inputs=()):
    writing = writing_run(out, key, overwrite=overwrite, inputs=inputs, warn=warnings.warn)
    with writing as (output, scratch):
        yield SimpleNamespace(output=output, scratch=scratch)


def write(out, text, key="k", overwrite=False, then=lambda workspace: None):
    with working(out, key, overwrite) as workspace:
        (workspace.output / "result.txt").write_text(text)
        then(workspace)


def raising(error):
    def stop(workspace):
        raise error

    return stop


def test_a_run_appears_only_when_whole_and_is_not_replaced_unasked(tmp_path):
    out = tmp_path / "run"
    write(out, "first", then=lambda workspace: out.exists() and pytest.fail("visible too early"))
    with pytest.raises(InputError, match="--overwrite"):
        write(out, "second")
    assert (out / "result.txt").read_text() == "first" and list(tmp_path.iterdir()) == [out]


@pytest.mark.parametrize(
    "error", [KeyboardInterrupt(), OSError(errno.ENOSPC, "full"), InputError("bad")]
)
def test_a_failed_overwrite_leaves_the_earlier_run(tmp_path, error):
    out = tmp_path / "run"
    write(out, "first")
    with pytest.raises(type(error)):
        write(out, "second", overwrite=True, then=raising(error))
    assert (out / "result.txt").read_text() == "first" and list(tmp_path.iterdir()) == [out]


def test_overwriting_keeps_files_that_the_user_added(tmp_path):
    out = tmp_path / "run"
    write(out, "first", then=lambda workspace: (workspace.output / "stale.txt").touch())
    (out / "notes.txt").write_text("mine")
    write(out, "second", overwrite=True)
    assert {path.name: path.read_text() for path in out.glob("*.txt")} == {
        "result.txt": "second",
        "notes.txt": "mine",
    }


@pytest.mark.parametrize("name", ["run", "run.partial"])
def test_a_folder_of_the_users_is_never_touched(tmp_path, name):
    (tmp_path / name).mkdir()
    (tmp_path / name / "config.yaml").write_text("mine")
    with pytest.raises(InputError, match="another --out"):
        write(tmp_path / "run", "x", overwrite=True)
    assert [path.read_text() for path in (tmp_path / name).iterdir()] == ["mine"]


def test_a_run_may_not_replace_its_own_input(tmp_path):
    write(tmp_path / "run", "first")
    attempt = working(tmp_path / "run", "k", overwrite=True, inputs=[tmp_path / "run/result.txt"])
    with pytest.raises(InputError, match="inside --out"), attempt:
        pass


def test_checkpoints_come_back_only_to_the_same_key(tmp_path):
    def checkpoint_and_stop(workspace):
        (workspace.scratch / "step").touch()
        raise KeyboardInterrupt

    seen = []
    for key in ("same", "other", "same"):
        with (
            pytest.raises(KeyboardInterrupt),
            working(tmp_path / "run", key) as workspace,
        ):
            seen.append((workspace.scratch / "step").exists())
            checkpoint_and_stop(workspace)
    assert seen == [False, False, True] and not (tmp_path / "run").exists()


def test_two_runs_cannot_share_a_folder(tmp_path):
    def second_run(workspace):
        with pytest.raises(InputError, match="Another run"):
            write(tmp_path / "run", "second")

    write(tmp_path / "run", "first", then=second_run)
    assert (tmp_path / "run/result.txt").read_text() == "first"


@pytest.fixture
def like_windows(monkeypatch):
    """A lock file cannot be deleted while it is held."""
    unlink = os.unlink

    def refusing(path, *, dir_fd=None):
        for lock in locks:
            if lock.is_locked and Path(path).name == Path(lock.lock_file).name:
                raise PermissionError(errno.EACCES, "The file is in use by another process")
        unlink(path, dir_fd=dir_fd)

    def watched(path):
        locks.append(FileLock(path))
        return locks[-1]

    locks = []
    monkeypatch.setattr(os, "unlink", refusing)
    monkeypatch.setattr("torchcrowd.runs.folder.FileLock", watched)


def test_nothing_is_left_where_an_open_file_cannot_be_deleted(tmp_path, like_windows):
    out = tmp_path / "run"
    write(out, "first")
    assert list(tmp_path.iterdir()) == [out]
    with pytest.raises(KeyboardInterrupt):
        write(out, "second", overwrite=True, then=raising(KeyboardInterrupt()))
    assert list(tmp_path.iterdir()) == [out]


def test_a_lock_file_that_was_left_behind_is_no_obstacle(tmp_path):
    (tmp_path / "run.partial").mkdir()
    (tmp_path / "run.partial/held.lock").touch()
    write(tmp_path / "run", "first")
    assert list(tmp_path.iterdir()) == [tmp_path / "run"]


def test_a_run_set_aside_by_a_killed_overwrite_is_put_back(tmp_path):
    out, partial = tmp_path / "run", tmp_path / "run.partial"
    write(out, "first")
    partial.mkdir()
    (partial / ".torchcrowd.lock").touch()
    Path.rename(out, partial / "replaced")
    with pytest.raises(InputError, match="already holds a run"):
        write(out, "second")
    assert is_run(out) and (out / "result.txt").read_text() == "first"


def test_overwriting_keeps_every_round_of_edits_and_nothing_unedited(tmp_path):
    out = tmp_path / "run"
    write(out, "first")
    for number in (1, 2, 3):
        (out / "result.txt").write_text(f"verdicts {number}")
        with pytest.warns(UserWarning, match="kept as result.earlier"):
            write(out, "next", overwrite=True)
    write(out, "last", overwrite=True)
    assert {path.name: path.read_text() for path in out.glob("*.txt")} == {
        "result.txt": "last",
        "result.earlier.txt": "verdicts 1",
        "result.earlier2.txt": "verdicts 2",
        "result.earlier3.txt": "verdicts 3",
    }


@pytest.mark.filterwarnings("ignore:The earlier")
def test_edits_to_a_run_of_format_1_are_kept(tmp_path, request):
    out = shutil.copytree(request.path.parents[1] / "stored/v1/run", tmp_path / "run")
    (out / "review.csv").write_text("mine")
    write(
        out, "x", overwrite=True, then=lambda workspace: (workspace.output / "review.csv").touch()
    )
    assert (out / "review.earlier.csv").read_text() == "mine" and not (out / "report.html").exists()
