"""Grouping sounds into a repertoire: Ward's clustering of their cepstra and durations."""

from collections.abc import Sequence

import numpy as np
import scipy.fft
from scipy.cluster.hierarchy import fcluster, linkage
from scipy.cluster.vq import vq
from scipy.spatial.distance import pdist, squareform

from torchcrowd.events.segmenter import Sounds

GRID_POINTS = 20
CEPSTRA = 10
RANGE = 50.0  # dB below a sound's strongest band; what is fainter is mostly noise
DURATION_WEIGHT = 0.6  # of the spectra's spread, for a doubling
MAX_LINKED = 1500  # other sounds join the nearest cluster
MIN_CLUSTERS, MAX_CLUSTERS = 8, 24
# Silhouettes. The first split, of loud from soft or long from short, scores well without being a
# repertoire.
CLEAR = 0.7  # at which fewer clusters will do
NEARLY = 0.9  # of the best


def describe_sounds(recordings: Sequence[Sounds]) -> np.ndarray:
    """[sounds, values], whatever a sound's gain.

    Recordings of several rates are compared on the band they share.
    """
    low = max(sounds.hertz[0] for sounds in recordings)
    high = min(sounds.hertz[-1] for sounds in recordings)
    grid = np.geomspace(low, high, GRID_POINTS)
    shapes = []
    for sounds in recordings:
        onto_grid = np.array(
            [np.interp(grid, sounds.hertz, band) for band in np.eye(len(sounds.hertz))], np.float32
        )
        shapes.append(sounds.spectra @ onto_grid)
    spectra = np.concatenate(shapes)
    spectra = (spectra - spectra.max((1, 2), keepdims=True)).clip(-RANGE)
    spectra -= spectra.mean((1, 2), keepdims=True)
    cepstra = scipy.fft.dct(spectra, norm="ortho")[..., :CEPSTRA].reshape(len(spectra), -1)
    # Halfway to z-scores: the spectrum's tilt counts for more than its fine shape, but does not
    # drown it.
    cepstra /= np.sqrt(cepstra.std(0) + 1)
    seconds = np.concatenate([np.diff(sounds.spans) for sounds in recordings])
    spread = max(np.sqrt(cepstra.var(0).sum()), 1.0)
    return np.hstack([cepstra / spread, DURATION_WEIGHT * np.log2(seconds)])


def cluster_sounds(
    values: np.ndarray, count: int | None = None, seed: int = 0
) -> tuple[np.ndarray, np.ndarray]:
    """[sounds] twice: the cluster, with 0 the largest, and the distance from its centre.

    Without `count`, take the most clusters whose silhouette is nearly the best: naming two clusters
    alike is easy, and splitting one by hand is not.
    """
    sample = values[np.sort(np.random.default_rng(seed).permutation(len(values))[:MAX_LINKED])]
    members = np.zeros(len(sample), int)
    if len(sample) > 1:
        distances = pdist(sample)
        tree = linkage(distances, "ward")
        counts = [count] if count else range(2, min(MAX_CLUSTERS, len(sample) // 2) + 1) or [1]
        cuts = [fcluster(tree, k, "maxclust") - 1 for k in counts]
        square = squareform(distances)
        scores = np.array([_silhouette(square, cut) for cut in cuts])
        if counts[-1] >= MIN_CLUSTERS:
            scores[(np.array(counts) < MIN_CLUSTERS) & (scores < CLEAR)] = -np.inf
        members = cuts[
            np.flatnonzero(scores >= scores.max() - (1 - NEARLY) * abs(scores.max()))[-1]
        ]
    centres = np.array([sample[members == k].mean(0) for k in np.unique(members)])
    nearest, distance = vq(values, centres)
    by_size = np.argsort(-np.bincount(nearest), kind="stable")
    return np.argsort(by_size)[nearest], distance


def _silhouette(distances: np.ndarray, clusters: np.ndarray) -> float:
    """The mean of Rousseeuw's measure; a sound alone in its cluster scores 0."""
    membership = np.eye(clusters.max() + 1)[clusters]
    sizes = membership.sum(0)
    if len(sizes) < 2:
        return 0.0
    totals = distances @ membership
    own = (totals * membership).sum(1) / (sizes[clusters] - 1).clip(1)
    other = np.where(membership > 0, np.inf, totals / sizes).min(1)
    return float(
        np.where(sizes[clusters] > 1, (other - own) / np.maximum(own, other).clip(1e-12), 0).mean()
    )
