import numpy as np
import pytest
from PIL import Image
from skimage import data

from torchcrowd.features import visual
from torchcrowd.features.visual import crop_faces

PORTRAIT = Image.fromarray(data.astronaut()).convert("L")
FACE = (176, 66, 276, 166)


def shot(tilt=0, left=100):
    return np.asarray(PORTRAIT.rotate(tilt, Image.BILINEAR, center=(226, 116)))[
        :256, left : left + 256
    ]


def crops(pictures):
    return [face for run in crop_faces(iter(pictures)) for face in run.faces]


@pytest.mark.parametrize("tilt", [-32, 32])
def test_a_dark_tilted_face_that_the_cascade_misses_is_found_where_it_is(tilt):
    picture = shot(tilt, left=140) // 4
    assert visual._find_face(picture) is None
    found = crops([picture] * 20)
    expected = (
        PORTRAIT.rotate(tilt, Image.BILINEAR, center=(226, 116)).crop(FACE).resize((140, 140))
    )
    assert len(found) == 20
    assert np.corrcoef(found[0].ravel(), np.ravel(expected))[0, 1] > 0.6


@pytest.mark.parametrize("zoom", [0.6, 1, 1.4])
def test_both_detectors_frame_a_face_alike(zoom):
    picture = np.asarray(PORTRAIT.resize((round(512 * zoom),) * 2))
    assert visual._find_face(picture).is_near(visual._find_faint_face(picture, 0))


def test_a_face_that_the_cascade_finds_keeps_the_box_that_saved_models_learnt_from(monkeypatch):
    wall = data.brick()[:256, :256]
    film = [wall] * 16 + [shot(left=100 + 2 * k) for k in range(40)]
    found = crops(film)
    monkeypatch.setattr(visual, "_find_faint_face", lambda *_: None)
    assert len(found) == 40
    np.testing.assert_array_equal(found, crops(film))


def test_the_slow_search_is_not_repeated_on_a_faint_face(monkeypatch):
    searched = []
    monkeypatch.setattr(visual, "_find_face", searched.append)
    assert len(crops([shot(32, left=140) // 4] * 64)) == 64
    assert len(searched) == 1


@pytest.mark.parametrize("scene", ["cat", "coffee", "page"])
def test_no_face_is_invented(scene):
    assert not crops([np.asarray(Image.fromarray(getattr(data, scene)()).convert("L"))])


@pytest.mark.parametrize("shape", [(1, 1), (2, 3), (30, 30)])
def test_a_tiny_blank_picture_has_no_face(shape):
    assert not crops([np.zeros(shape, np.uint8)])
