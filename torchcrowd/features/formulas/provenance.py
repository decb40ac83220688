"""What a search has seen, as digests that survive renaming and moving and give no name away."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from torchcrowd.data.audio import Clip, read_clips
from torchcrowd.features.cache import file_digest

DIGEST_CHARACTERS = 16


@dataclass(frozen=True)
class Provenance:
    """Digests of the searched clips' samples, of the files that they came from, and of their groups' names."""

    clips: tuple[str, ...] = ()
    recordings: tuple[str, ...] = ()
    groups: tuple[str, ...] = ()

    @classmethod
    def of(cls, clips: Sequence[Clip], groups: Any = None) -> "Provenance":
        return cls(_unique(_clip_digests(clips)), _unique(_recording_digests(clips)), _unique(_group_digests(groups)))

    @classmethod
    def of_waveforms(cls, waveforms: Sequence[Tensor], groups: Any = None) -> "Provenance":
        digests = [_samples_digest(waveform.cpu().numpy()) for waveform in waveforms]
        return cls(_unique(digests), (), _unique(_group_digests(groups)))

    def covers(self, clips: Sequence[Clip], groups: Any = None) -> np.ndarray:
        """[clips] bool: the same samples, file content or group name as a searched clip, or a link to a clip that has
        by a chain of shared files and groups.
        """
        if not self.clips:
            return np.zeros(len(clips), dtype=bool)
        recordings = _recording_digests(clips)
        names = recordings if groups is None else _group_digests(groups)
        seen = np.isin(recordings, self.recordings) | np.isin(_clip_digests(clips), self.clips)
        seen |= np.isin(names, self.groups)
        while (linked := _sharing(recordings, seen) | _sharing(names, seen)).sum() > seen.sum():
            seen = linked
        return seen


def _sharing(keys: list[str], marked: np.ndarray) -> np.ndarray:
    return np.isin(keys, np.array(keys)[marked])


def _unique(digests: list[str]) -> tuple[str, ...]:
    return tuple(sorted(set(digests)))


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:DIGEST_CHARACTERS]


def _samples_digest(samples: np.ndarray) -> str:
    """At 16 bits, so that a call is still known once it is exported to a file of its own."""
    return _digest(np.rint(samples * 2**15).astype("<i8").tobytes())


def _clip_digests(clips: Sequence[Clip]) -> list[str]:
    found = {position: _samples_digest(samples) for position, samples in read_clips(clips)}
    return [found[position] for position in range(len(clips))]


def _recording_digests(clips: Sequence[Clip]) -> list[str]:
    found = {path: file_digest(path)[:DIGEST_CHARACTERS] for path in {clip.path for clip in clips}}
    return [found[clip.path] for clip in clips]


def _group_digests(groups: Any) -> list[str]:
    return [] if groups is None else [_digest(str(name).encode()) for name in groups]
