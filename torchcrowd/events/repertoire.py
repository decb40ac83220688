"""`segment`: the sounds of whole recordings, in Ward's clusters of their cepstra and durations."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import pandas as pd
import scipy.fft
from scipy.cluster.hierarchy import fcluster, linkage
from scipy.cluster.vq import vq
from scipy.spatial.distance import pdist, squareform

from torchcrowd.data.dataset import Dataset
from torchcrowd.data.spans import BOX_COLUMNS, as_manifest, overlaps
from torchcrowd.events import segmenter
from torchcrowd.features.options import SegmentOptions
from torchcrowd.parallel import PLAIN_RUNTIME, Runtime

MANIFEST_COLUMNS = ["item", "path", "start", "end", "label", "group", "channel", "cluster"]
LONE_GROUP_PARTS = 5  # as many as `train` has folds

GRID_POINTS = 64  # as fine as the bands, or a whistle would fall between two points
CEPSTRA = 12
RANGE = 50.0  # dB below a sound's strongest band; what is fainter is mostly noise
DURATION_WEIGHT = 0.6  # of the spectra's spread, for a doubling
MAX_LINKED = 1500  # other sounds join the nearest cluster
MIN_CLUSTERS, MAX_CLUSTERS = 8, 24
# Silhouettes. The first split, of loud from soft or long from short, scores well without being a
# repertoire.
CLEAR_SILHOUETTE = 0.7  # at which fewer clusters will do
SILHOUETTE_SLACK = 0.1  # as a share of the best


def find_segments(
    dataset: Dataset, options: SegmentOptions, seed: int = 0, runtime: Runtime = PLAIN_RUNTIME
) -> tuple[pd.DataFrame, float]:
    """The sounds' span table, and the time scale: as given, or how long a typical sound lasts.

    `label` is a sound's cluster, `distance` that from its centre, and `group` what `train` should
    hold out together.
    """
    find = partial(segmenter.find_by_band, time_scale=options.time_scale, band=options.band)
    recordings = segmenter.scan(segmenter.audible_clips(dataset), find, runtime)
    sounds = segmenter.as_span_table(recordings, dataset)
    clusters = distances = np.zeros(0)
    typical = segmenter.FIRST_GUESS
    if len(sounds):
        typical = segmenter.typical_duration((sounds.end - sounds.start).to_numpy())
        clusters, distances = cluster_sounds(describe_sounds(recordings), options.clusters, seed)
    labels = pd.array([f"type{number + 1:02d}" for number in clusters], "str")
    groups = segmenter.sound_groups(sounds, dataset)
    if len(set(groups)) == 1:  # it could not be held out, so it is cut into stretches of time
        parts = np.arange(len(groups)) * LONE_GROUP_PARTS // len(groups)
        groups = np.array([f"{groups[0]} part {part + 1}" for part in parts])
    sounds = sounds.assign(label=labels, group=groups, distance=distances)
    return sounds, options.time_scale or typical


def segment_manifest(sounds: pd.DataFrame) -> pd.DataFrame:
    """With each sound as an item.

    Only those that overlap another have a box. Formulas would learn a type from its tight box.
    """
    pairs = overlaps(sounds, sounds).query("first != second")
    boxes = sounds[BOX_COLUMNS].iloc[pairs["first"].unique()]
    manifest = sounds.assign(item=sounds.event).filter(MANIFEST_COLUMNS)
    return as_manifest(manifest.join(boxes))


def describe_sounds(recordings: Sequence[segmenter.Sounds]) -> np.ndarray:
    """[sounds, values], whatever a sound's gain.

    Recordings of several rates are compared on the band they share.
    """
    low = max(sounds.hertz[0] for sounds in recordings)
    high = min(sounds.hertz[-1] for sounds in recordings)
    grid = np.geomspace(low, high, GRID_POINTS)
    shapes = []
    for sounds in recordings:
        onto_grid = [np.interp(grid, sounds.hertz, band) for band in np.eye(len(sounds.hertz))]
        shapes.append(sounds.spectra @ np.array(onto_grid, np.float32))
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
    values: np.ndarray, count: int | None, seed: int
) -> tuple[np.ndarray, np.ndarray]:
    """[sounds] twice: the cluster, with 0 the largest, and the distance from its centre.

    Without `count`, take the most clusters whose silhouette is nearly the best: naming two clusters
    alike is easy, and splitting one by hand is not.
    """
    linked = np.random.default_rng(seed).permutation(len(values))[:MAX_LINKED]
    sample = values[np.sort(linked)]
    members = np.zeros(len(sample), int)
    if len(sample) > 1:
        distances = pdist(sample)
        tree = linkage(distances, "ward")
        most = min(MAX_CLUSTERS, len(sample) // 2)
        counts = np.array([count] if count else range(min(2, most), most + 1))
        cuts = [fcluster(tree, k, "maxclust") - 1 for k in counts]
        square = squareform(distances)
        scores = np.array([_silhouette(square, cut) for cut in cuts])
        if counts[-1] >= MIN_CLUSTERS:
            scores[(counts < MIN_CLUSTERS) & (scores < CLEAR_SILHOUETTE)] = -np.inf
        good_enough = scores >= scores.max() - SILHOUETTE_SLACK * abs(scores.max())
        members = cuts[np.flatnonzero(good_enough)[-1]]
    centres = np.array([sample[members == k].mean(0) for k in np.unique(members)])
    nearest, distance = vq(values, centres)
    by_size = np.argsort(-np.bincount(nearest), kind="stable")
    return np.argsort(by_size)[nearest], distance


def _silhouette(distances: np.ndarray, clusters: np.ndarray) -> float:
    """The mean of Rousseeuw's measure; a sound alone in its cluster scores 0.

    scikit-learn has it too, but takes longer to import than a short `segment` takes to run.
    """
    membership = np.eye(clusters.max() + 1)[clusters]
    sizes = membership.sum(0)
    if len(sizes) < 2:
        return 0.0
    totals = distances @ membership
    within = (totals * membership).sum(1) / (sizes[clusters] - 1).clip(1)
    between = np.where(membership, np.inf, totals / sizes).min(1)
    widths = (between - within) / np.maximum(within, between).clip(1e-12)
    return float(np.where(sizes[clusters] > 1, widths, 0).mean())
