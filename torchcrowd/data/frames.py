"""Ready-made frames: NumPy arrays, HTK parameter files and whitespace-separated text."""

import struct
from pathlib import Path
from typing import NamedTuple

import numpy as np

from torchcrowd.data.paths import FRAME_SUFFIXES, HTK_SUFFIXES, first_lines, read_bytes, read_text
from torchcrowd.errors import InputError

_HTK_HEADER = struct.Struct(">iihH")
_HTK_COMPRESSED, _HTK_CHECKSUM, _HTK_BASE_KIND = 0o2000, 0o10000, 0o77
_HTK_INTEGER_KINDS = (0, 5, 10)  # WAVEFORM, IREFC and DISCRETE
_HTK_TICKS_PER_SECOND = 1e7


class StoredFrames(NamedTuple):
    """`values` is [frames, dims] float32. Only HTK files have a `rate`, in frames per second."""

    values: np.ndarray
    rate: float | None = None


def is_frame_file(path: Path) -> bool:
    """A .txt file holds frames if its first line is all numbers: it may be a table or a README."""
    if path.suffix.lower() != ".txt":
        return path.suffix.lower() in FRAME_SUFFIXES
    line = first_lines(path)[0]
    return bool(line) and not line.lower().replace("nan", "").strip("0123456789+-.e \t")


def read_frames(path: Path) -> StoredFrames:
    """Read one file of frames. A NaN or an infinity is refused."""
    frames = _read_htk(path) if path.suffix.lower() in HTK_SUFFIXES else _read_array(path)
    if not (finite := np.isfinite(frames.values).all(1)).all():
        raise InputError(
            f"{path}, frame {finite.argmin()} (counting from 0): a value is NaN or infinite. "
            "Correct it."
        )
    return frames


def _read_array(path: Path) -> StoredFrames:
    is_text = path.suffix.lower() != ".npy"
    if not is_text and read_bytes(path, 6) != np.lib.format.MAGIC_PREFIX:
        raise InputError(f"{path}: not a NumPy array. Write it with numpy.save.")
    lines = read_text(path, "utf-8").strip().splitlines() if is_text else []
    try:
        if is_text and not lines:
            raise ValueError("the file is empty")
        # Mapping the file checks the header against its size before any memory is claimed.
        values = np.loadtxt(lines, ndmin=2) if is_text else np.load(path, "r", allow_pickle=False)
    except (ValueError, EOFError) as error:
        raise InputError(
            f"{path}: not a complete table of numbers, a frame to a row ({error})."
        ) from error
    if values.ndim != 2 or not values.shape[1] or values.dtype.kind not in "fiub":
        raise InputError(
            f"{path}: frames are a [frames, dims] array of real numbers, not "
            f"{values.dtype}{values.shape}."
        )
    with np.errstate(over="ignore"):
        return StoredFrames(np.array(values, np.float32, order="C"))


def _read_htk(path: Path) -> StoredFrames:
    content = read_bytes(path)
    count, period, frame_bytes, kind = _HTK_HEADER.unpack_from(
        content.ljust(_HTK_HEADER.size, b"\0")
    )
    compressed = bool(kind & _HTK_COMPRESSED)
    expected = _HTK_HEADER.size + count * frame_bytes
    sizes = (expected, expected + 2) if kind & _HTK_CHECKSUM else (expected,)
    value_bytes = 2 if compressed else 4
    is_whole = len(content) in sizes and count >= (4 if compressed else 0)
    is_real = kind & _HTK_BASE_KIND not in _HTK_INTEGER_KINDS and not frame_bytes % value_bytes
    if not (is_whole and is_real and period > 0 and frame_bytes > 0):
        raise InputError(
            f"{path}: not a complete big-endian HTK file of real-valued features. Write it again."
        )
    body = content[_HTK_HEADER.size : expected]
    if compressed:  # Two vectors of floats, counted as four frames, map the 16-bit values back.
        scale, offset = np.frombuffer(body, ">f4", frame_bytes).reshape(2, -1)
        values = (np.frombuffer(body, ">i2").reshape(count, -1)[4:] + offset) / scale
    else:
        values = np.frombuffer(body, ">f4").reshape(count, frame_bytes // 4)
    return StoredFrames(values.astype(np.float32), _HTK_TICKS_PER_SECOND / period)
