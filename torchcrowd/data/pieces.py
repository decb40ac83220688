"""Cutting recordings into clips of one length."""

from dataclasses import replace

import pandas as pd

from torchcrowd.data.audio import AudioInfo, Clip

MAX_PIECES = 10_000_000


def cut_pieces(clip: Clip, info: AudioInfo, seconds: float) -> list[Clip]:
    """Consecutive clips `item@1`, `item@2`, ... The remainder is dropped, unless it is all there is."""
    first, length = clip.start or 0.0, clip.seconds(info)
    starts = [first + number * seconds for number in range(max(1, int(length / seconds + 1e-9)))]
    return [
        replace(clip, item=f"{clip.item}@{number}", start=start, end=start + min(seconds, length))
        for number, start in enumerate(starts, 1)
    ]


def source_ids(pieces: pd.Index) -> pd.Index:
    return pieces.astype("str").str.replace("@[0-9]+$", "", regex=True)
