"""Filling in the analysis settings from the recordings, and refusing those that cannot work."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

import numpy as np

from torchcrowd.data.audio import AudioInfo, Clip, read_clips
from torchcrowd.data.cache import FeatureCache
from torchcrowd.errors import InputError, listing
from torchcrowd.features.frontend import analysis_band, analysis_rate
from torchcrowd.features.options import (
    AUDIO_SETS,
    DEFAULT_ENCODER,
    HIGHEST_RATE,
    SAMPLES_PER_LONGEST_PERIOD,
    VISUAL_SETS,
    FeatureOptions,
    FrameOptions,
)
from torchcrowd.features.ragged import power_of_two
from torchcrowd.features.sets import feature_set, frame_analysis

Settings = TypeVar("Settings", bound=FrameOptions)

SPEECH_RATE, SUBBAND_RATE = 16000, 22050
MAX_FRAME_SAMPLES = 2**16
# A resampler's filter dulls the top of the band, which would tell resampled recordings from the
# others.
UNDULLED_SHARE = 0.9
# Where the energy lies is judged from the openings of a few clips.
SAMPLED_CLIPS, SAMPLED_SECONDS = 8, 10.0
RUMBLE_HERTZ = 20
TELEPHONE_BAND, SHORTEST_WORD = (300, 3400), 0.25  # what speech needs, in Hz and in seconds


def resolve_settings(
    options: Settings, clips: Sequence[Clip], infos: Sequence[AudioInfo | None]
) -> Settings:
    """`options` with the rate, band, encoder and layers filled in, and checked before any long
    work.

    `infos` go with `clips`; None, or a rate of 0, is a clip without sound. A frame or hop of None
    stays: it means each set's own.
    """
    sets = _checked_sets(options) if isinstance(options, FeatureOptions) else []
    heard = _with_sound(clips, infos)
    rates = {info.rate for _, info in heard}
    settings = _at_rate(options, options.rate or _default_rate(options, sets, rates), sets, rates)
    listens = not isinstance(options, FeatureOptions) or set(sets) & set(AUDIO_SETS)
    if listens and options.band is None:
        rate = _rate_for_energy(
            settings, heard, may_raise=options.rate is None and settings.encoder is None
        )
        settings = _at_rate(options, rate, sets, rates)

    if settings.encoder is not None:
        settings = _with_pinned_encoder(settings)

    # Building the analyses checks what remains.
    if isinstance(settings, FeatureOptions):
        for name in sets:
            if name in AUDIO_SETS:
                feature_set(name, settings, shared=True)
    else:
        frame_analysis(settings, shared=True)
    return settings


def narrowing_notes(
    options: FrameOptions,
    settings: FrameOptions,
    clips: Sequence[Clip],
    infos: Sequence[AudioInfo | None],
) -> list[str]:
    """Names the recordings whose low rate narrowed everyone's band, when `options` were resolved to
    `settings`.
    """
    rates = {clip.path: info.rate for clip, info in _with_sound(clips, infos)}
    sets = list(options.sets or []) if isinstance(options, FeatureOptions) else []
    wanted = options.rate or _default_rate(
        options, sets, {max(rates.values(), default=SPEECH_RATE)}
    )
    wanted = min(wanted, max(rates.values(), default=0))
    slow = sorted((path for path in rates if rates[path] < wanted), key=rates.__getitem__)
    if options.band is not None or not slow:
        return []
    return [
        f"{len(slow):,} of {len(rates):,} recordings have rates down to {rates[slow[0]]} Hz "
        f"({listing(slow, 5)}), so all are analysed only up to {analysis_band(settings)[1]:g} Hz. "
        f"Without them it is {wanted / 2:g} Hz."
    ]


def bandwidth_warnings(
    settings: FrameOptions, clips: Sequence[Clip], infos: Sequence[AudioInfo | None]
) -> list[str]:
    """What to tell someone who applies a model with these settings to new recordings."""
    high = analysis_band(settings)[1]
    heard = _with_sound(clips, infos)
    warnings = []
    if narrow := [(clip, info) for clip, info in heard if info.rate / 2 < high]:
        lowest = min(info.rate for _, info in narrow)
        warnings.append(
            f"The model relies on a band up to {high:g} Hz, but {len(narrow)} recordings lack "
            f"some of it, with rates down to {lowest} Hz "
            f"({listing(clip.item for clip, _ in narrow)}). Their predictions are unreliable: "
            f"train again with --rate {lowest}."
        )
    if found := _mostly_above(high, heard):
        warnings.append(f"{found[0]} The model does not hear it.")
    return warnings


def describe_settings(settings: FrameOptions) -> str:
    """What was inferred, as a sentence for the user."""
    low, high = analysis_band(settings)
    encoder = f", encoder {settings.encoder}" if settings.encoder else ""
    pauses = ""
    if isinstance(settings, FeatureOptions) and not settings.keep_pauses:
        pauses = ", pauses left out" + (
            " (Whisper hears those within a clip)" if _hears_pauses(settings) else ""
        )
    return f"Analysis rate {settings.rate} Hz, band {low:g}-{high:g} Hz{encoder}{pauses}."


def encoder_advice(
    gain: str, settings: FrameOptions, clips: Sequence[Clip], infos: Sequence[AudioInfo | None]
) -> list[str]:
    """A sentence on what an encoder would `gain`, if none is used and the recordings may be speech."""
    low, high = analysis_band(settings)
    holds_speech = low <= TELEPHONE_BAND[0] and TELEPHONE_BAND[1] <= high <= SUBBAND_RATE / 2
    seconds = [clip.seconds(info) for clip, info in _with_sound(clips, infos)]
    if (
        settings.encoder is not None
        or not holds_speech
        or not seconds
        or np.median(seconds) < SHORTEST_WORD
    ):
        return []
    return [f"For speech, --encoder auto {gain}. It downloads 290 MB once."]


def _hears_pauses(settings: FeatureOptions) -> bool:
    return (
        "encoder" in (settings.sets or [])
        and feature_set("encoder", settings, shared=True).keep_inner_pauses
    )


def _with_sound(
    clips: Sequence[Clip], infos: Sequence[AudioInfo | None]
) -> list[tuple[Clip, AudioInfo]]:
    return [
        (clip, info)
        for clip, info in zip(clips, infos, strict=True)
        if info is not None and info.rate
    ]


def _default_rate(options: FrameOptions, sets: list[str], rates: set[int]) -> int:
    """The usual rate, or what the band and the pitch range need; never above the recordings'
    lowest.
    """
    needed = 2 * options.band[1] if options.band else 0.0
    if isinstance(options, FeatureOptions) and "voice" in sets:
        floor, ceiling = options.pitch_range
        needed = max(needed, SAMPLES_PER_LONGEST_PERIOD * floor, 4 * ceiling)
    rate = SUBBAND_RATE if "subband" in sets else SPEECH_RATE
    if rate < needed <= HIGHEST_RATE:
        rate = 1000 * math.ceil(needed / UNDULLED_SHARE / 1000)
    return min([rate, *rates])


def _at_rate(options: Settings, rate: int, sets: list[str], rates: set[int]) -> Settings:
    if max(options.frame or 0, options.hop or 0) * rate > MAX_FRAME_SAMPLES:
        raise InputError(
            f"--frame and --hop are in seconds; at {rate} Hz the most is "
            f"{MAX_FRAME_SAMPLES / rate:.3g}."
        )
    return replace(
        options, rate=rate, band=_band(options, rate, rates), encoder=_encoder(options, sets)
    )


def _checked_sets(options: FeatureOptions) -> list[str]:
    sets, known = list(options.sets or []), AUDIO_SETS + VISUAL_SETS
    if unknown := [name for name in sets if name not in known]:
        raise InputError(
            f"--sets: there is no set called {listing(unknown)}. Choose from {listing(known)}."
        )
    if len(set(sets)) < len(sets):
        raise InputError(f"--sets names a set twice ({listing(sets)}). Name each once.")
    if options.encoder is not None and sets and "encoder" not in sets:
        raise InputError(
            f"--encoder would go unused: pass --sets '[{','.join([*sets, 'encoder'])}]'."
        )
    return sets


def _band(options: FrameOptions, rate: int, rates: set[int]) -> tuple[float, float]:
    """Mixed rates get the band that all of them have."""
    shared = min([rate, *rates]) / 2
    if options.band is None:
        return 0.0, shared * UNDULLED_SHARE if len(rates) > 1 and min(rates) <= rate else shared
    low, high = map(float, options.band)
    if not 0 <= low < high:
        raise InputError(
            f"--band [{low:g},{high:g}] must be [low,high] in Hz, with 0 <= low < high."
        )
    if high > shared:
        remedy = (
            f"pass --rate {math.ceil(2 * high)}"
            if high <= min(rates, default=math.inf) / 2
            else "lower it"
        )
        raise InputError(
            f"--band reaches {high:g} Hz, but audio at {2 * shared:g} Hz ends at {shared:g} Hz: "
            f"{remedy}."
        )
    return low, high


def _encoder(options: FrameOptions, sets: list[str]) -> str | None:
    encoder = options.encoder or (DEFAULT_ENCODER if "encoder" in sets else None)
    if encoder is None and (
        options.layer is not None or options.posteriorgram or options.pad_whisper
    ):
        raise InputError(
            "--layer, --posteriorgram and --pad_whisper need an encoder: name one with --encoder."
        )
    return encoder


def _with_pinned_encoder(settings: Settings) -> Settings:
    """The encoder's revision and layers spelt out, so that a saved model or config keeps them."""
    from torchcrowd.features.encoder import chosen_layers
    from torchcrowd.features.hub import pinned_name
    from torchcrowd.features.pretrained import is_whisper

    settings = replace(settings, encoder=pinned_name(str(settings.encoder)))
    if settings.pad_whisper and not is_whisper(str(settings.encoder)):
        raise InputError(
            f"--pad_whisper would go unused: {settings.encoder} is no Whisper model. Drop the flag."
        )
    layers = list(chosen_layers(settings, pooled=isinstance(settings, FeatureOptions)))
    return replace(settings, layer=layers[0] if len(layers) == 1 else layers or None)


def _rate_for_energy(
    settings: FrameOptions, recordings: Sequence[tuple[Clip, AudioInfo]], *, may_raise: bool
) -> int:
    """The settings' rate, or the recordings' own if most of their energy lies above the band, as in
    bat calls.

    Stops if the rate must stay, or if some recordings are too slow for that energy.
    """
    found = _mostly_above(analysis_band(settings)[1], recordings)
    if found is None:
        return analysis_rate(settings)
    problem, rate = found
    lowest = min(info.rate for _, info in recordings)
    if may_raise and not _mostly_above(lowest / 2, recordings):
        return lowest
    if settings.encoder is not None:
        raise InputError(
            f"{problem} A speech encoder cannot hear it. Drop the encoder, or name the --band to "
            "go on."
        )
    remedy = "Analyse the recordings of lower rates apart, and pass" if lowest < rate else "Pass"
    raise InputError(
        f"{problem} {remedy} --rate {rate} to hear it, or name the --band to use only that."
    )


def _mostly_above(
    high: float, recordings: Sequence[tuple[Clip, AudioInfo]]
) -> tuple[str, int] | None:
    """A description and the rate of recordings whose energy is mostly above `high`, judged from a
    few of each rate.
    """
    by_rate = defaultdict(list)
    for clip, info in recordings:
        if info.rate / 2 > high:
            by_rate[info.rate].append(clip)
    for rate, clips in sorted(by_rate.items(), reverse=True):
        sample = [_opening(clip) for clip in clips[:: -(-len(clips) // SAMPLED_CLIPS)]]
        shares = _shares_above(sample, rate, high)
        known = {path: share for path, share in shares.items() if np.isfinite(share)}
        if known and (mean := np.mean(list(known.values()))) > 0.5:
            where = f"{max(known, key=known.__getitem__)}: in the recordings at {rate} Hz"
            return (
                f"{where}, {mean:.0%} of the energy lies above the analysis band, which ends at "
                f"{high:g} Hz.",
                rate,
            )
    return None


def _opening(clip: Clip) -> Clip:
    return replace(clip, end=min((clip.start or 0.0) + SAMPLED_SECONDS, clip.end or np.inf))


def _shares_above(clips: list[Clip], rate: int, high: float) -> dict[Path, float]:
    """By file. They are cached, so that a run whose features are all cached decodes nothing."""
    cache, key = FeatureCache(), ("share above", rate, high)
    shares = {clip: found[0] for clip in clips if (found := cache.read(clip, key)) is not None}
    missing = [clip for clip in clips if clip not in shares]
    for position, samples in read_clips(missing, rate):
        share = np.array([_share_above(samples, rate, high)], np.float32)
        cache.write(missing[position], key, share)
        shares[missing[position]] = share[0]
    return {clip.path: float(shares[clip]) for clip in clips}


def _share_above(samples: np.ndarray, rate: int, high: float) -> float:
    """NaN for silence."""
    size = power_of_two(len(samples))
    hertz = np.fft.rfftfreq(size, 1 / rate)
    power = np.abs(np.fft.rfft(samples - samples.sum() / max(len(samples), 1), size)) ** 2
    total = power[hertz > RUMBLE_HERTZ].sum()
    return float(power[hertz > high].sum() / total) if total else np.nan
