"""ELAN annotation documents. Their times are milliseconds from the linked recording's time origin."""

import mimetypes
import os
from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

import numpy as np
from pympi.Elan import Eaf

from torchcrowd.data.annotations.span import Span, choose_tiers, spread_over_tiers
from torchcrowd.data.options import AudioOptions
from torchcrowd.errors import InputError


def read_elan(path: Path, options: AudioOptions) -> list[Span]:
    """The annotations of one tier. Those of a dependent tier take their times from their parents."""
    try:
        document = Eaf(path, suppress_version_warning=True)
        times = _annotation_times(document)
        # A project with a film and its sound links both; the sound is what we analyse.
        links: list[dict[str, str]] = [*document.media_descriptors, {}]
        linked = min(links, key=lambda link: "audio" not in link.get("MIME_TYPE", ""))
        origin = int(linked.get("TIME_ORIGIN", 0))
    except Exception as error:  # pympi raises a bare Exception for bad XML.
        raise InputError(f"{path}: not a complete ELAN document. Open it in ELAN and save it again.") from error
    urls = (linked.get(key) for key in ("RELATIVE_MEDIA_URL", "MEDIA_URL"))
    recording = tuple(name for url in urls if url for name in _local_names(url))
    used = [name for name, (aligned, referring, *_) in document.tiers.items() if aligned or referring]
    spans = []
    for tier in choose_tiers(path, used, options.tier):
        aligned, referring, *_ = document.tiers[tier]
        labels = {key: entry[2] for key, entry in aligned.items()} | {key: entry[1] for key, entry in referring.items()}
        for key, label in labels.items():
            start, end = times[key]
            spans.append(Span((start + origin) / 1000, (end + origin) / 1000, label.strip(), recording))
    return sorted(spans)


def _local_names(url: str) -> list[str]:
    """ELAN writes some links percent-encoded and some not. Of a remote link, only the file's name is used."""
    scheme, _, rest = url.partition(":")
    name = rest.lstrip("/") if scheme == "file" and rest.startswith("/.") else url.removeprefix("file://")
    if urlsplit(url).scheme not in ("", "file"):
        name = name.rpartition("/")[2]
    return [name, unquote(name)]


def _annotation_times(document: Eaf) -> dict[str, tuple[float, float]]:
    slots = dict(document.timeslots)
    times: dict[str, tuple[float, float]] = {}
    for aligned, referring, *_ in sorted(document.tiers.values(), key=lambda tier: _depth(document, tier)):
        _interpolate_slots(slots, {entry[0]: entry[1] for entry in aligned.values()})
        times |= {key: (float(slots[entry[0]]), float(slots[entry[1]])) for key, entry in aligned.items()}
        # A symbolic subdivision has no times of its own: ELAN shows equal parts, each linked to the one before.
        children: dict[str, dict[str | None, str]] = defaultdict(dict)
        for key, (parent, _, previous, _) in referring.items():
            children[parent][previous] = key
        for parent, after in children.items():
            edges, key = np.linspace(*times[parent], len(after) + 1).tolist(), None
            for start, end in pairwise(edges):
                key = after[key]
                times[key] = (start, end)
    if len(times) < len(document.annotations):
        raise ValueError("an annotation hangs from no parent")
    return times


def _depth(document: Eaf, tier: Any) -> int:
    parent = tier[2].get("PARENT_REF")
    return 0 if parent is None else 1 + _depth(document, document.tiers[parent])


def _interpolate_slots(slots: dict[str, float | None], following: dict[str, str]) -> None:
    """Boundaries inside a time subdivision may have no time. Space them evenly between those that have one."""
    for first in [slot for slot in following if slots[slot] is not None]:
        chain = [first, following[first]]
        while slots[chain[-1]] is None and len(chain) <= len(following):
            chain.append(following[chain[-1]])
        slots.update(zip(chain, np.linspace(slots[first], slots[chain[-1]], len(chain)).tolist(), strict=True))  # type: ignore[arg-type]


def write_elan(spans: Sequence[Span], path: Path, recording: Path, seconds: float) -> None:
    document = Eaf(author="torchcrowd")
    document.remove_tier("default")
    relative = None
    if recording.drive.lower() == path.absolute().drive.lower():  # no relative path crosses Windows drives
        relative = Path(os.path.relpath(recording, path.parent)).as_posix()
    document.add_linked_file(recording.as_uri(), relative, mimetypes.guess_type(recording.name)[0] or "audio/*")
    for name, tier in spread_over_tiers(spans).items():
        document.add_tier(name)
        for span in tier:
            start = round(span.start * 1000)
            document.add_annotation(name, start, max(round(span.end * 1000), start + 1), span.label)
    document.to_file(str(path))
