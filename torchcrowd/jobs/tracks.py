"""From clips to the frames that `search` and `discover` compare: normalised, projected and merged."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from torch import Tensor

from torchcrowd.data.audio import Clip
from torchcrowd.dtw.preprocess import (
    Normaliser,
    activity,
    activity_edges,
    even_edges,
    loudness,
    merge_frames,
    sound_extent,
    speech_mask,
)
from torchcrowd.dtw.projection import learn_projection
from torchcrowd.features.frames import log_mel_spectra
from torchcrowd.features.frontend import Framing, analysis_rate
from torchcrowd.features.options import FrameOptions
from torchcrowd.features.settings import resolve_settings
from torchcrowd.jobs.bands import choose_frames
from torchcrowd.jobs.corpus import Corpus, FrameSource, whole_file

MERGED_PER_SECOND = 50
# Frames are merged less where a word or call would be left with fewer than this.
FRAMES_PER_WORD = 14
WORD_SECONDS = 0.3


@dataclass(frozen=True)
class Track:
    """Frame k of `frames` [frames, dims] lasts from `times[k]` to `times[k + 1]`, in seconds of its file."""

    frames: Tensor
    times: np.ndarray
    speech: np.ndarray

    def cut(self, clip: Clip) -> "Track":
        """The frames whose middles lie in the clip."""
        if clip.start is None and clip.end is None:
            return self
        limits = np.array([clip.start or 0.0, np.inf if clip.end is None else clip.end])
        after = np.searchsorted(self.times, limits).clip(1, len(self.times) - 1)
        first, end = after - (limits - self.times[after - 1] < self.times[after] - limits)
        return Track(self.frames[first:end], self.times[first : end + 1], self.speech[first:end])


def merge_stride(source: FrameSource, word_seconds: float) -> int:
    """How many frames are averaged into one."""
    if not source.wanted(source.config.merge_frames):
        return 1
    rate = source.per_second
    return max(min(round(rate / MERGED_PER_SECOND), int(word_seconds * rate / FRAMES_PER_WORD)), 1)


def trim_queries(source: FrameSource, queries: Corpus) -> Corpus:
    """The queries, with those that are whole files narrowed to their sound. A span stays as it was marked."""
    whole = np.flatnonzero([clip.start is None and clip.end is None for clip in queries.clips])
    if source.ready_made or not source.config.skip_pauses or not len(whole):
        return queries
    clips, files = list(queries.clips), queries.keep(whole)
    plain = FrameOptions(rate=source.settings.rate, band=source.settings.band)
    plain = resolve_settings(choose_frames(plain, files.seconds / len(whole), files.infos), files.clips, files.infos)
    framing, rate = Framing.of(plain), analysis_rate(plain)
    for k, spectrum in zip(whole, log_mel_spectra(files.clips, plain), strict=True):
        first, end = sound_extent(spectrum)
        # The sound begins in the last hop of the first frame that hears it, and ends in the first hop of the last.
        start = first * framing.hop + framing.size - framing.hop if first else 0
        stop = max(end * framing.hop, start + framing.size)
        clips[k] = replace(clips[k], start=start / rate, end=stop / rate if end < len(spectrum) else None)
    return replace(queries, clips=clips)


def prepare_tracks(
    source: FrameSource,
    corpus: Sequence[Clip],
    queries: Sequence[Clip],
    word_seconds: float,
    alone: Collection[Clip] = (),
) -> tuple[list[Track], list[Track]]:
    """A track for each clip and each query. Statistics come from the corpus's files; a segment gets its file's.

    The queries in `alone` are analysed without the rest of their files, unless the corpus has those.
    Without queries, frames are merged evenly, so that their count measures time.
    """
    config, rate, stride = source.config, source.per_second, merge_stride(source, word_seconds)
    homes = [whole_file(clip) for clip in corpus]
    searched = set(homes)
    homes += [clip if clip in alone and whole_file(clip) not in searched else whole_file(clip) for clip in queries]
    files = {file: k for k, file in enumerate(dict.fromkeys(homes))}
    in_corpus = slice(len(searched))
    frames, energies = map(list, zip(*source.read(list(files)), strict=True))
    # Level energies make every frame speech.
    energies = [
        e if e is not None and config.skip_pauses else np.zeros(len(x)) for x, e in zip(frames, energies, strict=True)
    ]
    speech = [speech_mask(energy, rate) for energy in energies]

    if source.wanted(config.normalise):
        normaliser = Normaliser.fit_in_place(frames[in_corpus], speech[in_corpus], rate, config.normalise_seconds)
        for k in range(in_corpus.stop, len(files)):
            normaliser.apply_in_place(frames[k], speech[k])
    if source.projects:
        _project(frames, speech[in_corpus], source, stride, word_seconds)

    if queries and source.wanted(config.merge_frames):
        activities = [activity(x, loudness(energy, rate)) for x, energy in zip(frames, energies, strict=True)]
        spoken = np.concatenate([a[mask] for a, mask in zip(activities[in_corpus], speech[in_corpus], strict=True)])
        edges = [activity_edges(a, float(spoken.sum()) / max(len(spoken), 1), stride) for a in activities]
    else:
        edges = [even_edges(len(x), stride) for x in frames]
    for k, places in enumerate(edges):
        frames[k] = _overwrite(frames[k], merge_frames(frames[k], places))
    whole = [Track(x, at / rate, mask[at[:-1]]) for x, at, mask in zip(frames, edges, speech, strict=True)]
    tracks = [
        whole[files[home]] if home is clip else whole[files[home]].cut(clip)
        for home, clip in zip(homes, (*corpus, *queries), strict=True)
    ]
    return tracks[: len(corpus)], tracks[len(corpus) :]


def speech_once(clips: Sequence[Clip], tracks: Sequence[Track]) -> list[np.ndarray]:
    """Each track's speech, less what a clip that starts earlier in its file covers: that would match itself."""
    masks, covered_until = [track.speech for track in tracks], defaultdict[Clip, float](float)
    for k in np.argsort([track.times[0] for track in tracks], kind="stable"):
        file, times = whole_file(clips[k]), tracks[k].times
        masks[k] = masks[k] & (times[:-1] >= covered_until[file])
        covered_until[file] = max(covered_until[file], times[-1])
    return masks


def locate(corpus: Corpus, tracks: Sequence[Track], found: pd.DataFrame, suffix: str = "") -> pd.DataFrame:
    """The columns item, start and end of `found`, which count tracks and frames, as `Corpus.spans`."""
    item, start, end = (found[name + suffix].to_numpy(np.int64) for name in ("item", "start", "end"))
    times = np.concatenate([track.times for track in tracks])
    first = np.cumsum([0, *(len(track.times) for track in tracks)])[item]
    return corpus.spans(item, times[first + start], times[first + end])


def _project(frames: list[Tensor], speech: list[np.ndarray], source: FrameSource, stride: int, seconds: float) -> None:
    """Learn from the files that `speech` covers; then replace each file's frames in turn, to spare memory."""
    context, stage = source.context, "Learning a projection"
    context.progress(stage, 0, 1)
    projection = learn_projection(
        frames[: len(speech)],
        speech,
        frames_per_second=source.per_second,
        stride=stride,
        min_seconds=max(min(seconds, WORD_SECONDS), 3 * stride / source.per_second),
        seed=source.config.seed,
        device=context.device,
    )
    context.progress(stage, 1, 1)
    if projection is None:
        context.say("The corpus has too few repeats to learn a projection from, so none is used.")
        return
    context.say(f"Frames are projected to {projection.matrix.shape[1]} values, learnt from the corpus's own repeats.")
    for k in range(len(frames)):
        frames[k] = _overwrite(frames[k], projection(frames[k]))


def _overwrite(old: Tensor, new: Tensor) -> Tensor:
    """`new` in the memory of `old`, which is no smaller. The allocator would not reuse what many small files free."""
    return old[: len(new), : new.shape[1]].copy_(new)
