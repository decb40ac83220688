"""One transcript from several: align them, and let each vote on each word by its reliability.

A transcript's error rate is its transcriber's, moved toward its own disagreement with the rest.
Its vote weighs the log odds of a right word. EM alternates between the votes and the rates.
"""

from typing import Any, ClassVar

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import torch
from numba import njit
from rapidfuzz.distance import Levenshtein
from rapidfuzz.process import cdist, cpdist
from scipy.special import logit
from torch import Tensor, nn

from torchcrowd.data import names
from torchcrowd.errors import InputError
from torchcrowd.evaluation.metrics import Scores
from torchcrowd.models.aggregator import Aggregator, known_answers, refuse_rows
from torchcrowd.raters.agreement import ratio_score
from torchcrowd.raters.audit import AnswerAudit, give_verdicts
from torchcrowd.raters.base import filled
from torchcrowd.raters.skill import Skill, Z, proportion

MAX_WORDS = 5000
ROUNDS = 5
GAP_COST = 0.75  # of a word against none; two words cost the share of their letters that differ
GAP_VOTE = 0.7  # people skip what they cannot hear, so a gap says less than a word
MIN_VOTE = 0.05
# In words: how much the crowd's rate counts for a transcriber, and theirs for one transcript.
CROWD_WORDS, TRANSCRIBER_WORDS = 20, 100
CORRELATION = 0.2  # of errors on one word; it lowers the confidence, and changes no vote
WORDS_PER_TRIAL = 4  # errors come in runs, so this many words test a transcriber once
MIN_SPACED = 0.2  # if fewer of the transcripts have a space, each is one word, aligned by letter
IN_DOUBT, MIN_RIVAL = 0.7, 0.1  # chances under which a word is marked, and over which a rival is

# A word is a character of a script that has no spaces, or a run of any others. It keeps its marks
# and apostrophes, and carries the punctuation that follows it.
_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Yi}"
_WORD = rf"[{_UNSPACED}]\pM*|(?:[^{_UNSPACED}\pP\pZ\s]|['’])+"
_LETTER = r"[^\pP\pZ\s][\pM\p{Lm}\p{Sk}'’]*"
_AFTER = r"[\p{Po}\p{Pd}\p{Pe}\p{Pf}\pZ\s]*"


class TranscriptRaters(nn.Module):
    """Each transcriber's `skill`: the log odds that a word of theirs is right.

    `annotator`, `wrong` and `words` are [transcripts].
    """

    def __init__(self, annotators: int) -> None:
        super().__init__()
        self.skill = nn.Parameter(filled(1, annotators))

    def forward(self, annotator: Tensor, wrong: Tensor, words: Tensor) -> Tensor:
        """The log-likelihood of transcripts that differ from the truth in `wrong` of `words`."""
        skill = self.skill[annotator]
        return (words - wrong) * skill - words * nn.functional.softplus(skill)

    def update(self, annotator: np.ndarray, wrong: np.ndarray, words: np.ndarray) -> np.ndarray:
        """The M-step, in place. It gives each transcript's error rate."""
        crowd = (wrong.sum() + 1) / (words.sum() + 4)
        rate = np.bincount(annotator, wrong) + CROWD_WORDS * crowd
        rate /= np.bincount(annotator, words) + CROWD_WORDS
        self.skill.data = torch.tensor(-logit(rate))
        return (wrong + TRANSCRIBER_WORDS * rate[annotator]) / (words + TRANSCRIBER_WORDS)


class WordVote(Aggregator):
    """Each item's transcript, from the columns `item`, `label` and `annotator`.

    `confidence` is the expected share of right words, and `marked` has those in doubt in braces.
    `raters_` is the fitted module.
    """

    model, scale = "word_vote", "text"
    columns: ClassVar = {
        "item": names.ITEM,
        "label": (*names.LABEL, "text", "transcript", "transcription"),
    }

    def _fit(self, answers: pd.DataFrame) -> None:
        item, items = answers["item"].factorize()
        annotator, annotators = answers.annotator.factorize()
        anchors = known_answers(self.anchors_, items).dropna().astype("str")
        # An anchor is one more transcript, which outvotes the rest.
        texts = pd.concat([answers.label.astype("str").set_axis(item), anchors])
        words = _split_words(texts)
        if words.empty:
            raise InputError("No transcript holds a word.")
        lengths = np.bincount(words.text, minlength=len(texts))
        refuse_rows(
            answers,
            lengths[: len(item)] > MAX_WORDS,
            f"the transcript has over {MAX_WORDS:,} words. Cut the recording into shorter items.",
        )
        votes = _align(words)
        votes["option"] = votes.groupby(["slot", "key"]).ngroup()
        # Each word is spelt and punctuated as by most of its voters.
        votes["alike"] = votes.groupby(["option", "typed"], dropna=False).slot.transform("size")
        options = votes.loc[votes.groupby("option").alike.idxmax()].set_index("option")
        is_word = options.key.to_numpy() > 0

        # A transcriber's repeats share one vote, and nothing tests an item's only transcriber.
        repeats = answers.groupby(["item", "annotator"]).label.transform("size").to_numpy()
        share = 1 / repeats if len(annotators) > 1 else np.ones(len(item))
        voters = np.bincount(item, share)
        tested = share * (np.bincount(texts.index, lengths > 0)[item] * share > 1)
        tempering = np.where(is_word, 1, GAP_VOTE) / (
            1 + CORRELATION * (voters[options["item"]] - 1)
        )
        self.raters_ = TranscriptRaters(len(annotators))
        weight = share
        for _ in range(ROUNDS):
            weight = np.r_[weight, np.full(len(anchors), 1e9)]
            options["evidence"] = tempering * np.bincount(votes.option, weight[votes.text])
            # Options that tie share the win, so that the order of the rows blames no one.
            top = options.groupby("slot").evidence.transform("max")
            wins = _shares(options.evidence == top, options.slot)
            wrong, seen = (
                tested * np.bincount(votes.text, 1 - right[votes.option], len(item))[: len(item)]
                for right in (wins, wins * ~is_word)
            )
            rate = self.raters_.update(annotator, wrong, seen)
            weight = share * logit(1 - rate).clip(MIN_VOTE)
        # With no evidence for any option, all may be wrong.
        options["chance"] = _shares(np.exp(options.evidence - top), options.slot, np.exp(-top))

        table = _spell_out(options).reindex(range(len(items))).rename_axis(None)
        table = table.fillna({"label": "", "confidence": 0, "marked": ""})
        table.update(anchors.rename("label"))
        table.insert(0, "item", items)
        self.consensus_ = table
        self.plain_ = texts[~texts.index.duplicated()]

        trials = np.bincount(annotator, seen) / WORDS_PER_TRIAL
        with np.errstate(invalid="ignore", divide="ignore"):
            accuracy = 1 - np.bincount(annotator, wrong) / np.bincount(annotator, seen)
            columns = proportion("accuracy", accuracy, trials)
        skill = Skill(columns, trials, accuracy, (columns["accuracy_high"] - accuracy) / Z)
        raters = give_verdicts(annotators, np.bincount(annotator), skill)
        review = table.drop(columns="label").sort_values("confidence")
        is_first = ~answers.duplicated(["item", "annotator"]) | (share == 1)
        agreement = _alpha(votes[votes.text.isin(np.flatnonzero(is_first))])
        self.audit_ = AnswerAudit(raters, review, {"krippendorff_alpha": agreement})

    def _score(self, labels: pd.Series, gold: pd.Series) -> Scores:
        """The mean over items, without case or punctuation."""
        words = _split_words(pd.concat([labels, gold.astype("str")]))
        keys = words.key.groupby(words.text).agg(list).reindex(range(2 * len(gold)), fill_value="")
        ours, known = keys[: len(gold)], keys[len(gold) :]
        rate = cpdist(list(ours), list(known), scorer=Levenshtein.distance) / known.map(len).clip(1)
        return {"word_error": ratio_score(rate, None, gold.index)}


def _alpha(votes: pd.DataFrame) -> dict[str, Any]:
    """Krippendorff's alpha of the words in a slot, with an interval that resamples the items."""
    size, alike = (votes.groupby(unit).key.transform("size") for unit in ("slot", "option"))
    by_chance = (size > 1) * (1 - (votes.key.value_counts(normalize=True) ** 2).sum())
    return ratio_score(by_chance - (size - alike) / (size - 1).clip(1), by_chance, votes["item"])


def _shares(weight: pd.Series, slot: pd.Series, rest: Any = 0) -> np.ndarray:
    return (weight / (weight.groupby(slot).transform("sum") + rest)).to_numpy()


def _spell_out(options: pd.DataFrame) -> pd.DataFrame:
    """By item: the `label`, `confidence` and `marked` text that its slots' options give."""
    options = options.sort_values(["slot", "evidence"], ascending=[True, False], kind="stable")
    options["typed"] = options.typed.astype("str").fillna("")
    best = options.drop_duplicates("slot").set_index("slot")
    is_shown = (options.chance > MIN_RIVAL) | ~options.slot.duplicated()
    doubts = options[is_shown & options.slot.map(best.chance < IN_DOUBT)]
    rivals = ("|" + doubts.typed.str.strip()).groupby(doubts.slot).sum().str[1:]
    space = doubts.typed.str.replace(r".*\S", "", regex=True).groupby(doubts.slot).max()
    best["marked"] = ("{" + rivals + "}" + space).combine_first(best.typed)
    best["chance"] = best.chance.where(best.key > 0)
    by_item = best.groupby("item")
    return pd.DataFrame(
        {
            "label": by_item.typed.sum().str.strip(),
            "confidence": by_item.chance.mean(),
            "marked": by_item.marked.sum().str.strip(),
        }
    )


def _split_words(texts: pd.Series) -> pd.DataFrame:
    """A row per word: its `item` and `text`, the word as `typed`, and the `key` that it votes for.

    `texts` are indexed by item.
    """
    texts = texts.str.normalize("NFC").str.strip().str.replace(r"[\s\x1f]+", " ", regex=True)
    word = _LETTER
    if texts.str.contains(" ").mean() >= MIN_SPACED:
        word = _WORD
        # The last word may end up within the consensus, where it needs a space like the rest.
        texts = texts.where(texts.str.contains(f"[{_UNSPACED}]{_AFTER}$"), texts + " ")
    parted = pc.replace_substring_regex(pa.array(texts), f"(?:{word}){_AFTER}", "\\0\x1f")
    pieces = pc.split_pattern(parted, "\x1f")
    text = pc.list_parent_indices(pieces).to_numpy()
    typed = pc.list_flatten(pieces).dictionary_encode().to_pandas()
    keys = typed.cat.categories.str.casefold().str.replace("’", "'")
    keys = keys.str.replace(r"[^\pL\pM\pN\pS\p{Co}']", "", regex=True)[typed.cat.codes]
    words = pd.DataFrame({"item": texts.index[text], "text": text, "typed": typed, "key": keys})
    return words[words.key != ""].reset_index(drop=True)


def _align(words: pd.DataFrame) -> pd.DataFrame:
    """A row for each `slot` and `text` of an item. `key` becomes a code, which is 0 for a gap."""
    key, spellings = pd.factorize(np.r_[[""], words.key])
    text = np.r_[-1, words.text]
    local = np.zeros_like(key)
    grids, voters, slots = [], [], []
    for rows in words.groupby("item").indices.values():
        rows = np.r_[0, rows + 1]  # the gap, and then the item's words
        distinct, local[rows] = np.unique(key[rows], return_inverse=True)
        cost = cdist(
            spellings[distinct], spellings[distinct], scorer=Levenshtein.normalized_distance
        )
        cost[0, 1:] = cost[1:, 0] = GAP_COST
        texts = np.split(rows, np.flatnonzero(np.diff(text[rows])) + 1)[1:]
        keys = [key[own].tolist() for own in texts]
        order = cdist(keys, keys, scorer=Levenshtein.distance).sum(1).argsort(kind="stable")
        grid = np.zeros((0, 0), int)
        for k in order:  # the most central first
            grid = _add_text(grid, np.append(0, texts[k]), local, cost)
        grids.append(grid.ravel())
        voters.append(np.tile(grid.max(0), len(grid)))
        slots += [len(order)] * len(grid)
    word, voter = np.concatenate(grids), np.concatenate(voters)
    return (
        words.iloc[voter - 1]
        .reset_index(drop=True)
        .assign(
            slot=np.arange(len(slots)).repeat(slots),
            key=key[word],
            typed=words.typed.array.take(word - 1, allow_fill=True),
        )
    )


@njit(cache=True)
def _add_text(grid: np.ndarray, words: np.ndarray, local: np.ndarray, cost: np.ndarray) -> Any:
    """`grid` [slots, texts] with a column for `words`, at the least summed cost against the rest.

    Word 0 is a gap, and `words` begins with it. `local` gives each word's row in `cost`.
    """
    slots, texts = grid.shape
    total = np.zeros((slots + 1, len(words)))
    moves = np.zeros(total.shape, np.int8)  # 0 pairs a slot and a word, 1 skips a slot, 2 adds one
    for i in range(slots + 1):
        for j in range(i == 0, len(words)):
            pair = total[i - 1, j - 1] if i and j else np.inf
            skip = total[i - 1, j] if i else np.inf
            add = total[i, j - 1] + texts * GAP_COST if j else np.inf
            for text in range(texts if i else 0):
                pair += cost[local[grid[i - 1, text]], local[words[j]]]
                skip += cost[local[grid[i - 1, text]], 0]
            total[i, j] = least = min(pair, skip, add)
            moves[i, j] = 0 if least == pair else 1 if least == skip else 2
    i, j = slots, len(words) - 1
    row = i + j
    wider = np.zeros((row, texts + 1), np.int64)
    while i or j:
        row -= 1
        move = moves[i, j]
        if move != 2:
            i -= 1
            for text in range(texts):  # a slice would take seconds longer to compile
                wider[row, text] = grid[i, text]
        if move != 1:
            wider[row, texts] = words[j]
            j -= 1
    return wider[row:].copy()
