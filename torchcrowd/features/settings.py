"""Filling in the analysis settings from the recordings, and refusing those that cannot work."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np

from torchcrowd.data.audio import AudioInfo, Clip, read_clips
from torchcrowd.data.cache import FeatureCache
from torchcrowd.errors import Detail, InputError, listing, number_of
from torchcrowd.features.frontend import analysis_band
from torchcrowd.features.options import (
    AUDIO_SETS,
    BIRDNET_HIGHEST,
    BIRDNET_RATE,
    HIGHEST_RATE,
    PAUSE_WORDS,
    SAMPLES_PER_LONGEST_PERIOD,
    VISUAL_SETS,
    FeatureOptions,
    FrameOptions,
    is_birdnet,
)
from torchcrowd.features.ragged import power_of_two
from torchcrowd.features.sets import feature_set, pinned_encoder, search_analysis

Settings = TypeVar("Settings", bound=FrameOptions)
Infos = Sequence[AudioInfo | None]

SPEECH_RATE, SUBBAND_RATE = 16000, 22050
MAX_FRAME_SAMPLES = 2**16
# A resampler's filter dulls the top of the band, which would tell resampled recordings apart.
PASSBAND_SHARE = 0.9
# Where the energy lies is judged from the openings of a few clips.
SAMPLED_CLIPS, SAMPLED_SECONDS = 8, 10.0
RUMBLE_HERTZ = 20
TELEPHONE_BAND, SHORTEST_WORD = (300, 3400), 0.25  # what speech needs, in Hz and in seconds


def resolve_settings(options: Settings, clips: Sequence[Clip], infos: Infos) -> Settings:
    """`options` with the rate, band, encoder and layers filled in, and checked.

    `infos` go with `clips`; None, or a rate of 0, is a clip without sound. A frame or hop of None
    stays, and means each set's default.
    """
    rates = _rates(clips, infos)
    if not isinstance(options, FeatureOptions):
        options = _with_encoder(_with_band(options, rates, listens=True))
        search_analysis(options)  # building an analysis checks what remains
        return options

    audio_sets = [name for name in _checked_sets(options) if name in AUDIO_SETS]
    if "encoder" in audio_sets:
        options = replace(options, encoder=options.encoder or "auto")
    settings: Any = _with_encoder(_with_band(options, rates, listens=bool(audio_sets)))
    for name in audio_sets:
        feature_set(name, settings, shared=True)
    return settings


def analysis_of(settings: FrameOptions) -> dict[str, Any]:
    """What a run records of resolved settings.

    Pauses are `kept`, `dropped`, or `trimmed`: dropped, but Whisper hears those within a clip.
    """
    pauses = "kept"
    if isinstance(settings, FeatureOptions) and not settings.keep_pauses:
        pauses = "dropped"
        if "encoder" in (settings.sets or []):
            encoder = feature_set("encoder", settings, shared=True)
            pauses = "trimmed" if encoder.keep_inner_pauses else pauses
    band = list(analysis_band(settings))
    return {"rate": settings.rate, "band": band, "encoder": settings.encoder, "pauses": pauses}


def describe_settings(settings: FrameOptions) -> str:
    """What was inferred, as a sentence for the user."""
    low, high = analysis_band(settings)
    encoder = f", encoder {settings.encoder}" if settings.encoder else ""
    pauses = PAUSE_WORDS[analysis_of(settings)["pauses"]]
    return Detail(f"Analysis rate {settings.rate} Hz, band {low:g}-{high:g} Hz{encoder}{pauses}.")


def narrowing_notes(
    options: FrameOptions, settings: FrameOptions, clips: Sequence[Clip], infos: Infos
) -> list[str]:
    """Name the recordings whose low rate narrowed the band, as `options` became `settings`."""
    rates = {clip.path: rate for clip, rate in _rates(clips, infos).items()}
    wanted = min(options.rate or _usual_rate(options), max(rates.values(), default=0))
    if is_birdnet(options.encoder):
        wanted = min(wanted, round(2 * BIRDNET_HIGHEST))
    slow = sorted((path for path in rates if rates[path] < wanted), key=rates.__getitem__)
    if options.band or not slow:
        return []
    return [
        f"{len(slow):,} of {len(rates):,} recordings have rates down to {rates[slow[0]]} Hz "
        f"({listing(slow, 5)}), so all are analysed only up to {analysis_band(settings)[1]:g} Hz. "
        f"Without them it is {wanted / 2:g} Hz."
    ]


def bandwidth_warnings(settings: FrameOptions, clips: Sequence[Clip], infos: Infos) -> list[str]:
    """What to tell someone who applies a model with these settings to new recordings."""
    high = analysis_band(settings)[1]
    rates = _rates(clips, infos)
    warnings = []
    if narrow := [clip.item for clip, rate in rates.items() if rate / 2 < high]:
        lowest = min(rates.values())
        warnings.append(
            f"The model relies on a band up to {high:g} Hz, but "
            f"{number_of(len(narrow), 'recordings lack', 'recording lacks')} some of it, with "
            f"rates down to {lowest} Hz ({listing(narrow)}). Their predictions are unreliable: "
            f"train again with --rate {lowest}."
        )
    if unheard := energy_above(high, rates):
        warnings.append(f"{unheard[0]} The model does not hear it.")
    return warnings


def encoder_advice(
    gain: str, settings: FrameOptions, clips: Sequence[Clip], infos: Infos
) -> list[str]:
    """A sentence on what an encoder would `gain`, if none is used and the sound may be speech."""
    low, high = analysis_band(settings)
    holds_speech = low <= TELEPHONE_BAND[0] and TELEPHONE_BAND[1] <= high <= SUBBAND_RATE / 2
    seconds = [
        clip.seconds(info) for clip, info in zip(clips, infos, strict=True) if info and info.rate
    ]
    if settings.encoder or not holds_speech or not seconds or np.median(seconds) < SHORTEST_WORD:
        return []
    return [f"For speech, --encoder auto {gain}. It downloads 290 MB once."]


def _rates(clips: Sequence[Clip], infos: Infos) -> dict[Clip, int]:
    """Of the clips that have sound."""
    return {clip: info.rate for clip, info in zip(clips, infos, strict=True) if info and info.rate}


def _checked_sets(options: FeatureOptions) -> list[str]:
    sets = options.sets or []
    known = AUDIO_SETS + VISUAL_SETS
    if unknown := [name for name in sets if name not in known]:
        raise InputError(
            f"--sets: there is no set called {listing(unknown)}. Choose from {listing(known)}."
        )
    if len(set(sets)) < len(sets):
        raise InputError(f"--sets names a set twice ({listing(sets)}). Name each once.")
    if options.encoder and sets and "encoder" not in sets:
        raise InputError(f"--encoder would go unused: pass --sets '[{','.join(sets)},encoder]'.")
    return sets


def _usual_rate(options: FrameOptions) -> int:
    """That of speech, unless BirdNET, the sets, the band or the pitch range need more."""
    if is_birdnet(options.encoder):
        return BIRDNET_RATE
    rate = SPEECH_RATE
    needed = 2 * options.band[1] if options.band else 0.0
    if isinstance(options, FeatureOptions) and options.sets:
        if "subband" in options.sets:
            rate = SUBBAND_RATE
        if "voice" in options.sets:
            floor, ceiling = options.pitch_range
            needed = max(needed, SAMPLES_PER_LONGEST_PERIOD * floor, 4 * ceiling)
    if rate < needed <= HIGHEST_RATE:
        return 1000 * math.ceil(needed / PASSBAND_SHARE / 1000)
    return rate


def _with_band(options: Settings, rates: dict[Clip, int], *, listens: bool) -> Settings:
    """With a rate and a band. If the analysis `listens`, the band must hold most of the energy."""
    distinct = set(rates.values())
    rate = options.rate or min([_usual_rate(options), *distinct])
    band = _band(options, rate, distinct)
    if listens and not options.band and (unheard := energy_above(band[1], rates)):
        rate = _raised_rate(options, *unheard, rates)
        band = _band(options, rate, distinct)
    if max(options.frame or 0, options.hop or 0) * rate > MAX_FRAME_SAMPLES:
        raise InputError(
            f"--frame and --hop are in seconds; at {rate} Hz the most is "
            f"{MAX_FRAME_SAMPLES / rate:.3g}."
        )
    return replace(options, rate=rate, band=band)


def _band(options: FrameOptions, rate: int, rates: set[int]) -> tuple[float, float]:
    """Mixed rates get the band that all of them have."""
    lowest = min(rates, default=math.inf)
    shared = min(rate, lowest) / 2
    if options.band is None:
        is_mixed = len(rates) > 1 and lowest <= rate
        high = shared * PASSBAND_SHARE if is_mixed else shared
        return 0.0, min(high, BIRDNET_HIGHEST) if is_birdnet(options.encoder) else high
    low, high = map(float, options.band)
    if not 0 <= low < high:
        raise InputError(
            f"--band [{low:g},{high:g}] must be [low,high] in Hz, with 0 <= low < high."
        )
    if high > shared:
        remedy = f"pass --rate {math.ceil(2 * high)}" if high <= lowest / 2 else "lower it"
        raise InputError(
            f"--band reaches {high:g} Hz, but audio at {2 * shared:g} Hz ends at {shared:g} Hz: "
            f"{remedy}."
        )
    return low, high


def _with_encoder(settings: Settings) -> Settings:
    """With the encoder's revision and layers spelt out, so that a saved model keeps them."""
    pooled = isinstance(settings, FeatureOptions)
    if settings.encoder and not is_birdnet(settings.encoder):
        from torchcrowd.features.encoder import chosen_layers  # needs the `encoder` extra

        layers = list(chosen_layers(settings, pooled=pooled))
        layer = layers[0] if len(layers) == 1 else layers or None
        return replace(settings, encoder=pinned_encoder(settings.encoder), layer=layer)
    if settings.layer is not None or settings.posteriorgram:
        raise InputError(
            "--layer and --posteriorgram need an encoder of speech: name one with --encoder."
        )
    if not settings.encoder:
        return settings
    if not pooled:
        raise InputError(
            "BirdNET gives one frame in 3 s, which is too few to align. Drop --encoder, or use it "
            "with `features` or `train`."
        )
    # It learnt from whole windows, and a faint call in the field would pass for a pause.
    pinned: dict = {"encoder": pinned_encoder(settings.encoder), "keep_pauses": True}
    return replace(settings, **pinned)


def _raised_rate(options: FrameOptions, problem: str, needed: int, rates: dict[Clip, int]) -> int:
    """The recordings' lowest rate, for sounds above the usual band, such as bat calls.

    Stops if the rate must stay, or if some recordings are too slow for those sounds.
    """
    if options.encoder:
        raise InputError(
            f"{problem} The encoder cannot hear it. Drop the encoder, or name the --band to go on."
        )
    lowest = min(rates.values())
    if options.rate is None and not energy_above(lowest / 2, rates):
        return lowest
    remedy = "Analyse the recordings of lower rates apart, and pass" if lowest < needed else "Pass"
    raise InputError(
        f"{problem} {remedy} --rate {needed} to hear it, or name the --band to use only that."
    )


def energy_above(high: float, rates: dict[Clip, int]) -> tuple[str, int] | None:
    """A description and the rate of the recordings whose energy is mostly above `high`, if any."""
    for rate in sorted(set(rates.values()), reverse=True):
        if rate / 2 <= high:
            break
        clips = [clip for clip in rates if rates[clip] == rate]
        sample = clips[:: math.ceil(len(clips) / SAMPLED_CLIPS)]
        shares = _shares_above(high, sample, rate)
        audible = {clip.path: share for clip, share in shares.items() if np.isfinite(share)}
        if audible and (mean := np.mean(list(audible.values()))) > 0.5:
            problem = (
                f"{max(audible, key=audible.__getitem__)}: in the recordings at {rate} Hz, "
                f"{mean:.0%} of the energy lies above the analysis band, which ends at {high:g} Hz."
            )
            return problem, rate
    return None


def _shares_above(high: float, clips: list[Clip], rate: int) -> dict[Clip, float]:
    """Of the energy of each clip's opening; NaN for silence. A rerun finds them in the cache."""
    clips = [
        replace(clip, end=min(clip.offset + SAMPLED_SECONDS, clip.end or np.inf)) for clip in clips
    ]
    cache, key = FeatureCache(), ("share above", rate, high)
    shares = {clip: cached[0] for clip in clips if (cached := cache.read(clip, key)) is not None}
    missing = [clip for clip in clips if clip not in shares]
    for position, samples in read_clips(missing, rate):
        size = power_of_two(len(samples))
        hertz = np.fft.rfftfreq(size, 1 / rate)
        power = np.abs(np.fft.rfft(samples - samples.sum() / max(len(samples), 1), size)) ** 2
        total = power[hertz > RUMBLE_HERTZ].sum()
        share = power[hertz > high].sum() / total if total else np.nan
        cache.write(missing[position], key, np.array([share]))
        shares[missing[position]] = share
    return shares
