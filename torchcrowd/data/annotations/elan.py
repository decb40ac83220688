"""ELAN's annotation documents."""

import mimetypes
import os
from collections import defaultdict
from itertools import pairwise
from pathlib import Path, PureWindowsPath
from urllib.parse import unquote, urlsplit
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

import numpy as np
from pympi.Elan import Eaf

from torchcrowd.data.annotations import marks
from torchcrowd.data.annotations.marks import Annotation, Export, Span, UnusableError
from torchcrowd.data.files import read_bytes
from torchcrowd.data.options import AudioOptions
from torchcrowd.data.paths import AUDIO_SUFFIXES, compose
from torchcrowd.errors import InputError, listing


def read(path: Path, options: AudioOptions, *, linked: bool = True) -> Annotation:
    """The annotations of one tier. Those of a dependent tier take their times from their parents.

    Without `linked`, only the times matter, so recordings that start together need not be told apart.
    """
    content = read_bytes(path)
    try:
        document = ElementTree.fromstring(content.lstrip())
        tiers = {tier.attrib["TIER_ID"]: tier for tier in document.iter("TIER")}
        times = _annotation_times(document, tiers)
        links = {_link_names(link): float(link.get("TIME_ORIGIN") or 0) for link in _sound_links(document)}
    except (ElementTree.ParseError, LookupError, ValueError, TypeError, RecursionError) as error:
        raise UnusableError(
            f"{path}: not a complete ELAN document ({error}). Open it in ELAN and save it again."
        ) from error
    used = [name for name, tier in tiers.items() if len(tier)]
    chosen = marks.choose_tiers(path, used if options.tier is None else list(tiers), options.tier)
    notes = marks.tier_note(chosen, used)
    recording = next(iter(links), ())
    matters = linked or len(set(links.values())) > 1
    if len(links) > 1 and matters and set(chosen) & set(used):
        recording = _choose_link(path, list(links), options.media)
        notes.append(f"Of {len(links)} linked recordings, --media chose {_file_name(recording)}.")
    spans = []
    for name in chosen:
        for entry in tiers[name].iterfind("ANNOTATION/*"):
            start, end = ((time + links.get(recording, 0)) / 1000 for time in times[entry.attrib["ANNOTATION_ID"]])
            label = entry.findtext("ANNOTATION_VALUE", "").strip()
            spans.append(Span(start, end, label, recording, marks.tier_channel(name)))
    guess = marks.tier_choices(chosen)[0] if chosen and options.tier is None else None
    return Annotation(sorted(spans), notes, marks.tier_choices(tiers), guess)


def write(export: Export) -> list[Path]:
    """ELAN takes a link as it stands, so neither is percent-encoded."""
    recording = export.recording
    document = Eaf(author="torchcrowd")
    document.remove_tier("default")
    relative = None
    if recording.drive.lower() == export.home.drive.lower():  # no relative path crosses Windows drives
        relative = Path(os.path.relpath(recording, export.home)).as_posix()
        relative = relative if relative.startswith("../") else f"./{relative}"
    kind = mimetypes.guess_type(recording.name)[0] or "audio/*"
    document.add_linked_file(unquote(recording.as_uri()), relative, kind)
    for name, tier in marks.spread_over_tiers(export.spans).items():
        document.add_tier(name)
        for span in tier:
            start = round(span.start * 1000)
            document.add_annotation(name, start, max(round(span.end * 1000), start + 1), span.label)
    document.to_file(str(export.path))
    return [export.path]


def _sound_links(document: Element) -> list[Element]:
    """A project with a film and its sound links both; the sound is what we analyse."""
    links = [link for link in document.iter("MEDIA_DESCRIPTOR") if _link_names(link)]
    sounds = [
        link
        for link in links
        if "audio" in link.get("MIME_TYPE", "") or _link_names(link)[0].lower().endswith(AUDIO_SUFFIXES)
    ]
    return sounds or links


def _choose_link(path: Path, links: list[tuple[str, ...]], wanted: str | None) -> tuple[str, ...]:
    """By its number, its name, or a part of its name or path that only one has."""
    if wanted and wanted.isdecimal() and 1 <= int(wanted) <= len(links):
        return links[int(wanted) - 1]
    if wanted is not None:
        key = compose(wanted).casefold()
        files = {link: compose(_file_name(link)).casefold() for link in links}
        for matches in (
            [link for link in links if key in (files[link], Path(files[link]).stem)],
            [link for link in links if key in files[link]],
            [link for link in links if key in compose(link[-1]).casefold()],
        ):
            if len(matches) == 1:
                return matches[0]
    choices = listing(f"{number}: {_file_name(link)}" for number, link in enumerate(links, 1))
    raise InputError(
        f"{path}: several recordings are linked ({choices}). "
        "Choose the tier's own with --media, by its number or a part of its name that the others lack."
    )


def _file_name(link: tuple[str, ...]) -> str:
    return PureWindowsPath(link[-1]).name


def _link_names(link: Element) -> tuple[str, ...]:
    urls = (link.get(key) for key in ("RELATIVE_MEDIA_URL", "MEDIA_URL"))
    return tuple(name for url in urls if url for name in _local_names(url))


def _local_names(url: str) -> list[str]:
    """Some programs percent-encode their links. Of a remote link, only the file's name is used."""
    scheme, _, rest = url.partition(":")
    name = url
    if scheme == "file":
        name = rest.lstrip("/") if rest.startswith("/.") else rest.removeprefix("//")
        name = name[1:] if PureWindowsPath(name[1:]).drive.endswith(":") else name
    elif len(urlsplit(url).scheme) > 1:
        name = name.rpartition("/")[2]
    return [name, unquote(name)]


def _annotation_times(document: Element, tiers: dict[str, Element]) -> dict[str, tuple[float, float]]:
    """Milliseconds, by annotation id. The schema wants whole numbers, but scripts write 50.0."""
    slots = {slot.attrib["TIME_SLOT_ID"]: float(slot.get("TIME_VALUE") or "nan") for slot in document.iter("TIME_SLOT")}
    times: dict[str, tuple[float, float]] = {}
    for tier in sorted(tiers.values(), key=lambda tier: _tier_depth(tiers, tier)):
        aligned = {
            entry.attrib["ANNOTATION_ID"]: (entry.attrib["TIME_SLOT_REF1"], entry.attrib["TIME_SLOT_REF2"])
            for entry in tier.iter("ALIGNABLE_ANNOTATION")
        }
        _interpolate_slots(slots, dict(aligned.values()))
        times |= {key: (slots[first], slots[last]) for key, (first, last) in aligned.items()}
        # A symbolic subdivision has no times of its own: ELAN shows equal parts, each linked to the one before.
        children: dict[str, dict[str | None, str]] = defaultdict(dict)
        for entry in tier.iter("REF_ANNOTATION"):
            children[entry.attrib["ANNOTATION_REF"]][entry.get("PREVIOUS_ANNOTATION")] = entry.attrib["ANNOTATION_ID"]
        for parent, after in children.items():
            edges = np.linspace(*times[parent], len(after) + 1).tolist()
            key = None
            for start, end in pairwise(edges):
                key = after[key]
                times[key] = (start, end)
    if len(times) < len(document.findall("TIER/ANNOTATION/*")):
        raise ValueError("an annotation hangs from no parent")
    return times


def _tier_depth(tiers: dict[str, Element], tier: Element) -> int:
    parent = tier.get("PARENT_REF")
    return 0 if parent is None else 1 + _tier_depth(tiers, tiers[parent])


def _interpolate_slots(slots: dict[str, float], following: dict[str, str]) -> None:
    """Boundaries inside a time subdivision may have no time. Space them evenly between those that have one."""
    for first in [slot for slot in following if not np.isnan(slots[slot])]:
        chain = [first, following[first]]
        while np.isnan(slots[chain[-1]]) and len(chain) <= len(following):
            chain.append(following[chain[-1]])
        slots.update(zip(chain, np.linspace(slots[first], slots[chain[-1]], len(chain)).tolist(), strict=True))
