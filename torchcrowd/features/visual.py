"""The face in a video, and its texture: local binary patterns and quantised local Zernike moments.

scikit-image's frontal-face cascade searches first, since saved models rely on its boxes. dlib's HOG
detector looks where that fails, as it does under a fringe, on a tilted head or in a dark picture.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache, partial
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional

from torchcrowd.data.audio import Clip
from torchcrowd.data.cache import FeatureCache
from torchcrowd.data.media import stream_pictures
from torchcrowd.devices import resolve_device
from torchcrowd.errors import InputError
from torchcrowd.parallel import Runtime, map_tasks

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
# On a log scale, edges are as strong in dark skin as in light.
LOG_LEVELS = (46 * np.log1p(np.arange(256))).astype(np.uint8)

BINS = 59
DIAGONAL = 0.70711  # scikit-image rounds cos 45° to this

PATCH = 7
CELL = 4  # patches along a side of a histogram's cell
GRID = SIDE // (PATCH * CELL)
CODES = 16
CELLS = GRID**2 + (GRID - 1) ** 2
SIGMA = 8.0  # patches

NAMES = {
    "lbp": [f"bin{k}" for k in range(BINS)],
    "lbp_top": [f"{plane}_bin{k}" for plane in ("xy", "xt", "yt") for k in range(BINS)],
    "qlzm": [f"cell{cell}_code{code}" for cell in range(CELLS) for code in range(CODES)],
}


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
        faces, _, _ = hog().run(LOG_LEVELS[zoomed], 0, min_score)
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


def measure_faces(
    clips: Sequence[Clip], sets: list[str], runtime: Runtime
) -> dict[tuple[str, Clip], np.ndarray]:
    """The values of each set and clip, in the order of NAMES; NaN for a clip that shows no face."""
    cache = FeatureCache()
    values: dict = {(name, clip): cache.read(clip, (name,)) for name in sets for clip in clips}
    to_do = [clip for clip in clips if any(values[name, clip] is None for name in sets)]
    measure = partial(_describe_clip, sets, resolve_device(runtime.device))
    for done, vectors in enumerate(map_tasks(measure, to_do, runtime.executor)):
        for name, vector in vectors.items():
            values[name, to_do[done]] = vector
            cache.write(to_do[done], (name,), vector)
        runtime.progress("Measuring faces", done + 1, len(to_do))
    return values


def _describe_clip(sets: list[str], device: torch.device, clip: Clip) -> dict[str, np.ndarray]:
    vectors = describe_faces(crop_faces(stream_pictures(clip)), sets, device)
    return {name: values.float().cpu().numpy() for name, values in vectors.items()}


def describe_faces(
    runs: Iterable[FaceRun], sets: Sequence[str], device: torch.device
) -> dict[str, Tensor]:
    """Each set's vector, pooled over all frames; NaN where there were too few.

    Only one run is in memory at a time.
    """
    planes = torch.zeros(3, 256, dtype=torch.float64, device=device)  # XY, XT and YT, by code
    moments = planes.new_zeros(CELLS, CODES)
    frames = first = 0
    recent = None
    for run in runs:
        faces = torch.from_numpy(run.faces).to(device)
        frames += len(faces)
        if "lbp" in sets or "lbp_top" in sets:
            planes[0] += _code_counts(faces)
        if "lbp_top" in sets:
            # Two frames of overlap give every frame its neighbours in time exactly once.
            if run.continues and recent is not None:
                first += len(recent[:-2])
                recent = torch.cat([recent[-2:], faces])
            else:
                first, recent = 0, faces
            if len(recent) > 2:  # time runs down each plane
                planes[1] += _code_counts(recent.permute(1, 0, 2), first)
                planes[2] += _code_counts(recent.permute(2, 0, 1).contiguous(), first)
        if "qlzm" in sets:
            moments += qlzm_histograms(faces).sum(0)
    bins = torch.tensor(_uniform_bins(), device=device)
    shares = planes.new_zeros(3, BINS).index_add_(1, bins, planes) / planes.sum(1, keepdim=True)
    vectors = {"lbp": shares[0], "lbp_top": shares.flatten(), "qlzm": moments.flatten() / frames}
    return {name: vectors[name] for name in sets}


def _uniform_bins() -> list[int]:
    """Each 8-bit code's bin: no bit set, runs of 1 to 7 in each rotation, all set, the rest."""
    bins = [BINS - 1] * 256
    bins[0], bins[255] = 0, BINS - 2
    for length in range(1, 8):
        for rotation in range(8):
            code = sum(1 << (bit - rotation) % 8 for bit in range(length))
            bins[code] = 1 + 8 * (length - 1) + rotation
    return bins


def lbp_codes(images: Tensor, first_row: int = 0) -> Tensor:
    """[..., height, width] grey levels to [..., height - 2, width - 2] uint8 codes.

    Bit 0 is east, and bit 2 north. A diagonal neighbour often ties with the centre, and rounding
    then decides its bit. Interpolating in float64 at absolute coordinates, columns first, decides
    it as scikit-image does. So a slice gives its `first_row`.
    """
    grey = images.double()
    east = _shifted(grey, -1, DIAGONAL, 0)
    west = _shifted(grey, -1, -DIAGONAL, 0)
    centre = images[..., 1:-1, 1:-1]

    def diagonal(side: Tensor, step: float) -> Tensor:
        return _shifted(side, -2, step, first_row) >= grey[..., 1:-1, 1:-1]

    bits = [
        images[..., 1:-1, 2:] >= centre,
        diagonal(east, -DIAGONAL),
        images[..., :-2, 1:-1] >= centre,
        diagonal(west, -DIAGONAL),
        images[..., 1:-1, :-2] >= centre,
        diagonal(west, DIAGONAL),
        images[..., 2:, 1:-1] >= centre,
        diagonal(east, DIAGONAL),
    ]
    codes = torch.zeros_like(centre, dtype=torch.uint8)
    for position, bit in enumerate(bits):
        codes.add_(bit.view(torch.uint8), alpha=1 << position)
    return codes


def _shifted(grey: Tensor, axis: int, step: float, first: int) -> Tensor:
    """The values `step` (under a pixel) away along `axis`, -1 or -2, which loses its ends."""
    inner = grey.shape[axis] - 2
    position = torch.arange(inner, dtype=grey.dtype, device=grey.device) + (first + 1) + step
    share = (position % 1).view(-1, *[1] * (-axis - 1))
    lower = int(step > 0)
    below = grey.narrow(axis, lower, inner) * (1 - share)
    return below.add_(grey.narrow(axis, lower + 1, inner) * share)


def _code_counts(images: Tensor, first_row: int = 0) -> Tensor:
    """[256]: how many inner pixels of all `images` ([..., height, width]) have each code."""
    return torch.bincount(lbp_codes(images, first_row).flatten(), minlength=256)


def _qlzm_codes(faces: Tensor) -> Tensor:
    """[frames, 140, 140] to [frames, 20, 20] codes: the signs of two complex moments of a patch.

    The conjugate bases are x - iy and (x - iy)². Their scale cannot change a sign, and with whole
    coordinates the sums are exact, so a flat patch has the code 0 on any device.
    """
    steps = torch.arange(1 - PATCH, PATCH, 2, dtype=torch.float32, device=faces.device)
    y, x = torch.meshgrid(steps, steps, indexing="ij")
    bases = torch.stack([x, -y, x * x - y * y, -2 * x * y], -1).view(PATCH**2, 4)
    patches = faces.unfold(1, PATCH, PATCH).unfold(2, PATCH, PATCH).flatten(-2).float()
    return ((patches @ bases > 0) * 2 ** torch.arange(4, device=faces.device)).sum(-1)


def qlzm_histograms(faces: Tensor) -> Tensor:
    """[frames, 140, 140] to [frames, 41, 16]: a unit-length histogram for each cell.

    The cells are those of a 5x5 grid, and of a shifted 4x4 one.
    """
    codes = _qlzm_codes(faces)
    bell = torch.signal.windows.gaussian(CELL, std=SIGMA, device=faces.device)
    margin = CELL // 2
    by_grid = [
        grid.unfold(1, CELL, CELL).unfold(2, CELL, CELL).flatten(3).flatten(1, 2)
        for grid in (codes, codes[:, margin:-margin, margin:-margin])
    ]
    cells = torch.cat(by_grid, 1)
    weights = torch.outer(bell, bell).flatten().expand(cells.shape)
    histograms = weights.new_zeros(len(faces), CELLS, CODES).scatter_add_(2, cells, weights)
    return functional.normalize(histograms, dim=2)
