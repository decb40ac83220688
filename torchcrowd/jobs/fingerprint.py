"""Telling whether a run's inputs have changed since it was interrupted."""

from dataclasses import fields
from pathlib import Path

from torchcrowd.data.options import AudioOptions
from torchcrowd.jobs.schema.common import RunOptions

MANIFEST_FLAGS = ("audio", "queries")


def input_paths(config: RunOptions) -> list[Path]:
    values = [getattr(config, entry.name) for entry in fields(config) if entry.name != "out"]
    flat = [part for value in values for part in (value if isinstance(value, list) else [value])]
    return [part for part in flat if isinstance(part, Path)]


def input_stamps(config: RunOptions) -> list[tuple[str, int, int]]:
    """The path, size and modification time of every input file, a manifest's recordings included."""
    manifests = [path for flag in MANIFEST_FLAGS if isinstance(path := getattr(config, flag, None), Path)]
    files = set(input_paths(config))
    files |= {inner for path in files - set(manifests) if path.is_dir() for inner in path.rglob("*")}
    if manifests and isinstance(config, AudioOptions):
        from torchcrowd.data.manifest import read_manifest

        files |= {clip.path for path in manifests for clip in read_manifest(path, config).clips}
    stats = ((path, path.stat()) for path in sorted(files) if path.is_file())
    return [(str(path), stat.st_size, stat.st_mtime_ns) for path, stat in stats]
