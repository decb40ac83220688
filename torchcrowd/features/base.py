"""What every analysis of audio provides."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from torchcrowd.features.frontend import Framing, FrontEnd
from torchcrowd.features.ragged import Ragged


class Analysis(nn.Module):
    """Waveforms to one tensor each, in two steps, so that a long recording can be measured piece by piece.

    `framing` says where it may be cut; `reach` is the most samples gathered for one frame; `key` holds every
    setting that the result depends on; `names` are the result's columns.
    """

    framing: Framing
    reach: int
    key: tuple
    names: list[str]

    def measure(self, front: FrontEnd) -> Ragged:
        """Rows for each clip, usually one per frame. Those of consecutive pieces may be joined."""
        raise NotImplementedError

    def summarise(self, rows: Ragged) -> Sequence[Tensor] | Tensor:
        """Each clip's result from all its rows: [names] for a feature set, [frames, names] for frames."""
        raise NotImplementedError

    def forward(self, waves: Sequence[Tensor]) -> Sequence[Tensor] | Tensor:
        """The results for mono clips of any lengths at the analysis rate: [clips, names] for a feature set."""
        step, length = self.framing.piece()
        if all(len(wave) <= length for wave in waves):
            return self.summarise(self.measure(FrontEnd(waves, self.reach)))
        rows = []
        for wave in waves:
            pieces = (
                wave[start : start + length] for start in range(0, max(len(wave) - self.framing.size, 0) + 1, step)
            )
            rows.append(torch.cat([self.measure(FrontEnd([piece], self.reach)).values for piece in pieces]))
        return self.summarise(Ragged(torch.cat(rows), [len(clip) for clip in rows]))


class FrameAnalysis(Analysis):
    """One whose result is frames: column 0 is the log energy, and the features begin at column `first_value`."""

    per_second: float
    first_value: int


def pooled_names(names: Sequence[str], pooling: str) -> list[str]:
    return [f"{name}_{statistic}" for statistic in pooling.split("_") for name in names]


def pooled(mean: Tensor, sd: Tensor, pooling: str) -> Tensor:
    """The columns that `pooled_names` names: [clips, names]."""
    return (mean if pooling == "mean" else torch.cat([mean, sd], dim=1)).float()
