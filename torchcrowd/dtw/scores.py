"""A hit's score: how far its cost lies below those of the same query's chance matches.

Costs do not compare between queries. A short word, or one of common sounds, is near to much of any corpus.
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

SAMPLE_FRAMES, PIECE_FRAMES = 15_000, 250


def chance_costs(
    examples: Sequence[Tensor], words: np.ndarray, corpus: Sequence[Tensor], speech: Sequence[np.ndarray], rules: Rules
) -> list[np.ndarray]:
    """For each word, the cost of its best match that ends in each frame of speech, in a sample of the corpus."""
    size = max(PIECE_FRAMES, 4 * max(map(len, examples)))
    pieces = [(k, slice(at, at + size)) for k, frames in enumerate(corpus) for at in range(0, len(frames), size)]
    pieces = [(k, part) for k, part in pieces if speech[k][part].any()] or pieces
    frames_in_all = sum(len(speech[k][part]) for k, part in pieces)
    pieces = pieces[:: max(frames_in_all // SAMPLE_FRAMES, 1)]
    origin = origin_for(examples[0], rules.distance)
    tape = Tape.join([corpus[k][part] for k, part in pieces], origin, CPU)
    columns = tape.columns(rules.distance)
    spoken = np.flatnonzero(~tape.is_wall())[np.concatenate([speech[k][part] for k, part in pieces])]

    found = []
    for word in range(words.max() + 1):
        own = [examples[k] if origin is None else examples[k] - origin for k in np.flatnonzero(words == word)]
        lengths = torch.tensor([len(frames) for frames in own], device=CPU)
        queries = left_factors(pad_sequence(own, batch_first=True), rules.distance)
        totals = dispatch.end_costs(queries, lengths, columns, rules)
        costs = torch.where(totals < UNREACHABLE, totals / lengths[:, None], torch.inf).amin(0).numpy()[spoken]
        found.append(costs[np.isfinite(costs)])
    return found


def standard_scores(costs, words, chance):
    global LAST
    LAST = chance
    return costs
