"""What every analysis of audio provides."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, nn

from torchcrowd.features.frontend import Framing, FrontEnd, batch_samples, batches
from torchcrowd.features.ragged import Ragged
from torchcrowd.threads import side_by_side


class Analysis(nn.Module):
    """Waveforms to one tensor each, in two steps, so that a long recording can be measured piece by piece.

    `framing` says where it may be cut; `reach` is the most samples gathered for one frame; `key` holds every
    setting that the result depends on; `names` are the result's columns. `sample_seconds` is about the time of one
    CPU core that a GPU would save on each sample.
    """

    framing: Framing
    reach: int
    key: tuple
    names: list[str]
    piece_samples = 2**20
    most_samples = 2**22  # in a batch on a GPU: more would leave too few batches to share the host's part among cores
    sample_seconds = 0.0

    def measure(self, front: FrontEnd) -> Ragged:
        """Rows for each clip, usually one per frame. Those of consecutive pieces may be joined."""
        raise NotImplementedError

    def summarise(self, rows: Ragged) -> Sequence[Tensor] | Tensor:
        """Each clip's result from all its rows: [names] for a feature set, [frames, names] for frames."""
        raise NotImplementedError

    def piece(self) -> tuple[int, int]:
        """The step and length of overlapping pieces of a long clip whose frames, in turn, are exactly the clip's."""
        size, hop = self.framing.size, self.framing.hop
        step = max(self.piece_samples // hop, 1) * hop
        return step, step + max(size - hop, 0)

    def measure_piece(self, piece: Tensor) -> Tensor:
        return self.measure(FrontEnd([piece], self.reach)).values

    def summarise_pieces(self, measured: Iterable[Tensor]) -> Tensor:
        rows = torch.cat(list(measured))
        return self.summarise(Ragged(rows, [len(rows)]))[0]

    def forward(self, waves: Sequence[Tensor]) -> Sequence[Tensor] | Tensor:
        """The results for mono clips of any lengths at the analysis rate: [clips, names] for a feature set."""
        (step, length), device = self.piece(), waves[0].device

        def analyse(batch: dict[int, Tensor]) -> dict[int, Tensor]:
            clips = list(batch.values())
            if len(clips[0]) <= length:
                return dict(zip(batch, self.summarise(self.measure(FrontEnd(clips, self.reach))), strict=True))
            pieces = (clips[0][at : at + length] for at in range(0, len(clips[0]) - self.framing.size + 1, step))
            return dict.fromkeys(batch, self.summarise_pieces(side_by_side(self.measure_piece, pieces, device)))

        done = side_by_side(
            analyse, batches(enumerate(waves), length, batch_samples(device, self.most_samples)), device
        )
        found = {position: result for batch in done for position, result in batch.items()}
        results = [found[position] for position in range(len(waves))]
        return results if isinstance(self, FrameAnalysis) else torch.stack(results)


class FrameAnalysis(Analysis):
    """One whose result is frames: column 0 is the log energy, and the features begin at column `first_value`."""

    per_second: float
    first_value: int


def pooled_names(names: Sequence[str], pooling: str) -> list[str]:
    return [f"{name}_{statistic}" for statistic in pooling.split("_") for name in names]


def pooled(mean: Tensor, sd: Tensor, pooling: str) -> Tensor:
    """The columns that `pooled_names` names: [clips, names]."""
    return (mean if pooling == "mean" else torch.cat([mean, sd], dim=1)).float()
