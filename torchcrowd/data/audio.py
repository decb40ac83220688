"""Decoding recordings to mono float32 samples, a block at a time."""

import gc
import wave
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import av
import av.filter
import numpy as np
from av.audio.stream import AudioStream
from av.container import InputContainer
from av.filter.context import FilterContext

from torchcrowd.data.truncation import is_cut_short, packets_end_early
from torchcrowd.errors import InputError

BLOCK_SAMPLES = 2**18
# Playlist formats are left out: they would make FFmpeg open other files.
CONTAINERS = (
    "wav,w64,aiff,flac,ogg,mp3,mov,matroska,avi,caf,au,nsp,nistsphere,wv,ape,tta,aac,ac3,amr,asf,mpeg,mpegts,flv,"
    "ircam,voc,mxf,dv"
)
# Left to itself, FFmpeg searches a 16-bit WAV for hidden DTS, which makes opening it ten times slower.
OPEN_OPTIONS = {"protocol_whitelist": "file", "max_probe_packets": "1"}
# Recorders write tags in any code page. PyAV 19 always bears them; 18, the last for Python 3.11, must be told to.
LENIENT_TAGS: dict[str, Any] = {"metadata_errors": "replace"} if av.__version__.startswith("18.") else {}
# FFmpeg's default filter is a quarter as long and dulls the top of the band, so features would tell a file's rate.
RESAMPLER_TAPS = 128
EXACT_LENGTH_FORMATS = ("aiff", "flac", "ogg", "wv", "tta", "ape")
LENGTH_TOLERANCE = 0.1  # seconds; a lossy file's stated length includes its codec's delay and padding
MAX_CHANNELS = 64  # FFmpeg's limit for mixing
# In these, sound may start late or have gaps. In the others, a jump in the time stamps is damage.
TIMED_FORMATS = ("mov", "matroska", "avi", "asf", "flv", "mxf", "mpeg", "mpegts")
STAMP_TOLERANCE = 0.03  # seconds; containers round their stamps
# A broadcast's clock starts anew where two recordings were joined. A jump back, or of over so many seconds, is a join.
JOINED_FORMATS, LONGEST_GAP = ("mpeg", "mpegts"), 10
OPPOSED = -0.5  # a correlation between channels at which mixing would lose three quarters of their power
POLARITY_PLACES, POLARITY_SAMPLES, POLARITY_STRIDE = 8, 2**16, 7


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


@dataclass(frozen=True)
class _Soundtrack:
    """Where a file's audio is. `stated` is the length that its own stream declares, or infinity.

    `origin` is the time stamp at which the file begins, and `delay` the seconds from then to its first sound.
    """

    info: AudioInfo
    format: str
    index: int
    stated: float
    origin: float
    delay: float
    decoded_rate: int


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
    with (
        _refusing(path),
        av.open(f"file:{path.absolute()}", "r", container_options=limits, **LENIENT_TAGS) as container,
    ):
        yield container


def audio_stream(container: InputContainer, path: Path) -> AudioStream:
    if not container.streams.audio:
        raise NoSoundtrackError(f"{path}: the file has no soundtrack.")
    stream = container.streams.audio[0]
    if stream.codec_context is None or not stream.codec_context.rate:
        raise InputError(f"{path}: not audio, or in a codec that cannot be decoded.")
    return stream


def probe(path: Path) -> AudioInfo:
    """Read a file's header, and check that the file is as long as the header says."""
    return _soundtrack(path).info


def stream_audio(path: Path, rate: int | None = None, channel: int | None = None) -> Iterator[np.ndarray]:
    """The whole file as consecutive mono blocks, at `rate` or else at its own rate."""
    rate, count = rate or probe(path).rate, 0
    for _, block in timed_blocks(path, rate, channel):
        if not np.isfinite(block).all():
            raise InputError(f"{path}: some samples are NaN or infinite. Export the recording again.")
        count += len(block)
        yield block
    _check_complete(path, count / rate)


def stream_clip(clip: Clip, rate: int) -> Iterator[np.ndarray]:
    """One clip as consecutive blocks, for a clip too long to hold."""
    (first, end), offset = _sample_span(clip, rate), 0
    for block in stream_audio(clip.path, rate, clip.channel):
        if offset >= end:
            return
        if offset + len(block) > first:
            yield _within(block, first - offset, end - offset)
        offset += len(block)


def timed_blocks(
    path: Path, rate: int, channel: int | None, seek: float = 0.0, size: int = BLOCK_SAMPLES
) -> Iterator[tuple[float, np.ndarray]]:
    """(seconds from the file's beginning, `size` mono samples), from a little before `seek` seconds.

    FFmpeg's own source filter decodes, mixes and resamples a whole block without the GIL, so threads work side by side.
    """
    track = _soundtrack(path)
    channels = track.info.channels
    if channel is not None and channel >= channels:
        raise InputError(f"{path}: there is no channel {channel + 1}; it has {channels}.")
    with _refusing(path), _filter_graph() as graph, suppress(EOFError):
        mixing = []
        if channels > 1:
            mean = _mixture(path, _version(path)) if channel is None else f"c{channel}"
            mixing = [graph.add("aformat", sample_fmts="fltp"), graph.add("pan", f"mono|c0<{mean}")]
        # The resampler gives nothing at all for a file shorter than its filter.
        taps = np.clip(int(track.info.seconds * min(rate, track.info.rate) / 2), 1, RESAMPLER_TAPS)
        resampling = f"{rate}:out_sample_fmt=flt:filter_size={taps}:cutoff=1{_timing(track, seek)}"
        source, sink = _source(graph, path, seek), graph.add("abuffersink")
        graph.link_nodes(source, *mixing, graph.add("aresample", resampling), sink).configure()
        graph.set_audio_frame_size(size)
        while isinstance(block := graph.pull(), av.AudioFrame):
            yield (block.time or 0.0) - track.origin, block.to_ndarray()[0].copy()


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


@contextmanager
def _refusing(path: Path) -> Iterator[None]:
    try:
        yield
    except av.FFmpegError as error:
        raise InputError(f"{path}: not audio or video, or damaged ({error.strerror}). Export it again.") from error


@contextmanager
def _filter_graph() -> Iterator[av.filter.Graph]:
    """PyAV's graph has no `close`, and it and its filters hold each other, which would keep every file open."""
    graph = av.filter.Graph()
    graph.threads = 1
    try:
        yield graph
    finally:
        for filters in gc.get_referents(graph):
            if type(filters) is dict:
                filters.clear()


def _source(graph: av.filter.Graph, path: Path, seek: float) -> FilterContext:
    track = _soundtrack(path)
    return graph.add(
        "amovie",
        filename=f"file:{path.absolute()}",
        format_name=track.format,  # it opens the file anew: keep it to the allowed format
        format_opts=":".join(f"{name}={value}" for name, value in OPEN_OPTIONS.items()),
        stream_index=str(track.index),
        seek_point=str(seek),
        discontinuity=str(LONGEST_GAP if track.format in JOINED_FORMATS else 0),
        dec_threads="1",
    )


def _timing(track: _Soundtrack, seek: float) -> str:
    """The resampler's options that put silence where a soundtrack has not begun, or has a gap."""
    if track.format not in TIMED_FORMATS:
        return ""
    filling = f":async=1:min_hard_comp={STAMP_TOLERANCE}"
    return f"{filling}:first_pts={round(track.origin * track.decoded_rate)}" if seek < track.delay else filling


@lru_cache(maxsize=2**17)
def _mixture(path: Path, version: tuple[int, ...]) -> str:
    """The channels' sum, as FFmpeg's `pan` writes it. Those in opposite phase would cancel, so are subtracted."""
    info = _soundtrack(path).info
    wanted = POLARITY_PLACES * POLARITY_SAMPLES
    if info.seconds * info.rate <= wanted:
        products = _channel_products(path, 0.0, wanted)
    else:
        places = np.arange(POLARITY_PLACES) * info.seconds / POLARITY_PLACES
        products = np.sum([_channel_products(path, seek, POLARITY_SAMPLES) for seek in places], axis=0)
    power = products.diagonal()
    loudest = power.argmax()
    opposed = products[loudest] < OPPOSED * np.sqrt(power[loudest] * power)
    return "c0" + "".join(f"{'+' if opposed[k] == opposed[0] else '-'}c{k}" for k in range(1, info.channels))


def _channel_products(path: Path, seek: float, samples: int) -> np.ndarray:
    """[channels, channels]: sums of products over a thinned run of about so many samples, from `seek` seconds."""
    channels = _soundtrack(path).info.channels
    products = np.zeros((channels, channels))
    # The reading proper reports any damage, and NaN.
    with _filter_graph() as graph, suppress(EOFError, av.FFmpegError), np.errstate(all="ignore"):
        source, sink = _source(graph, path, seek), graph.add("abuffersink")
        graph.link_nodes(source, graph.add("aformat", sample_fmts="flt"), sink).configure()
        graph.set_audio_frame_size(POLARITY_SAMPLES)
        while samples > 0 and isinstance(block := graph.pull(), av.AudioFrame):
            values = block.to_ndarray().reshape(-1, channels)[::POLARITY_STRIDE].T.copy()
            values -= values.mean(1, keepdims=True)
            products += np.einsum("it,jt->ij", values, values)
            samples -= block.samples
    return products


def _soundtrack(path: Path) -> _Soundtrack:
    """Opening a short file costs as much as decoding it, so its header is remembered until the file changes."""
    return read_header(path, _version(path))


def _version(path: Path) -> tuple[int, ...]:
    if not path.is_file():
        raise InputError(f"{path}: no such file.")
    status = path.stat()
    return status.st_ino, status.st_size, status.st_ctime_ns


@lru_cache(maxsize=2**17)
def read_header(path: Path, version: tuple[int, ...]) -> _Soundtrack:
    """`version` only tells the remembered headers of one path apart."""
    with open_media(path) as container:
        stream = audio_stream(container, path)
        if (channels := stream.codec_context.layout.nb_channels) > MAX_CHANNELS:
            raise InputError(f"{path}: it has over {MAX_CHANNELS} channels. Export those that you need.")
        stated = float(stream.duration * stream.time_base) if stream.duration and stream.time_base else None
        if is_cut_short(path) or packets_end_early(container):
            raise InputError(f"{path}: the file is shorter than its header says; copy or export it again.")
        kind, origin = container.format.name.split(",")[0], (container.start_time or 0) / av.time_base
        delay = float((stream.start_time or 0) * (stream.time_base or 0)) - origin
        if kind not in TIMED_FORMATS or delay < STAMP_TOLERANCE:
            origin, delay = origin + delay, 0.0
        stated = stated and stated + delay
        info = AudioInfo(_recorded_rate(stream), channels, _length(container, stream, stated))
        return _Soundtrack(info, kind, stream.index, stated or np.inf, origin, delay, stream.codec_context.rate)


def _length(container: InputContainer, stream: AudioStream, stated: float | None) -> float:
    # Raw AAC, and MP3 without an encoder's header, state no length: FFmpeg guesses it from the first frames' bit rate.
    if container.format.name == "aac" or (container.format.name == "mp3" and not stream.start_time):
        return float(sum(packet.duration or 0 for packet in container.demux(stream)) * (stream.time_base or 0))
    if seconds := stated or (container.duration or 0) / av.time_base:
        return seconds
    # It was written as a stream.
    return sum(frame.samples for frame in container.decode(stream)) / stream.codec_context.rate


def _recorded_rate(stream: AudioStream) -> int:
    """Opus always decodes to 48 kHz, but its header keeps the rate that was recorded (RFC 7845, section 5.1)."""
    header, decoded = stream.codec_context.extradata or b"", stream.codec_context.rate
    recorded = int.from_bytes(header[12:16], "little") if header.startswith(b"OpusHead") else 0
    return min(recorded or decoded, decoded)


def _check_complete(path: Path, decoded: float) -> None:
    """The source filter takes a read error for the end of the file, and FFmpeg skips damaged FLAC and Ogg data."""
    track = _soundtrack(path)
    if decoded >= track.stated - LENGTH_TOLERANCE:
        return
    with open_media(path) as container:
        deque(container.demux(audio_stream(container, path)), maxlen=0)  # meets the read error, if there was one
    if track.format in EXACT_LENGTH_FORMATS and track.stated < np.inf:
        raise InputError(
            f"{path}: damaged; only {decoded:.2f} s of {track.stated:.2f} s can be read. Copy or export it again."
        )


def _within(block: np.ndarray, first: int, end: float) -> np.ndarray:
    return block[max(first, 0) : int(min(max(end, 0), len(block)))]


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
            pieces[span].append(_within(block, first - offset, end - offset))
            if end <= offset + len(block):
                yield key, np.concatenate(pieces.pop(span))
        if not waiting and not pieces:
            return
        offset += len(block)
    for span in [*pieces, *waiting]:
        yield span[2], np.concatenate([np.zeros(0, np.float32), *pieces.get(span, [])])
