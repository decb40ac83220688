"""The standard features that evolved formulas are compared with."""

from collections.abc import Sequence
from itertools import count
from statistics import median_low

import numpy as np
import torch
from torch import Tensor

from torchcrowd.devices import CPU, batch_slices
from torchcrowd.features.formulas.series import power_of_two
from torchcrowd.features.frontend import WORK_BYTES_PER_SAMPLE
from torchcrowd.features.options import FeatureOptions
from torchcrowd.features.spectral import Mfcc

CEPSTRAL_TERMS, MEL_BANDS = 9, 26
FRAMES_PER_CALL, SHORTEST_FRAME, LONGEST_FRAME_SECONDS = 16, 128, 0.02


def mfcc_statistics(signals: Sequence[Tensor], rate: int) -> np.ndarray:
    """[calls, 20]: mean and SD of the log energy and of 9 MFCCs, on frames that are sized to the
    calls.
    """
    typical = median_low(map(len, signals))
    frame = max(
        SHORTEST_FRAME,
        power_of_two(min(typical // FRAMES_PER_CALL, round(LONGEST_FRAME_SECONDS * rate))),
    )
    settings = FeatureOptions(
        rate=rate,
        band=(_lowest_resolved(rate, frame), rate / 2),
        frame=frame / rate,
        hop=frame / rate / 4,
        mfcc_count=CEPSTRAL_TERMS,
        mel_bands=MEL_BANDS,
        keep_pauses=True,  # as the formulas do
    )
    analysis = Mfcc(settings)
    batches = batch_slices(len(signals), max(map(len, signals)) * WORK_BYTES_PER_SAMPLE, CPU)
    values = torch.cat([analysis(signals[rows]) for rows in batches])
    return values[:, [not name.startswith(("d_", "dd_")) for name in analysis.names]].numpy()


def _lowest_resolved(rate: int, frame: int) -> float:
    """Where the mel bands must start for the first and narrowest of them to hold a bin of so short
    a frame.
    """

    def first_width(low: float) -> float:
        return (700 + low) * (((700 + rate / 2) / (700 + low)) ** (2 / (MEL_BANDS + 1)) - 1)

    return next(low for low in count(0.0, rate / frame) if first_width(low) > rate / frame)
