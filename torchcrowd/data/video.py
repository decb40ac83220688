"""Grey pictures from a video file or a folder of frames."""

import re
from collections.abc import Iterator
from pathlib import Path

import av
import numpy as np
from av.container import InputContainer
from av.video.stream import VideoStream

from torchcrowd.data.audio import Clip
from torchcrowd.data.containers import open_media
from torchcrowd.data.paths import IMAGE_SUFFIXES, VIDEO_SUFFIXES, is_litter, with_suffixes
from torchcrowd.errors import InputError

# A folder does not record its rate; this one turns a manifest's spans into frames.
FOLDER_FRAME_RATE = 25.0


def is_video(path: Path) -> bool:
    return path.suffix.lower() in VIDEO_SUFFIXES or path.is_dir()


def video_seconds(path: Path) -> float:
    """The length of a video, having checked that it has pictures."""
    if path.is_dir():
        return len(frame_files(path)) / FOLDER_FRAME_RATE
    with open_media(path) as container:
        if (stream := _video_stream(container)) is None:
            raise InputError(f"{path}: the file has neither sound nor pictures.")
        if container.duration:
            return container.duration / av.time_base
        return sum(1 for packet in container.demux(stream) if packet.size) / float(
            stream.guessed_rate or 25
        )


def stream_pictures(clip: Clip) -> Iterator[np.ndarray]:
    """The clip's frames, upright, each [height, width] uint8. A file of sound gives none."""
    start = clip.start or 0.0
    end = np.inf if clip.end is None else clip.end
    if clip.path.is_dir():
        files = frame_files(clip.path)
        yield from (
            _read_image(file)
            for k, file in enumerate(files)
            if start <= k / FOLDER_FRAME_RATE < end
        )
        return
    with open_media(clip.path) as container:
        if (stream := _video_stream(container)) is None:
            return
        origin = (container.start_time or 0) / av.time_base
        if start:
            container.seek(int((origin + start) * av.time_base))
        for frame in container.decode(stream):
            time = (frame.time or 0.0) - origin + 1e-6
            if time >= end:
                return
            if time >= start or not start:
                # Phones store portrait video on its side, with a note to turn it.
                yield np.rot90(frame.to_ndarray(format="gray"), round(frame.rotation / 90))


def frame_files(folder: Path) -> list[Path]:
    """In natural order, so that frame 10 follows frame 9."""
    files = with_suffixes(
        [file for file in folder.iterdir() if not is_litter(file.name)], IMAGE_SUFFIXES
    )
    if not files:
        raise InputError(
            f"{folder}: a folder given as one clip must hold video frames "
            f"({', '.join(IMAGE_SUFFIXES)})."
        )
    return sorted(
        files, key=lambda file: re.sub("[0-9]+", lambda digits: digits[0].zfill(20), file.name)
    )


def _video_stream(container: InputContainer) -> VideoStream | None:
    """An album cover is a video stream too."""
    moving = (
        s for s in container.streams.video if not s.disposition & av.stream.Disposition.attached_pic
    )
    return next(moving, None)


def _read_image(path: Path) -> np.ndarray:
    from PIL import Image, ImageOps

    try:
        with Image.open(path, formats=["PNG", "JPEG", "BMP", "TIFF", "PPM"]) as image:
            if image.mode.startswith("I;16"):  # Pillow would clip these at 255.
                return (np.asarray(image) >> 8).astype(np.uint8)
            return np.asarray(ImageOps.exif_transpose(image).convert("L"))
    except (OSError, Image.DecompressionBombError) as error:
        raise InputError(
            f"{path}: not a readable picture ({error}). Replace or remove it."
        ) from error
