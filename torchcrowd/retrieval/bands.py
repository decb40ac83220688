"""The rate, band, frames and spans at which `search` and `discover` hear the sounds that are
sought.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import pandas as pd

from torchcrowd.data.audio import AudioInfo, Clip
from torchcrowd.dtw.tracks import sound_extent
from torchcrowd.errors import InputError, listing
from torchcrowd.features.frames import log_mel_spectra
from torchcrowd.features.frontend import Framing, analysis_rate
from torchcrowd.features.options import FrameOptions
from torchcrowd.features.settings import SPEECH_RATE, resolve_settings

Band = tuple[float, float]
Recordings = Sequence[tuple[Clip, AudioInfo]]

# Queries share an analysis while each one's box fills this much of its band.
MIN_SHARE_OF_BAND = 0.5
SPEECH_FRAME, SPEECH_HOP = 0.025, 0.01
# A call is given this many hops, unless the frames would have fewer samples than this.
HOPS_PER_CALL, MIN_SAMPLES = 20, 64
MIN_FREQUENCIES = 6  # that a frame resolves within the band
MEL_CORNER = 700  # Hz


def box_of(recordings: Recordings) -> Band | None:
    """The band that holds all the clips' frequency boxes.

    None if one has no box, or if they leave nothing out.
    """
    if any(clip.low is None and clip.high is None for clip, _ in recordings):
        return None
    top = max(info.rate for _, info in recordings) / 2
    low = min(clip.low or 0.0 for clip, _ in recordings)
    high = min(max(clip.high or top for clip, _ in recordings), top)
    if 0 < top <= low:
        raise InputError(
            f"The frequency box of {listing(clip.item for clip, _ in recordings)} starts at "
            f"{low:g} Hz, but the audio ends at {top:g} Hz. Correct the box."
        )
    return (low, high) if top and (low > 0 or high < top) else None


def share_bands(boxes: dict[str, Band | None]) -> list[list[str]]:
    """The queries in groups that one analysis suits, since each analysis costs a pass over the
    corpus.
    """
    groups: list[dict[str, Band]] = []
    boxed = {query: box for query, box in boxes.items() if box}
    for query, box in sorted(boxed.items(), key=lambda pair: pair[1]):
        if (
            group := next((group for group in groups if _alike([*group.values(), box])), None)
        ) is None:
            groups.append({query: box})
        else:
            group[query] = box
    unboxed = [query for query, box in boxes.items() if box is None]
    return [list(group) for group in (unboxed, *groups) if group]


def with_boxes(spans: pd.DataFrame, boxes: Sequence[Band | None]) -> pd.DataFrame:
    """`spans` with each row's box as low_hz and high_hz, if any has one."""
    if not any(boxes):
        return spans
    limits = [box or (math.nan, math.nan) for box in boxes]
    return spans.join(pd.DataFrame(limits, spans.index, ["low_hz", "high_hz"]))


def choose_band(
    options: FrameOptions, box: Band | None, parts: Sequence[Recordings]
) -> FrameOptions:
    """`options` with the band of `box`, or else a rate that holds the energy of each of the
    `parts`.

    What the user has set stays. `resolve_settings` fills in the rest, but would judge all the parts
    as one.
    """
    if options.band is not None:
        return options
    recordings = [recording for part in parts for recording in part]
    if options.encoder is not None:
        if sum(box) / 2 > SPEECH_RATE / 2 if box else any(map(_above_speech, parts)):
            raise InputError(
                f"The sounds lie mostly above the {SPEECH_RATE // 2} Hz that a speech encoder "
                f"hears. Drop --encoder, or pass --band [0,{SPEECH_RATE // 2}] to use only what "
                "lies below."
            )
        return options
    if box:
        return replace(options, band=_audible_part(box, options.rate, recordings))
    lowest = min(info.rate for _, info in recordings)
    if options.rate is None and lowest > SPEECH_RATE and any(map(_above_speech, parts)):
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
    least_rate = max(SPEECH_RATE, 2 * options.band[1] if options.band else 0)
    rate = options.rate or min(least_rate, *(info.rate for info in infos))
    low, high = options.band or (0.0, rate / 2)
    if not 0 <= low < high:  # resolve_settings will say why
        return options
    # The band's width in mels, as Hz at its low end, where the filters are narrowest.
    width = (MEL_CORNER + low) * math.log((MEL_CORNER + high) / (MEL_CORNER + low))
    if options.frame is None and options.hop is None:
        frame = min(seconds / HOPS_PER_CALL * SPEECH_FRAME / SPEECH_HOP, SPEECH_FRAME)
        frame = max(frame, MIN_SAMPLES / rate, MIN_FREQUENCIES / width)
        if options.band and MIN_FREQUENCIES / width > max(seconds, SPEECH_FRAME):
            raise InputError(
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


def sound_of_files(
    clips: Sequence[Clip], infos: Sequence[AudioInfo], settings: FrameOptions
) -> list[Clip]:
    """Short whole files, each narrowed to what sounds in the settings' band."""
    seconds = sum(info.seconds for info in infos) / len(infos)
    plain = choose_frames(FrameOptions(rate=settings.rate, band=settings.band), seconds, infos)
    plain = resolve_settings(plain, clips, infos)
    framing, rate = Framing.of(plain), analysis_rate(plain)
    trimmed = []
    for clip, spectrum in zip(clips, log_mel_spectra(clips, plain), strict=True):
        first, end = sound_extent(spectrum)
        # The sound begins in the last hop of the first frame that hears it, and ends in the first
        # hop of the last.
        start = first * framing.hop + framing.size - framing.hop if first else 0
        stop = max(end * framing.hop, start + framing.size)
        trimmed.append(
            replace(clip, start=start / rate, end=stop / rate if end < len(spectrum) else None)
        )
    return trimmed


def _alike(boxes: Sequence[Band]) -> bool:
    width = max(high for _, high in boxes) - min(low for low, _ in boxes)
    return all(high - low >= MIN_SHARE_OF_BAND * width for low, high in boxes)


def _audible_part(box: Band, rate: int | None, recordings: Recordings) -> Band:
    """What every recording has of the box, at the user's rate."""
    low, high = box
    top = min(rate or math.inf, *(info.rate for _, info in recordings)) / 2
    if top >= (low + high) / 2:
        return low, min(high, top)
    lacking = [clip.item for clip, info in recordings if info.rate < low + high]
    cause = (
        f"the rate of {listing(lacking)} is too low. Leave them out"
        if lacking
        else "--rate is too low. Drop it"
    )
    raise InputError(
        f"Most of the frequency box of {low:g}-{high:g} Hz cannot be heard: {cause}, or name a "
        "--band."
    )


def _above_speech(recordings: Recordings) -> bool:
    """Whether most of the energy lies above the band of speech."""
    try:
        resolve_settings(FrameOptions(rate=SPEECH_RATE), *zip(*recordings, strict=True))
    except InputError:
        return True
    return False
