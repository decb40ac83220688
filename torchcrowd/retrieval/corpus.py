"""The recordings that are searched: listed, checked, and read as tracks."""

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import compress
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd

from torchcrowd.data import names
from torchcrowd.data.annotations.reading import read_alignments
from torchcrowd.data.audio import AudioInfo, Clip, probe
from torchcrowd.data.checks import usable_clips
from torchcrowd.data.frames import is_frame_file, read_frames
from torchcrowd.data.manifest import read_manifest
from torchcrowd.data.options import AudioOptions
from torchcrowd.data.spans import span_table
from torchcrowd.dtw.options import Distance, PreprocessOptions
from torchcrowd.dtw.preprocess import learn_axes, prepare
from torchcrowd.dtw.tracks import Track
from torchcrowd.errors import InputError, listing, number_of
from torchcrowd.features.frames import frames_in_pieces, frames_of_files
from torchcrowd.features.options import FrameOptions
from torchcrowd.options import changed_flags, refuse_unused, subset
from torchcrowd.parallel import Runtime

Band = tuple[float, float]

TIME_DECIMALS = 4


class CorpusSettings(PreprocessOptions, FrameOptions, AudioOptions):
    """The flags that `search` and `discover` share."""

    frame_rate: float | None = None
    energy_column: int | None = None
    seed: int = 0


class FrameFormat(NamedTuple):
    """`analysis` is None for ready-made frames."""

    analysis: FrameOptions | None
    per_second: float
    width: int


class FrameFiles:
    """Reads ready-made frames, which must all have the format of the first."""

    def __init__(self, settings: CorpusSettings) -> None:
        self.settings = settings
        self.format: Any = None
        # What was read to be checked is not read again to be used.
        self._unused: dict[Path, np.ndarray] = {}

    def inspect(self, path: Path) -> AudioInfo:
        stored = read_frames(path)
        length, width = stored.values.shape
        rate = self.settings.frame_rate or stored.rate
        if rate is None:
            raise InputError(
                f"{path}: the file does not say how many frames make a second. Pass --frame_rate."
            )
        form = FrameFormat(None, rate, width)
        first = self.format = self.format or form
        if form != first:
            raise InputError(
                f"{path}: frames of {width} values, {rate:g} a second, where the first file has "
                f"{first.width}, {first.per_second:g} a second. Make them all in the same way."
            )
        if not 0 <= (self.settings.energy_column or 0) < width:
            raise InputError(f"{path}: --energy_column must be from 0 to {width - 1}.")
        self._unused[path.resolve()] = stored.values
        return AudioInfo(0, 0, length / rate)

    def take(self, path: Path) -> np.ndarray:
        """Frames that the caller may overwrite."""
        return self._unused.pop(path) if path in self._unused else read_frames(path).values


@dataclass(frozen=True)
class Corpus:
    """Usable clips, their files' headers, and the manifest's other columns by item."""

    settings: CorpusSettings
    runtime: Runtime
    ready_made: FrameFiles | None
    table: pd.DataFrame
    clips: list[Clip]
    infos: Sequence[AudioInfo] = ()

    def __str__(self) -> str:
        return (
            f"{number_of(len(self.clips), 'recordings')}, {self.seconds / 60:,.1f} minutes in all."
        )

    @property
    def seconds(self) -> float:
        return sum(map(Clip.seconds, self.clips, self.infos))

    @cached_property
    def spans(self) -> pd.DataFrame:
        """The clips, with their file's `seconds`, any `label`, and any speaker as `group`."""
        spans = span_table(self.clips).assign(seconds=[info.seconds for info in self.infos])
        columns = {names.name_key(column): column for column in self.table}
        speakers = [columns[key] for key in (*names.GROUP, *names.SPEAKER) if key in columns]
        if speakers:
            spans["group"] = self.table[speakers[0]].array
        return spans.join(self.table.filter(["label"]).reset_index(drop=True))

    @property
    def box(self) -> Band | None:
        """The band that holds the clips' frequency boxes; None if one has none, or it is all."""
        if any(clip.low is None and clip.high is None for clip in self.clips):
            return None
        top = max(info.rate for info in self.infos) / 2
        low = min(clip.low or 0.0 for clip in self.clips)
        high = min(max(clip.high or top for clip in self.clips), top)
        if 0 < top <= low:
            raise InputError(
                f"The frequency box of {listing(self.table.index)} starts at {low:g} Hz, but the "
                f"audio ends at {top:g} Hz. Correct the box."
            )
        return (low, high) if top and (low > 0 or high < top) else None

    def inspect(self, path: Path) -> AudioInfo:
        if path.is_file() and is_frame_file(path) != bool(self.ready_made):
            raise InputError(
                f"{path}: audio cannot be compared with ready-made frames. Use one kind throughout."
            )
        return self.ready_made.inspect(path) if self.ready_made else probe(path)

    def checked(self) -> Self:
        """With the headers. Bad clips are refused, or left out if the settings allow it."""
        infos = usable_clips(self.clips, self.settings, self.runtime.warn, self.inspect)
        is_usable = [k in infos for k in range(len(self.clips))]
        return replace(self.keep(is_usable), infos=list(infos.values()))

    def keep(self, mask: Any) -> Self:
        clips, infos = list(compress(self.clips, mask)), list(compress(self.infos, mask))
        return replace(self, table=self.table[mask], clips=clips, infos=infos)

    def locate(self, results: pd.DataFrame) -> pd.DataFrame:
        """As a span table. The results' `item` is a position among the clips."""
        spans = self.spans.iloc[results["item"]].set_axis(results.index)
        return timed_spans(spans.assign(**results.drop(columns="item"))).reset_index(drop=True)

    def alignments(self, path: Path | str | None, unit: str) -> pd.DataFrame | None:
        if path is None:
            return None
        return read_alignments(Path(path), unit, self.table.index, self.settings)

    def distance(self, chosen: Distance | None) -> Distance | None:
        """The chosen one, if it suits the frames; by default log_dot for plain posteriorgrams."""
        centred = self.settings.normalises or self.settings.projects
        if chosen == "log_dot" and centred:
            raise InputError(
                "--distance log_dot compares probabilities. Use it with --posteriorgram or "
                "ready-made frames, and without --normalise or --project."
            )
        return chosen or ("log_dot" if self.settings.posteriorgram and not centred else None)

    def tracks(
        self,
        form: FrameFormat,
        word_seconds: float,
        queries: Sequence[Clip] = (),
        alone: Collection[Clip] = (),
    ) -> list[Track]:
        """A track for each clip and then each query, cut from that of its whole file.

        No queries means discovery. Those in `alone` are analysed without the rest of their files,
        unless the corpus has those.
        """
        sources = list(map(_whole_file, self.clips))
        searched = set(sources)
        for clip in queries:
            file = _whole_file(clip)
            sources.append(clip if clip in alone and file not in searched else file)
        files = list(dict.fromkeys(sources))
        frames, log_energy = zip(*self._read(files, len(searched), form), strict=True)
        prepared = prepare(
            frames[: len(searched)],
            frames[len(searched) :],
            task="search" if queries else "discover",
            frames_per_second=form.per_second,
            word_seconds=word_seconds,
            mfcc=not (self.ready_made or self.settings.encoder),
            log_energy=log_energy,
            overwrite=True,
            seed=self.settings.seed,
            device=self.runtime.device,
            progress=self.runtime.progress,
            say=self.runtime.say,
            **vars(subset(self.settings, PreprocessOptions)),
        )
        track_of = dict(zip(files, prepared, strict=True))
        return [
            track_of[source] if source is clip else track_of[source].cut(clip.start, clip.end)
            for source, clip in zip(sources, (*self.clips, *queries), strict=True)
        ]

    def _read(
        self, files: list[Clip], searched: int, form: FrameFormat
    ) -> Iterator[tuple[Any, Any]]:
        """Each file's frames and log energies. The first `searched` files are the corpus."""
        if self.ready_made:
            column = self.settings.energy_column
            for file in files:
                values = self.ready_made.take(file.path)
                yield values, np.zeros(len(values)) if column is None else values[:, column]
            return
        assert form.analysis
        if not self.settings.whitens(form.width):
            for frames in frames_of_files(files, form.analysis, self.runtime):
                yield frames.values, frames.log_energy
            return

        # Ten hours of an encoder's frames would fill 11 GB, so they are narrowed piece by piece.
        pieces_of = frames_in_pieces(files, form.analysis, self.runtime)
        seconds = sum(probe(file.path).seconds for file in files[:searched])
        corpus = (
            (piece.values, piece.log_energy)
            for file in files[:searched]
            for piece in pieces_of(file)
        )
        axes = learn_axes(corpus, seconds, form.per_second, self.settings)
        for file in files:
            # These grow in place, where joining a long file's pieces would copy it.
            narrowed, energies = bytearray(), bytearray()
            for piece in pieces_of(file):
                narrowed += (piece.values @ axes).numpy().tobytes()
                energies += piece.log_energy.numpy().tobytes()
            yield (
                np.frombuffer(narrowed, "f4").reshape(-1, axes.shape[1]),
                np.frombuffer(energies, "f4"),
            )


def read_corpus(audio: Path | str, runtime: Runtime | None = None, **options: Any) -> Corpus:
    """List and check the recordings, or ready-made frames, in anything that --audio takes.

    `options` are `CorpusSettings`. Nothing is decoded until the corpus is searched. `runtime` also
    serves that search: `Runtime(say=print)` shows the command's notes.
    """
    settings, runtime = CorpusSettings(audio=Path(audio), **options), runtime or Runtime()
    refuse_unused(settings)
    manifest = read_manifest(Path(audio), settings)
    runtime.say_all(manifest.notes)
    first = manifest.clips[0].path
    ready_made = first.is_file() and is_frame_file(first)

    if settings.frame_rate is not None and not 0 < settings.frame_rate < math.inf:
        raise InputError("--frame_rate must be above 0.")
    audio_flags = changed_flags(subset(settings, FrameOptions))
    if ready_made and audio_flags:
        raise InputError(
            f"--{next(iter(audio_flags))} applies to audio, but --audio holds ready-made frames. "
            "Drop the flag."
        )
    if not ready_made and (settings.frame_rate or settings.energy_column is not None):
        raise InputError(
            "--frame_rate and --energy_column describe ready-made frames. For audio, use --hop."
        )
    if ready_made or settings.posteriorgram:
        # These are compared as they are, unless a flag asks for more.
        settings = replace(
            settings, normalise=bool(settings.normalise), merge_frames=bool(settings.merge_frames)
        )
    files = FrameFiles(settings) if ready_made else None
    return Corpus(settings, runtime, files, manifest.table, manifest.clips).checked()


def timed_spans(spans: pd.DataFrame) -> pd.DataFrame:
    """With every start and end given, within the file's `seconds`, and rounded but never equal."""
    start = spans.start.fillna(0).round(TIME_DECIMALS)
    end = np.fmin(spans.end, spans.seconds).clip(lower=start + 10**-TIME_DECIMALS)
    return spans.assign(start=start, end=end.round(TIME_DECIMALS))


def _whole_file(clip: Clip) -> Clip:
    """The channel of the file that a clip lies in, whose frames serve all of its clips."""
    return Clip("", clip.path.resolve(), channel=clip.channel)
