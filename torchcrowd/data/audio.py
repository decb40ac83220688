"""Decoding recordings to mono float32 samples, a block at a time."""

import gc
import sys
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import Any

import av
import av.filter
import numpy as np

from torchcrowd.data import media
from torchcrowd.data.media import AudioInfo as AudioInfo
from torchcrowd.data.media import Clip, find_soundtrack, probe
from torchcrowd.errors import InputError

BLOCK_SAMPLES = 2**18
SEEK_BLOCK_SAMPLES = 32_000
NO_SAMPLES = np.zeros(0, np.float32)
# FFmpeg's default filter is a quarter as long and dulls the top of the band, so features would tell
# a file's rate.
RESAMPLER_TAPS = 128
EXACT_LENGTH_FORMATS = ("aiff", "flac", "ogg", "wv", "tta", "ape", "nistsphere")
LENGTH_TOLERANCE = 0.1  # seconds; a lossy file's stated length includes its codec's padding
# A broadcast's clock starts anew where two recordings were joined. A jump back, or of over so many
# seconds, is a join.
JOINED_FORMATS = ("mpeg", "mpegts")
MAX_GAP = 10
# A correlation between channels at which mixing would lose three quarters of their power.
OPPOSED = -0.5
POLARITY_PROBES = 8
POLARITY_SAMPLES = 2**16
POLARITY_STRIDE = 7
PREROLL_SECONDS = 0.2  # lossy codecs need some frames to settle after a seek
MAX_KEPT_BYTES = 2**29


class _KeptSamples(dict):
    """By path, channel, rate, and span in samples."""

    free_bytes = MAX_KEPT_BYTES

    def __reduce__(self) -> tuple:
        """A clip that is sent to a worker must not take every clip's samples along."""
        return _KeptSamples, ()


@dataclass(frozen=True)
class _KeptClip(Clip):
    kept: _KeptSamples = field(kw_only=True, compare=False, repr=False)


def keeping_samples(clips: Sequence[Clip]) -> list[Clip]:
    """The clips, for work that reads them many times. Their files must not change meanwhile.

    They carry their samples from the first reading at each rate that is named, up to
    `MAX_KEPT_BYTES` in all. A reading without a rate uses those, and keeps none of its own.
    """
    kept = _KeptSamples()
    return [_KeptClip(**vars(clip), kept=kept) for clip in clips]


def read_audio(clip: Clip, rate: int | None = None) -> np.ndarray:
    """One clip's samples."""
    return next(read_clips([clip], rate))[1]


def read_clips(clips: Sequence[Clip], rate: int | None = None) -> Iterator[tuple[int, np.ndarray]]:
    """(position in `clips`, samples), file by file.

    A file is decoded once, and only open spans stay in memory. Without `rate`, each clip comes at
    its file's own rate. A span is cut short where its file ends.
    """
    by_source = defaultdict(list)
    for position, clip in enumerate(clips):
        by_source[clip.path, clip.channel].append(position)
    for (path, channel), positions in by_source.items():
        file_rate = rate or probe(path).rate
        missing = {}
        for position in positions:
            clip = clips[position]
            span = _sample_span(clip, file_rate)
            key = path, channel, file_rate, span
            if isinstance(clip, _KeptClip) and key in clip.kept:
                yield position, clip.kept[key].copy()
            else:
                missing[position] = span
        for position, samples in cut_spans(stream_audio(path, file_rate, channel), missing):
            clip = clips[position]
            if rate and isinstance(clip, _KeptClip) and samples.nbytes <= clip.kept.free_bytes:
                clip.kept[path, channel, file_rate, missing[position]] = samples.copy()
                clip.kept.free_bytes -= samples.nbytes
            yield position, samples


def stream_clip(clip: Clip, rate: int) -> Iterator[np.ndarray]:
    """One clip as consecutive blocks, for a clip too long to hold."""
    first, end = _sample_span(clip, rate)
    offset = 0
    for block in stream_audio(clip.path, rate, clip.channel):
        if offset >= end:
            return
        if offset + len(block) > first:
            yield _within(block, first - offset, end - offset)
        offset += len(block)


def stream_audio(
    path: Path, rate: int | None = None, channel: int | None = None
) -> Iterator[np.ndarray]:
    """The whole file as consecutive mono blocks, at `rate` or else at its own rate."""
    rate = rate or probe(path).rate
    count = 0
    for _, block in _timed_blocks(path, rate, channel):
        if not np.isfinite(block).all():
            raise InputError(
                f"{path}: some samples are NaN or infinite. Export the recording again."
            )
        count += len(block)
        yield block
    _check_complete(path, count / rate)


def seek_audio(clip: Clip, rate: int) -> np.ndarray:
    """A short clip's samples.

    Seeks, so it is quick in a long file but exact only to the container's time stamps.
    """
    return np.concatenate([NO_SAMPLES, *seek_blocks(clip, rate)])


def seek_blocks(clip: Clip, rate: int) -> Iterator[np.ndarray]:
    """`seek_audio` as consecutive blocks, some of which may be empty."""
    start = clip.offset
    end = probe(clip.path).seconds if clip.end is None else clip.end
    seek = max(start - PREROLL_SECONDS, 0.0)
    offset = given = 0
    try:
        for time, block in _timed_blocks(clip.path, rate, clip.channel, seek, SEEK_BLOCK_SAMPLES):
            if not offset:
                first, last = round((start - time) * rate), round((end - time) * rate)
            part = _within(block, first - offset, last - offset)
            yield part
            offset += len(block)
            given += len(part)
            if offset >= last:
                return
    except InputError:
        # FFmpeg cannot seek near the end of some undamaged FLAC files. Real damage is met again.
        yield from stream_clip(replace(clip, start=start + given / rate), rate)


def write_wav(path: Path, samples: np.ndarray, rate: int) -> None:
    """Write mono samples in [-1, 1] as 16-bit PCM."""
    from scipy.io import wavfile  # few commands need it

    wavfile.write(path, rate, np.round(np.clip(samples, -1, 1) * 32767).astype("<i2").ravel())


def _timed_blocks(
    path: Path, rate: int, channel: int | None, seek: float = 0.0, size: int = BLOCK_SAMPLES
) -> Iterator[tuple[float, np.ndarray]]:
    """(seconds into the file, `size` mono samples), from a little before `seek` seconds."""
    track = find_soundtrack(path)
    info = track.info
    if channel is not None and channel >= info.channels:
        raise InputError(f"{path}: there is no channel {channel + 1}; it has {info.channels}.")
    filters = {}
    if info.channels > 1:
        mean = _mixture(path, media.file_version(path)) if channel is None else f"c{channel}"
        filters = {"aformat": "sample_fmts=fltp", "pan": f"mono|c0<{mean}"}
    # The resampler gives nothing at all for a file shorter than its filter.
    taps = np.clip(int(info.seconds * min(rate, info.rate) / 2), 1, RESAMPLER_TAPS)
    resampling = f"{rate}:out_sample_fmt=flt:filter_size={taps}:cutoff=1"
    if track.format in media.TIMED_FORMATS:  # silence fills a gap, and the time before it begins
        resampling += f":async=1:min_hard_comp={media.STAMP_TOLERANCE}"
        if seek < track.delay:
            resampling += f":first_pts={round(track.origin * track.decoded_rate)}"
    with media.refusing_damage(path):
        for block in _filtered(path, seek, size, filters | {"aresample": resampling}):
            yield (block.time or 0.0) - track.origin, block.to_ndarray()[0].copy()


def _filtered(
    path: Path, seek: float, size: int, filters: dict[str, str]
) -> Iterator[av.AudioFrame]:
    """Blocks of `size` samples through FFmpeg's `filters`, which are names with their arguments.

    Its own source filter decodes a whole block without the GIL, so threads work side by side.
    """
    graph = av.filter.Graph()
    graph.threads = 1
    try:
        source = _source(graph, path, seek)
        steps = [graph.add(name, arguments) for name, arguments in filters.items()]
        graph.link_nodes(source, *steps, graph.add("abuffersink")).configure()
        graph.set_audio_frame_size(size)
        if path in media.IN_MEMORY:
            _push_samples(source, path, seek)
        while isinstance(block := graph.pull(), av.AudioFrame):
            yield block
    except EOFError:
        return
    finally:
        # The graph has no `close`, and it and its filters hold each other until a collection. Over
        # 600 files, up to 221 descriptors were open (macOS allows 256); with this, 6.
        for held in gc.get_referents(graph):
            if type(held) is dict:
                held.clear()


def _source(graph: av.filter.Graph, path: Path, seek: float) -> Any:
    track = find_soundtrack(path)
    if path in media.IN_MEMORY:
        rate, channels = track.info.rate, track.info.channels
        return graph.add("abuffer", f"1/{rate}:{rate}:flt:{channels}c")
    options = [f"{name}={value}" for name, value in media.open_options(path).items()]
    return graph.add(
        "amovie",
        filename=f"file:{path.absolute()}",
        format_name=track.format,  # it opens the file anew: keep it to the allowed format
        format_opts=":".join(options),
        stream_index=str(track.index),
        seek_point=str(seek),
        discontinuity=str(MAX_GAP if track.format in JOINED_FORMATS else 0),
        dec_threads="1",
    )


def _push_samples(source: Any, path: Path, seek: float) -> None:
    samples, rate = media.IN_MEMORY[path]
    for first in range(round(seek * rate), len(samples), BLOCK_SAMPLES):
        block = samples[first : first + BLOCK_SAMPLES].reshape(1, -1)
        frame = av.AudioFrame.from_ndarray(block, "flt", f"{samples.shape[1]}c")
        frame.sample_rate, frame.pts = rate, first
        source.push(frame)
    source.push(None)


@lru_cache(maxsize=2**17)
def _mixture(path: Path, version: tuple[int, ...]) -> str:
    """The channels' sum, as FFmpeg's `pan` writes it.

    Those in opposite phase would cancel, so are subtracted.
    """
    info = find_soundtrack(path).info
    seeks, blocks = np.arange(POLARITY_PROBES) * info.seconds / POLARITY_PROBES, 1
    if info.seconds * info.rate <= POLARITY_PROBES * POLARITY_SAMPLES:  # read it all in one go
        seeks, blocks = seeks[:1], POLARITY_PROBES
    products = np.zeros((info.channels, info.channels))
    for seek in seeks:
        frames = _filtered(path, seek, POLARITY_SAMPLES, {"aformat": "sample_fmts=flt"})
        # The reading proper reports any damage, and NaN.
        with suppress(av.FFmpegError), np.errstate(all="ignore"):
            for block in islice(frames, blocks):
                values = block.to_ndarray().reshape(-1, info.channels)[::POLARITY_STRIDE].T.copy()
                values -= values.mean(1, keepdims=True)
                products += np.einsum("it,jt->ij", values, values)
    power = products.diagonal()
    loudest = power.argmax()
    opposed = products[loudest] < OPPOSED * np.sqrt(power[loudest] * power)
    signs = np.where(opposed == opposed[0], "+", "-")
    return "c0" + "".join(f"{signs[channel]}c{channel}" for channel in range(1, info.channels))


def _check_complete(path: Path, decoded: float) -> None:
    """FFmpeg takes a read error for the end of the file, and skips damaged FLAC and Ogg data."""
    track = find_soundtrack(path)
    if decoded >= track.stated - LENGTH_TOLERANCE:
        return
    with media.open_media(path) as container:
        # Meets the read error, if there was one.
        deque(container.demux(media.audio_stream(container, path)), maxlen=0)
    if track.format in EXACT_LENGTH_FORMATS and track.stated < np.inf:
        raise InputError(
            f"{path}: damaged; only {decoded:.2f} s of {track.stated:.2f} s can be read. Copy or "
            "export it again."
        )


def _within(block: np.ndarray, first: int, end: int) -> np.ndarray:
    return block[max(first, 0) : max(end, 0)]


def _sample_span(clip: Clip, rate: int) -> tuple[int, int]:
    end = sys.maxsize if clip.end is None else round(clip.end * rate)
    return round(clip.offset * rate), end


def cut_spans(
    blocks: Iterator[np.ndarray], spans: Mapping[Any, tuple[int, int]]
) -> Iterator[tuple[Any, np.ndarray]]:
    """Each key and its (first sample, end) of a stream, which is read no further than needed."""
    waiting = sorted(spans, key=spans.__getitem__)[::-1]
    pieces: dict[int, list[np.ndarray]] = {}
    offset = 0
    while (waiting or pieces) and (block := next(blocks, None)) is not None:
        while waiting and spans[waiting[-1]][0] < offset + len(block):
            pieces[waiting.pop()] = []
        for key in list(pieces):
            first, end = spans[key]
            pieces[key].append(_within(block, first - offset, end - offset))
            if end <= offset + len(block):
                yield key, np.concatenate(pieces.pop(key))
        offset += len(block)
    for key in [*pieces, *waiting]:
        yield key, np.concatenate(pieces.get(key, [NO_SAMPLES]))
