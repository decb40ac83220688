"""How often a face is missed in altered copies of real films, and how often one is invented in
films that have none.

Usage: scripts/study faces (the set `video` holds RAVDESS films: one actor in the middle of a white
background)
"""

import io
import time

import av
import numpy as np
from benchmarks.harness import data_set
from PIL import Image
from skimage import data

from torchcrowd.data.audio import Clip
from torchcrowd.data.media import stream_pictures
from torchcrowd.features.visual import crop_faces

WIDTH, HEIGHT = 640, 360
ROWS, COLUMNS = np.mgrid[:HEIGHT, :WIDTH]
SCENES = (
    "brick cell checkerboard clock coffee coins colorwheel grass gravel hubble_deep_field "
    "immunohistochemistry"
)
SCENES += " logo microaneurysms moon page retina rocket shepp_logan_phantom text"


def darker(picture):
    """Only the actor, since the cascade is blind to a change of exposure."""
    return np.interp(picture, [0, 60, 200, 245, 255], [8, 14, 60, 245, 255]).astype(np.uint8)


def dim(picture):
    return (
        20 + 0.08 * picture + np.random.default_rng(picture.sum()).normal(0, 2, picture.shape)
    ).astype(np.uint8)


def fringe(picture):
    strands = np.random.default_rng(0).normal(size=WIDTH)
    hair = (128 + 5 * strands > ROWS) & (picture < 235)
    return np.where(hair, 25 + 5 * strands, picture).astype(np.uint8)


def turned(picture):
    """The head as a cylinder, turned by 25 degrees."""
    across = (COLUMNS - 320) / 95
    angle = np.clip(np.arcsin(np.clip(across, -1, 1)) - np.radians(25), -np.pi / 2, np.pi / 2)
    columns = np.where(abs(across) < 1, 320 + 95 * np.sin(angle), COLUMNS).round().astype(int)
    return picture[ROWS, columns]


def tilted(degrees):
    return lambda picture: np.asarray(
        Image.fromarray(picture).rotate(degrees, Image.BILINEAR, fillcolor=253)
    )


def smaller(factor):
    def shrink(picture):
        canvas, actor = (
            Image.new("L", (WIDTH, HEIGHT), 253),
            Image.fromarray(picture).reduce(factor),
        )
        canvas.paste(actor, ((WIDTH - actor.width) // 2, (HEIGHT - actor.height) // 2))
        return np.asarray(canvas)

    return shrink


def compressed(pictures, quality):
    file = io.BytesIO()
    with av.open(file, "w", "mp4") as container:
        stream = container.add_stream(
            "libx264", 30, {"crf": str(quality), "preset": "ultrafast", "threads": "1"}
        )
        stream.width, stream.height = WIDTH, HEIGHT
        for picture in pictures:
            container.mux(
                stream.encode(av.VideoFrame.from_ndarray(np.ascontiguousarray(picture), "gray"))
            )
        container.mux(stream.encode())
    file.seek(0)
    with av.open(file) as container:
        return [frame.to_ndarray(format="gray") for frame in container.decode(video=0)]


# The changes to each picture, and then H.264's rate factor.
ALTERATIONS = {
    "unaltered": ([], None),
    "darker actor": ([darker], 28),
    "dim and noisy": ([dim], 28),
    "fringe": ([fringe], 28),
    "turned 25°": ([turned], 28),
    "tilted 15°": ([tilted(15)], 28),
    "tilted -30°": ([tilted(-30)], 28),
    "a fifth the size": ([smaller(5)], 28),
    "heavily compressed": ([], 48),
    "darker, fringe": ([fringe, darker], 28),
    "darker, turned": ([turned, darker], 28),
    "darker, tilted, a third the size": ([darker, tilted(-12), smaller(3)], 32),
    "darker, fringe, turned, tilted": ([fringe, turned, darker, tilted(10)], 32),
}


def alter(film, changes, quality):
    for change in changes:
        film = [change(picture) for picture in film]
    return compressed(film, quality) if quality else film


def faceless_film(scene, frames=96):
    """A slow zoom and pan over one of scikit-image's sample pictures."""
    pixels = getattr(data, scene)()
    still = Image.fromarray((pixels * (255 / pixels.max())).astype(np.uint8)).convert("L")
    film = []
    for cut in np.linspace(0, 0.3, frames):
        region = (
            still.width * cut,
            still.height * cut / 2,
            still.width,
            still.height * (1 - cut / 2),
        )
        film.append(np.asarray(still.resize((480, HEIGHT), Image.BILINEAR, region)))
    return film


def report(name, films):
    start = time.process_time()
    found = [sum(len(run.faces) for run in crop_faces(iter(film))) for film in films]
    missed = 1 - sum(found) / sum(map(len, films))
    seconds = (time.process_time() - start) / len(films)
    print(
        f"{name:34} {found.count(0)} of {len(films)} clips, {missed:.0%} of frames, "
        f"{seconds:.2f} s a clip",
        flush=True,
    )


def main(folder):
    films = [list(stream_pictures(Clip(path.stem, path))) for path in sorted(folder.glob("*.mp4"))]
    print("With no face found:")
    for name, (changes, quality) in ALTERATIONS.items():
        report(name, [alter(film, changes, quality) for film in films])
    for scene in [*SCENES.split(), "cat"]:
        report(f"no face: {scene}", [faceless_film(scene)])


if __name__ == "__main__":
    main(data_set("video"))
