"""Waveforms, lists of recordings and arrays as the inputs of a saved model.

While they are in use, they stand under made-up paths that the readers of files know. So they are
checked, mixed, resampled and measured exactly as files are, though nothing is written.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import count
from os import PathLike
from os.path import commonpath
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from torch import Tensor

from torchcrowd.data.audio import Clip
from torchcrowd.data.manifest import LISTED, Manifest, read_manifest
from torchcrowd.data.media import IN_MEMORY
from torchcrowd.data.options import DatasetOptions
from torchcrowd.data.paths import item_of
from torchcrowd.errors import InputError, listing
from torchcrowd.options import check_range

MAX_CHANNELS = 8
PCM_TYPES = (np.uint8, np.int16, np.int32)

_NUMBERS = count(1)


@contextmanager
def audio_path(audio: Any, rate: int | None) -> Iterator[Path | None]:
    """`audio` as a path that `--audio` takes."""
    if audio is None or isinstance(audio, str | PathLike):
        _refuse_rate(rate)
        yield None if audio is None else Path(audio)
        return
    recordings = _recordings(audio)
    folder = Path(f"/in memory {next(_NUMBERS)}").absolute()
    waveforms = {}
    if all(isinstance(recording, str | PathLike | Clip) for recording in recordings):
        _refuse_rate(rate)
        clips = _as_clips(recordings)
    elif rate is None:
        raise InputError("Waveforms need their sample rate. Pass rate=, in Hz.")
    else:
        check_range("rate", rate, 1)
        clips = [Clip(str(k), folder / f"waveform {k}") for k in range(len(recordings))]
        for clip, waveform in zip(clips, recordings, strict=True):
            waveforms[clip.path] = _samples(waveform, clip.item), int(rate)
    LISTED[folder] = clips
    IN_MEMORY.update(waveforms)
    try:
        yield folder
    finally:
        del LISTED[folder]
        for path in waveforms:
            del IN_MEMORY[path]


def feature_frame(
    features: Any, columns: list[str], options: DatasetOptions
) -> pd.DataFrame | None:
    """An array's columns are `columns`, and its rows any recordings of `options.audio`."""
    if features is None or isinstance(features, pd.DataFrame):
        return features
    values = np.atleast_2d(_as_array(features))
    if values.ndim != 2 or values.shape[1] != len(columns):
        raise InputError(
            f"The features have shape {values.shape}, and the model reads {len(columns):,} "
            f"columns of a table ({listing(columns, 5)}). Give those in that order, a row per "
            "item, or a DataFrame that names them."
        )
    items = None if options.audio is None else read_manifest(options.audio, options).items
    if items is not None and len(items) != len(values):
        raise InputError(
            f"There are {len(values):,} rows of features for {len(items):,} recordings. Give one "
            "each."
        )
    return pd.DataFrame(values.astype(np.float64), items, columns)


def _refuse_rate(rate: int | None) -> None:
    if rate is not None:
        raise InputError(
            "rate= is the sample rate of waveforms, and none is given. Drop it: files state their "
            "own."
        )


def _recordings(audio: Any) -> list[Any]:
    """An array is [samples], or a batch: [items, samples] or [items, channels, samples]."""
    is_numeric = isinstance(audio, Tensor) or (
        isinstance(audio, np.ndarray) and audio.dtype.kind in "fiu"
    )
    if isinstance(audio, Clip) or (is_numeric and audio.ndim < 2):
        return [audio]
    if is_numeric and audio.ndim == 2 and audio.shape[1] <= MAX_CHANNELS:
        raise InputError(
            f"The waveforms have shape {tuple(audio.shape)}. Give [items, samples], or a list of "
            "[channels, samples]."
        )
    recordings = list(audio)
    if not recordings:
        raise InputError("The list of recordings is empty.")
    return recordings


def _as_clips(recordings: list[Any]) -> list[Clip]:
    """A path gets the id that it would have in the folder that holds them all."""
    paths = [Path(path).absolute() for path in recordings if not isinstance(path, Clip)]
    folder = Path(commonpath([path.parent for path in paths] or [Path()]))
    clips = [
        given if isinstance(given, Clip) else Clip(item_of(Path(given).absolute(), folder), given)
        for given in recordings
    ]
    items = Manifest(clips).items
    if items.has_duplicates:
        raise InputError(
            f"Several recordings are called {listing(items[items.duplicated()])}. List each item "
            "once."
        )
    for clip in clips:
        check_range("A clip's start or channel", min(clip.offset, clip.channel or 0), 0)
    return [replace(clip, path=Path(clip.path).absolute()) for clip in clips]


def _samples(waveform: Any, item: str) -> np.ndarray:
    """[samples, channels] float32. Integers are PCM, as in a WAV file."""
    samples = _as_array(waveform)
    is_waveform = samples.ndim == 1 or (samples.ndim == 2 and len(samples) <= MAX_CHANNELS)
    if not is_waveform or not (samples.dtype.kind == "f" or samples.dtype in PCM_TYPES):
        raise InputError(
            f"Waveform {item} has shape {samples.shape} and type {samples.dtype}. Give "
            "floats or 16-bit integers, as [samples] or [channels, samples], and no paths in the "
            "same list."
        )
    if samples.dtype.kind != "f":
        limits = np.iinfo(samples.dtype)
        samples = (samples - float(limits.min)) / 2 ** (limits.bits - 1) - 1
    return np.ascontiguousarray(np.atleast_2d(samples).T, np.float32)


def _as_array(values: Any) -> np.ndarray:
    if isinstance(values, Tensor):
        values = values.detach().cpu()
        return (values.double() if values.is_floating_point() else values).numpy()
    return np.asarray(values)
