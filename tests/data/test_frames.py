import struct

import numpy as np
import pytest

from torchcrowd.data.frames import read_frames
from torchcrowd.data.manifest import read_manifest
from torchcrowd.data.options import AudioOptions
from torchcrowd.errors import InputError

VALUES = np.array([[0.5, -1, 2], [1.5, 0, 4]], np.float32)
HTK = struct.pack(">iihH", 2, 200_000, 12, 9) + VALUES.astype(">f4").tobytes()


def test_every_format_gives_the_same_frames_and_a_folder_lists_them(save, tmp_path):
    np.save(tmp_path / "a.npy", np.asfortranarray(VALUES, np.float64))
    (
        save("0.5\t-1\t2\r\n1.5  0 4e0\r\n", "b.txt"),
        save(HTK, "c.htk"),
        save("Made in 2020\n", "README.txt"),
    )
    stored = (2 * VALUES - 1).astype(">i2").tobytes()
    save(
        struct.pack(">iihH", 6, 200_000, 6, 0o12011)
        + np.repeat([2, 1], 3).astype(">f4").tobytes()
        + stored
        + b"ck",
        "d.mfc",
    )
    clips = read_manifest(tmp_path, AudioOptions()).clips
    assert [clip.item for clip in clips] == list("abcd")
    for clip, rate in zip(clips, [None, None, 50, 50], strict=True):
        frames = read_frames(clip.path)
        np.testing.assert_array_equal(frames.values, VALUES, strict=True)
        assert frames.rate == rate
    assert read_manifest(tmp_path / "b.txt", AudioOptions()).clips == clips[1:2]


@pytest.mark.parametrize(
    ("content", "name", "message"),
    [
        (HTK[:-4], "a.htk", "not a complete"),
        (b"", "a.htk", "not a complete"),
        ("1 2\n3\n", "a.txt", "not a complete table"),
        ("", "a.txt", "empty"),
        ("1 2\n3 nan\n", "a.txt", "frame 1"),
        ("1 2\n", "a.npy", "not a NumPy array"),
        (np.array([{}]), "a.npy", "not a complete table"),
        (np.zeros(3), "a.npy", r"\[frames, dims\]"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_frames_are_refused(content, name, message, save, tmp_path):
    np.save(tmp_path / name, content) if isinstance(content, np.ndarray) else save(content, name)
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        read_frames(tmp_path / name)


def test_a_header_cannot_claim_more_than_the_file_holds(tmp_path):
    with (path := tmp_path / "a.npy").open("wb") as file:
        np.lib.format.write_array_header_1_0(
            file, {"descr": "<f4", "fortran_order": False, "shape": (10**10, 39)}
        )
    with pytest.raises(InputError, match="not a complete"):
        read_frames(path)


def test_the_htk_sample(shared_data):
    frames = read_frames(shared_data / "files/file.htk")
    assert (frames.values.shape, frames.rate) == ((623, 39), 100)
