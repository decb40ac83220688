"""Term discovery: the stretches that recur in a set of recordings, as pairs and as terms."""

from collections.abc import Iterable, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from torchcrowd.devices import Device
from torchcrowd.dtw.kernels import dispatch
from torchcrowd.dtw.matches import Matches
from torchcrowd.dtw.options import DiscoveryOptions
from torchcrowd.dtw.packed import Tape, choose_distance, common_width, link, origin_for
from torchcrowd.dtw.scan import Repeats, check_frame_pairs, find_repeats, frame_limits
from torchcrowd.dtw.speakers import number_groups, speakers_on_tape
from torchcrowd.dtw.speech import speech_segments
from torchcrowd.dtw.terms import find_terms
from torchcrowd.dtw.tracks import Track, frames_and_tracks, in_seconds, speech_once
from torchcrowd.errors import InputError
from torchcrowd.parallel import Progress, no_progress

PAIR_COLUMNS = ["item_a", "start_a", "end_a", "item_b", "start_b", "end_b"]


class PairView(NamedTuple):
    """The frame distances around a pair, its path [cells, 2] through them, and the frames that row
    and column 0 are.
    """

    distances: np.ndarray
    path: np.ndarray
    first_a: int
    first_b: int


@dataclass(frozen=True)
class Discovery:
    """Items are list positions, and times are seconds for tracks, or else half-open frame ranges.

    `pairs` has `item_a, start_a, end_a, item_b, start_b, end_b,
    cost`, best first. `terms` has `item, start, end, label`: terms are numbered from the most
    frequent, and each begins with its most typical occurrence.
    """

    pairs: pd.DataFrame
    terms: pd.DataFrame
    _repeats: Repeats | None = field(default=None, repr=False)
    # From the tape to its recording, for each segment.
    _shifts: np.ndarray | None = field(default=None, repr=False)

    @property
    def thresholds(self) -> tuple[float, float] | None:
        """T1 and T2 as distances; None if no stretch was long enough to compare."""
        return (
            None
            if self._repeats is None
            else (self._repeats.criteria.seed, self._repeats.criteria.extend)
        )

    def view(self, pair: int, margin: int) -> PairView:
        """What discovery saw within `margin` frames of a row of `pairs`."""
        assert self._repeats is not None and self._shifts is not None
        tape, rules = self._repeats.tape, self._repeats.criteria.rules
        box = self._repeats.matches.boxes[pair]
        segment = tape.segment_at(box[::2])
        starts = np.maximum(box[::2] - margin, tape.starts[segment])
        ends = np.minimum(box[1::2] + margin, tape.ends[segment])
        rows = tape.section(starts[0], ends[0]).rows(rules.distance)
        columns = tape.section(starts[1], ends[1]).columns(rules.distance)
        _, paths = next(dispatch.trace(rows, columns, (box - starts.repeat(2))[None], rules))
        backwards = paths[0].numpy()
        distances = link(rows @ columns.T, rules.distance).numpy()
        first_a, first_b = (starts + self._shifts[segment]).tolist()
        return PairView(distances, backwards[backwards[:, 0] >= 0][::-1], first_a, first_b)


def discover(
    recordings: Iterable[Any],
    *,
    groups: Sequence[Any] | None = None,
    speech: Sequence[Any] | None = None,
    frames_per_second: float = 100.0,
    seed: int = 0,
    device: Device = "auto",
    executor: Executor | None = None,
    progress: Progress = no_progress,
    checkpoint: Path | str | None = None,
    **options: Any,
) -> Discovery:
    """Find what recurs within and across `recordings`: [frames, dims] arrays, or tracks from
    `dtw.prepare`.

    `options` are `DiscoveryOptions`. `speech` has a boolean mask for each recording: other frames
    are left out. Tracks bring their own masks and frame rate. Given a `checkpoint` folder, an
    interrupted call resumes where it stopped.

    `groups` names each recording's speaker. Where it is missing or blank, speakers are guessed from
    the frames.
    """
    settings = DiscoveryOptions(**options)
    corpus, tracks = frames_and_tracks(recordings, "recording")
    common_width(corpus)
    numbers = number_groups(groups, len(corpus))
    if tracks:
        frames_per_second = _common_rate(tracks)
        speech = speech_once(tracks) if speech is None else speech
    shortest, _ = frame_limits(settings, frames_per_second)
    segments = speech_segments([len(frames) for frames in corpus], speech, shortest)
    items, starts, ends = segments.T
    check_frame_pairs(int((ends - starts).sum()))
    if not len(segments):
        none = np.zeros((0, 3), np.int64)
        return Discovery(
            _pair_table(none, Matches.join([]), tracks), _term_table(none, items, tracks)
        )

    parts = [corpus[item][start:end] for item, start, end in segments.tolist()]
    tape = Tape.join(parts, origin_for(parts[0], choose_distance(settings.distance, parts)))
    repeats = find_repeats(
        tape,
        settings,
        frames_per_second,
        seed=seed,
        device=device,
        speakers=speakers_on_tape(tape, items, numbers, frames_per_second, seed),
        executor=executor,
        progress=progress,
        checkpoint=None if checkpoint is None else Path(checkpoint),
    )
    occurrences, labels = find_terms(repeats)
    shifts = starts - tape.starts

    def in_recordings(spans: np.ndarray) -> np.ndarray:
        segment = tape.segment_at(spans[:, 0])
        return np.column_stack([items[segment], spans + shifts[segment, None]])

    pairs = _pair_table(
        in_recordings(repeats.matches.boxes.reshape(-1, 2)), repeats.matches, tracks
    )
    return Discovery(
        pairs, _term_table(in_recordings(occurrences), labels, tracks), repeats, shifts
    )


def _common_rate(tracks: Sequence[Track]) -> float:
    rate = tracks[0].per_second
    if rate is None or any(track.per_second != rate for track in tracks):
        raise InputError(
            "Discovery needs frames at one even rate. Prepare the tracks together, with "
            'task="discover".'
        )
    return rate


def _pair_table(sides: np.ndarray, matches: Matches, tracks: Sequence[Track]) -> pd.DataFrame:
    pairs = pd.DataFrame(sides.reshape(-1, 6), columns=PAIR_COLUMNS).assign(
        cost=matches.costs.astype(float)
    )
    return in_seconds(pairs, tracks, ("_a", "_b"))


def _term_table(places: np.ndarray, labels: np.ndarray, tracks: Sequence[Track]) -> pd.DataFrame:
    return in_seconds(
        pd.DataFrame(places, columns=["item", "start", "end"]).assign(label=labels), tracks
    )
