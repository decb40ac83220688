"""Which clips can be used: those that can be read, lie in their file, and are not silent."""

from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import compress
from pathlib import Path

import numpy as np

from torchcrowd.data import media
from torchcrowd.data.audio import AudioInfo, Clip, read_clips, stream_audio
from torchcrowd.data.cache import FeatureCache
from torchcrowd.data.frames import is_frame_file
from torchcrowd.data.options import AudioOptions
from torchcrowd.errors import InputError, Say, number_of

# Of full scale: under one step of 24-bit audio, and above what lossy codecs make of zeros.
SILENCE = 1e-7
MIN_SILENT_SAMPLES = 16  # fewer may be equal by chance, in any sound
SPAN_TOLERANCE = 0.05  # seconds; annotation tools round times, and lossy codecs pad
CHECKING_THREADS = 2  # FFmpeg opens a file without the GIL, but the rest of a check holds it
_MAX_LISTED = 1000


def usable_clips(
    clips: Sequence[Clip],
    options: AudioOptions,
    warn: Say,
    inspect: Callable[[Path], AudioInfo],
) -> dict[int, AudioInfo]:
    """Each usable clip's header, by position and in order.

    One `InputError` lists the other clips, unless --skip_bad. `inspect` reads a file's header or
    raises `InputError`. If it gives a rate of 0, only spans are checked.
    """
    by_file = defaultdict(list)
    for position, clip in enumerate(clips):
        by_file[clip.path].append(position)
    usable: dict[int, AudioInfo] = {}

    def check(path: Path) -> list[str]:
        """One file's faults. Its other clips join `usable`."""
        try:
            info = inspect(path)
            if info.rate and options.skip_bad:  # damage inside a file shows only on decoding
                deque(stream_audio(path), maxlen=0)
            faults = {k: _span_fault(clips[k], info, options.min_samples) for k in by_file[path]}
            in_range = [k for k, fault in faults.items() if not fault]
            for k in compress(in_range, find_silent([clips[k] for k in in_range], info)):
                faults[k] = "it is silent."
        except InputError as error:
            return [str(error)]
        except OSError as error:
            return [f"{path}: cannot be read ({error.strerror})."]
        usable.update({k: info for k, fault in faults.items() if not fault})
        return [f"{_name(clips[k])}: {fault}" for k, fault in faults.items() if fault]

    with ThreadPoolExecutor(CHECKING_THREADS) as threads:
        faults = [fault for of_file in threads.map(check, by_file) for fault in of_file]
    if len(faults) > _MAX_LISTED:
        faults[_MAX_LISTED:] = [f"and {len(faults) - _MAX_LISTED:,} more"]
    listed = "".join(f"\n  {fault}" for fault in faults)
    if bad := len(clips) - len(usable):
        if not (options.skip_bad and usable):
            remedy = "Mend or remove them"
            if usable:
                remedy += f", or pass --skip_bad true to go on with the other {len(usable):,}"
            raise InputError(f"{bad:,} of {len(clips):,} clips cannot be used:{listed}\n{remedy}.")
        warn(f"{number_of(bad, 'bad clips are', 'bad clip is')} left out:{listed}")
    return dict(sorted(usable.items()))


def probe_audio_or_video(path: Path) -> AudioInfo:
    """As `probe`, but a video without a soundtrack, or a folder of its frames, has a rate of 0."""
    if path.is_file() and is_frame_file(path):
        raise InputError(
            f"{path}: it holds only numbers. If they are labels, their recording was not found: "
            "put it in the same folder, under the same name. If they are ready-made frames, only "
            "search and discover take those."
        )
    if not path.is_dir():
        with suppress(media.NoSoundtrackError):
            return media.probe(path)
    return AudioInfo(0, 0, media.video_seconds(path))


def find_silent(clips: Sequence[Clip], info: AudioInfo) -> np.ndarray:
    """Which of one file's clips never vary.

    A video is never silent: its pictures may be what is wanted.
    """
    if not clips or not info.rate or media.is_video(clips[0].path):
        return np.full(len(clips), False)
    path = clips[0].path
    bounds = [(clip.start, clip.end, clip.channel) for clip in clips]
    if set(bounds) == {(None, None, None)}:
        return np.full(len(clips), _file_is_silent(path))
    # Spans are settled only by decoding the file, which cached features would otherwise spare.
    stored, file = FeatureCache(), Clip("", path)
    key = "silent", SILENCE, MIN_SILENT_SAMPLES, bounds
    silent = stored.read(file, key)
    if silent is None:
        silent = np.zeros(len(clips))
        for position, samples in read_clips(clips, info.rate):
            silent[position] = len(samples) >= MIN_SILENT_SAMPLES and not _varies(samples)
        stored.write(file, key, silent)
    return silent > 0


def _name(clip: Clip) -> str:
    if clip.start is None:
        return str(clip.path)
    return f"{clip.path}, item {clip.item} at {clip.start:g} s"


def _span_fault(clip: Clip, info: AudioInfo, min_samples: int) -> str | None:
    start = clip.offset
    end = info.seconds if clip.end is None else clip.end
    if max(start, end) > info.seconds + SPAN_TOLERANCE:
        return (
            f"the span reaches {max(start, end):g} s, outside the file's {info.seconds:g} s. If a "
            "manifest's times are not seconds in this file, see --rename."
        )
    seconds = min(end, info.seconds) - start
    if seconds <= 0:
        return "it has no length."
    samples = round(seconds * info.rate)
    if info.rate and samples < min_samples:
        return f"it is too short: {samples} samples, against --min_samples {min_samples}."
    if info.rate and clip.channel is not None and clip.channel >= info.channels:
        return (
            f"there is no channel {clip.channel + 1}; the file has {info.channels}. Correct it, "
            "or see --rename."
        )
    return None


def _file_is_silent(path: Path) -> bool:
    """Most files are settled by their first few milliseconds.

    Floating-point ones are read through, for NaN.
    """
    if path not in media.IN_MEMORY:
        with media.open_media(path) as container:
            stream = media.audio_stream(container, path)
            if not stream.codec_context.name.startswith("pcm_f"):
                return not any(_varies(frame.to_ndarray()) for frame in container.decode(stream))
    return not sum(map(_varies, stream_audio(path)))


def _varies(samples: np.ndarray) -> bool:
    return bool(samples.size) and float(samples.max()) - float(samples.min()) > SILENCE
