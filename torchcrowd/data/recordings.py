"""Checking every recording before long work starts."""

from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from torchcrowd.data.audio import (
    AudioInfo,
    Clip,
    NoSoundtrackError,
    audio_stream,
    open_media,
    probe,
    read_clips,
    stream_audio,
)
from torchcrowd.data.options import AudioOptions
from torchcrowd.data.video import is_video, video_seconds
from torchcrowd.errors import InputError, listing

SILENCE = 1e-7  # of full scale: under one step of 24-bit audio, and above what lossy codecs make of zeros
SPAN_TOLERANCE = 0.05  # seconds; annotation tools round times, and lossy codecs pad
_MOST_LISTED = 1000


@dataclass(frozen=True)
class Recordings:
    """The usable clips, their positions among those given, and each one's file. No soundtrack means a rate of 0."""

    clips: list[Clip]
    infos: list[AudioInfo]
    positions: list[int]
    notes: list[str]


def check_recordings(
    clips: Sequence[Clip], options: AudioOptions, inspect: Callable[[Path], AudioInfo] = probe
) -> Recordings:
    """List every bad clip in one `InputError`, or leave them out under --skip_bad.

    `inspect` reads a file's header or raises `InputError`. If it gives a rate of 0, only spans are checked.
    """
    by_file = defaultdict(list)
    for position, clip in enumerate(clips):
        by_file[clip.path].append(position)
    faults: list[str] = []
    usable: dict[int, AudioInfo] = {}
    for path, positions in by_file.items():
        try:
            info = inspect(path)
            if info.rate and options.skip_bad:  # damage inside a file shows only on decoding
                deque(stream_audio(path), maxlen=0)
            found = _clip_faults([clips[position] for position in positions], info, options)
        except InputError as error:
            faults.append(str(error))
            continue
        except OSError as error:
            faults.append(f"{path}: cannot be read ({error.strerror}).")
            continue
        faults += [fault for fault in found if fault]
        usable |= {position: info for position, fault in zip(positions, found, strict=True) if not fault}
    bad = len(clips) - len(usable)
    listed = "".join(f"\n  {fault}" for fault in faults[:_MOST_LISTED])
    listed += f"\n  and {len(faults) - _MOST_LISTED:,} more" if len(faults) > _MOST_LISTED else ""
    if bad and not (options.skip_bad and usable):
        remedy = f", or pass --skip_bad true to go on with the other {len(usable):,}" if usable else ""
        raise InputError(f"{bad:,} of {len(clips):,} clips cannot be used:{listed}\nMend or remove them{remedy}.")
    kept = sorted(usable)
    notes = [f"{bad:,} bad clips are left out:{listed}"] if bad else []
    return Recordings([clips[position] for position in kept], [usable[position] for position in kept], kept, notes)


def probe_audio_or_video(path: Path) -> AudioInfo:
    """As `probe`, but a video without a soundtrack, or a folder of its frames, has a rate of 0."""
    if path.is_dir():
        return AudioInfo(0, 0, video_seconds(path))
    try:
        return probe(path)
    except NoSoundtrackError:
        return AudioInfo(0, 0, video_seconds(path))


def soundtrack_notes(clips: Sequence[Clip], infos: Sequence[AudioInfo]) -> list[str]:
    mute = [clip.item for clip, info in zip(clips, infos, strict=True) if not info.rate]
    return [f"{len(mute):,} videos have no soundtrack, so no audio features ({listing(mute, 5)})."] if mute else []


def _clip_faults(clips: list[Clip], info: AudioInfo, options: AudioOptions) -> list[str | None]:
    """What is wrong with each clip of one file."""
    faults = [_span_fault(clip, info, options) for clip in clips]
    sound = [position for position, fault in enumerate(faults) if fault is None]
    for position, silent in zip(sound, find_silent([clips[position] for position in sound], info), strict=True):
        if silent:
            faults[position] = "it is silent."
    return [fault and f"{_name(clip)}: {fault}" for clip, fault in zip(clips, faults, strict=True)]


def _name(clip: Clip) -> str:
    return str(clip.path) if clip.start is None else f"{clip.path}, item {clip.item} at {clip.start:g} s"


def _span_fault(clip: Clip, info: AudioInfo, options: AudioOptions) -> str | None:
    start, end = clip.start or 0.0, info.seconds if clip.end is None else clip.end
    if max(start, end) > info.seconds + SPAN_TOLERANCE:
        return f"the span reaches {max(start, end):g} s, outside the file's {info.seconds:g} s. Times are seconds."
    seconds = max(min(end, info.seconds) - start, 0)
    if seconds <= 0:
        return "it has no length."
    if info.rate and (samples := round(seconds * info.rate)) < options.min_samples:
        return f"it is too short: {samples} samples, against --min_samples {options.min_samples}."
    if info.rate and clip.channel is not None and clip.channel >= info.channels:
        return f"there is no channel {clip.channel + 1}; the file has {info.channels}."
    return None


def find_silent(clips: list[Clip], info: AudioInfo) -> list[bool]:
    """Which of one file's clips never vary. A video is never silent: its pictures may be what is wanted."""
    if not clips or not info.rate or is_video(clips[0].path):
        return [False] * len(clips)
    if all(clip.start is None and clip.end is None and clip.channel is None for clip in clips):
        return [_file_is_silent(clips[0].path)] * len(clips)
    silent = {position: not _varies(samples) for position, samples in read_clips(clips)}
    return [silent[position] for position in range(len(clips))]


def _file_is_silent(path: Path) -> bool:
    """Most files are settled by their first few milliseconds. Floating-point ones are read through, for NaN."""
    with open_media(path) as container:
        stream = audio_stream(container, path)
        if not stream.codec_context.name.startswith("pcm_f"):
            return not any(_varies(frame.to_ndarray()) for frame in container.decode(stream))
    return not sum(map(_varies, stream_audio(path)))


def _varies(samples: np.ndarray) -> bool:
    return bool(samples.size) and float(samples.max()) - float(samples.min()) > SILENCE
