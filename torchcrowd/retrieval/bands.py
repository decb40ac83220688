"""How a corpus is heard: a band and a frame length that suit the sounds that are sought."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from torchcrowd.data.audio import AudioInfo, Clip
from torchcrowd.errors import InputError, listing
from torchcrowd.features.options import FrameOptions
from torchcrowd.features.sets import search_analysis
from torchcrowd.features.settings import (
    SPEECH_RATE,
    describe_settings,
    encoder_advice,
    energy_above,
    narrowing_notes,
    resolve_settings,
)
from torchcrowd.options import subset
from torchcrowd.retrieval.corpus import Band, Corpus, FrameFormat

SPEECH_FRAME, SPEECH_HOP = 0.025, 0.01
# A call is given this many hops, unless the frames would have fewer samples than this.
HOPS_PER_CALL, MIN_SAMPLES = 20, 64
MIN_FREQUENCIES = 6  # that a frame resolves within the band
MEL_CORNER = 700  # Hz
# Queries share an analysis while each one's box fills this much of its band.
MIN_SHARE_OF_BAND = 0.5


class NarrowBandError(InputError):
    """A frame that resolved the band would be longer than the sounds."""


def share_bands(boxes: dict[str, Band | None]) -> list[list[str]]:
    """The queries in groups that one analysis suits, since each costs a pass over the corpus."""
    groups: list[dict[str, Band]] = []
    for box, query in sorted((box, query) for query, box in boxes.items() if box):
        for group in groups:
            lows, highs = np.transpose([*group.values(), box])
            if min(highs - lows) >= MIN_SHARE_OF_BAND * (max(highs) - min(lows)):
                group[query] = box
                break
        else:
            groups.append({query: box})
    unboxed = [query for query, box in boxes.items() if box is None]
    return [list(group) for group in (unboxed, *groups) if group]


def choose_band(box: Band | None, *corpora: Corpus) -> FrameOptions:
    """The band of `box`, or else a rate that holds the energy of each corpus.

    What the user has set stays. `resolve_settings` fills in the rest, but would judge all the
    corpora as one.
    """
    options = subset(corpora[0].settings, FrameOptions)
    if options.band:
        return options
    clips, infos = _joined(*corpora)
    lowest = min(info.rate for info in infos)
    if options.encoder:
        is_too_high = sum(box) / 2 > SPEECH_RATE / 2 if box else any(map(_above_speech, corpora))
        if is_too_high:
            raise InputError(
                f"The sounds lie mostly above the {SPEECH_RATE // 2} Hz that a speech encoder "
                f"hears. Drop --encoder, or pass --band [0,{SPEECH_RATE // 2}] to use only what "
                "lies below."
            )
    elif box:
        low, high = box
        top = min(options.rate or lowest, lowest) / 2
        if top >= (low + high) / 2:
            return replace(options, band=(low, min(high, top)))
        cause = "--rate is too low. Drop it"
        if lowest < low + high:
            slow = [
                clip.item for clip, info in zip(clips, infos, strict=True) if info.rate < low + high
            ]
            cause = f"the rate of {listing(slow)} is too low. Leave them out"
        raise InputError(
            f"Most of the frequency box of {low:g}-{high:g} Hz cannot be heard: {cause}, or name a "
            "--band."
        )
    elif options.rate is None and lowest > SPEECH_RATE and any(map(_above_speech, corpora)):
        return replace(options, rate=lowest)
    return options


def choose_frames(
    options: FrameOptions, seconds: float, infos: Sequence[AudioInfo]
) -> FrameOptions:
    """`options` with MFCC frames that resolve both a call of `seconds` and the band.

    What the user has set stays.
    """
    if options.encoder is not None:
        return options
    min_rate = max(SPEECH_RATE, 2 * options.band[1] if options.band else 0)
    rate = options.rate or min(min_rate, *(info.rate for info in infos))
    low, high = options.band or (0.0, rate / 2)
    if not 0 <= low < high:  # resolve_settings will say why
        return options
    # The band's width in mels, as Hz at its low end, where the filters are narrowest.
    width = (MEL_CORNER + low) * math.log((MEL_CORNER + high) / (MEL_CORNER + low))
    if options.frame is None and options.hop is None:
        frame = min(seconds / HOPS_PER_CALL * SPEECH_FRAME / SPEECH_HOP, SPEECH_FRAME)
        frame = max(frame, MIN_SAMPLES / rate, MIN_FREQUENCIES / width)
        if options.band and MIN_FREQUENCIES / width > max(seconds, SPEECH_FRAME):
            raise NarrowBandError(
                f"The band of {low:g}-{high:g} Hz is too narrow to resolve in sounds of "
                f"{seconds:.2g} s. Give frequencies in Hz, not kHz, or widen the box or --band."
            )
        if frame != SPEECH_FRAME:
            options = replace(options, frame=frame, hop=frame * SPEECH_HOP / SPEECH_FRAME)
    usual = FrameOptions()
    if (options.mel_bands, options.mfcc_count) != (usual.mel_bands, usual.mfcc_count):
        return options
    # Each filter must span one of a frame's frequencies, which lie 1 / frame apart.
    resolved = 2 * (options.frame or SPEECH_FRAME) * width - 2
    bands = max(int(min(resolved, usual.mel_bands)), 2)
    return replace(options, mel_bands=bands, mfcc_count=min(usual.mfcc_count, bands // 2))


def frame_format(
    corpus: Corpus, band: FrameOptions, seconds: float, *queries: Corpus
) -> FrameFormat:
    """Complete the analysis that `choose_band` began, for sounds of `seconds`."""
    say = corpus.runtime.say
    if corpus.ready_made:
        _, per_second, width = corpus.ready_made.format
        say(f"Ready-made frames of {width} values, {per_second:g} a second.")
        return corpus.ready_made.format
    clips, infos = _joined(corpus, *queries)
    asked = choose_frames(band, seconds, infos)
    settings = resolve_settings(asked, clips, infos)
    for note in narrowing_notes(asked, settings, clips, infos):
        corpus.runtime.warn(note)
    say(describe_settings(settings))
    if settings.frame and not band.frame:
        say(f"Frames last {1000 * settings.frame:.3g} ms, to suit the sounds' length and band.")
    analysis = search_analysis(settings)
    width = len(analysis.names) - analysis.first_value
    return FrameFormat(settings, analysis.per_second, width)


def advise_encoder(corpus: Corpus, gain: str, analysis: FrameOptions | None) -> None:
    """Say what an encoder would `gain`, if the analysis is that of speech and uses none."""
    if analysis and analysis.frame is None:
        corpus.runtime.say_all(encoder_advice(gain, analysis, corpus.clips, corpus.infos))


def _joined(*corpora: Corpus) -> tuple[list[Clip], list[AudioInfo]]:
    clips = [clip for corpus in corpora for clip in corpus.clips]
    return clips, [info for corpus in corpora for info in corpus.infos]


def _above_speech(corpus: Corpus) -> bool:
    rates = {clip: info.rate for clip, info in zip(corpus.clips, corpus.infos, strict=True)}
    return energy_above(SPEECH_RATE / 2, rates) is not None
