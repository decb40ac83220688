"""Fitting a `CallDetector` by autograd, on augmented crops of marked recordings."""

import math
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, pad, softplus

from torchcrowd.data.audio import Clip, stream_clip
from torchcrowd.data.storage import Checkpoint
from torchcrowd.events.network import BANDS, MARGIN, CallDetector, propose, stream_levels
from torchcrowd.features.frontend import FrequencyMasking
from torchcrowd.parallel import Progress

UNKNOWN = -1  # as a frame's fold
# A frame's targets: its fold, its kind (0 is background), and its `reach` both ways.
FOLD, KIND, REACH = 0, 1, slice(2, 4)
FAR = 1e4  # frames to the edges of no mark
CROPS, CROP_FRAMES = 8, 384
DRAWS = 2**16
STRETCH, MIXED, MIX_LEVEL, CONTRAST, MASKED_BANDS = 0.15, 0.7, 3.0, 0.2, 8
SMOOTHING = 0.05
LEARNING_RATE, WEIGHT_DECAY, MOMENTUM = 0.02, 0.05, 0.9
ROUND_STEPS, SAVING_SECONDS = 10, 10


class Frames:
    """The windows of recordings in which anything is known, end to end.

    Their levels are in the file `path`, so that hours of audio take no more memory than minutes.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        # No tensor is kept for each window: small ones pin the freed heap, at 0.5 GB an hour.
        self.windows: list[tuple[int, slice, int, list[int]]] = []
        self._targets = bytearray()
        self._count = 0
        self._on_card: Tensor | None = None

    def add(
        self, network: CallDetector, clip: Clip, marks: pd.DataFrame, known: pd.DataFrame
    ) -> None:
        """One recording. Its `marks` have a `kind`, and its `known` stretches a `fold`."""
        per_second = network.rate / network.hop
        # Where marks overlap, a frame belongs to the shortest call.
        order = np.lexsort((marks.start - marks.end, marks.kind > 0))
        spans = marks[["start", "end", "kind"]].to_numpy()[order] * [per_second, per_second, 1]
        stretches = known[["start", "end", "fold"]].to_numpy() * [per_second, per_second, 1]
        with self.path.open("ab") as file:
            for batch in stream_levels(network, stream_clip(clip, network.rate)):
                for levels, frames, owned in zip(*(part.cpu() for part in batch), strict=True):
                    targets = _targets(frames.numpy(), spans, stretches)
                    if (targets[:, FOLD] == UNKNOWN).all():
                        continue
                    file.write(pad(levels, (MARGIN, 0)).permute(2, 0, 1).half().numpy().tobytes())
                    self._targets += targets.tobytes()
                    rows = slice(self._count + MARGIN, self._count + len(targets))
                    limits = frames[owned][[0, -1]].tolist()
                    self.windows.append((int(clip.item), rows, int(frames[0]), limits))
                    self._count = rows.stop

    def finish(self, device: torch.device) -> None:
        self.targets = torch.frombuffer(self._targets, dtype=torch.half).view(-1, 4).to(device)
        if device.type == "cuda":
            self._on_card = self.levels.to(device)

    @property
    def levels(self) -> Tensor:
        """[frames, 2, bands]. A new mapping each time lets go of the pages that were read."""
        if self._on_card is not None:
            return self._on_card
        values = torch.from_file(str(self.path), size=self._count * 2 * BANDS, dtype=torch.half)
        return values.view(-1, 2, BANDS)

    def candidates(self, network: CallDetector, fold: int) -> dict[int, Tensor]:
        """What `propose` finds in the windows that hold any of this fold, by recording."""
        found: dict[int, list[Tensor]] = {}
        for recording, rows, first, limits in self.windows:
            if fold in self.targets[rows, FOLD]:
                levels = self.levels[rows].float().permute(1, 2, 0)[None]
                frames = first + torch.arange(levels.shape[-1], device=levels.device)[None]
                proposed = propose(network, levels, frames, frames == frames.clamp(*limits))
                found.setdefault(recording, []).append(proposed.cpu())
        return {recording: torch.cat(parts) for recording, parts in found.items()}


class Fit:
    """The training of `network` on all folds but `held_out`. A step never waits for a GPU."""

    def __init__(self, network: CallDetector, frames: Frames, held_out: int, steps: int) -> None:
        self.network, self.frames, self.held_out, self.steps = network, frames, held_out, steps
        self.device = frames.targets.device
        self.masking = FrequencyMasking(MASKED_BANDS, iid_masks=True)
        self.momenta = [torch.zeros_like(weight) for weight in network.parameters()]
        self.done = torch.zeros((), device=self.device)
        self.state = [self.done, *self.momenta, *network.state_dict().values()]

        # Half of the crops are around a mark, more often a rare class's, and half anywhere.
        targets = frames.targets.cpu()
        rows = self._is_known(targets).nonzero()[:, 0]
        kinds, lengths = targets[rows, KIND].long(), targets[rows, REACH].float().sum(1)
        shares = (lengths < FAR) / lengths.clamp(min=1).double()
        totals = (shares / kinds.bincount(shares).clamp(min=1)[kinds].sqrt()).cumsum(0)
        evenly = torch.arange(DRAWS).double() / DRAWS
        chosen = [torch.searchsorted(totals, evenly * totals[-1]), (evenly * len(rows)).long()]
        self.centres = rows[torch.cat(chosen)].to(self.device)

    def step(self) -> None:
        levels, targets = self._batch()
        with torch.autocast("cuda", torch.bfloat16, self.device.type == "cuda", False):
            outputs = self.network.train().read(levels)
        self.network.zero_grad()
        self._loss(*outputs, targets).backward()

        self.done += 1
        elapsed = self.done / self.steps
        pace = LEARNING_RATE * (20 * elapsed).minimum(1.5 * (1 - elapsed)).clamp(0, 1)
        # Muon (Jordan et al., 2024). torch.optim's takes no convolutions.
        for weight, momentum in zip(self.network.parameters(), self.momenta, strict=True):
            assert weight.grad is not None
            momentum.lerp_(weight.grad, 1 - MOMENTUM)
            update = _orthogonalised(weight.grad.lerp(momentum, MOMENTUM))
            weight.data -= pace * update.add_(weight.data, alpha=WEIGHT_DECAY)

    def _batch(self) -> tuple[Tensor, Tensor]:
        """Levels [crops, 2, bands, frames] and targets [crops, frames, 4], some of mixed pairs."""
        (levels, targets), (other, others) = self._crops(), self._crops()
        gain = self._jitter(MIX_LEVEL)[..., None, None]
        mixture = torch.logaddexp(levels, other + gain) - softplus(gain)
        is_mixed = (self._jitter(1).abs() < MIXED) & self._is_known(others)
        levels = torch.where(is_mixed[..., None, None], mixture, levels)
        is_shorter = others[..., REACH].sum(-1) < targets[..., REACH].sum(-1)
        replaces = is_mixed & (others[..., KIND] > 0) & (is_shorter | (targets[..., KIND] == 0))
        targets = torch.where(replaces[..., None], others, targets)
        levels = levels * (1 + self._jitter(CONTRAST)[..., None, None])
        mask = self.masking(levels.new_ones(CROPS, 1, BANDS, 1))  # one for both views of a band
        return levels.permute(0, 2, 3, 1) * mask, targets

    def _crops(self) -> tuple[Tensor, Tensor]:
        """Levels [crops, frames, 2, bands] and targets, a little stretched and transposed."""
        device, frames = self.device, self.frames
        centres = self.centres[torch.randint(len(self.centres), (CROPS, 1), device=device)]
        speed = self._jitter(STRETCH).exp()
        places = torch.arange(CROP_FRAMES, device=device) - CROP_FRAMES / 2
        offsets = speed * places + self._jitter(CROP_FRAMES / 3)
        rows = (centres + offsets.round().long()) % len(frames.targets)
        targets = frames.targets[rows].float()
        targets[..., REACH] /= speed[..., None]
        bands = torch.arange(BANDS, device=device) + self._jitter(1.5).round().long()
        levels = frames.levels[rows]
        bands = bands.clamp(0, BANDS - 1)[:, None, None].expand_as(levels)
        return levels.gather(3, bands).float(), targets

    def _loss(self, scores: Tensor, middle: Tensor, reach: Tensor, targets: Tensor) -> Tensor:
        """Of call against background, of a call's middle, of its edges, and of its class."""
        is_known, is_call = self._is_known(targets), targets[..., KIND] > 0
        wanted = targets[..., REACH].clamp(min=0.05)
        # A long call has more frames, but should not count as many times more.
        brevity = (self.network.typical_frames / wanted.sum(-1)).clamp(max=3).sqrt()
        weights = is_known * torch.where(is_call, brevity, 1)

        call = scores[..., 1:].logsumexp(-1)
        centrality = is_call * (wanted.amin(-1) / wanted.amax(-1)).sqrt()
        finding = binary_cross_entropy_with_logits(middle, centrality, reduction="none")
        finding = finding - torch.where(is_call, call, scores[..., 0])

        overlap = reach.minimum(wanted).sum(-1) / reach.maximum(wanted).sum(-1)
        marked = scores.gather(-1, targets[..., KIND, None].long())[..., 0]
        naming = call - marked.lerp(scores[..., 1:].mean(-1), SMOOTHING)
        describing = naming / 2 - overlap.log()
        return 2 * _mean(finding, weights) + _mean(describing, weights * is_call)

    def _is_known(self, targets: Tensor) -> Tensor:
        return (targets[..., FOLD] != UNKNOWN) & (targets[..., FOLD] != self.held_out)

    def _jitter(self, most: float) -> Tensor:
        return torch.empty(CROPS, 1, device=self.device).uniform_(-most, most)


def fit_together(
    fits: Sequence[Fit], seed: int, checkpoint: Checkpoint, stage: str, progress: Progress
) -> None:
    """Each round is seeded afresh, so a run that resumes ends as it would have done."""
    state = [tensor for fit in fits for tensor in fit.state]
    for tensor, saved in zip(state, checkpoint.load() or [], strict=False):
        tensor.copy_(saved)
    device, total, saved_at = fits[0].device, fits[0].steps, time.monotonic()
    for done in range(int(fits[0].done), total, ROUND_STEPS):
        progress(stage, done, total)
        with seeded(seed * total + done, device):
            for _ in range(min(ROUND_STEPS, total - done)):
                for fit in fits:
                    fit.step()
        if done + ROUND_STEPS >= total or time.monotonic() > saved_at + SAVING_SECONDS:
            checkpoint.save(state)
            saved_at = time.monotonic()
    progress(stage, total, total)


@contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Dropout and torchaudio's masks draw from the global generator, which is then put back."""
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        torch.manual_seed(seed)
        yield


def _targets(frames: np.ndarray, marks: np.ndarray, known: np.ndarray) -> np.ndarray:
    """[MARGIN + frames, 4]. A row of `marks` or `known` is a start, an end, and a kind or fold."""
    targets = np.tile([UNKNOWN, 0, FAR, FAR], (len(frames), 1))

    def within(spans: np.ndarray) -> Iterator[tuple[slice, float, float, float]]:
        for start, end, value in spans[(spans[:, 1] > frames[0]) & (spans[:, 0] < frames[-1])]:
            first = max(min(math.ceil(start), round((start + end) / 2)) - frames[0], 0)
            yield slice(first, max(math.ceil(end) - frames[0], first + 1)), start, end, value

    for rows, _, _, fold in within(known):
        targets[rows, FOLD] = fold
    for rows, start, end, kind in within(marks):
        targets[rows, KIND] = kind
        targets[rows, REACH] = np.c_[frames[rows] - start, end - frames[rows]].clip(max=FAR / 3)
    silence = np.tile([targets[0, FOLD], 0, FAR, FAR], (MARGIN, 1))
    return np.r_[silence, targets].astype(np.float16)


def _mean(values: Tensor, weights: Tensor) -> Tensor:
    return (values * weights).sum() / (weights.sum() + 1)


def _orthogonalised(update: Tensor) -> Tensor:
    """With its singular values near 1, by Newton-Schulz steps. A vector gets a length of 1."""
    matrix = update.reshape(len(update), -1) / (update.norm() + 1e-7)
    for _ in range(4 if update.ndim > 1 else 0):
        gram = matrix @ matrix.T
        matrix = matrix.addmm(
            gram.addmm(gram, gram, beta=-4.775, alpha=2.0315), matrix, beta=3.4445
        )
    return matrix.view(update.shape)
