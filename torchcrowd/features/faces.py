"""Finding the face in a video with scikit-image's frontal-face cascade, and cropping it.

The first search wants an upright face on which many windows agree. Saved models rely on its boxes,
so it stays as it is. Recovery looks again where that fails, as it does under a fringe, on a tilted
head or with little contrast.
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
MARGIN = 0.15  # The cascade needs room around a face, which a ready-cropped frame lacks.
STILL = 0.2  # A face that moves by less than this share of its width keeps its box.

CANDIDATE_WINDOWS = 2
CANDIDATE_TILTS = (0, -25, 25)  # degrees
VOTING_TILTS = range(-40, 41, 10)
VOTING_SIDES = (33, 36, 40, 44, 48)  # pixels across a patch of 5/3 of the face's width
# A clear face gets over 200 votes, one under a fringe about 60, and the likeliest patch of a scene
# about 20.
VOTES_TO_FIND = 50  # for a face of half the picture's shorter side
VOTES_TO_FOLLOW = 30
# After this many blocks without a face, the costly search is made only once in as many.
PATIENCE = 8
THUMBNAIL = 16
ALIKE = 0.7  # the correlation between thumbnails at which a box still holds its face


class FaceBox(NamedTuple):
    left: float
    top: float
    side: float

    def unzoomed(self, zoom: float, margin: int) -> "FaceBox":
        """Where it lay before `_zoom_and_pad`."""
        return FaceBox((self.left - margin) / zoom, (self.top - margin) / zoom, self.side / zoom)

    def is_near(self, other: "FaceBox") -> bool:
        growth = other.side - self.side
        shifts = (other.left - self.left + growth / 2, other.top - self.top + growth / 2)
        return max(map(abs, (growth, *shifts))) < STILL * self.side


class Sighting(NamedTuple):
    """A detected face, and how its box looked then."""

    box: FaceBox
    thumbnail: np.ndarray


class FaceRun(NamedTuple):
    """Consecutive crops, [frames, 140, 140] uint8.

    It `continues` the run before if no frame was skipped between them, and the box stayed.
    """

    faces: np.ndarray
    continues: bool


def crop_faces(read: Callable[[], Iterator[np.ndarray]], recover: bool) -> Iterator[FaceRun]:
    """Search once per block of frames, and skip a block with no face.

    `read` gives the grey pictures from the start. Blocks that are recovered from a later sighting
    come last, from a second reading, so that none waits in memory.
    """
    box, last, misses = None, None, 0
    next_sightings: dict[int, Sighting] = {}
    for number, block in enumerate(_blocks(read())):
        middle = block[len(block) // 2]
        face = box and _follow_face(middle, box)
        face = face or _find_face(middle)
        carried = None
        if recover and not face:
            if last is not None:
                face, carried = _follow_faint_face(middle, last.box), _carry_box(middle, last)
            if not (face or carried) and (misses < PATIENCE or misses % PATIENCE == 0):
                face = _find_faint_face(middle)
        box, continues = _steady(box, face or carried)
        if box is None:
            misses += 1
            continue
        if face:
            last = Sighting(box, _thumbnail(middle, box))
        if recover and last:
            next_sightings.update(dict.fromkeys(range(number - misses, number), last))
        misses = 0
        yield _crop_block(block, box, continues)
    if next_sightings:
        yield from _crop_missed_blocks(read(), next_sightings)


def _crop_missed_blocks(
    pictures: Iterator[np.ndarray], sightings: dict[int, Sighting]
) -> Iterator[FaceRun]:
    """`sightings` has the face to look for in each missed block, by the block's number."""
    box = None
    for number, block in enumerate(islice(_blocks(pictures), max(sightings) + 1)):
        middle, sighting = block[len(block) // 2], sightings.get(number)
        face = None
        if sighting:
            face = _follow_faint_face(middle, sighting.box) or _carry_box(middle, sighting)
        box, continues = _steady(box, face)
        if box is not None:
            yield _crop_block(block, box, continues)


def _blocks(pictures: Iterator[np.ndarray]) -> Iterator[list[np.ndarray]]:
    while block := list(islice(pictures, FRAMES_PER_SEARCH)):
        yield block


def _steady(box: FaceBox | None, face: FaceBox | None) -> tuple[FaceBox | None, bool]:
    """The box to use, and whether it is the old one: LBP-TOP would read a tremble as motion."""
    stays = bool(box and face and box.is_near(face))
    return (box if stays else face), stays


@cache
def _cascade() -> Any:
    try:
        from skimage import data, feature  # needs the `video` extra
    except ImportError as error:
        raise InputError(
            'Visual features need scikit-image. In the checkout, run: pip install ".[video]"'
        ) from error
    return feature.Cascade(data.lbp_frontal_face_cascade_filename())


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
    faces = _detect(small, smallest, largest, AGREEING_WINDOWS)
    if not faces:
        return None
    return max(faces, key=lambda face: face.side).unzoomed(zoom, margin)


def _zoom_and_pad(picture: np.ndarray, zoom: float) -> tuple[np.ndarray, int]:
    height, width = (max(WINDOW, round(zoom * length)) for length in picture.shape)
    margin = round(MARGIN * min(height, width))
    zoomed = Image.fromarray(picture).resize((width, height), SMOOTH)
    return np.pad(np.asarray(zoomed), margin, "edge"), margin


def _detect(
    picture: np.ndarray, smallest: int, largest: int, windows: int, overlap: float = 0.5
) -> list[FaceBox]:
    """The mean of each group of at least `windows` windows.

    An `overlap` of 1 leaves every window on its own.
    """
    largest = min(largest, *picture.shape)
    smallest = min(smallest, largest)
    sizes = (smallest, smallest), (largest, largest)
    faces = _cascade().detect_multi_scale(picture, 1.1, 1, *sizes, windows, overlap)
    return [FaceBox(face["c"], face["r"], face["width"]) for face in faces]


def _find_faint_face(picture: np.ndarray) -> FaceBox | None:
    """The best of a lax search's candidates, if a close look bears it out."""
    zoom = SEARCH_SIDE / min(picture.shape)
    small, margin = _zoom_and_pad(picture, zoom)
    # The counts' square roots stop a plain background from taking most of the grey levels.
    levels = np.sqrt(np.bincount(small.ravel())).cumsum()
    equalised = Image.fromarray((255 * levels / levels[-1]).astype(np.uint8)[small])
    best, best_ratio = None, 1.0
    for tilt in CANDIDATE_TILTS:
        tilted = np.asarray(equalised.rotate(tilt, SMOOTH))
        for face in _detect(tilted, WINDOW, 2 * SEARCH_SIDE, CANDIDATE_WINDOWS):
            candidate = _untilt(face, tilt, *equalised.size).unzoomed(zoom, margin)
            # A small face could be in more places, so chance gives its best imitation more votes.
            needed = VOTES_TO_FIND * max(1, min(picture.shape) / 2 / candidate.side) ** 0.5
            votes, box = _vote(picture, candidate)
            if votes / needed >= best_ratio:
                best, best_ratio = box, votes / needed
    return best


def _follow_faint_face(picture: np.ndarray, last: FaceBox) -> FaceBox | None:
    votes, box = _vote(picture, last)
    return box if votes >= VOTES_TO_FOLLOW else None


def _vote(picture: np.ndarray, box: FaceBox) -> tuple[int, FaceBox]:
    """How many windows near `box` see a face at the best three adjacent tilts, and their mean.

    The patch is resized to the window: the cascade rounds its features to whole pixels, which
    distorts a scaled one.
    """
    patch = _equalised_patch(picture, box)
    width = box.side * 5 / 3
    # Leaves out most of a rotation's empty corners.
    near, far = patch.width / 12, patch.width * 11 / 12
    by_tilt = []
    for tilt in VOTING_TILTS:
        tilted, windows = patch.rotate(tilt, SMOOTH), []
        for side in VOTING_SIDES:
            pixels = np.asarray(tilted.resize((side, side), SMOOTH, (near, near, far, far)))
            faces = _detect(pixels, WINDOW, WINDOW + 1, 1, overlap=1)
            mirrored = _detect(pixels[:, ::-1], WINDOW, WINDOW + 1, 1, overlap=1)
            faces += [
                FaceBox(side - face.left - face.side, face.top, face.side) for face in mirrored
            ]
            windows += [np.divide(_untilt(face, tilt, side, side), side) for face in faces]
        by_tilt.append(windows)
    triples = [by_tilt[k - 1] + by_tilt[k] + by_tilt[k + 1] for k in range(1, len(by_tilt) - 1)]
    votes = max(triples, key=len)
    if not votes:
        return 0, box
    left, top, size = (width * np.mean(votes, axis=0)).tolist()
    return len(votes), FaceBox(box.left - box.side / 3 + left, box.top - box.side / 3 + top, size)


def _equalised_patch(picture: np.ndarray, box: FaceBox) -> Image.Image:
    """Twice the box's width around it.

    Only the face sets the contrast, so a bright wall cannot flatten dark skin.
    """
    rows, columns = (
        np.clip(round(at - box.side / 2) + np.arange(max(1, round(2 * box.side))), 0, limit - 1)
        for at, limit in zip((box.top, box.left), picture.shape, strict=True)
    )
    patch = np.asarray(Image.fromarray(picture[rows][:, columns]).resize((96, 96), SMOOTH))
    levels = np.sort(patch[30:66, 30:66], axis=None)
    ranks = np.searchsorted(levels, np.arange(256)) * 255 // len(levels)
    return Image.fromarray(ranks.astype(np.uint8)[patch])


def _untilt(box: FaceBox, degrees: float, width: int, height: int) -> FaceBox:
    """Where a box lay before its picture was rotated anticlockwise."""
    middle = complex(width - box.side, height - box.side) / 2
    corner = middle + (complex(box.left, box.top) - middle) * 1j ** (degrees / 90)
    return FaceBox(corner.real, corner.imag, box.side)


def _carry_box(picture: np.ndarray, sighting: Sighting) -> FaceBox | None:
    """The same box while it looks much the same: through a blink, but not a cut."""
    return sighting.box if _thumbnail(picture, sighting.box) @ sighting.thumbnail >= ALIKE else None


def _thumbnail(picture: np.ndarray, box: FaceBox) -> np.ndarray:
    """Centred and of unit length, so that the product of two is their correlation."""
    pixels = _crop(picture, box, THUMBNAIL).ravel()
    centred = pixels - pixels.mean()
    return centred / (np.linalg.norm(centred) or 1)


def _crop_block(block: list[np.ndarray], box: FaceBox, continues: bool) -> FaceRun:
    return FaceRun(np.stack([_crop(picture, box, SIDE) for picture in block]), continues)


def _crop(picture: np.ndarray, box: FaceBox, pixels: int) -> np.ndarray:
    """A box that overhangs the picture is moved inside it."""
    height, width = picture.shape
    side = max(1, min(round(box.side), height, width))
    left = np.clip(round(box.left), 0, width - side)
    top = np.clip(round(box.top), 0, height - side)
    face = Image.fromarray(picture[top : top + side, left : left + side])
    return np.asarray(face.resize((pixels, pixels), SMOOTH))
