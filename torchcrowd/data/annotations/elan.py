"""ELAN's annotation documents."""

import os
from collections import defaultdict
from collections.abc import Iterator
from itertools import count, pairwise
from pathlib import Path, PureWindowsPath
from urllib.parse import unquote, urlsplit
from xml.etree import ElementTree
from xml.etree.ElementTree import Element, SubElement

import numpy as np
from pympi.Elan import Eaf

from torchcrowd.data.annotations import marks
from torchcrowd.data.annotations.marks import Annotation, Export, Link, Row, UnusableError
from torchcrowd.data.options import AudioOptions
from torchcrowd.data.paths import AUDIO_SUFFIXES, VIDEO_SUFFIXES, compose, local_path, read_bytes
from torchcrowd.errors import InputError, listing

# The parts that the schema puts first. Any others follow them.
_ORDER = [
    "LICENSE",
    "HEADER",
    "TIME_ORDER",
    "TIER",
    "LINGUISTIC_TYPE",
    "LOCALE",
    "LANGUAGE",
    "CONSTRAINT",
]
_SPAN_TYPE, _DETAIL_TYPE = "torchcrowd span", "torchcrowd detail"
_ONE_TO_ONE = "Symbolic_Association"
# ELAN compares these as text, so what the system calls a type, such as audio/wav, will not do.
_MEDIA_TYPES = {".wav": "audio/x-wav"} | dict.fromkeys(VIDEO_SUFFIXES, "video/*")


def read(path: Path, options: AudioOptions, *, linked: bool = True) -> Annotation:
    """The annotations of one tier. Those of a dependent tier take their times from their parents.

    Without `linked`, only the times matter, so recordings that start together need not be told
    apart.
    """
    origins, tiers = load(path)
    names = [name for name in tiers if not marks.DETAIL_TIER.fullmatch(name)]
    used = [name for name in names if tiers[name]]
    chosen = marks.choose_tiers(path, used if options.tier is None else names, options.tier)
    notes = marks.tier_note(chosen, used)
    link = next(iter(origins))
    matters = linked or len(set(origins.values())) > 1
    if len(origins) > 1 and matters and set(chosen) & set(used):
        link = _choose_link(path, list(origins), options.media)
        notes.append(f"Of {len(origins)} linked recordings, --media chose {file_name(link)}.")
    spans = [
        {
            "start": (start + origins[link]) / 1000,
            "end": (end + origins[link]) / 1000,
            "label": label,
            "link": link,
            "channel": marks.tier_channel(name),
        }
        for name in chosen
        for start, end, label in tiers[name]
    ]
    spans.sort(key=marks.time_order)
    guess = marks.tier_choices(chosen)[0] if chosen and options.tier is None else None
    return Annotation(spans, notes, [link], marks.tier_choices(names), guess)


def load(path: Path) -> tuple[dict[Link, float], dict[str, list[tuple]]]:
    """Each linked recording's time at the document's 0; and by tier, (start, end, text).

    Times are in milliseconds.
    """
    try:
        document = _parse(path)
        if None in map(document.find, ("HEADER", "TIME_ORDER")):
            raise ValueError("it has no header or no time order")
        return _links(document), _annotations(document)
    except InputError:
        raise
    except (ElementTree.ParseError, LookupError, ValueError, TypeError, RecursionError) as error:
        raise UnusableError(
            f"{path}: not a complete ELAN document ({error}). Open it in ELAN and save it again."
        ) from error


def write(export: Export) -> list[Path]:
    """ELAN takes a link as it stands, so neither is percent-encoded."""
    if export.base:
        document = _parse(export.base.path)
        _move_links(document, export.base.path.parent, export.home)
    else:
        recording = export.recording
        blank = Eaf(author="torchcrowd")
        blank.remove_tier("default")
        kind = _MEDIA_TYPES.get(recording.suffix.lower(), "audio/*")
        blank.add_linked_file(unquote(recording.as_uri()), _relative(recording, export.home), kind)
        blank.to_file(str(export.path))
        document = _parse(export.path)
    spans = []
    for span in export.spans:
        if span["end"] > 0:
            start = max(round(span["start"] * 1000), 0)
            spans.append(span | {"start": start, "end": max(round(span["end"] * 1000), start + 1)})
    _add_tiers(document, spans)
    document[:] = sorted(document, key=lambda part: [*_ORDER, part.tag].index(part.tag))
    ElementTree.indent(document, "    ")
    export.path.write_bytes(ElementTree.tostring(document, "UTF-8", xml_declaration=True))
    return [export.path]


def _add_tiers(document: Element, spans: list[Row]) -> None:
    """`spans` are in milliseconds.

    Scores and frequencies go in dependent tiers, so they follow a moved boundary.
    """
    annotation_ids = _new_ids(document, "ANNOTATION_ID", "a")
    slot_ids = _new_ids(document, "TIME_SLOT_ID", "ts")
    (order,) = document.iterfind("TIME_ORDER")

    def add_slot(time: int) -> str:
        key = next(slot_ids)
        SubElement(order, "TIME_SLOT", TIME_SLOT_ID=key, TIME_VALUE=str(time))
        return key

    def annotate(tier: Element, tag: str, text: str, **references: str) -> str:
        key = next(annotation_ids)
        entry = SubElement(SubElement(tier, "ANNOTATION"), tag, {"ANNOTATION_ID": key} | references)
        SubElement(entry, "ANNOTATION_VALUE").text = text
        return key

    for name, members in marks.spread_over_tiers(spans, _tiers(document)).items():
        tier = SubElement(document, "TIER", TIER_ID=name, LINGUISTIC_TYPE_REF=_SPAN_TYPE)
        keys = [
            annotate(
                tier,
                "ALIGNABLE_ANNOTATION",
                span["label"],
                TIME_SLOT_REF1=add_slot(span["start"]),
                TIME_SLOT_REF2=add_slot(span["end"]),
            )
            for span in members
        ]
        for heading, texts in marks.detail_tiers(name, members).items():
            tier = SubElement(
                document, "TIER", TIER_ID=heading, LINGUISTIC_TYPE_REF=_DETAIL_TYPE, PARENT_REF=name
            )
            for key, text in zip(keys, texts, strict=True):
                annotate(tier, "REF_ANNOTATION", text, ANNOTATION_REF=key)
    _declare(document, "LINGUISTIC_TYPE", LINGUISTIC_TYPE_ID=_SPAN_TYPE, TIME_ALIGNABLE="true")
    _declare(
        document,
        "LINGUISTIC_TYPE",
        LINGUISTIC_TYPE_ID=_DETAIL_TYPE,
        TIME_ALIGNABLE="false",
        CONSTRAINTS=_ONE_TO_ONE,
    )
    _declare(
        document,
        "CONSTRAINT",
        STEREOTYPE=_ONE_TO_ONE,
        DESCRIPTION="1-1 association with a parent annotation",
    )
    for counter in document.iterfind("HEADER/PROPERTY[@NAME='lastUsedAnnotationId']"):
        counter.text = next(annotation_ids).removeprefix("a")


def _new_ids(document: Element, attribute: str, prefix: str) -> Iterator[str]:
    numbers = (element.get(attribute, "").removeprefix(prefix) for element in document.iter())
    last = max((int(number) for number in numbers if number.isdecimal()), default=0)
    return (f"{prefix}{number}" for number in count(last + 1))


def _declare(document: Element, tag: str, **attributes: str) -> None:
    """Add what our tiers refer to, unless it is there. Its first attribute names it."""
    key, name = next(iter(attributes.items()))
    if document.find(f"{tag}[@{key}='{name}']") is None:
        SubElement(document, tag, attributes)


def _move_links(document: Element, old_home: Path, home: Path) -> None:
    """Keep a copied document's relative links pointing at the same files."""
    for link in document.iterfind("HEADER/*"):
        for key in ("RELATIVE_MEDIA_URL", "RELATIVE_LINK_URL"):
            if url := link.get(key):
                target = local_path(old_home.resolve(), _local_names(url)[0])
                link.set(key, _relative(target, home) or url)


def _relative(target: Path, home: Path) -> str | None:
    if target.drive.lower() != home.drive.lower():  # no relative path crosses Windows drives
        return None
    relative = Path(os.path.relpath(target, home)).as_posix()
    return relative if relative.startswith("../") else f"./{relative}"


def _parse(path: Path) -> Element:
    return ElementTree.fromstring(read_bytes(path).lstrip())


def _links(document: Element) -> dict[Link, float]:
    """A project with a film and its sound links both; the sound is what we analyse."""
    media, sounds = {}, {}
    for element in document.iter("MEDIA_DESCRIPTOR"):
        urls = filter(None, map(element.get, ("RELATIVE_MEDIA_URL", "MEDIA_URL")))
        if link := tuple(name for url in urls for name in _local_names(url)):
            media[link] = float(element.get("TIME_ORIGIN") or 0)
            if "audio" in element.get("MIME_TYPE", "") or link[0].lower().endswith(AUDIO_SUFFIXES):
                sounds[link] = media[link]
    return sounds or media or {(): 0.0}


def _choose_link(path: Path, links: list[Link], wanted: str | None) -> Link:
    """By its number, its name, or a part of its name that only one has."""
    if wanted is not None:
        if wanted.isdecimal() and 1 <= int(wanted) <= len(links):
            return links[int(wanted) - 1]
        key = compose(wanted).casefold()
        named = {link: compose(file_name(link)).casefold() for link in links}
        alike = [link for link in links if key in named[link]]
        matches = [link for link in alike if key in (named[link], Path(named[link]).stem)] or alike
        if len(matches) == 1:
            return matches[0]
    choices = listing(f"{number}: {file_name(link)}" for number, link in enumerate(links, 1))
    raise InputError(
        f"{path}: several recordings are linked ({choices}). Choose the tier's own with --media, "
        "by its number or a part of its name that the others lack."
    )


def file_name(link: Link) -> str:
    return PureWindowsPath(link[-1]).name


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


def _tiers(document: Element) -> dict[str, Element]:
    return {tier.attrib["TIER_ID"]: tier for tier in document.iter("TIER")}


def _annotations(document: Element) -> dict[str, list[tuple]]:
    """By tier, as `load` gives them. The schema wants whole times, but scripts write 50.0."""
    slots = {
        slot.attrib["TIME_SLOT_ID"]: float(slot.get("TIME_VALUE") or "nan")
        for slot in document.iter("TIME_SLOT")
    }
    tiers = _tiers(document)
    times: dict[str, tuple[float, float]] = {}
    for tier in sorted(tiers.values(), key=lambda tier: _tier_depth(tiers, tier)):
        aligned = {
            entry.attrib["ANNOTATION_ID"]: (
                entry.attrib["TIME_SLOT_REF1"],
                entry.attrib["TIME_SLOT_REF2"],
            )
            for entry in tier.iter("ALIGNABLE_ANNOTATION")
        }
        _interpolate_slots(slots, dict(aligned.values()))
        times |= {key: (slots[first], slots[last]) for key, (first, last) in aligned.items()}
        # A symbolic subdivision has no times of its own: ELAN shows equal parts, each linked to the
        # one before.
        children: dict[str, dict[str | None, str]] = defaultdict(dict)
        for entry in tier.iter("REF_ANNOTATION"):
            after = children[entry.attrib["ANNOTATION_REF"]]
            after[entry.get("PREVIOUS_ANNOTATION")] = entry.attrib["ANNOTATION_ID"]
        for parent, after in children.items():
            edges = np.linspace(*times[parent], len(after) + 1).tolist()
            key = None
            for part in pairwise(edges):
                key = after[key]
                times[key] = part
    if len(times) < len(document.findall("TIER/ANNOTATION/*")):
        raise ValueError("an annotation hangs from no parent")
    return {
        name: [
            (*times[entry.attrib["ANNOTATION_ID"]], entry.findtext("ANNOTATION_VALUE", "").strip())
            for entry in tier.iterfind("ANNOTATION/*")
        ]
        for name, tier in tiers.items()
    }


def _tier_depth(tiers: dict[str, Element], tier: Element) -> int:
    parent = tier.get("PARENT_REF")
    return 0 if parent is None else 1 + _tier_depth(tiers, tiers[parent])


def _interpolate_slots(slots: dict[str, float], following: dict[str, str]) -> None:
    """Boundaries inside a time subdivision may have no time.

    Space them evenly between those that have one.
    """
    for first in [slot for slot in following if not np.isnan(slots[slot])]:
        chain = [first, following[first]]
        while np.isnan(slots[chain[-1]]) and len(chain) <= len(following):
            chain.append(following[chain[-1]])
        times = np.linspace(slots[first], slots[chain[-1]], len(chain))
        slots.update(zip(chain, times.tolist(), strict=True))
