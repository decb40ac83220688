"""Taking a room's noise, echo and rumble out of the features of new recordings.

Some training clips are measured again as a room would change them. Kernel ridge regression learns,
without labels, the change that such a copy shows, and how likely a recording is to be a copy. Their
product is taken out, so a clean recording stays nearly as it is. The model learns from the clips
alone, so its fit is no slower, and no rating is counted twice.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from torchcrowd.data.audio import read_clips
from torchcrowd.data.dataset import Dataset, load_dataset
from torchcrowd.data.in_memory import audio_path
from torchcrowd.data.options import DatasetOptions
from torchcrowd.evaluation.folds import INNER_FOLDS, inner_folds, is_clear_gain
from torchcrowd.features.options import AUDIO_SETS
from torchcrowd.grading.extraction import Extraction
from torchcrowd.models.ood import QUANTILE
from torchcrowd.models.predictors import held_out_errors, squared_distances
from torchcrowd.models.preprocess import Examples, Inputs, scaled_target
from torchcrowd.parallel import Runtime

GAMMA = 0.25  # the kernel is exp(-GAMMA x the mean squared difference of two items' z-scores)
PENALTY = 0.1
GAIN = 1.25  # a regression takes out too little, since noise and a hoarse voice look alike
SUSPICION = 0.2  # added to the chance of a room, which is too low for faint noise
AFFORDABLE = 0.02  # the R² that denoising may cost
UNCOPIED = 250  # further clips, which show a denoiser what to leave alone

# There are as many copies as hold `SAMPLES` in all, which is ten minutes at 16 kHz, within limits.
SAMPLES = 10**7
MIN_COPIES, MAX_COPIES, MAX_PER_CLIP = 60, 600, 4
MAX_CLIP_SAMPLES = 2**21  # the copies of longer clips would fill the memory
# Ranges of the dB by which a sound lies below the clip, and by which it falls in an octave.
NOISE, RUMBLE = ((10, 32), (0, 7.5)), ((0, 20), (6, 15))
RIPPLE_DB, RIPPLES, LOWEST_HERTZ = 5, 10, 20
ECHO_DB, DECAY_SECONDS = (0, 15), (0.2, 0.8)  # the time in which an echo falls by 60 dB
TALKERS, SPEEDS, SYLLABLE = 4, (0.6, 1.6), 2048  # a speed lasts for this many samples


@dataclass(frozen=True)
class Denoiser:
    """`points` [points, columns] are the inputs of clips and copies.

    `weights` [points, 1 + columns] give the chance of a room, less `suspicion`, and then its
    change. A column's differences are multiplied by its `scale`. A larger change than `limit` is
    rare in a training clip. Unless the denoiser `is_active`, it only marks such clips.
    """

    points: np.ndarray
    scale: np.ndarray
    weights: np.ndarray
    limit: float
    suspicion: float = SUSPICION
    is_active: bool = True

    @classmethod
    def fit(
        cls, clips: np.ndarray, copies: np.ndarray, original: np.ndarray, fold: np.ndarray
    ) -> tuple[Self, np.ndarray]:
        """Also gives the `clips` as denoised without their `fold`, which their copies share.

        `original` [copies] holds positions among the `clips`.
        """
        points = torch.from_numpy(np.r_[clips, copies]).float()
        original = np.r_[: len(clips), original]
        is_copy = torch.arange(len(points)) >= len(clips)
        target = torch.column_stack([is_copy, GAIN * (points - points[original])])
        scale = (GAMMA / points.shape[1] / points.var(0).clamp_min(1e-6)).sqrt()
        covariance = _kernel(points, points, scale) + PENALTY * torch.eye(len(points))
        change = _likely_change(-held_out_errors(covariance, target, fold[original])[0][~is_copy])
        limit = change.norm(dim=1).quantile(QUANTILE).item()
        weights = torch.linalg.solve(covariance, target)
        return cls(points.numpy(), scale.numpy(), weights.numpy(), limit), clips - change.numpy()

    def change(self, x: Tensor) -> Tensor:
        """[items, columns]: what a room seems to have added to the inputs `x`."""
        points, scale, weights = map(x.new_tensor, (self.points, self.scale, self.weights))
        return _likely_change(_kernel(x, points, scale) @ weights, self.suspicion)


def learn_denoiser(
    copies: pd.DataFrame, examples: Examples, inputs: Inputs, seed: int, always: bool | None
) -> Denoiser | None:
    """From the copies of these examples alone, so that none is of a held-out item."""
    items = examples.table.index
    copies = copies[copies.index.isin(items)]
    if copies.empty:
        return None
    others = np.random.default_rng(seed).permutation(len(items))[:UNCOPIED]
    clips = examples[np.union1d(items.get_indexer(copies.index), others)]
    x, original = inputs(clips.table), clips.table.index.get_indexer(copies.index)
    fold = inner_folds(clips.leading, INNER_FOLDS, clips.groups, seed)
    denoiser, denoised = Denoiser.fit(x, inputs(copies), original, fold)
    return replace(denoiser, is_active=always or not _loses_skill(x, denoised, clips, fold))


def _loses_skill(x: np.ndarray, denoised: np.ndarray, clips: Examples, fold: np.ndarray) -> bool:
    """Whether held-out clips are clearly graded worse once `denoised`, as when noise is rated."""
    target = torch.hstack([scaled_target(ratings) for ratings in clips.traits.values()])
    both = torch.from_numpy(np.stack([x, denoised])).float()
    before, after = (_kernel(z, both[0], (GAMMA / x.shape[1]) ** 0.5) for z in both)
    covariance = before + PENALTY * torch.eye(len(x))
    losses = np.zeros(len(x))
    for held in fold == np.unique(fold)[:, None]:
        weights = torch.linalg.solve(covariance[~held][:, ~held], target[~held])
        errors = torch.stack([before[held], after[held]])[..., ~held] @ weights - target[held]
        losses[held] = errors.square().sum(2).diff(dim=0)[0].numpy()
    return is_clear_gain(losses - AFFORDABLE / len(x), clips.groups)


def measure_copies(
    extraction: Extraction, dataset: Dataset, table: pd.DataFrame, runtime: Runtime, seed: int
) -> pd.DataFrame:
    """Random rows of the `table` as a room would change them, under their items' ids."""
    sound = extraction.only(AUDIO_SETS)  # with any formulas, all that a room can change
    rate = max(getattr(source, "rate", 0) for source in (sound.settings, sound.formulas))
    samples = rate * dataset.seconds
    usable = np.flatnonzero((samples > 0) & (samples <= MAX_CLIP_SAMPLES))  # a video may be mute
    if not len(usable):
        return table[:0]
    count = np.clip(int(SAMPLES / samples[usable].mean()), MIN_COPIES, MAX_COPIES)
    rng = np.random.default_rng(seed)
    rows = np.tile(rng.permutation(usable), MAX_PER_CLIP)[:count]
    waves = dict(read_clips([dataset.clips[row] for row in rows], rate))
    degraded = [in_a_room(waves.pop(copy), rate, rng) for copy in range(len(rows))]
    # Waveforms in memory cannot be sent to workers, and the clips have raised any warning.
    quietly = replace(runtime, executor=None, warn=lambda _: None)
    with audio_path(degraded, rate) as path:
        copies = load_dataset(DatasetOptions(audio=path, min_samples=1), labelled=False)
        measured = sound.measure(copies, quietly).set_axis(table.index[rows])
    return pd.concat([measured, table.iloc[rows].drop(columns=measured.columns)], axis=1)


def in_a_room(wave: np.ndarray, rate: int, rng: np.random.Generator) -> np.ndarray:
    """With an echo, a rumble or talkers, each a fifth of the time, or with noise of any colour."""
    kind = rng.integers(5)
    time = np.arange(len(wave))
    size = 2 ** len(wave).bit_length()  # quick for an FFT
    if kind == 0:
        decay = 10 ** (-3 * time / rate / rng.uniform(*DECAY_SECONDS))
        response = np.fft.rfft(rng.normal(size=len(wave)) * decay, 2 * size)
        added = np.fft.irfft(np.fft.rfft(wave, 2 * size) * response)
        levels = ECHO_DB
    elif kind == 1:
        # The clip itself plays them, at wandering speeds, since another clip might be held out.
        steps = rng.uniform(*SPEEDS, (TALKERS, 1 + len(wave) // SYLLABLE))
        places = steps.repeat(SYLLABLE, 1).cumsum(1) + rng.integers(size, size=(TALKERS, 1))
        added = np.interp(places % len(wave), time, wave).sum(0)
        levels = NOISE[0]
    else:
        levels, slopes = RUMBLE if kind == 2 else NOISE
        octaves = np.log2(np.fft.rfftfreq(size, 1 / rate).clip(LOWEST_HERTZ))
        knots = np.linspace(octaves[0], octaves[-1], RIPPLES)
        decibels = np.interp(octaves, knots, rng.normal(-rng.uniform(*slopes) * knots, RIPPLE_DB))
        added = np.fft.irfft(rng.normal(size=size + 2).view(complex) * 10 ** (decibels / 20))
    added = added[: len(wave)]
    gain = wave.std() / (added.std() or 1) * 10 ** (-rng.uniform(*levels) / 20)
    return (wave + gain * added).astype(np.float32)


def _likely_change(estimate: Tensor, suspicion: float = SUSPICION) -> Tensor:
    return (estimate[:, :1] + suspicion).clamp(0, 1) * estimate[:, 1:]


def _kernel(x: Tensor, points: Tensor, scale: Tensor | float) -> Tensor:
    return (-squared_distances(x * scale, points * scale)).exp()
