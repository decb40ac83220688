"""Decoding recordings to mono float32 samples, a block at a time."""

import wave
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import av
import av.filter
import numpy as np
from av.audio.stream import AudioStream
from av.container import InputContainer

from torchcrowd.errors import InputError

BLOCK_SAMPLES = 2**18
# Playlist formats are left out: they would make FFmpeg open other files.
CONTAINERS = (
    "wav,w64,aiff,flac,ogg,mp3,mov,matroska,avi,caf,au,nsp,nistsphere,wv,ape,tta,aac,ac3,amr,asf,mpeg,mpegts,flv,"
    "ircam,voc,mxf,dv"
)
# Left to itself, FFmpeg searches a 16-bit WAV for hidden DTS, which makes opening it ten times slower.
OPEN_OPTIONS = {"protocol_whitelist": "file", "max_probe_packets": "1"}
EXACT_LENGTH_FORMATS = ("aiff", "flac", "ogg", "wv", "tta", "ape")
LENGTH_TOLERANCE = 0.1  # seconds; a lossy file's stated length includes its codec's delay and padding
UNKNOWN_RIFF_SIZE = 0x7FFF_0000  # recorders that stream write a size at least this large


@dataclass(frozen=True)
class Clip:
    """A recording or a span of one, in seconds. `channel` counts from 0 (None mixes all); `low` and `high` are Hz."""

    item: str
    path: Path
    start: float | None = None
    end: float | None = None
    channel: int | None = None
    low: float | None = None
    high: float | None = None

    def seconds(self, info: "AudioInfo") -> float:
        return (info.seconds if self.end is None else self.end) - (self.start or 0.0)


@dataclass(frozen=True)
class AudioInfo:
    """What a file's header says."""

    rate: int
    channels: int
    seconds: float


class NoSoundtrackError(InputError):
    """The file is readable but holds no audio."""


@contextmanager
def open_media(path: Path) -> Iterator[InputContainer]:
    """Open a local audio or video file. FFmpeg's failures, while decoding too, become `InputError`."""
    if not path.is_file():
        raise InputError(f"{path}: no such file.")
    if not path.stat().st_size:
        raise InputError(f"{path}: the file is empty.")
    limits = OPEN_OPTIONS | {"format_whitelist": CONTAINERS}
    try:
        with av.open(f"file:{path.absolute()}", "r", container_options=limits, metadata_errors="replace") as container:
            yield container
    except av.FFmpegError as error:
        raise InputError(f"{path}: not audio or video, or damaged ({error.strerror}).") from error


def audio_stream(container: InputContainer, path: Path) -> AudioStream:
    if not container.streams.audio:
        raise NoSoundtrackError(f"{path}: the file has no soundtrack.")
    stream = container.streams.audio[0]
    if stream.codec_context is None or not stream.rate:
        raise InputError(f"{path}: not audio, or in a codec that cannot be decoded.")
    return stream


def probe(path: Path) -> AudioInfo:
    """Read a file's header, and check that the file is as long as the header says."""
    with open_media(path) as container:
        stream = audio_stream(container, path)
        if stream.duration and stream.time_base:
            seconds = float(stream.duration * stream.time_base)
        else:
            seconds = (container.duration or 0) / av.time_base
        if _is_truncated(container, stream, path):
            raise InputError(f"{path}: the file is shorter than its header says; copy or export it again.")
        if not seconds:  # written as a stream, so the header never got the length
            seconds = sum(frame.samples for frame in container.decode(stream)) / stream.rate
        return AudioInfo(_recorded_rate(stream), stream.layout.nb_channels, seconds)


def stream_audio(path: Path, rate: int | None = None, channel: int | None = None) -> Iterator[np.ndarray]:
    """The whole file as consecutive mono blocks, at `rate` or else at its own rate."""
    with open_media(path) as container:
        stream = audio_stream(container, path)
        rate, count = rate or _recorded_rate(stream), 0
        for _, block in decoded_blocks(container, stream, path, rate, channel):
            if not np.isfinite(block).all():
                raise InputError(f"{path}: some samples are NaN or infinite. Export the recording again.")
            count += len(block)
            yield block
        _check_complete(container, stream, path, count / rate)


def decoded_blocks(
    container: InputContainer,
    stream: AudioStream,
    path: Path,
    rate: int,
    channel: int | None,
    seek: float = 0.0,
    size: int = BLOCK_SAMPLES,
) -> Iterator[tuple[float, np.ndarray]]:
    """(time stamp, `size` mono samples), from a little before `seek` seconds. Use it inside `open_media`.

    FFmpeg's own source filter decodes a whole block without the GIL, so threads can decode side by side.
    """
    if channel is not None and channel >= stream.layout.nb_channels:
        raise InputError(f"{path}: there is no channel {channel + 1}; it has {stream.layout.nb_channels}.")
    graph = av.filter.Graph()
    graph.threads = 1
    source = graph.add(
        "amovie",
        filename=f"file:{path.absolute()}",
        format_name=container.format.name.split(",")[0],  # it opens the file anew: keep it to the allowed format
        format_opts=":".join(f"{name}={value}" for name, value in OPEN_OPTIONS.items()),
        stream_index=str(stream.index),
        seek_point=str(seek),
        dec_threads="1",
    )
    convert = graph.add("aformat", sample_fmts="flt", sample_rates=str(rate))
    graph.link_nodes(source, convert, graph.add("abuffersink")).configure()
    graph.set_audio_frame_size(size)
    with suppress(EOFError):
        while isinstance(block := graph.pull(), av.AudioFrame):
            samples = block.to_ndarray().reshape(block.samples, -1)
            mono = samples.mean(1) if channel is None and samples.shape[1] > 1 else samples[:, channel or 0].copy()
            yield block.time or 0.0, mono


def read_clips(clips: Sequence[Clip], rate: int | None = None) -> Iterator[tuple[int, np.ndarray]]:
    """(position in `clips`, samples), file by file. A file is decoded once, and only open spans stay in memory.

    Without `rate`, each clip comes at its file's own rate. A span is cut short where its file ends.
    """
    by_source: dict[tuple[Path, int | None], list[int]] = defaultdict(list)
    for position, clip in enumerate(clips):
        by_source[clip.path, clip.channel].append(position)
    for (path, channel), positions in by_source.items():
        file_rate = rate or probe(path).rate
        spans = sorted((*_sample_span(clips[position], file_rate), position) for position in positions)
        yield from _cut_spans(stream_audio(path, file_rate, channel), spans)


def read_audio(clip: Clip, rate: int | None = None) -> np.ndarray:
    """One clip's samples."""
    return next(read_clips([clip], rate))[1]


def write_wav(path: Path, samples: np.ndarray, rate: int) -> None:
    """Write mono samples in [-1, 1] as 16-bit PCM."""
    with wave.open(str(path), "wb") as file:
        file.setnchannels(1)
        file.setsampwidth(2)
        file.setframerate(rate)
        file.writeframes(np.round(np.clip(samples, -1, 1) * 32767).astype("<i2").tobytes())


def _recorded_rate(stream: AudioStream) -> int:
    """Opus always decodes to 48 kHz, but its header keeps the rate that was recorded (RFC 7845, section 5.1)."""
    header = stream.codec_context.extradata or b""
    recorded = int.from_bytes(header[12:16], "little") if header.startswith(b"OpusHead") else 0
    return min(recorded or stream.rate, stream.rate)


def _is_truncated(container: InputContainer, stream: AudioStream, path: Path) -> bool:
    """FFmpeg reads a cut WAV or FLAC file without complaint, though their headers give the true length."""
    if container.format.name == "wav":
        with path.open("rb") as file:
            header = file.read(8)
        declared = int.from_bytes(header[4:], "little")
        return header.startswith(b"RIFF") and path.stat().st_size < declared < UNKNOWN_RIFF_SIZE
    if container.format.name == "flac" and stream.duration:
        if stream.duration > 10 * stream.rate:
            container.seek(stream.duration - stream.rate, stream=stream)
        ends = [packet.pts + (packet.duration or 0) for packet in container.demux(stream) if packet.pts is not None]
        return max(ends, default=0) < stream.duration
    return False


def _check_complete(container: InputContainer, stream: AudioStream, path: Path, decoded: float) -> None:
    """The source filter takes a read error for the end of the file, and FFmpeg skips damaged FLAC and Ogg data."""
    stated = float(stream.duration * stream.time_base) if stream.duration and stream.time_base else np.inf
    if decoded >= stated - LENGTH_TOLERANCE:
        return
    deque(container.demux(stream), maxlen=0)  # meets the read error, if there was one
    if container.format.name in EXACT_LENGTH_FORMATS and stated < np.inf:
        raise InputError(
            f"{path}: damaged; only {decoded:.2f} s of {stated:.2f} s can be read. Copy or export it again."
        )


def _sample_span(clip: Clip, rate: int) -> tuple[int, float]:
    return round((clip.start or 0.0) * rate), np.inf if clip.end is None else round(clip.end * rate)


def _cut_spans(blocks: Iterator[np.ndarray], spans: list[tuple[int, float, int]]) -> Iterator[tuple[int, np.ndarray]]:
    """Cut (first sample, end, key) spans, sorted by their start, out of a stream of blocks."""
    waiting = spans[::-1]
    pieces: dict[tuple[int, float, int], list[np.ndarray]] = {}
    offset = 0
    for block in blocks:
        while waiting and waiting[-1][0] < offset + len(block):
            pieces[waiting.pop()] = []
        for span in list(pieces):
            first, end, key = span
            pieces[span].append(block[max(first - offset, 0) : int(np.clip(end - offset, 0, len(block)))])
            if end <= offset + len(block):
                yield key, np.concatenate(pieces.pop(span))
        if not waiting and not pieces:
            return
        offset += len(block)
    for span in [*pieces, *waiting]:
        yield span[2], np.concatenate([np.zeros(0, np.float32), *pieces.get(span, [])])
