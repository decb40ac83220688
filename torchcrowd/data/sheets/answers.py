"""Ratings saved by a listening page.

They have one layout, whatever the flags say of the files beside them.
"""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from torchcrowd.data import names
from torchcrowd.data.cells import Table
from torchcrowd.data.ids import match_ids
from torchcrowd.data.options import LabelOptions, Scale
from torchcrowd.data.paths import as_paths, first_lines, visible_files, with_suffixes
from torchcrowd.data.sheets.layouts import ONLY_TRAIT, RatingColumn
from torchcrowd.data.tables import open_table
from torchcrowd.errors import InputError, listing, number_of

YES, NO, UNSURE = "yes", "no", "?"
SPELLINGS = (
    dict.fromkeys(("yes", "y", "true", "1", "1.0", "x", "ok"), YES)
    | dict.fromkeys(("no", "n", "false", "0", "0.0"), NO)
    | {"?": UNSURE, "": ""}
)
PAGE_COLUMN = "listen_page"
COLUMNS = ("item", "annotator", "trait", "label", PAGE_COLUMN, "timestamp")
LATER_COLUMNS = ("seconds_heard", "undone", "scale", "instructions", "digest")  # than 0.2.0


def answer_files(labels: object) -> list[Path]:
    """The saved pages among the files and folders of --labels."""
    files = []
    for path in as_paths(labels):
        files += with_suffixes(visible_files(path) if path.is_dir() else [path], (".csv",))
    return [file for file in files if file.is_file() and _is_saved_page(file)]


def is_saved(rated: RatingColumn) -> bool:
    return PAGE_COLUMN in rated.table.columns


def holds_names(rated: RatingColumn, options: LabelOptions) -> bool:
    """Whether these are the labels of clusters or hits, and no flag says how to read them."""
    table = rated.table
    is_ours = "path" in table and "start" in table and ("cluster" in table or "verdict" in table)
    flags = options.classes, options.merge, options.missing, options.ticks
    is_plain = not any(flags) and options.scale in (None, "nominal")
    return is_ours and rated.column == "label" and is_plain


def without_rejected(rated: RatingColumn, options: LabelOptions) -> RatingColumn:
    """In review.csv, and as 0.2.0 saved it, a rejected hit still has its query as its label."""
    table = rated.table
    verdict = table.find(["verdict"])
    if not verdict or "query" in table or not holds_names(rated, options):
        return rated
    is_rejected = table.text(verdict).str.lower().map(SPELLINGS).isin([NO, UNSURE])
    return replace(rated, rows=rated.rows & ~is_rejected.to_numpy())


def answer_columns(
    files: Sequence[Path], options: LabelOptions, beside: Sequence[RatingColumn]
) -> list[RatingColumn]:
    """A column for each file and trait. `beside` are the other ratings."""
    if not files:
        return []
    pages, latest = _open_pages(files, options)
    columns = []
    for number, answers in latest.groupby(level=0):
        table = pages[number].keep(np.isin(range(len(pages[number])), answers.index.droplevel()))
        trait_column = table.find(["trait"])
        traits = table.filled("trait") if trait_column else pd.Series([ONLY_TRAIT] * len(table))
        # The tags that are ticked for a trait are called `trait tag`.
        tag_prefixes = tuple(f"{trait} " for trait in options.traits or [] if beside)
        wanted = traits.isin(options.traits or traits) | traits.str.startswith(tag_prefixes)
        if not wanted.any():
            raise InputError(
                f"{table}: its answers are about {listing(traits.unique())}. Correct --traits."
            )
        for trait in traits[wanted & (table.text("label") != "")].unique():
            rows = (traits == trait).to_numpy()
            columns.append(
                RatingColumn(table, "label", trait, None, "annotator", "long", trait_column, rows)
            )
    if not columns and not beside:
        raise InputError(f'{listing(files)}: every answer is "cannot tell". Add some ratings.')
    return columns


def stated_scale(columns: Sequence[RatingColumn], options: LabelOptions) -> Scale | None:
    """Names are classes, and a slider's ratings are continuous, however few and round they are."""
    if all(holds_names(rated, options) for rated in columns):
        return "nominal"
    pages = [rated.table for rated in columns if is_saved(rated) and "scale" in rated.table]
    from_sliders = pages and all(
        page.text("scale").str.startswith('{"range"').all() for page in pages
    )
    is_mushra = any(names.name_key(rated.column) == names.MUSHRA_SCORE for rated in columns)
    if (from_sliders or is_mushra) and not (options.classes or options.merge):
        return "continuous"
    return None


def what_pages_say(options: LabelOptions) -> tuple[list, dict[str, dict], str]:
    """Each item and rater with only "cannot tell"; each trait's last scale; the instructions."""
    files = answer_files(options.labels)
    if not files:
        return [], {}, ""
    _, answers = _open_pages(files, options)
    labels = answers.groupby(["item", "annotator"]).label.max()
    last = answers[answers.scale.str.startswith("{")].drop_duplicates("trait", keep="last")
    scales = {}
    for row in last.itertuples():
        with suppress(ValueError):  # It only saves typing a flag.
            scales[row.trait or ONLY_TRAIT] = json.loads(row.scale)
    return list(labels.index[labels == ""]), scales, "".join(last.instructions[-1:])


def _is_saved_page(file: Path) -> bool:
    lines = map(names.name_key, first_lines(file))
    header = next((line for line in lines if "listenpage" in line), "")
    return "timestamp" in header and "heardby" not in header  # which verdicts and names have


def _open_pages(files: Sequence[Path], options: LabelOptions) -> tuple[list[Table], pd.DataFrame]:
    """The pages, and by file and row the answers that count: a page saved twice counts once.

    Each rating is under the id that its sound has now, which no other sound may have.
    """
    pages = [_open_page(file, options) for file in files]
    if getattr(options, "audio", None):
        _move_to_present_ids(pages, options)
    columns = COLUMNS + LATER_COLUMNS
    frames = [page.frame(names.among(page.columns, columns)) for page in pages]
    answers = pd.concat(frames, keys=range(len(pages))).reindex(columns=columns)
    in_order = answers.astype("str").fillna("").sort_values("timestamp", kind="stable")
    latest = in_order.drop_duplicates(["item", "annotator", "trait", PAGE_COLUMN], keep="last")
    latest = latest[latest.undone == ""]
    heard = latest.query("digest != ''").drop_duplicates(["item", "digest"])
    if len(shared := heard["item"][heard["item"].duplicated()]):
        raise InputError(
            f"{listing(files)}: {number_of(len(shared), 'ids stand', 'id stands')} for different "
            f"sounds in different files ({listing(shared, 5)}). Give each sound its own id in the "
            "column item."
        )
    return pages, latest


def _move_to_present_ids(pages: list[Table], options: Any) -> None:
    # 0.05 s of imports, which `aggregate` is spared.
    from torchcrowd.data.locating import span_digest
    from torchcrowd.data.manifest import read_manifest

    manifest = read_manifest(options.audio, options)
    digest_at = cache(lambda row: span_digest(manifest.clips[row]))
    for number, page in enumerate(pages):
        if "digest" not in page:
            continue
        items, digests = page.text("item"), page.text("digest")
        rows = match_ids(pd.Index(items), manifest.items, options, page)
        astray = (digests != "") & (digests != [row >= 0 and digest_at(row) for row in rows])
        if astray.any():
            id_of = {digest_at(row): item for row, item in enumerate(manifest.items)}
            if len(changed := items[astray & (rows >= 0) & ~digests.isin(id_of)].unique()):
                raise InputError(
                    f"{page}: {len(changed):,} items in {options.audio} are not the sounds that "
                    f"were rated ({listing(changed, 5)}). Pass the rated recordings as --audio. If "
                    "these are the same, only converted or trimmed, delete the column digest."
                )
            items.update(digests[astray].map(id_of))
            pages[number] = page.with_text("item", items)


def _open_page(file: Path, options: LabelOptions) -> Table:
    """With the headings spelt as the page wrote them."""
    table = open_table(file, replace(options, item_column=None))
    table = table.renamed({table.find([name]): name for name in COLUMNS + LATER_COLUMNS})
    if absent := names.without(COLUMNS, [*table.columns, "trait"]):
        raise InputError(
            f"{file}: a listening page saved it, but it lacks {listing(absent)}. Save it again."
        )
    # Under the --decimal comma of another file, 1.125 would be a thousand; 1.1250 cannot be.
    labels = table.text("label").str.replace(r"^(-?\d+\.\d{3})$", r"\g<1>0", regex=True)
    return table.with_text("label", labels)
