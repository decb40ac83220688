"""Results on disk, found by the recording's content and the settings.

An entry starts with a checksum of its values. One that a kill, a full disk or a second writer left incomplete
fails the check and is computed again, so no locks are needed.
"""

import hashlib
import os
import zlib
from contextlib import suppress
from pathlib import Path

import numpy as np
from platformdirs import user_cache_path

from torchcrowd.data.audio import Clip
from torchcrowd.data.video import frame_files
from torchcrowd.errors import InputError

REVISION = 4  # raise it whenever a change to decoding or to a feature changes any value


def file_digest(path: Path) -> str:
    """Of a file's content, or of a folder's frames in their order."""
    try:
        if path.is_dir():
            return hashlib.sha256("".join(map(file_digest, frame_files(path))).encode()).hexdigest()
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise InputError(f"{path}: cannot be read ({error.strerror}).") from error


class FeatureCache:
    def __init__(self) -> None:
        self.folder = Path(os.environ.get("TORCHCROWD_CACHE") or user_cache_path("torchcrowd")) / "features"
        self._digests: dict[Path, str] = {}

    def read(self, clip: Clip, key: tuple) -> np.ndarray | None:
        """The flat float32 values, or None if there is no whole entry."""
        path = self._entry(clip, key)
        with suppress(OSError):
            words = np.fromfile(path, "<u4")
            if len(words) > 1 and words[0] == zlib.crc32(words[1:].data):
                return words[1:].view("<f4")
        return None

    def write(self, clip: Clip, key: tuple, values: np.ndarray) -> None:
        """A cache that cannot be written only costs time, so it does not stop the run."""
        path = self._entry(clip, key)
        content = np.ascontiguousarray(values, "<f4").data
        with suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("wb") as file:
                file.write(zlib.crc32(content).to_bytes(4, "little"))
                file.write(content)

    def _entry(self, clip: Clip, key: tuple) -> Path:
        if clip.path not in self._digests:
            self._digests[clip.path] = file_digest(clip.path)
        span = [None if time is None else float(time) for time in (clip.start, clip.end)]
        name = hashlib.sha256(repr((REVISION, self._digests[clip.path], span, clip.channel, key)).encode()).hexdigest()
        return self.folder / name[0] / name[1:40]
