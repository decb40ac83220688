"""The listening page for what was found in recordings: verdicts on hits, and names for terms and
clusters.
"""

from typing import Any

import numpy as np
import pandas as pd

from torchcrowd.errors import InputError
from torchcrowd.report.listening.form import NEXT_RUN, SAVED, Card, Form, Question, Row, choice
from torchcrowd.report.listening.sounds import Excerpt
from torchcrowd.review.clusters import members_to_name
from torchcrowd.review.places import NO, YES
from torchcrowd.review.verdicts import hits_to_judge
from torchcrowd.runs.context import Context
from torchcrowd.runs.schema import ListenConfig

HIT_MARGIN, MEMBER_MARGIN = 3.0, 0.25
HIT_WIDTH, MEMBER_WIDTH = 480, 200
# A cluster's most typical members show what it is, and its least typical are the likely strays.
TYPICAL, UNTYPICAL = 4, 8


def hits(config: ListenConfig, context: Context) -> Form:
    """A query's hits come together, so that the ear keeps the example; but not by rank, which would
    sway it.
    """
    assert config.run is not None
    unjudged = hits_to_judge(config.run)
    if unjudged.empty:
        raise InputError(
            f"{config.run} has no hit without a verdict. Search again, perhaps with a higher "
            "--top_k."
        )
    chosen = unjudged.head(config.count).sample(frac=1, random_state=config.seed)
    chosen = chosen.iloc[np.argsort(pd.factorize(chosen.label)[0], kind="stable")]
    context.say(
        f"The page asks about {len(chosen):,} of the {len(unjudged):,} hits that have no verdict."
    )
    table = _as_text(chosen.drop(columns=["clip", "example"]))
    cards = []
    for row, clip, example in zip(_rows(table), chosen["clip"], chosen.example, strict=True):
        beside = example and Excerpt(example, HIT_MARGIN, HIT_WIDTH)
        cards.append(
            Card(
                [Excerpt(clip, HIT_MARGIN, HIT_WIDTH)],
                [row],
                {"item": clip.item} | row,
                row["label"],
                beside,
            )
        )
    return Form(
        mode="verdicts",
        title="Check the hits",
        instructions=config.instructions or "",
        questions=[choice("Is the boxed sound what was sought?", "", [YES, NO])],
        cards=cards,
        columns=[*table.columns, "verdict"],
        next_step=[
            "run",
            config.run / "config.yaml",
            "--queries",
            config.run,
            SAVED,
            "--out",
            NEXT_RUN,
        ],
        annotator=config.annotator,
    )


def clusters(config: ListenConfig, context: Context) -> Form:
    """The largest clusters, those without a name first.

    The saved table lists every member, so `train` can read it.
    """
    assert config.run is not None
    members = members_to_name(config.run)
    if members.empty:
        raise InputError(f"{config.run} found nothing, so there is nothing to name.")
    table = _as_text(members.drop(columns="clip"))
    groups = table.groupby(["cluster", "label"], sort=False)
    in_order = sorted(groups, key=lambda group: group[0][1] != "")
    context.say(
        f"The page asks about {min(config.count, len(in_order)):,} of the {len(in_order):,} "
        "clusters."
    )
    cards = []
    for (cluster, name), rows in in_order[: config.count]:
        shown = (
            rows.index
            if len(rows) <= TYPICAL + UNTYPICAL
            else rows.index[np.r_[:TYPICAL, -UNTYPICAL:0]]
        )
        sounds = [Excerpt(clip, MEMBER_MARGIN, MEMBER_WIDTH) for clip in members["clip"][shown]]
        about = {"item": cluster, "label": name, "members": len(rows), "shown": len(shown)}
        title = f"{cluster}, {len(rows):,} sounds" + f", of which {len(shown)} are shown" * (
            len(shown) < len(rows)
        )
        cards.append(
            Card(sounds, _rows(rows.loc[shown]) + _rows(rows.drop(index=shown)), about, title)
        )
    advice = (
        "Name each group, and strike out the sounds that do not belong. Groups with one name are "
        "joined."
    )
    return Form(
        mode="names",
        title="Name the sounds",
        instructions=config.instructions or advice,
        questions=[Question("name", "Its name")],
        cards=cards,
        columns=[*table.columns, "verdict"],
        next_step=[
            "run",
            config.run / "config.yaml",
            "--names",
            config.run,
            SAVED,
            "--out",
            NEXT_RUN,
        ],
        annotator=config.annotator,
        other_rows=[
            row for (_, name), rows in in_order[config.count :] if name for row in _rows(rows)
        ],
    )


def _as_text(table: pd.DataFrame) -> pd.DataFrame:
    """Without the columns that no row has, such as a channel."""
    return table.dropna(axis=1, how="all").astype("str").fillna("")


def _rows(table: pd.DataFrame) -> list[Row]:
    rows: Any = table.to_dict("records")
    return rows
