"""Filling in the analysis settings from the recordings, and refusing those that cannot work."""

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from torchcrowd.data.audio import AudioInfo, Clip
from torchcrowd.errors import InputError, listing
from torchcrowd.features.bandwidth import check_energy_in_band
from torchcrowd.features.frontend import analysis_band
from torchcrowd.features.options import AUDIO_SETS, DEFAULT_ENCODER, VISUAL_SETS, FeatureOptions, FrameOptions
from torchcrowd.features.sets import feature_set, frame_analysis

Options = TypeVar("Options", bound=FrameOptions)

SPEECH_RATE, SUBBAND_RATE = 16000, 22050
LOWEST_RATE, HIGHEST_RATE = 100, 2_000_000
MAX_FRAME_SAMPLES, MAX_MEL_BANDS = 2**16, 512
# A resampler's filter dulls the top of the band, which would tell resampled recordings from the others.
UNDULLED_SHARE = 0.9


def resolve_settings(options: Options, clips: Sequence[Clip], infos: Sequence[AudioInfo | None]) -> Options:
    """`options` with the rate, band and encoder filled in, and checked before any long work.

    `infos` go with `clips`; None, or a rate of 0, is a clip without sound. A frame, hop or layer of None stays:
    it means each set's own.
    """
    _check_ranges(options)
    sets = _checked_sets(options) if isinstance(options, FeatureOptions) else []
    heard = [(clip, info) for clip, info in zip(clips, infos, strict=True) if info is not None and info.rate]
    rates = {info.rate for _, info in heard}
    rate = options.rate or min([SUBBAND_RATE if "subband" in sets else SPEECH_RATE, *rates])
    filled: dict[str, Any] = {"rate": rate, "band": _band(options, rate, rates), "encoder": _encoder(options, sets)}
    settings = replace(options, **filled)
    if max(options.frame or 0, options.hop or 0) * rate > MAX_FRAME_SAMPLES:
        raise InputError(f"--frame and --hop are in seconds; at {rate} Hz the most is {MAX_FRAME_SAMPLES / rate:.3g}.")

    if isinstance(settings, FeatureOptions):
        analyses = [feature_set(name, settings) for name in sets if name in AUDIO_SETS]
    else:
        analyses = [frame_analysis(settings)]
    if analyses and options.band is None:
        check_energy_in_band(settings, heard)
    return settings


def describe_settings(settings: FrameOptions) -> str:
    """What was inferred, as a sentence for the user."""
    low, high = analysis_band(settings)
    encoder = f", encoder {settings.encoder}" if settings.encoder else ""
    return f"Analysis rate {settings.rate} Hz, band {low:g}-{high:g} Hz{encoder}."


def _check_ranges(options: FrameOptions) -> None:
    limits = {
        "rate": (LOWEST_RATE, HIGHEST_RATE),
        "frame": (1e-5, math.inf),
        "hop": (1e-6, math.inf),
        "mel_bands": (2, MAX_MEL_BANDS),
        "mfcc_count": (1, MAX_MEL_BANDS - 1),
    }
    for name, (least, most) in limits.items():
        if (value := getattr(options, name)) is not None and not least <= value <= most:
            allowed = f"at least {least:g}" if most == math.inf else f"from {least} to {most}"
            raise InputError(f"--{name} {value} is out of range: it must be {allowed}.")


def _checked_sets(options: FeatureOptions) -> list[str]:
    sets, known = list(options.sets or []), AUDIO_SETS + VISUAL_SETS
    if unknown := [name for name in sets if name not in known]:
        raise InputError(f"--sets: there is no set called {listing(unknown)}. Choose from {listing(known)}.")
    if len(set(sets)) < len(sets):
        raise InputError(f"--sets names a set twice ({listing(sets)}). Name each once.")
    if options.encoder is not None and sets and "encoder" not in sets:
        raise InputError(f"--encoder would go unused: pass --sets '[{','.join([*sets, 'encoder'])}]'.")
    return sets


def _band(options: FrameOptions, rate: int, rates: set[int]) -> tuple[float, float]:
    """Mixed rates get the band that all of them have."""
    shared = min([rate, *rates]) / 2
    if options.band is None:
        return 0.0, shared * UNDULLED_SHARE if len(rates) > 1 and min(rates) <= rate else shared
    low, high = map(float, options.band)
    if not 0 <= low < high:
        raise InputError(f"--band [{low:g},{high:g}] must be [low,high] in Hz, with 0 <= low < high.")
    if high > shared:
        remedy = f"pass --rate {math.ceil(2 * high)}" if high <= min(rates, default=math.inf) / 2 else "lower it"
        raise InputError(f"--band reaches {high:g} Hz, but audio at {2 * shared:g} Hz ends at {shared:g} Hz: {remedy}.")
    return low, high


def _encoder(options: FrameOptions, sets: list[str]) -> str | None:
    encoder = options.encoder or (DEFAULT_ENCODER if "encoder" in sets else None)
    if encoder is None and (options.layer is not None or options.posteriorgram):
        raise InputError("--layer and --posteriorgram need an encoder: name one with --encoder.")
    # A saved model must find the folder from any working directory.
    return str(Path(encoder).resolve()) if encoder and Path(encoder).is_dir() else encoder
