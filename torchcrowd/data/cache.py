"""Results on disk, found by the recording's content and the settings.

An entry starts with a checksum of its values. One that a kill, a full disk or a second writer left
incomplete fails the check and is computed again, so no locks are needed.
"""

import hashlib
import os
import zlib
from contextlib import suppress
from pathlib import Path

import numpy as np
from platformdirs import user_cache_path

from torchcrowd.data.audio import Clip
from torchcrowd.data.media import frame_files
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
        root = os.environ.get("TORCHCROWD_CACHE") or user_cache_path("torchcrowd")
        self.folder = Path(root, "features")
        self._digests: dict[Path, str] = {}

    def read(self, clip: Clip, key: tuple, *, half: bool = False) -> np.ndarray | None:
        """The flat values, float16 if `half` and else float32; None without a whole entry."""
        path = self._entry(clip, key)
        with suppress(OSError):
            content = np.fromfile(path, np.uint8)
            if len(content) > 4 and content[:4].view("<u4")[0] == zlib.crc32(content[4:].data):
                return content[4:].view("<f2" if half else "<f4")
        return None

    def write(self, clip: Clip, key: tuple, values: np.ndarray, *, half: bool = False) -> None:
        """A cache that cannot be written only costs time, so it does not stop the run."""
        path = self._entry(clip, key)
        content = np.ascontiguousarray(values, "<f2" if half else "<f4").data
        with suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("wb") as file:
                file.write(zlib.crc32(content).to_bytes(4, "little"))
                file.write(content)

    def _entry(self, clip: Clip, key: tuple) -> Path:
        if clip.path not in self._digests:
            self._digests[clip.path] = file_digest(clip.path)
        span = [None if time is None else float(time) for time in (clip.start, clip.end)]
        identity = REVISION, self._digests[clip.path], span, clip.channel, key
        name = hashlib.sha256(repr(identity).encode()).hexdigest()
        return self.folder / name[0] / name[1:40]
