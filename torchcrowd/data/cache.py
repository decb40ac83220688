"""Results on disk, found by the recording's content and the settings.

An entry starts with a checksum of its values. One that a kill, a full disk or a second writer left
incomplete fails the check and is computed again, so no locks are needed. Waveforms that are
given in memory are never cached.
"""

import hashlib
import os
import re
import zlib
from contextlib import suppress
from functools import cache
from pathlib import Path

import numpy as np
from platformdirs import user_cache_path

from torchcrowd.data.audio import Clip
from torchcrowd.data.media import IN_MEMORY, frame_files
from torchcrowd.errors import InputError

REVISION = 4  # raise it whenever a change to decoding or to a feature changes any value
DEFAULT_GIGABYTES = 20
SWEEPS = 20  # on average, while as much is written as the cache may hold
BLOCK_BYTES = 4096  # what a file takes besides its content, at most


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
        gigabytes = os.environ.get("TORCHCROWD_CACHE_GB") or str(DEFAULT_GIGABYTES)
        if not re.fullmatch(r"\d*\.?\d+", gigabytes):
            raise InputError(f"TORCHCROWD_CACHE_GB is {gigabytes}. Set it to a number, such as 50.")
        self.limit = int(float(gigabytes) * 1e9)
        self._digest = cache(file_digest)

    def read(self, clip: Clip, key: tuple, dtype: str = "<f4") -> np.ndarray | None:
        """The flat values; None without a whole entry."""
        if clip.path not in IN_MEMORY:
            with suppress(OSError):
                content = np.fromfile(self._entry(clip, key), np.uint8)
                if len(content) > 4 and content[:4].view("<u4")[0] == zlib.crc32(content[4:].data):
                    return content[4:].view(dtype)
        return None

    def write(self, clip: Clip, key: tuple, values: np.ndarray, dtype: str = "<f4") -> None:
        """A cache that cannot be written only costs time, so it does not stop the run."""
        if clip.path in IN_MEMORY:
            return
        path = self._entry(clip, key)
        content = np.ascontiguousarray(values, dtype).data
        with suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("wb") as file:
                file.write(zlib.crc32(content).to_bytes(4, "little"))
                file.write(content)
            # The name is a hash, so it draws lots for a sweep, and runs need share no count.
            if int(path.name, 16) % (self.limit // SWEEPS + 1) < content.nbytes + BLOCK_BYTES:
                self._sweep()

    def _sweep(self) -> None:
        """Delete the entries over the limit that were read longest ago."""
        entries = {path: path.stat() for path in self.folder.glob("?/*")}
        held = 0
        for path in sorted(entries, key=lambda path: -entries[path].st_atime):
            held += entries[path].st_size + BLOCK_BYTES
            if held > self.limit:
                path.unlink(missing_ok=True)

    def _entry(self, clip: Clip, key: tuple) -> Path:
        span = [None if time is None else float(time) for time in (clip.start, clip.end)]
        identity = REVISION, self._digest(clip.path), span, clip.channel, key
        name = hashlib.sha256(repr(identity).encode()).hexdigest()
        return self.folder / name[0] / name[1:40]
