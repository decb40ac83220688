"""Finding the face in a video, and cropping it.

scikit-image's frontal-face cascade searches first, since saved models rely on its boxes. dlib's HOG
detector looks where that fails, as it does under a fringe, on a tilted head or in a dark picture.
"""

from collections.abc import Callable, Iterator
from functools import cache
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from torchcrowd.errors import InputError

SIDE = 140  # of a crop
FRAMES_PER_SEARCH = 16
WINDOW = 24  # the smallest face, in pixels, that the cascade sees
SEARCH_SIDE = 200  # the shorter side of the picture when all of it is searched
FOLLOWED_SIDES = (34, 68)  # the sizes tried for a face that was last two windows wide
AGREEING_WINDOWS = 12  # Faces are found by many overlapping windows; fur and print by a few.
SMOOTH = Image.Resampling.BILINEAR
MARGIN = 0.15  # A detector needs room around a face, which a ready-cropped frame lacks.
STILL = 0.2  # A face that moves by less than this share of its width keeps its box.

HOG_SIDES = (200, 640)  # in turn, as `SEARCH_SIDE`; dlib sees no face under 80 pixels
# The cascade's box is wider than dlib's by this factor, and higher by this share of its side.
HOG_GROWTH, HOG_RISE = 1.15, 0.07
# dlib's scores. A laxer search would invent faces, so it only keeps up with one that was just seen.
SCORE_TO_FIND, SCORE_TO_FOLLOW = 0.0, -0.3


class FaceBox(NamedTuple):
    left: float
    top: float
    side: float

    def is_near(self, other: "FaceBox") -> bool:
        growth = other.side - self.side
        shifts = (other.left - self.left + growth / 2, other.top - self.top + growth / 2)
        return max(map(abs, (growth, *shifts))) < STILL * self.side


class FaceRun(NamedTuple):
    """Consecutive crops, [frames, 140, 140] uint8.

    It `continues` the run before if no frame was skipped between them, and the box stayed.
    """

    faces: np.ndarray
    continues: bool


def crop_faces(pictures: Iterator[np.ndarray]) -> Iterator[FaceRun]:
    """Search once per block of grey pictures, and skip a block with no face."""
    box = faint = None
    while block := list(islice(pictures, FRAMES_PER_SEARCH)):
        middle = block[len(block) // 2]
        face = box and _follow_face(middle, box)
        if not face and not faint:  # the slow search, which would miss a faint face again
            face = _find_face(middle)
        min_score = SCORE_TO_FOLLOW if box else SCORE_TO_FIND
        faint = None if face else _find_faint_face(middle, min_score)
        face = face or faint
        # LBP-TOP would read a trembling box as motion.
        stays = bool(box and face and box.is_near(face))
        box = box if stays else face
        if box:
            yield FaceRun(np.stack([_crop(picture, box) for picture in block]), stays)


@cache
def _detectors() -> tuple[Any, Callable]:
    """The cascade, and a function that gives the HOG detector, which takes 0.5 s to load."""
    try:
        import dlib  # both need the `video` extra
        from skimage import data, feature
    except ImportError as error:
        raise InputError(
            "Visual features need scikit-image and dlib. In the checkout, run: "
            'pip install ".[video]"'
        ) from error
    cascade = feature.Cascade(data.lbp_frontal_face_cascade_filename())
    return cascade, cache(dlib.get_frontal_face_detector)


def _find_face(picture: np.ndarray) -> FaceBox | None:
    """The largest frontal face in a grey picture."""
    return _search(picture, SEARCH_SIDE / min(picture.shape), WINDOW, 2 * SEARCH_SIDE)


def _follow_face(picture: np.ndarray, last: FaceBox) -> FaceBox | None:
    """A face of about the same size near `last`: far less work than a full search."""
    left, top = (max(0, round(at - last.side / 3)) for at in (last.left, last.top))
    side = round(last.side * 5 / 3)
    around = picture[top : top + side, left : left + side]
    face = _search(around, 2 * WINDOW / last.side, *FOLLOWED_SIDES)
    return face and FaceBox(left + face.left, top + face.top, face.side)


def _search(picture: np.ndarray, zoom: float, smallest: int, largest: int) -> FaceBox | None:
    """Faces are sought at `smallest` to `largest` pixels in the zoomed picture."""
    if not picture.size:
        return None
    small, margin = _zoom_and_pad(picture, zoom)
    largest = min(largest, *small.shape)
    smallest = min(smallest, largest)
    sizes = (smallest, smallest), (largest, largest)
    cascade, _ = _detectors()
    faces = cascade.detect_multi_scale(small, 1.1, 1, *sizes, AGREEING_WINDOWS)
    if not faces:
        return None
    face = max(faces, key=lambda face: face["width"])
    return FaceBox((face["c"] - margin) / zoom, (face["r"] - margin) / zoom, face["width"] / zoom)


def _find_faint_face(picture: np.ndarray, min_score: float) -> FaceBox | None:
    """The largest face that dlib finds, framed as the cascade would frame it."""
    _, hog = _detectors()
    for shorter_side in HOG_SIDES:
        zoom = shorter_side / min(picture.shape)
        zoomed, margin = _zoom_and_pad(picture, zoom)
        brightened = np.sqrt(255.0 * zoomed).astype(np.uint8)  # or dark skin has faint edges
        faces, _, _ = hog().run(brightened, 0, min_score)
        if faces:
            face = max(faces, key=lambda face: face.width())
            side = HOG_GROWTH * face.width() / zoom
            x, y = (face.center().x - margin) / zoom, (face.center().y - margin) / zoom
            return FaceBox(x - side / 2, y - side / 2 - HOG_RISE * side, side)
    return None


def _zoom_and_pad(picture: np.ndarray, zoom: float) -> tuple[np.ndarray, int]:
    height, width = (max(WINDOW, round(zoom * length)) for length in picture.shape)
    margin = round(MARGIN * min(height, width))
    zoomed = Image.fromarray(picture).resize((width, height), SMOOTH)
    return np.pad(np.asarray(zoomed), margin, "edge"), margin


def _crop(picture: np.ndarray, box: FaceBox) -> np.ndarray:
    """A box that overhangs the picture is moved inside it."""
    height, width = picture.shape
    side = max(1, min(round(box.side), height, width))
    left = np.clip(round(box.left), 0, width - side)
    top = np.clip(round(box.top), 0, height - side)
    face = Image.fromarray(picture[top : top + side, left : left + side])
    return np.asarray(face.resize((SIDE, SIDE), SMOOTH))
