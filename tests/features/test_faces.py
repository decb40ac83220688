import numpy as np
import pytest
from PIL import Image
from skimage import data

from torchcrowd.features import faces
from torchcrowd.features.faces import crop_faces

PORTRAIT = Image.fromarray(data.astronaut()).convert("L")
FACE = (176, 66, 276, 166)


def shot(tilt=0, left=100):
    return np.asarray(PORTRAIT.rotate(tilt, Image.BILINEAR, center=(226, 116)))[
        :256, left : left + 256
    ]


def masked():
    picture = shot().copy()
    picture[88:112, 90:165] = 110
    return picture


def crops(pictures, recover):
    return [face for run in crop_faces(pictures.__iter__, recover) for face in run.faces]


@pytest.mark.parametrize("tilt", [-32, 32])
def test_a_dark_tilted_face_is_recovered_where_it_is(tilt):
    film = [shot(tilt, left=140) // 4] * 20
    assert not crops(film, recover=False)
    found = crops(film, recover=True)
    expected = (
        PORTRAIT.rotate(tilt, Image.BILINEAR, center=(226, 116)).crop(FACE).resize((140, 140))
    )
    assert len(found) == 20
    assert np.corrcoef(found[0].ravel(), np.ravel(expected))[0, 1] > 0.6


def test_a_box_is_carried_both_ways_but_not_over_a_cut():
    wall = data.brick()[:256, :256]
    film = [picture for picture in (wall, masked(), shot(), masked(), wall) for _ in range(16)]
    assert not crops([masked()], recover=True)
    assert len(crops(film, recover=False)) == 16
    found = crops(film, recover=True)
    assert len(found) == 48
    assert all(np.array_equal(face[90:], found[0][90:]) for face in found)


def test_recovery_neither_changes_nor_rereads_a_film_that_needs_none():
    film, readings = [shot(left=100 + 2 * k) for k in range(40)], []
    runs = crop_faces(lambda: readings.append(1) or iter(film), recover=True)
    np.testing.assert_array_equal(
        np.concatenate([run.faces for run in runs]), crops(film, recover=False)
    )
    assert len(readings) == 1


@pytest.mark.parametrize("scene", ["cat", "coffee", "page"])
def test_no_face_is_invented(scene):
    assert not crops(
        [np.asarray(Image.fromarray(getattr(data, scene)()).convert("L"))], recover=True
    )


@pytest.mark.parametrize("shape", [(1, 1), (2, 3), (30, 30)])
def test_a_tiny_blank_picture_has_no_face(shape):
    assert not crops([np.zeros(shape, np.uint8)], recover=True)


def test_a_long_absence_is_searched_sparingly(monkeypatch):
    searched = []
    monkeypatch.setattr(faces, "_find_face", lambda picture: None)
    monkeypatch.setattr(faces, "_find_faint_face", searched.append)
    assert not crops([np.zeros((8, 8), np.uint8)] * 16 * 80, recover=True)
    assert 10 <= len(searched) <= 20
