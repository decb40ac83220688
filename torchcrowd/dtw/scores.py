"""A hit's score: how far its cost lies below those of the same query's other matches.

Costs do not compare between queries: a short word, or one of common sounds, is near to much of any
corpus. With `chance` the query's median cost anywhere in speech, and `distant` that of a hit far
down its list,

    score = ((chance + distant) / 2 - cost) / chance

`distant` alone tells more of a rare word, but for a frequent one it is itself a right hit.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from torchcrowd.devices import CPU
from torchcrowd.dtw.kernels import dispatch
from torchcrowd.dtw.kernels.reference import Rules
from torchcrowd.dtw.packed import UNREACHABLE, Tape, left_factors, origin_for

# From this score up, most hits of spoken words are right.
LIKELY_SCORE = 0.5
SAMPLE_PIECES, PIECE_FRAMES = 30, 100
# The distant hit's rank grows with the corpus, as a word's tokens do: by about two for each minute.
FRAMES_PER_RANK, RANKS = 1000, (20, 300)
SMALLEST_COST = 1e-6


def distant_rank(frames: int) -> int:
    return int(np.clip(frames // FRAMES_PER_RANK, *RANKS))


def hit_scores(hits: np.ndarray, ranking: np.ndarray, chance: np.ndarray) -> dict[str, np.ndarray]:
    """Each hit's score and `chance` [words].

    `ranking` holds each word's best hits, down to the distant one.
    """
    distant = np.zeros(len(chance))
    np.maximum.at(distant, ranking["word"], ranking["cost"])
    # In a corpus with room for few matches, the last may be worse than the median, and none may fit
    # in the sample.
    chance = np.fmax(chance, distant).clip(SMALLEST_COST)
    middle = (chance + distant) / 2
    words = hits["word"]
    return {"score": (middle[words] - hits["cost"]) / chance[words], "chance": chance[words]}


def chance_costs(
    examples: Sequence[Tensor],
    words: np.ndarray,
    corpus: Sequence[Tensor],
    speech: Sequence[np.ndarray],
    rules: Rules,
) -> np.ndarray:
    """[words]: the median cost of the matches that end in speech, in a sample of the corpus.

    NaN if none fits.
    """
    size = max(PIECE_FRAMES, 4 * max(map(len, examples)))
    pieces = [
        (k, slice(at, at + size))
        for k, frames in enumerate(corpus)
        for at in range(0, len(frames), size)
    ]
    pieces = [(k, part) for k, part in pieces if speech[k][part].any()] or pieces
    pieces = pieces[:: max(len(pieces) // SAMPLE_PIECES, 1)]
    origin = origin_for(examples[0], rules.distance)
    tape = Tape.join([corpus[k][part] for k, part in pieces], origin, CPU)
    columns = tape.columns(rules.distance)
    spoken = np.flatnonzero(~tape.is_wall())[
        np.concatenate([speech[k][part] for k, part in pieces])
    ]

    medians = np.full(words.max() + 1, np.nan)
    for word in range(len(medians)):
        own = [
            examples[k] if origin is None else examples[k] - origin
            for k in np.flatnonzero(words == word).tolist()
        ]
        lengths = torch.tensor([len(frames) for frames in own], device=CPU)
        queries = left_factors(pad_sequence(own, batch_first=True), rules.distance)
        totals = dispatch.end_costs(queries, lengths, columns, rules)
        costs = (
            torch.where(totals < UNREACHABLE, totals / lengths[:, None], torch.inf)
            .amin(0)
            .numpy()[spoken]
        )
        if len(reached := costs[np.isfinite(costs)]):
            medians[word] = np.median(reached)
    return medians
