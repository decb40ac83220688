"""Containers that FFmpeg reads without complaint when cut, though their own structure shows the loss."""

import re
from pathlib import Path
from typing import BinaryIO, Literal

from av.container import InputContainer

_LONGEST_OGG_PAGE = 27 + 255 + 255 * 255
_OGG_PAGE = b"OggS\0"
_UNKNOWN_SIZE = 0x7F00_0000  # Programs that stream cannot go back to write the size, and put at least this.
_TAIL_SECONDS = 10


def is_cut_short(path: Path) -> bool:
    """Whether a file has fewer bytes than it declares. One that declares no size passes."""
    size = path.stat().st_size
    with path.open("rb") as file:
        return size < _declared_size(file, size)


def packets_end_early(container: InputContainer) -> bool:
    """FLAC and WavPack declare their samples, not their bytes. This reads to the container's end."""
    stream = container.streams.audio[0]
    if container.format.name not in ("flac", "wv") or not stream.duration:
        return False
    if stream.duration > _TAIL_SECONDS * stream.codec_context.rate:
        container.seek(stream.duration - stream.codec_context.rate, stream=stream)
    ends = (packet.pts + (packet.duration or 0) for packet in container.demux(stream) if packet.pts is not None)
    return max(ends, default=0) < stream.duration


def _declared_size(file: BinaryIO, size: int) -> int:
    """Sizes in headers leave out the header itself; so does this, which forgives a missing pad byte."""
    head = file.read(64)
    if head.startswith(b"RF64"):
        return int.from_bytes(head[20:28], "little", signed=True)
    if head.startswith(b"riff"):  # Wave64
        return _known(head[16:24], "little") - 8
    if head.startswith(b"RIFF"):
        return _known(head[4:8], "little")
    if head.startswith(b"FORMDS16"):  # NSP
        return _known(head[8:12], "little")
    if head.startswith(b"FORM"):  # AIFF
        return _known(head[4:8], "big")
    if head.startswith(b".snd"):
        return _known(head[8:12], "big")
    if segment := re.match(rb"\x1aE\xdf\xa3.*\x18S\x80g\x01(.{7})", head, re.DOTALL):  # Matroska and WebM
        return _known(segment[1], "big")
    if head.startswith(_OGG_PAGE):
        return _end_of_last_page(file, size)
    if head[4:8] == b"ftyp":
        return _end_of_media_box(file, size)
    if head.startswith((b"ID3", b"\xff")):
        return _mp3_size(file, head)
    return 0


def _known(field: bytes, order: Literal["little", "big"]) -> int:
    declared = int.from_bytes(field, order)
    return declared if declared < _UNKNOWN_SIZE else 0


def _end_of_last_page(file: BinaryIO, size: int) -> int:
    start = file.seek(max(0, size - _LONGEST_OGG_PAGE))
    tail = file.read()
    if (page := tail.rfind(_OGG_PAGE)) < 0:
        return 0
    segments = int.from_bytes(tail[page + 26 : page + 27], "big")
    return start + page + 27 + segments + sum(tail[page + 27 : page + 27 + segments])


def _end_of_media_box(file: BinaryIO, size: int) -> int:
    position = 0
    while position < size:
        file.seek(position)
        box = file.read(16)
        length = int.from_bytes(box[8:] if box[:4] == b"\0\0\0\1" else box[:4], "big")
        if length < 8:
            return 0
        position += length
        if box[4:8] == b"mdat":
            return position
    return 0


def _mp3_size(file: BinaryIO, head: bytes) -> int:
    """Only an MP3 with a Xing or Info frame states its size, and tags may have been removed since."""
    tag = 10 + sum(byte << 7 * place for place, byte in enumerate(head[9:5:-1])) if head.startswith(b"ID3") else 0
    file.seek(tag)
    # The flags end in two set bits when a frame count and then a byte count follow.
    match = re.search(rb"(?:Xing|Info)\0\0\0[\x03\x07\x0b\x0f].{4}(.{4})", file.read(64), re.DOTALL)
    return int(0.95 * int.from_bytes(match[1], "big")) if match else 0
