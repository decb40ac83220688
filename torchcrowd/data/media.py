"""Opening recordings: their headers, the signs that a file was cut short, and a video's pictures.

FFmpeg reads most containers without complaint when they are cut, though their own structure shows
the loss.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, BinaryIO, Literal

import av
import numpy as np
from av.audio.stream import AudioStream
from av.container import InputContainer
from PIL import Image, ImageOps

from torchcrowd.data import paths
from torchcrowd.errors import InputError

# Playlist formats are left out: they would make FFmpeg open other files.
_CONTAINERS = (
    "wav,w64,aiff,flac,ogg,mp3,mov,matroska,avi,caf,au,nsp,nistsphere,wv,ape,tta,aac,ac3,amr,asf,"
    "mpeg,mpegts,flv,ircam,voc,mxf,dv"
)
# Left to itself, FFmpeg searches a 16-bit WAV for hidden DTS, which makes opening it ten times
# slower.
_OPEN_OPTIONS = {"protocol_whitelist": "file", "max_probe_packets": "1"}
# Recorders write tags in any code page. PyAV 19 always bears them; 18, the last for Python 3.11,
# must be told to.
_LENIENT: dict[str, Any] = {"metadata_errors": "replace"} if av.__version__ < "19" else {}
_MAX_CHANNELS = 64  # FFmpeg's limit for mixing
# In these, sound may start late or have gaps. In the others, a jump in the time stamps is damage.
TIMED_FORMATS = ("mov", "matroska", "avi", "asf", "flv", "mxf", "mpeg", "mpegts")
STAMP_TOLERANCE = 0.03  # seconds; containers round their stamps
# A folder does not record its rate; this one turns a manifest's spans into frames.
FOLDER_FRAME_RATE = 25.0

_STATED_LENGTH_FORMATS = ("aiff", "au", "flac", "mov", "wv")
_SIZE_FIELDS: list[tuple[bytes, Literal["little", "big"]]] = [
    (rb"(?:RIFF|FORMDS16)(.{4})", "little"),  # WAV, AVI and NSP
    (rb"(?:RF64.{4}|riff).{12}(.{8})", "little"),  # RF64 and Wave64
    (rb"\x1aE\xdf\xa3.*\x18S\x80g\x01(.{7})", "big"),  # Matroska and WebM
]
_MAX_OGG_PAGE = 27 + 255 + 255 * 255
_OGG_PAGE = b"OggS\0"
# Programs that stream cannot go back to write the size, and put at least this.
_UNKNOWN_SIZE = 0x7F00_0000
_TAIL_SECONDS = 10
_MIN_LOST_BYTES = 256
_MAX_PLAIN_HEADER = 128


@dataclass(frozen=True)
class AudioInfo:
    """What a file's header says."""

    rate: int
    channels: int
    seconds: float


@dataclass(frozen=True)
class Clip:
    """A recording or a span of one, in seconds.

    `channel` counts from 0 (None mixes all); `low` and `high` are Hz.
    """

    item: str
    path: Path
    start: float | None = None
    end: float | None = None
    channel: int | None = None
    low: float | None = None
    high: float | None = None

    @property
    def offset(self) -> float:
        """Seconds into the file at which it begins."""
        return self.start or 0.0

    def seconds(self, info: AudioInfo) -> float:
        return (info.seconds if self.end is None else self.end) - self.offset


@dataclass(frozen=True)
class Soundtrack:
    """Where a file's audio is. `stated` is the length that its own stream declares, or infinity.

    `origin` is the time stamp at which the file begins, and `delay` the seconds from then to its
    first sound.
    """

    info: AudioInfo
    format: str
    index: int
    stated: float
    origin: float
    delay: float
    decoded_rate: int


IN_MEMORY: dict[Path, tuple[np.ndarray, int]] = {}
"""Samples [samples, channels] and their rate, under a path that is no file. See `in_memory`."""


class NoSoundtrackError(InputError):
    """The file is readable but holds no audio."""


def probe(path: Path) -> AudioInfo:
    """Read a file's header, and check that the file is as long as the header says."""
    return find_soundtrack(path).info


@contextmanager
def open_media(path: Path) -> Iterator[InputContainer]:
    """Open a local audio or video file.

    FFmpeg's failures, while decoding too, become `InputError`.
    """
    _, size, _ = file_version(path)
    if not size:
        raise InputError(f"{path}: the file is empty.")
    limits = open_options(path) | {"format_whitelist": _CONTAINERS}
    url = f"file:{path.absolute()}"
    with refusing_damage(path), av.open(url, "r", container_options=limits, **_LENIENT) as opened:
        yield opened


def open_options(path: Path) -> dict[str, str]:
    """What FFmpeg is told about a file."""
    if _has_stale_size(path):
        return _OPEN_OPTIONS | {"ignore_length": "1"}
    return _OPEN_OPTIONS


def audio_stream(container: InputContainer, path: Path) -> AudioStream:
    if not container.streams.audio:
        raise NoSoundtrackError(f"{path}: the file has no soundtrack.")
    stream = container.streams.audio[0]
    if stream.codec_context is None or not stream.codec_context.rate:
        raise InputError(f"{path}: not audio, or in a codec that cannot be decoded.")
    return stream


def find_soundtrack(path: Path) -> Soundtrack:
    """Opening a short file costs as much as decoding it, so its header is remembered."""
    if path in IN_MEMORY:
        samples, rate = IN_MEMORY[path]
        info = AudioInfo(rate, samples.shape[1], len(samples) / rate)
        return Soundtrack(info, "wav", 0, info.seconds, 0.0, 0.0, rate)
    return read_header(path, file_version(path))


@lru_cache(maxsize=2**17)
def read_header(path: Path, version: tuple[int, ...]) -> Soundtrack:
    """`version` only tells the remembered headers of one path apart."""
    with open_media(path) as container:
        stream = audio_stream(container, path)
        channels = stream.codec_context.layout.nb_channels
        if channels > _MAX_CHANNELS:
            raise InputError(
                f"{path}: it has over {_MAX_CHANNELS} channels. Export those that you need."
            )
        stated = _seconds(stream.duration, stream)
        if _has_stale_size(path):
            stated = _decoded_seconds(container, stream)
        kind = container.format.name.split(",")[0]
        ends_early = kind in _STATED_LENGTH_FORMATS and _packets_end_early(container, stream)
        if ends_early or _lacks_bytes(path):
            raise InputError(
                f"{path}: the file is shorter than its header says; copy or export it again."
            )
        origin = (container.start_time or 0) / av.time_base
        delay = _seconds(stream.start_time, stream) - origin
        if kind not in TIMED_FORMATS or delay < STAMP_TOLERANCE:
            origin, delay = origin + delay, 0.0
        stated = stated and stated + delay
        info = AudioInfo(_recorded_rate(stream), channels, _length(container, stream, stated))
        return Soundtrack(
            info, kind, stream.index, stated or np.inf, origin, delay, stream.codec_context.rate
        )


def file_version(path: Path) -> tuple[int, ...]:
    if path in IN_MEMORY:
        return ()
    if not path.is_file():
        raise InputError(f"{path}: no such file.")
    status = path.stat()
    return status.st_ino, status.st_size, status.st_ctime_ns


@contextmanager
def refusing_damage(path: Path) -> Iterator[None]:
    """FFmpeg's errors as `InputError`."""
    try:
        yield
    except av.FFmpegError as error:
        raise InputError(
            f"{path}: not audio or video, or damaged ({error.strerror}). Export it again."
        ) from error


def is_video(path: Path) -> bool:
    return path.suffix.lower() in paths.VIDEO_SUFFIXES or path.is_dir()


def video_seconds(path: Path) -> float:
    """The length of a video, having checked that it has pictures."""
    if path.is_dir():
        return len(frame_files(path)) / FOLDER_FRAME_RATE
    with open_media(path) as container:
        stream = _video_stream(container)
        if stream is None:
            raise InputError(f"{path}: the file has neither sound nor pictures.")
        if container.duration:
            return container.duration / av.time_base
        frames = sum(packet.size > 0 for packet in container.demux(stream))
        return frames / float(stream.guessed_rate or FOLDER_FRAME_RATE)


def stream_pictures(clip: Clip) -> Iterator[np.ndarray]:
    """The clip's frames, upright, each [height, width] uint8. A file of sound gives none."""
    start = clip.offset
    end = np.inf if clip.end is None else clip.end
    if clip.path.is_dir():
        for number, file in enumerate(frame_files(clip.path)):
            if start <= number / FOLDER_FRAME_RATE < end:
                yield _read_image(file)
        return
    with open_media(clip.path) as container:
        stream = _video_stream(container)
        if stream is None:
            return
        origin = (container.start_time or 0) / av.time_base
        if start:
            container.seek(int((origin + start) * av.time_base))
        for frame in container.decode(stream):
            time = (frame.time or 0.0) - origin + 1e-6
            if time >= end:
                return
            if time >= start or not start:
                # Phones store portrait video on its side, with a note to turn it.
                yield np.rot90(frame.to_ndarray(format="gray"), round(frame.rotation / 90))


def frame_files(folder: Path) -> list[Path]:
    """In natural order, so that frame 10 follows frame 9."""
    files = [file for file in folder.iterdir() if not paths.is_litter(file.name)]
    images = paths.with_suffixes(files, paths.IMAGE_SUFFIXES)
    if not images:
        raise InputError(
            f"{folder}: a folder given as one clip must hold video frames "
            f"({', '.join(paths.IMAGE_SUFFIXES)})."
        )
    return sorted(images, key=lambda file: re.sub("[0-9]+", lambda n: n[0].zfill(20), file.name))


def _video_stream(container: InputContainer) -> av.VideoStream | None:
    for stream in container.streams.video:
        if not stream.disposition & av.stream.Disposition.attached_pic:  # an album cover
            return stream
    return None


def _read_image(path: Path) -> np.ndarray:
    try:
        with Image.open(path, formats=["PNG", "JPEG", "BMP", "TIFF", "PPM"]) as image:
            if image.mode.startswith("I;16"):  # Pillow would clip these at 255.
                return (np.asarray(image) >> 8).astype(np.uint8)
            return np.asarray(ImageOps.exif_transpose(image).convert("L"))
    except (OSError, Image.DecompressionBombError) as error:
        raise InputError(
            f"{path}: not a readable picture ({error}). Replace or remove it."
        ) from error


def _seconds(ticks: int | None, stream: AudioStream) -> float:
    return float((ticks or 0) * (stream.time_base or 0))


def _length(container: InputContainer, stream: AudioStream, stated: float) -> float:
    # Raw AAC, and MP3 without an encoder's header, state no length: FFmpeg guesses it from the
    # first frames' bit rate.
    if container.format.name == "aac" or (container.format.name == "mp3" and not stream.start_time):
        return _seconds(sum(packet.duration or 0 for packet in container.demux(stream)), stream)
    # What was written as a stream states none either.
    return stated or (container.duration or 0) / av.time_base or _decoded_seconds(container, stream)


def _decoded_seconds(container: InputContainer, stream: AudioStream) -> float:
    return sum(frame.samples for frame in container.decode(stream)) / stream.codec_context.rate


def _recorded_rate(stream: AudioStream) -> int:
    """Opus always decodes to 48 kHz, but its header keeps the recorded rate (RFC 7845, 5.1)."""
    header = stream.codec_context.extradata or b""
    decoded = stream.codec_context.rate
    recorded = int.from_bytes(header[12:16], "little") if header.startswith(b"OpusHead") else 0
    return min(recorded or decoded, decoded)


def _packets_end_early(container: InputContainer, stream: AudioStream) -> bool:
    """Whether the sound ends before its stated length. This reads to the container's end."""
    if not stream.duration:
        return False
    second = round(1 / (stream.time_base or 1))
    if stream.duration > _TAIL_SECONDS * second:
        container.seek(stream.duration - second, stream=stream)
    ends = ((packet.pts or 0) + (packet.duration or 0) for packet in container.demux(stream))
    rounding = min(STAMP_TOLERANCE * second, stream.duration / 100)
    return max(ends, default=0) < stream.duration - rounding


def _lacks_bytes(path: Path) -> bool:
    """For the formats whose length FFmpeg takes from what is left of the file."""
    size = path.stat().st_size
    with path.open("rb") as file:
        head = file.read(64)
        if head.startswith(_OGG_PAGE):
            return size < _end_of_last_page(file, size)
        if head.startswith((b"ID3", b"\xff")):
            return size < _mp3_size(file, head)
    for pattern, order in _SIZE_FIELDS:
        if field := re.match(pattern, head, re.DOTALL):
            # Some writers count the header as data, or once too often.
            return size + _MAX_PLAIN_HEADER < int.from_bytes(field[1], order) < _UNKNOWN_SIZE
    return False


def _has_stale_size(path: Path) -> bool:
    """A recorder that stops between updates of a WAV header leaves samples past its end."""
    with path.open("rb") as file:
        if not file.read(12).startswith(b"RIFF"):
            return False
        while (chunk := file.read(8)) and not chunk.startswith(b"data"):
            length = int.from_bytes(chunk[4:], "little")
            file.seek(length + length % 2, 1)
        beyond = path.stat().st_size - file.seek(int.from_bytes(chunk[4:], "little"), 1)
        if beyond < _MIN_LOST_BYTES:
            return False
        # Zeros are padding, or space that was set aside and never used.
        tail = file.read(1 << 16).lstrip(b"\0")
    is_chunk = re.match(rb"[\w ]{4}", tail) and int.from_bytes(tail[4:8], "little") <= beyond
    is_tag = tail.startswith((b"ID3", b"TAG", b"APETAGEX", b"LIST", b"<"))
    return bool(tail) and not is_chunk and not is_tag


def _end_of_last_page(file: BinaryIO, size: int) -> int:
    start = file.seek(max(0, size - _MAX_OGG_PAGE))
    tail = file.read()
    if (page := tail.rfind(_OGG_PAGE)) < 0:
        return 0
    table = page + 27  # of the segments' sizes, which follows their count
    segments = sum(tail[table - 1 : table])
    return start + table + segments + sum(tail[table : table + segments])


def _mp3_size(file: BinaryIO, head: bytes) -> int:
    """Only a Xing or Info frame states an MP3's size, and tags may have been removed since."""
    tag = 0
    if head.startswith(b"ID3"):
        tag = 10 + sum(byte << 7 * place for place, byte in enumerate(head[9:5:-1]))
    file.seek(tag)
    # The flags end in two set bits when a frame count and then a byte count follow.
    match = re.search(rb"(?:Xing|Info)\0\0\0[\x03\x07\x0b\x0f].{4}(.{4})", file.read(64), re.DOTALL)
    return int(0.95 * int.from_bytes(match[1], "big")) if match else 0
