"""ELAN's annotation documents."""

import os
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import count, pairwise
from pathlib import Path, PureWindowsPath
from urllib.parse import unquote, urlsplit
from xml.etree import ElementTree
from xml.etree.ElementTree import Element, SubElement

import numpy as np
from pympi.Elan import Eaf

from torchcrowd.data.annotations import marks
from torchcrowd.data.annotations.marks import Annotation, Export, Span, UnusableError
from torchcrowd.data.options import AudioOptions
from torchcrowd.data.paths import AUDIO_SUFFIXES, VIDEO_SUFFIXES, compose, local_path, read_bytes
from torchcrowd.errors import InputError, listing

_ORDER = ("HEADER", "TIME_ORDER", "TIER", "LINGUISTIC_TYPE", "LOCALE", "LANGUAGE", "CONSTRAINT")
_SPAN_TYPE, _DETAIL_TYPE, _ONE_TO_ONE = (
    "torchcrowd span",
    "torchcrowd detail",
    "Symbolic_Association",
)
# ELAN compares these as text, so what the system calls a type, such as audio/wav, will not do.
_MEDIA_TYPES = {".wav": "audio/x-wav"} | dict.fromkeys(VIDEO_SUFFIXES, "video/*")
# What our tiers refer to: each element's tag, the attribute that names it, and its attributes.
_DECLARATIONS = (
    (
        "LINGUISTIC_TYPE",
        "LINGUISTIC_TYPE_ID",
        {"LINGUISTIC_TYPE_ID": _SPAN_TYPE, "TIME_ALIGNABLE": "true"},
    ),
    (
        "LINGUISTIC_TYPE",
        "LINGUISTIC_TYPE_ID",
        {"LINGUISTIC_TYPE_ID": _DETAIL_TYPE, "TIME_ALIGNABLE": "false", "CONSTRAINTS": _ONE_TO_ONE},
    ),
    (
        "CONSTRAINT",
        "STEREOTYPE",
        {"STEREOTYPE": _ONE_TO_ONE, "DESCRIPTION": "1-1 association with a parent annotation"},
    ),
)


def read(path: Path, options: AudioOptions, *, linked: bool = True) -> Annotation:
    """The annotations of one tier. Those of a dependent tier take their times from their parents.

    Without `linked`, only the times matter, so recordings that start together need not be told
    apart.
    """
    with _refusing_damage(path):
        document = _parse(path)
        tiers = {tier.attrib["TIER_ID"]: tier for tier in document.iter("TIER")}
        times = _annotation_times(document, tiers)
        links = _links(document)
    tiers = {name: tier for name, tier in tiers.items() if not marks.is_detail(name)}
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
            start, end = (
                (time + links.get(recording, 0)) / 1000
                for time in times[entry.attrib["ANNOTATION_ID"]]
            )
            label = entry.findtext("ANNOTATION_VALUE", "").strip()
            spans.append(Span(start, end, label, recording, marks.tier_channel(name)))
    guess = marks.tier_choices(chosen)[0] if chosen and options.tier is None else None
    return Annotation(sorted(spans), notes, marks.tier_choices(tiers), guess, checked=[recording])


def read_links(path: Path) -> dict[tuple[str, ...], float]:
    """Each linked recording's names, and its millisecond at the document's time 0."""
    with _refusing_damage(path):
        document = _parse(path)
        if document.find("TIME_ORDER") is None or document.find("HEADER") is None:
            raise ValueError("it has no header or no time order")
        return _links(document)


def write(export: Export) -> list[Path]:
    """ELAN takes a link as it stands, so neither is percent-encoded."""
    if export.base:
        document = _parse(export.base.path)
        _move_links(document, export.base.path.parent, export.home)
    else:
        blank = Eaf(author="torchcrowd")
        blank.remove_tier("default")
        kind = _MEDIA_TYPES.get(export.recording.suffix.lower(), "audio/*")
        blank.add_linked_file(
            unquote(export.recording.as_uri()), _relative_link(export.recording, export.home), kind
        )
        blank.to_file(str(export.path))
        document = _parse(export.path)
    origin = export.base.origin if export.base else 0.0
    spans = []
    for span in export.spans:
        start, end = (round((time + origin) * 1000) for time in (span.start, span.end))
        if span.end + origin > 0:
            spans.append(replace(span, start=max(start, 0), end=max(end, start + 1, 1)))
    _add_tiers(document, spans)
    ElementTree.indent(document, "    ")
    export.path.write_bytes(ElementTree.tostring(document, "UTF-8", xml_declaration=True))
    return [export.path]


def _add_tiers(document: Element, spans: list[Span]) -> None:
    """`spans` are in milliseconds.

    Scores and frequencies go in dependent tiers, so they follow a moved boundary.
    """
    annotation_ids, slot_ids = (
        _new_ids(document, "ANNOTATION_ID", "a"),
        _new_ids(document, "TIME_SLOT_ID", "ts"),
    )
    (order,) = document.iterfind("TIME_ORDER")
    taken = [tier.attrib["TIER_ID"] for tier in document.iter("TIER")]
    for name, members in marks.spread_over_tiers(spans, taken).items():
        tier = _insert(document, "TIER", TIER_ID=name, LINGUISTIC_TYPE_REF=_SPAN_TYPE)
        keys = [next(annotation_ids) for _ in members]
        for key, span in zip(keys, members, strict=True):
            first, last = next(slot_ids), next(slot_ids)
            SubElement(order, "TIME_SLOT", TIME_SLOT_ID=first, TIME_VALUE=str(span.start))
            SubElement(order, "TIME_SLOT", TIME_SLOT_ID=last, TIME_VALUE=str(span.end))
            _annotate(
                tier,
                "ALIGNABLE",
                span.label,
                ANNOTATION_ID=key,
                TIME_SLOT_REF1=first,
                TIME_SLOT_REF2=last,
            )
        for heading, texts in marks.detail_tiers(name, members).items():
            tier = _insert(
                document, "TIER", TIER_ID=heading, LINGUISTIC_TYPE_REF=_DETAIL_TYPE, PARENT_REF=name
            )
            for key, text in zip(keys, texts, strict=True):
                _annotate(tier, "REF", text, ANNOTATION_ID=next(annotation_ids), ANNOTATION_REF=key)
    for tag, key, attributes in _DECLARATIONS:
        if document.find(f"{tag}[@{key}='{attributes[key]}']") is None:
            _insert(document, tag, **attributes)
    for counter in document.iterfind("HEADER/PROPERTY[@NAME='lastUsedAnnotationId']"):
        counter.text = next(annotation_ids).removeprefix("a")


def _new_ids(document: Element, attribute: str, prefix: str) -> Iterator[str]:
    numbers = (element.get(attribute, "").removeprefix(prefix) for element in document.iter())
    last = max((int(number) for number in numbers if number.isdecimal()), default=0)
    return (f"{prefix}{number}" for number in count(last + 1))


def _insert(document: Element, tag: str, **attributes: str) -> Element:
    """A new part of the document, after those that the schema puts before it."""
    earlier = _ORDER[: _ORDER.index(tag) + 1]
    element = Element(tag, attributes)
    document.insert(
        max(place for place, part in enumerate(document, 1) if part.tag in earlier), element
    )
    return element


def _annotate(tier: Element, kind: str, text: str, **attributes: str) -> None:
    entry = SubElement(SubElement(tier, "ANNOTATION"), f"{kind}_ANNOTATION", attributes)
    SubElement(entry, "ANNOTATION_VALUE").text = text


def _move_links(document: Element, old_home: Path, home: Path) -> None:
    """Keep a copied document's relative links pointing at the same files."""
    for link in document.iterfind("HEADER/*"):
        for key in ("RELATIVE_MEDIA_URL", "RELATIVE_LINK_URL"):
            if url := link.get(key):
                target = local_path(old_home.resolve(), _local_names(url)[0])
                link.set(key, _relative_link(target, home) or url)


def _relative_link(target: Path, home: Path) -> str | None:
    if target.drive.lower() != home.drive.lower():  # no relative path crosses Windows drives
        return None
    relative = Path(os.path.relpath(target, home)).as_posix()
    return relative if relative.startswith("../") else f"./{relative}"


def _parse(path: Path) -> Element:
    return ElementTree.fromstring(read_bytes(path).lstrip())


@contextmanager
def _refusing_damage(path: Path) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except (ElementTree.ParseError, LookupError, ValueError, TypeError, RecursionError) as error:
        raise UnusableError(
            f"{path}: not a complete ELAN document ({error}). Open it in ELAN and save it again."
        ) from error


def _links(document: Element) -> dict[tuple[str, ...], float]:
    return {
        _link_names(link): float(link.get("TIME_ORIGIN") or 0) for link in _sound_links(document)
    }


def _sound_links(document: Element) -> list[Element]:
    """A project with a film and its sound links both; the sound is what we analyse."""
    links = [link for link in document.iter("MEDIA_DESCRIPTOR") if _link_names(link)]
    sounds = [
        link
        for link in links
        if "audio" in link.get("MIME_TYPE", "")
        or _link_names(link)[0].lower().endswith(AUDIO_SUFFIXES)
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
        f"{path}: several recordings are linked ({choices}). Choose the tier's own with --media, "
        "by its number or a part of its name that the others lack."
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


def _annotation_times(
    document: Element, tiers: dict[str, Element]
) -> dict[str, tuple[float, float]]:
    """Milliseconds, by annotation id. The schema wants whole numbers, but scripts write 50.0."""
    slots = {
        slot.attrib["TIME_SLOT_ID"]: float(slot.get("TIME_VALUE") or "nan")
        for slot in document.iter("TIME_SLOT")
    }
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
            children[entry.attrib["ANNOTATION_REF"]][entry.get("PREVIOUS_ANNOTATION")] = (
                entry.attrib["ANNOTATION_ID"]
            )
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
    """Boundaries inside a time subdivision may have no time.

    Space them evenly between those that have one.
    """
    for first in [slot for slot in following if not np.isnan(slots[slot])]:
        chain = [first, following[first]]
        while np.isnan(slots[chain[-1]]) and len(chain) <= len(following):
            chain.append(following[chain[-1]])
        slots.update(
            zip(
                chain, np.linspace(slots[first], slots[chain[-1]], len(chain)).tolist(), strict=True
            )
        )
