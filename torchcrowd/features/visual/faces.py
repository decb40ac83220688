"""Finding the face in a video and cropping it, with scikit-image's frontal-face cascade."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from itertools import islice
from typing import Any

import numpy as np
from PIL import Image

from torchcrowd.errors import InputError
from torchcrowd.features.visual.descriptors import SIDE

FRAMES_PER_SEARCH = 16
_WINDOW = 24  # the smallest face, in pixels, that the cascade sees
_SEARCH_SIDE = 200  # the shorter side of the picture when all of it is searched
_AGREEING_WINDOWS = 12  # Faces are found by many overlapping windows; fur and print by a few.
_SMOOTH = Image.Resampling.BILINEAR
_MARGIN = 0.15  # The cascade needs room around a face, which a ready-cropped frame lacks.
_STILL = 0.2  # A face that moves by less than this share of its width keeps its box.


@dataclass(frozen=True)
class Box:
    left: float
    top: float
    side: float

    def is_near(self, other: "Box") -> bool:
        growth = other.side - self.side
        shifts = (other.left - self.left + growth / 2, other.top - self.top + growth / 2)
        return max(map(abs, (growth, *shifts))) < _STILL * self.side


@dataclass(frozen=True)
class FaceRun:
    """Consecutive crops, [frames, 140, 140] uint8. It `continues` the run before if no frame or box changed between."""

    faces: np.ndarray
    continues: bool


@cache
def _cascade() -> Any:
    try:
        from skimage import data, feature
    except ImportError as error:
        raise InputError('Visual features need scikit-image. In the checkout, run: pip install ".[video]"') from error
    return feature.Cascade(data.lbp_frontal_face_cascade_filename())


def find_face(picture: np.ndarray) -> Box | None:
    """The largest frontal face in a grey picture."""
    return _search(picture, _SEARCH_SIDE / min(picture.shape), _WINDOW, 2 * _SEARCH_SIDE)


def follow_face(picture: np.ndarray, last: Box) -> Box | None:
    """A face of about the same size near `last`: far less work than a full search."""
    left, top = (max(0, round(at - last.side / 3)) for at in (last.left, last.top))
    side = round(last.side * 5 / 3)
    found = _search(picture[top : top + side, left : left + side], 2 * _WINDOW / last.side, 34, 68)
    return found and Box(left + found.left, top + found.top, found.side)


def _search(picture: np.ndarray, zoom: float, smallest: int, largest: int) -> Box | None:
    """Faces are sought at `smallest` to `largest` pixels in the zoomed picture."""
    if not picture.size:
        return None
    height, width = (max(_WINDOW, round(zoom * length)) for length in picture.shape)
    margin = round(_MARGIN * min(height, width))
    small = np.pad(np.asarray(Image.fromarray(picture).resize((width, height), _SMOOTH)), margin, "edge")
    largest = min(largest, *small.shape)
    found = _cascade().detect_multi_scale(
        small, 1.1, 1, (min(smallest, largest),) * 2, (largest, largest), min_neighbor_number=_AGREEING_WINDOWS
    )
    if not found:
        return None
    face = max(found, key=lambda face: face["width"])
    return Box((face["c"] - margin) / zoom, (face["r"] - margin) / zoom, face["width"] / zoom)


def crop_faces(pictures: Iterator[np.ndarray]) -> Iterator[FaceRun]:
    """Search once per block of frames, and skip a block with no face.

    The box stays put while the face does, since a box that trembles would read as motion in LBP-TOP.
    """
    box = None
    while block := list(islice(pictures, FRAMES_PER_SEARCH)):
        middle = block[len(block) // 2]
        found = (box and follow_face(middle, box)) or find_face(middle)
        continues = bool(box and found and box.is_near(found))
        box = box if continues else found
        if box is not None:
            yield FaceRun(np.stack([_crop(picture, box) for picture in block]), continues)


def _crop(picture: np.ndarray, box: Box) -> np.ndarray:
    """A box that overhangs the picture is moved inside it."""
    height, width = picture.shape
    side = min(round(box.side), height, width)
    left, top = (int(np.clip(round(at), 0, limit - side)) for at, limit in ((box.left, width), (box.top, height)))
    face = Image.fromarray(picture[top : top + side, left : left + side])
    return np.asarray(face.resize((SIDE, SIDE), _SMOOTH))
