"""LBP and LBP-TOP beside scikit-image, on face crops of its sample portrait."""

from functools import partial

import numpy as np
import torch
from PIL import Image
from skimage import data
from skimage.feature import local_binary_pattern

from benchmarks.harness import Measurement, timed
from torchcrowd.features.visual import FRAMES_PER_SEARCH, FaceRun, describe_faces


def swaying_face(frames: int) -> np.ndarray:
    portrait = np.asarray(Image.fromarray(data.astronaut()).convert("L"))
    lefts = 155 + np.round(10 * np.sin(np.arange(frames) / 5)).astype(int)
    return np.stack([portrait[46:186, left : left + 140] for left in lefts])


def describe(clips: list[np.ndarray], name: str, device: torch.device) -> np.ndarray:
    """In the runs that the face tracker gives."""
    rows = []
    for faces in clips:
        runs = (
            FaceRun(faces[k : k + FRAMES_PER_SEARCH], k > 0)
            for k in range(0, len(faces), FRAMES_PER_SEARCH)
        )
        rows.append(describe_faces(runs, [name], device)[name])
    return torch.stack(rows).cpu().numpy()


def describe_with_peer(clips: list[np.ndarray], name: str) -> np.ndarray:
    def histogram(planes: np.ndarray) -> np.ndarray:
        bins = np.stack(
            [local_binary_pattern(plane, 8, 1, "nri_uniform")[1:-1, 1:-1] for plane in planes]
        )
        return np.bincount(bins.astype(np.uint8).ravel(), minlength=59) / bins.size

    orders = [(0, 1, 2)] if name == "lbp" else [(0, 1, 2), (1, 0, 2), (2, 0, 1)]
    return np.array(
        [np.hstack([histogram(faces.transpose(order)) for order in orders]) for faces in clips]
    )


def local_binary_patterns(device: torch.device) -> list[Measurement]:
    inputs = {
        "10 clips of 2 s": [swaying_face(50)] * 10,
        "one video of 1 min": [swaying_face(1500)],
    }
    measurements = []
    for name in ("lbp", "lbp_top"):
        for size, clips in inputs.items():
            theirs, expected = timed(partial(describe_with_peer, clips, name), 1, warm=False)
            ours, values = timed(partial(describe, clips, name, device))
            np.testing.assert_allclose(values, expected, rtol=1e-12)
            measurements.append(Measurement(f"{name}, {size}", ours, theirs, "scikit-image"))
    return measurements


def visual_sets(device: torch.device) -> np.ndarray:
    return np.hstack(
        [describe([swaying_face(200)], name, device) for name in ("lbp", "lbp_top", "qlzm")]
    )


CASES = [local_binary_patterns]
DEVICE_CHECKS = [visual_sets]
