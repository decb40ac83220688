"""What the models of preferences and transcripts share: reading, auditing and scoring answers."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar, Self

import pandas as pd

from torchcrowd.data import names
from torchcrowd.data.ids import match_ids, refuse_no_overlap
from torchcrowd.data.ratings import ANONYMOUS
from torchcrowd.devices import keep_freed_memory
from torchcrowd.errors import InputError
from torchcrowd.evaluation.metrics import Scores
from torchcrowd.raters.audit import AnswerAudit


class Aggregator(ABC):
    """The consensus of answers that are no ratings. After `fit`, `consensus_` is consensus.csv.

    A subclass names its `model` and `scale`, and the usual names of the `columns` that it reads.
    """

    model: ClassVar[str]
    scale: ClassVar[str]
    columns: ClassVar[dict[str, tuple[str, ...]]]
    consensus_: pd.DataFrame
    audit_: AnswerAudit
    plain_: pd.Series

    def fit(self, answers: pd.DataFrame, *, anchors: Mapping | pd.Series | None = None) -> Self:
        """`answers` has a row each. `anchors` maps item ids to known answers, which stay fixed."""
        columns = {}
        for role, usual in (self.columns | {"annotator": names.ANNOTATOR}).items():
            if column := names.find(list(map(str, answers)), usual):
                columns[role] = answers[column]
            elif role not in ("annotator", "tie"):
                raise InputError(f"No column is called {role}. Give one that name.")
        answers = pd.DataFrame(columns)
        answers = answers[answers.label.notna() & (answers.label != "")]
        if answers.empty:
            raise InputError("There are no answers: every label is missing.")
        blanks = answers.drop(columns="tie", errors="ignore").isna().any(axis=1)
        refuse_rows(answers, blanks, "an id is missing. Fill it in, or delete the row.")
        self.anchors_ = anchors
        keep_freed_memory()
        self._fit(answers.assign(annotator=answers.get("annotator", ANONYMOUS)))
        if "annotator" not in answers:
            self.audit_.annotators = self.audit_.annotators[:0]
        return self

    def fit_predict(self, answers: pd.DataFrame, **anchors: Any) -> pd.Series:
        """Each item's `label`, by its id."""
        return self.fit(answers, **anchors).consensus_.set_index("item").label

    def audit(self) -> AnswerAudit:
        """Verdicts on the raters, their agreement, and the items most in doubt."""
        return self.audit_

    def score(self, gold: Mapping | pd.Series) -> dict[str, Any]:
        """The `scores` of the consensus and of a `plain` rule, on the `items` not anchored."""
        items = pd.Index(self.consensus_["item"])
        is_open = known_answers(self.anchors_, items).isna()
        known = known_answers(gold, items)[is_open].dropna()
        if known.empty:
            raise InputError("Nothing can be scored: --gold answers only the items of --anchors.")
        scores, plain = (
            self._score(labels[known.index], known)
            for labels in (self.consensus_.label, self.plain_)
        )
        return {"items": len(known), "scores": scores, "plain": plain}

    @abstractmethod
    def _fit(self, answers: pd.DataFrame) -> None:
        """Set `consensus_`, `audit_`, and `plain_`: the labels by a rule that weighs no rater."""

    @abstractmethod
    def _score(self, labels: pd.Series, gold: pd.Series) -> Scores:
        """Both are indexed by rows of `consensus_`."""


def known_answers(answers: Mapping | pd.Series | None, items: pd.Index) -> pd.Series:
    """By position in `items`; NaN where unknown."""
    known = pd.Series(answers).dropna()
    rows = match_ids(items, known.index)
    if answers is not None:
        refuse_no_overlap(rows, items, known.index, "Check the ids of the known answers.")
    return pd.Series(known.array.take(rows, allow_fill=True))


def refuse_rows(answers: pd.DataFrame, wrong: Any, fault: str) -> None:
    """`fault` may name the first wrong row's cells, in braces."""
    for row, cells in answers[wrong][:1].iterrows():
        rater = f" (rater {cells.annotator})" if "annotator" in cells else ""
        raise InputError(f"In row {row}{rater}, {fault.format_map(cells)}")
