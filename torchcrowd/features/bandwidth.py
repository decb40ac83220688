"""Whether the analysis band suits the recordings."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from torchcrowd.data.audio import AudioInfo, Clip, read_clips
from torchcrowd.errors import InputError, listing
from torchcrowd.features.frontend import analysis_band, analysis_rate
from torchcrowd.features.options import FrameOptions

SAMPLED_CLIPS, SAMPLED_SECONDS = 8, 10.0
RUMBLE_HERTZ = 20


def rate_for_energy(settings: FrameOptions, recordings: Sequence[tuple[Clip, AudioInfo]], *, may_raise: bool) -> int:
    """The settings' rate, or the recordings' own if most of their energy lies above the band, as in bat calls.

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
        raise InputError(f"{problem} A speech encoder cannot hear it. Drop the encoder, or name the --band to go on.")
    remedy = "Analyse the recordings of lower rates apart, and pass" if lowest < rate else "Pass"
    raise InputError(f"{problem} {remedy} --rate {rate} to hear it, or name the --band to use only that.")


def bandwidth_warnings(settings: FrameOptions, clips: Sequence[Clip], infos: Sequence[AudioInfo | None]) -> list[str]:
    """What to tell someone who applies a model with these settings to new recordings."""
    high = analysis_band(settings)[1]
    heard = [(clip, info) for clip, info in zip(clips, infos, strict=True) if info is not None and info.rate]
    warnings = []
    if narrow := [(clip, info) for clip, info in heard if info.rate / 2 < high]:
        lowest = min(info.rate for _, info in narrow)
        warnings.append(
            f"The model relies on a band up to {high:g} Hz, but {len(narrow)} recordings lack some of it, with rates "
            f"down to {lowest} Hz ({listing(clip.item for clip, _ in narrow)}). Their predictions are unreliable: "
            f"train again with --rate {lowest}."
        )
    if found := _mostly_above(high, heard):
        warnings.append(f"{found[0]} The model does not hear it.")
    return warnings


def _mostly_above(high: float, recordings: Sequence[tuple[Clip, AudioInfo]]) -> tuple[str, int] | None:
    """A description and the rate of recordings whose energy is mostly above `high`, judged from a few of each rate."""
    by_rate = defaultdict(list)
    for clip, info in recordings:
        if info.rate / 2 > high:
            by_rate[info.rate].append(clip)
    for rate, clips in sorted(by_rate.items(), reverse=True):
        sample = [_opening(clip) for clip in clips[:: -(-len(clips) // SAMPLED_CLIPS)]]
        shares = {sample[k].path: _share_above(samples, rate, high) for k, samples in read_clips(sample, rate)}
        known = {path: share for path, share in shares.items() if np.isfinite(share)}
        if known and (mean := np.mean(list(known.values()))) > 0.5:
            where = f"{max(known, key=known.__getitem__)}: in the recordings at {rate} Hz"
            return f"{where}, {mean:.0%} of the energy lies above the analysis band, which ends at {high:g} Hz.", rate
    return None


def _opening(clip: Clip) -> Clip:
    return replace(clip, end=min((clip.start or 0.0) + SAMPLED_SECONDS, clip.end or np.inf))


def _share_above(samples: np.ndarray, rate: int, high: float) -> float:
    """NaN for silence."""
    size = 2 ** max(len(samples) - 1, 1).bit_length()
    hertz = np.fft.rfftfreq(size, 1 / rate)
    power = np.abs(np.fft.rfft(samples - samples.sum() / max(len(samples), 1), size)) ** 2
    total = power[hertz > RUMBLE_HERTZ].sum()
    return float(power[hertz > high].sum() / total) if total else np.nan
