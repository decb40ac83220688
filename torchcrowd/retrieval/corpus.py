"""The inputs of `search` and `discover`: clips of audio or of ready-made frames, checked and then
read.
"""

from collections.abc import Collection, Sequence
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from torchcrowd.data import names
from torchcrowd.data.audio import AudioInfo, Clip, probe
from torchcrowd.data.frames import is_frame_file, read_frames
from torchcrowd.data.manifest import BOX_COLUMNS, Manifest, usable_clips
from torchcrowd.dtw.options import Distance, PreprocessOptions
from torchcrowd.dtw.preprocess import learn_axes, prepare
from torchcrowd.dtw.tracks import Track
from torchcrowd.errors import InputError
from torchcrowd.features.frames import FramePieces, frames_of_files
from torchcrowd.features.options import FrameOptions
from torchcrowd.features.sets import frame_analysis
from torchcrowd.features.settings import (
    describe_settings,
    encoder_advice,
    narrowing_notes,
    resolve_settings,
)
from torchcrowd.options import subset
from torchcrowd.retrieval.bands import Band, Recordings, choose_band, choose_frames
from torchcrowd.runs.context import Context
from torchcrowd.runs.schema import CorpusOptions

TIME_DECIMALS = 4


@dataclass(frozen=True)
class Corpus:
    """Usable clips, their files' headers, and the manifest's other columns."""

    clips: list[Clip]
    infos: list[AudioInfo]
    table: pd.DataFrame

    @property
    def seconds(self) -> float:
        return sum(clip.seconds(info) for clip, info in zip(self.clips, self.infos, strict=True))

    @property
    def recordings(self) -> Recordings:
        return list(zip(self.clips, self.infos, strict=True))

    @property
    def speakers(self) -> pd.Series | None:
        """By item: the `group` column, or else one whose name says that it holds speakers or
        animals.
        """
        columns = {names.name_key(column): column for column in self.table}
        return next(
            (self.table[columns[key]] for key in (*names.GROUP, *names.SPEAKER) if key in columns),
            None,
        )

    def keep(self, positions: np.ndarray) -> "Corpus":
        return Corpus(
            [self.clips[k] for k in positions],
            [self.infos[k] for k in positions],
            self.table.iloc[positions],
        )

    def describe(self) -> str:
        return f"{len(self.clips):,} recordings, {self.seconds / 60:,.1f} minutes in all."

    def spans(self, positions: np.ndarray, starts: np.ndarray, ends: np.ndarray) -> pd.DataFrame:
        """Stretches of these clips, as item, path, start, end, channel and the file's length in
        seconds.
        """
        files = {
            "item": self.table.index,
            "path": [str(clip.path) for clip in self.clips],
            "channel": np.array([clip.channel for clip in self.clips], object),
            "seconds": [info.seconds for info in self.infos],
        }
        spans = pd.DataFrame(files).iloc[positions].reset_index(drop=True)
        ends = np.minimum(ends, spans.seconds.to_numpy())
        return spans.assign(start=starts.round(TIME_DECIMALS), end=ends.round(TIME_DECIMALS))

    def locate(self, found: pd.DataFrame, suffix: str = "") -> pd.DataFrame:
        """The columns item, start and end of a result of `dtw`, as `spans`."""
        return self.spans(*(found[name + suffix].to_numpy() for name in ("item", "start", "end")))

    def as_manifest(self, spans: pd.DataFrame) -> pd.DataFrame:
        """Labelled spans as a manifest of their own: new ids, and the groups of the clips that they
        lie in.
        """
        number = spans.groupby("label", sort=False).cumcount() + 1
        manifest = (
            spans[["item", "path", "start", "end", "label"]]
            .join(channel_column(spans))
            .join(spans.filter(BOX_COLUMNS))
        )
        manifest["recording"] = spans["item"]
        manifest["item"] = spans.label.astype(str) + "#" + number.astype(str)
        if (speakers := self.speakers) is not None:
            manifest["group"] = speakers.loc[spans["item"]].to_numpy()
        return manifest


class FrameSource:
    """Checks clips, and gives their tracks.

    Frames are all computed from audio, or all read as they were saved.
    """

    def __init__(self, config: CorpusOptions, context: Context, first: Clip) -> None:
        self.config, self.context = config, context
        self.ready_made = first.path.is_file() and is_frame_file(first.path)
        self.settings = subset(config, FrameOptions)
        self.steps = steps = subset(config, PreprocessOptions)
        # These are compared as they are, unless a flag asks for more.
        if self.ready_made or config.posteriorgram:
            self.steps = replace(
                steps, normalise=bool(steps.normalise), merge_frames=bool(steps.merge_frames)
            )
        self.per_second = config.frame_rate or 0.0
        self.width = 0
        self._stored: dict[Path, np.ndarray] = {}
        self._check_flags()

    def check(self, manifest: Manifest) -> Corpus:
        for note in manifest.notes:
            self.context.say(note)
        inspect = self._inspect if self.ready_made else self._probe
        infos = usable_clips(manifest.clips, self.config, self.context.warn, inspect)
        clips = [manifest.clips[position] for position in infos]
        return Corpus(clips, list(infos.values()), manifest.table.iloc[list(infos)])

    def can_read(self, path: Path) -> bool:
        """For a file that the run can do without."""
        try:
            (self._inspect if self.ready_made else self._probe)(path)
        except (InputError, OSError):
            return False
        return True

    def choose_band(self, box: Band | None, *corpora: Corpus) -> None:
        """Start an analysis that hears the frequency box, or else wherever these clips have their
        energy.
        """
        if not self.ready_made:
            parts = [corpus.recordings for corpus in corpora]
            self.settings = choose_band(subset(self.config, FrameOptions), box, parts)

    def settle(self, seconds: float, *corpora: Corpus) -> None:
        """Complete the analysis, for sounds of `seconds`.

        After this, `per_second` and `width` are known.
        """
        if self.ready_made:
            self.context.say(
                f"Ready-made frames of {self.width} values, {self.per_second:g} a second."
            )
            return
        clips = [clip for corpus in corpora for clip in corpus.clips]
        infos = [info for corpus in corpora for info in corpus.infos]
        asked = choose_frames(self.settings, seconds, infos)
        self.settings = resolve_settings(asked, clips, infos)
        for note in narrowing_notes(asked, self.settings, clips, infos):
            self.context.warn(note)
        analysis = frame_analysis(self.settings, shared=True)
        self.per_second, self.width = (
            analysis.per_second,
            len(analysis.names) - analysis.first_value,
        )
        self.context.say(describe_settings(self.settings))
        if self.settings.frame and not self.config.frame:
            self.context.say(
                f"Frames last {1000 * self.settings.frame:.3g} ms, to suit the sounds' length and "
                "band."
            )

    def advise(self, gain: str, corpus: Corpus) -> None:
        """Say what an encoder would `gain`, if the settled analysis is that of speech and uses
        none.
        """
        if not self.ready_made and self.settings.frame is None:
            for note in encoder_advice(gain, self.settings, corpus.clips, corpus.infos):
                self.context.say(note)

    def distance(self, chosen: Distance | None) -> Distance | None:
        centred = self.steps.normalises or self.steps.projects
        if chosen == "log_dot" and centred:
            raise InputError(
                "--distance log_dot compares probabilities. Use it with --posteriorgram or "
                "ready-made frames, and without --normalise or --project."
            )
        return chosen or ("log_dot" if self.config.posteriorgram and not centred else None)

    def tracks(
        self,
        corpus: Sequence[Clip],
        queries: Sequence[Clip],
        word_seconds: float,
        alone: Collection[Clip] = (),
    ) -> list[Track]:
        """A track for each clip and then each query, cut from that of its whole file. No queries
        means discovery.

        The queries in `alone` are analysed without the rest of their files, unless the corpus has
        those.
        """
        sources = [whole_file(clip) for clip in corpus]
        searched = set(sources)
        for clip in queries:
            file = whole_file(clip)
            sources.append(clip if clip in alone and file not in searched else file)
        files = list(dict.fromkeys(sources))
        frames, log_energy = self.read(files, len(searched))
        prepared = prepare(
            frames[: len(searched)],
            frames[len(searched) :],
            task="search" if queries else "discover",
            frames_per_second=self.per_second,
            word_seconds=word_seconds,
            mfcc=not self.ready_made and self.settings.encoder is None,
            log_energy=log_energy,
            overwrite=True,
            seed=self.config.seed,
            device=self.context.device,
            progress=self.context.progress,
            say=self.context.say,
            **asdict(self.steps),
        )
        track_of = dict(zip(files, prepared, strict=True))
        return [
            track_of[source] if source is clip else track_of[source].cut(clip.start, clip.end)
            for source, clip in zip(sources, (*corpus, *queries), strict=True)
        ]

    def read(self, files: Sequence[Clip], searched: int) -> tuple[list[Any], list[Any] | None]:
        """Each file's frames [frames, dims], which the caller may overwrite, and their log energies
        if known.

        The first `searched` files are the corpus, and the rest hold queries.
        """
        if self.ready_made:
            stored = [self._stored.pop(file.path) for file in files]
            column = self.config.energy_column
            return stored, None if column is None else [frames[:, column] for frames in stored]
        context = self.context
        if self.steps.whitens(self.width):
            return self._read_narrowed(files, searched)
        computed = frames_of_files(
            files,
            self.settings,
            device=context.device,
            executor=context.executor,
            progress=context.progress,
        )
        return [frames.values for frames in computed], [frames.log_energy for frames in computed]

    def _read_narrowed(self, files: Sequence[Clip], searched: int) -> tuple[list[Any], list[Any]]:
        """Frames on the corpus's principal axes.

        At an encoder's own width, ten hours of them would fill 11 GB.
        """
        context = self.context
        pieces = FramePieces(
            files,
            self.settings,
            device=context.device,
            executor=context.executor,
            progress=context.progress,
        )
        seconds = sum(probe(file.path).seconds for file in files[:searched])
        corpus = (
            (piece.values, piece.log_energy) for k in range(searched) for piece in pieces.of(k)
        )
        axes = learn_axes(corpus, seconds, self.per_second, self.steps)
        frames, log_energy = [], []
        for k in range(len(files)):
            # These grow in place, where joining a long file's pieces would copy it.
            values, energies = bytearray(), bytearray()
            for piece in pieces.of(k):
                values += (piece.values @ axes).numpy().tobytes()
                energies += piece.log_energy.numpy().tobytes()
            frames.append(np.frombuffer(values, np.float32).reshape(-1, axes.shape[1]))
            log_energy.append(np.frombuffer(energies, np.float32))
        return frames, log_energy

    def _check_flags(self) -> None:
        config = self.config
        if config.frame_rate is not None and not 0 < config.frame_rate < np.inf:
            raise InputError("--frame_rate must be above 0.")
        if self.ready_made:
            changed = [f.name for f in fields(FrameOptions) if getattr(config, f.name) != f.default]
            if changed:
                raise InputError(
                    f"--{changed[0]} applies to audio, but --audio holds ready-made frames. Drop "
                    "the flag."
                )
        elif config.frame_rate is not None or config.energy_column is not None:
            raise InputError(
                "--frame_rate and --energy_column describe ready-made frames. For audio, use --hop."
            )

    def _probe(self, path: Path) -> AudioInfo:
        if path.is_file() and is_frame_file(path):
            raise InputError(
                f"{path}: ready-made frames cannot be compared with audio. Use one kind throughout."
            )
        return probe(path)

    def _inspect(self, path: Path) -> AudioInfo:
        if path.is_file() and not is_frame_file(path):
            raise InputError(
                f"{path}: audio cannot be compared with ready-made frames. Use one kind throughout."
            )
        stored = read_frames(path)
        rate, width = self.config.frame_rate or stored.rate, stored.values.shape[1]
        if rate is None:
            raise InputError(
                f"{path}: the file does not say how many frames make a second. Pass --frame_rate."
            )
        self.per_second, self.width = self.per_second or rate, self.width or width
        if (rate, width) != (self.per_second, self.width):
            raise InputError(
                f"{path}: frames of {width} values, {rate:g} a second, where the first file has "
                f"{self.width}, {self.per_second:g} a second. Make them all in the same way."
            )
        if not 0 <= (self.config.energy_column or 0) < width:
            raise InputError(f"{path}: --energy_column must be from 0 to {width - 1}.")
        self._stored[path.resolve()] = stored.values
        return AudioInfo(0, 0, len(stored.values) / rate)


def channel_column(spans: pd.DataFrame) -> pd.DataFrame:
    """The channels as tables count them, from 1; no column if every span is of the mix."""
    return (spans[["channel"]].astype("Int64") + 1).dropna(axis=1, how="all")


def whole_file(clip: Clip) -> Clip:
    """The channel of the file that a clip lies in.

    Its frames are computed once, however many clips it holds.
    """
    return replace(
        clip, item="", path=clip.path.resolve(), start=None, end=None, low=None, high=None
    )
