"""Run folders that appear whole or not at all, and never cost a user a file."""

import json
import os
import posixpath
import shutil
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from itertools import chain, count
from pathlib import Path

import yaml
from filelock import BaseFileLock, FileLock, Timeout

from torchcrowd.data.cache import file_digest
from torchcrowd.data.paths import RECEIPT
from torchcrowd.errors import InputError, Say

LOCK = ".torchcrowd.lock"  # marks work in progress
HELD = "held.lock"  # is open, and locked, while a run works
VERDICTS = "verdicts.csv"  # torchcrowd writes it, but it is the user's work
FORMAT_VERSION = 3
# Format 1 lists its files without their digests, so any may have been edited, except these kinds.
NEVER_EDITED = (".safetensors", ".html", ".json")


def is_run(folder: Path) -> bool:
    return (folder / RECEIPT).is_file()


def command_of(folder: Path) -> str | None:
    """The command that wrote a finished run, or None if this is no such folder."""
    if not is_run(folder) or not (folder / "config.yaml").is_file():
        return None
    config = yaml.safe_load((folder / "config.yaml").read_bytes())
    return None if "sweep" in config else config["job"]


def is_edited(path: Path) -> bool:
    """Whether a file in a run is not as it was written."""
    return _written(path.parent).get(path.name) != _digest(path)


@contextmanager
def writing_run(
    out: Path, key: str, *, overwrite: bool, inputs: Iterable[Path], warn: Say
) -> Iterator[tuple[Path, Path]]:
    """Folders in `<out>.partial` for the output and for checkpoints.

    On success the output becomes `out`. Checkpoints under `key` outlive a failure.
    """
    place, out = out.absolute(), out.resolve()
    partial = out.parent / f"{out.name}.partial"
    for path in inputs:
        if path.resolve().is_relative_to(out):
            raise InputError(
                f"The input {path} is inside --out, which the run would replace. Choose another "
                "--out."
            )
    _check_destination(out, overwrite)
    with _claimed(partial) as lock:
        replaced = partial / "replaced"
        if replaced.exists() and not out.exists():  # killed between the two renames of an overwrite
            replaced.rename(out)
            _check_destination(out, overwrite)
        output, scratch = partial / "output", partial / f"checkpoints-{key}"
        for leftover in (output, replaced):
            shutil.rmtree(leftover, ignore_errors=True)
        output.mkdir()
        scratch.mkdir(exist_ok=True)
        try:
            yield output, scratch
            _seal(output, place)
            _check_destination(out, overwrite)
            if out.exists():
                _carry_over_users_files(out, output, warn)
                out.rename(replaced)
            output.rename(out)
        except BaseException:
            if replaced.exists() and not out.exists():
                replaced.rename(out)
            shutil.rmtree(output, ignore_errors=True)
            if not any(path.is_file() for path in partial.glob("checkpoints-*/**/*")):
                _discard(partial, lock)
            raise
        _discard(partial, lock)


def _check_destination(out: Path, overwrite: bool) -> None:
    if not out.exists() or (out.is_dir() and not any(out.iterdir()) and out != Path.cwd()):
        return
    if not is_run(out):
        raise InputError(
            f"{out} exists and is not a torchcrowd run, so it is never replaced. Choose another "
            "--out."
        )
    if not overwrite:
        raise InputError(
            f"{out} already holds a run. Choose another --out, or pass --overwrite true to "
            "replace it."
        )


def _claimed(partial: Path) -> AbstractContextManager[BaseFileLock]:
    is_ours = (partial / LOCK).exists() or (partial / HELD).exists()
    if partial.exists() and not is_ours and (not partial.is_dir() or any(partial.iterdir())):
        raise InputError(
            f"{partial} is in the way and was not made by torchcrowd. Move it, or choose another "
            "--out."
        )
    try:
        partial.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(
            f"Cannot create {partial} ({error.strerror}). Choose another --out."
        ) from error
    (partial / LOCK).touch()
    try:
        return FileLock(partial / HELD).acquire(timeout=0)
    except Timeout:
        raise InputError(
            f"Another run is writing to {partial}. Wait for it, or choose another --out."
        ) from None


def _discard(partial: Path, lock: BaseFileLock) -> None:
    """The mark goes last, so that a kill cannot leave a folder that looks like the user's."""
    for entry in partial.iterdir():
        if entry.is_dir():
            shutil.rmtree(entry)
    lock.release()  # Windows and NFS cannot remove a folder that holds an open file.
    with suppress(OSError):  # Another run may have begun here since, and keeps its folders.
        for entry in partial.iterdir():
            entry.unlink()
        partial.rmdir()


def _files(folder: Path) -> list[str]:
    return sorted(
        path.relative_to(folder).as_posix()
        for path in folder.rglob("*")
        if path.is_symlink() or not path.is_dir()
    )


def _seal(output: Path, place: Path) -> None:
    """Flushed before the rename, so that a power cut cannot leave a run of empty files."""
    digests = {name: _digest(output / name) for name in _files(output)}
    receipt = json.dumps({"format": FORMAT_VERSION, "place": place.as_posix(), "files": digests})
    (output / RECEIPT).write_text(receipt, encoding="utf-8")
    for name in _files(output):
        with (output / name).open("r+b") as file:
            os.fsync(file.fileno())


def _digest(path: Path) -> str:
    """Empty for what is no file."""
    return file_digest(path) if path.is_file() else ""


def _carry_over_users_files(old: Path, new: Path, warn: Say) -> None:
    """Copy what the user added or edited."""
    written = _written(old)
    if not _lines(old / VERDICTS) <= _lines(new / VERDICTS):
        written.pop(VERDICTS, None)
    users = [
        name for name in _files(old) if name != RECEIPT and written.get(name) != _digest(old / name)
    ]
    taken = {*_files(new), *users}
    for name in users:
        if _digest(new / name) == _digest(old / name) != "":
            continue
        target = new / name
        # Under their own name, old verdicts would pass for the new run's.
        if target.exists() or name == VERDICTS:
            kept_as = _earlier_name(name, taken)
            warn(f"The earlier {name} may hold your edits, so it is kept as {kept_as}.")
            target = new / kept_as
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy2(old / name, target, follow_symlinks=False)


def _written(run: Path) -> dict[str, str]:
    """The digest that each of a run's files had."""
    written = json.loads((run / RECEIPT).read_bytes())["files"] if is_run(run) else {}
    if isinstance(written, list):
        return {name: _digest(run / name) for name in written if name.endswith(NEVER_EDITED)}
    return written


def _lines(path: Path) -> set[bytes]:
    return set(path.read_bytes().splitlines()) if path.is_file() else set()


def _earlier_name(name: str, taken: set[str]) -> str:
    """review.earlier.csv, then review.earlier2.csv. The suffix stays, for the same program."""
    stem, suffix = posixpath.splitext(name)
    names = (f"{stem}.earlier{number}{suffix}" for number in chain([""], count(2)))
    return next(other for other in names if other not in taken)
