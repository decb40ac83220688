"""`segment`: the sounds of whole recordings, in Ward's clusters of their cepstra and durations."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import pandas as pd
import scipy.fft
from scipy.cluster.hierarchy import fcluster, linkage
from scipy.cluster.vq import vq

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
MAX_CLUSTERS = 24
# Of the variance. It is low: naming two clusters alike is easy, and splitting one by hand is not.
MIN_GAIN = 0.007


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

    Without `count`, a cluster is split for as long as that explains `MIN_GAIN` of the variance.
    """
    linked = np.random.default_rng(seed).permutation(len(values))[:MAX_LINKED]
    sample = values[np.sort(linked)]
    members = np.zeros(len(sample), int)
    if len(sample) > 1:
        tree = linkage(sample, "ward")
        gains = tree[:, 2] ** 2  # each split's part of the variance, up to a factor
        worthwhile = 1 + (gains > MIN_GAIN * gains.sum()).sum()
        members = fcluster(
            tree, count or min(worthwhile, MAX_CLUSTERS, len(sample) // 2), "maxclust"
        )
    centres = np.array([sample[members == k].mean(0) for k in np.unique(members)])
    nearest, distance = vq(values, centres)
    by_size = np.argsort(-np.bincount(nearest), kind="stable")
    return np.argsort(by_size)[nearest], distance
