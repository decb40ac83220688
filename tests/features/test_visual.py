import av
import numpy as np
import pytest
import torch
from PIL import Image
from skimage import data
from skimage.feature import local_binary_pattern

import torchcrowd
from torchcrowd.data.audio import Clip
from torchcrowd.data.dataset import load_dataset
from torchcrowd.data.media import stream_pictures
from torchcrowd.data.options import DatasetOptions
from torchcrowd.data.tables import read_table
from torchcrowd.errors import InputError
from torchcrowd.features import visual
from torchcrowd.features.extract import extract_features
from torchcrowd.features.options import FeatureOptions
from torchcrowd.features.visual import (
    FaceRun,
    crop_faces,
    describe_faces,
    lbp_codes,
    qlzm_histograms,
)
from torchcrowd.grading.extraction import Extraction

SETS = ["lbp", "lbp_top", "qlzm"]
PORTRAIT = np.asarray(Image.fromarray(data.astronaut()).convert("L"))


def panning(count, step=1):
    return np.stack([PORTRAIT[:256, 100 + step * k : 356 + step * k] for k in range(count)])


def write_video(path, pictures, sound=False, rotation=0):
    with av.open(str(path), "w") as container:
        video = container.add_stream("png" if rotation else "ffv1", rate=25)
        video.height, video.width, video.pix_fmt = *pictures[0].shape, "gray"
        if rotation:
            video.set_display_rotation(rotation)
        if sound:
            audio = container.add_stream("pcm_s16le", rate=16000, layout="mono")
            tone = av.AudioFrame.from_ndarray(
                (9000 * np.sin(np.arange(8000) / 9))[None].astype("i2"), layout="mono"
            )
            tone.rate = 16000
            container.mux(audio.encode(tone))
        for picture in pictures:
            container.mux(
                video.encode(av.VideoFrame.from_ndarray(np.ascontiguousarray(picture), "gray"))
            )
        container.mux(video.encode())
    return path


def peer_histogram(planes):
    bins = [
        local_binary_pattern(np.ascontiguousarray(plane), 8, 1, "nri_uniform")[1:-1, 1:-1]
        for plane in planes
    ]
    return np.bincount(np.ravel(bins).astype(int), minlength=59) / np.size(bins)


@pytest.mark.parametrize(
    "picture", [PORTRAIT[:200, 100:330], np.random.default_rng(0).integers(97, 100, (40, 30), "u1")]
)
def test_lbp_equals_scikit_image_ties_included(picture, device, meta_default):
    pixels = torch.tensor(picture, device=device)
    with meta_default:
        codes = lbp_codes(pixels)
    np.testing.assert_array_equal(codes.cpu(), local_binary_pattern(picture, 8, 1)[1:-1, 1:-1])


@pytest.mark.parametrize("sizes", [[9], [4, 4, 1], [1, 1, 7]])
def test_lbp_top_equals_scikit_image_on_each_plane_however_the_video_is_cut(
    sizes, device, meta_default
):
    faces = np.ascontiguousarray(panning(9)[:, 40:180, 50:190])
    runs = [
        FaceRun(part, continues=k > 0)
        for k, part in enumerate(np.split(faces, np.cumsum(sizes)[:-1]))
    ]
    with meta_default:
        values = describe_faces(runs, SETS, device)
    expected = [
        peer_histogram(planes)
        for planes in (faces, faces.transpose(1, 0, 2), faces.transpose(2, 0, 1))
    ]
    np.testing.assert_allclose(values["lbp_top"].cpu(), np.ravel(expected), rtol=1e-12)
    np.testing.assert_allclose(values["lbp"].cpu(), expected[0], rtol=1e-12)


def test_a_cut_between_runs_is_not_motion():
    still = [
        FaceRun(np.full((3, 140, 140), level, np.uint8), continues=False) for level in (0, 128)
    ]
    assert describe_faces(still, ["lbp_top"], torch.device("cpu"))["lbp_top"].view(3, 59)[
        :, 57
    ].tolist() == [1, 1, 1]


def test_qlzm_equals_a_loop_over_complex_zernike_moments(device):
    face = np.random.default_rng(1).integers(256, size=(140, 140), dtype=np.uint8)
    axis = (2 * np.arange(7) + 1 - 7) / (7 * np.sqrt(2))
    rho, theta = np.hypot(axis[None], axis[:, None]), np.arctan2(axis[:, None], axis[None])
    codes = np.zeros((20, 20), int)
    for row, column in np.ndindex(20, 20):
        patch = face[7 * row : 7 * row + 7, 7 * column : 7 * column + 7]
        first, second = ((patch * np.conj(rho**n * np.exp(1j * n * theta))).sum() for n in (1, 2))
        codes[row, column] = sum(
            2**k
            for k, part in enumerate([first.real, first.imag, second.real, second.imag])
            if part > 1e-9
        )
    expected = []
    for starts in (range(0, 20, 4), range(2, 18, 4)):
        for top, left in ((top, left) for top in starts for left in starts):
            histogram = np.zeros(16)
            for row, column in np.ndindex(4, 4):
                histogram[codes[top + row, left + column]] += np.exp(
                    -((row - 1.5) ** 2 + (column - 1.5) ** 2) / 128
                )
            expected.append(histogram / np.linalg.norm(histogram))
    np.testing.assert_allclose(
        qlzm_histograms(torch.tensor(face[None], device=device))[0].cpu(), expected, atol=1e-6
    )


def test_the_crop_holds_still_then_follows_the_face_and_skips_its_absence():
    here, there = panning(2, 60)
    runs = list(crop_faces(iter([here] * 32 + [there] * 16 + [here * 0] * 16 + [there])))
    assert [(len(run.faces), run.continues) for run in runs] == [
        (16, False),
        (16, True),
        (16, False),
        (1, False),
    ]
    face = np.asarray(Image.fromarray(PORTRAIT[66:166, 176:276]).resize((140, 140)))
    assert all(np.corrcoef(run.faces[0].ravel(), face.ravel())[0, 1] > 0.7 for run in runs)


def test_a_video_its_frames_and_a_turned_copy_give_the_same_features(tmp_path):
    pictures = panning(12)
    (tmp_path / "frames").mkdir()
    for number, picture in enumerate(pictures):
        Image.fromarray(picture).save(tmp_path / f"frames/{number}.png", compress_level=1)
    (
        write_video(tmp_path / "a.mkv", pictures),
        write_video(tmp_path / "b.mov", np.rot90(pictures, 1, (1, 2)), rotation=-90),
    )
    for name in ("frames", "a.mkv", "b.mov"):
        np.testing.assert_array_equal(list(stream_pictures(Clip("a", tmp_path / name))), pictures)
        np.testing.assert_array_equal(
            list(stream_pictures(Clip("a", tmp_path / name, 0.2, 0.4))), pictures[5:10]
        )
    table = extract_features(
        [Clip(name, tmp_path / name) for name in ("a.mkv", "frames")], FeatureOptions(sets=SETS)
    )
    values = table.loc["a.mkv"].to_dict()
    assert values == table.loc["frames"].to_dict()
    assert [sum(key.startswith(f"{name}.") for key in values) for name in SETS] == [59, 177, 656]
    assert np.isfinite(list(values.values())).all()
    assert (
        load_dataset(DatasetOptions(audio=tmp_path / "frames"), labelled=False).infos[0].seconds
        == 12 / 25
    )
    (tmp_path / "frames/3.png").write_text("not a picture")
    with pytest.raises(InputError, match=r"3\.png: not a readable picture"):
        list(stream_pictures(Clip("a", tmp_path / "frames")))


@pytest.mark.usefixtures("empty_cache")
def test_faces_are_cached_until_a_frame_changes(tmp_path, monkeypatch):
    (tmp_path / "frames").mkdir()
    for number, picture in enumerate(panning(3)):
        Image.fromarray(picture).save(tmp_path / f"frames/{number}.png", compress_level=1)
    clips, settings, decoded = [Clip("a", tmp_path / "frames")], FeatureOptions(sets=SETS), []
    monkeypatch.setattr(
        visual, "stream_pictures", lambda clip: decoded.append(clip) or stream_pictures(clip)
    )
    first = extract_features(clips, settings)
    assert extract_features(clips, settings).equals(first) and len(decoded) == 1
    Image.fromarray(panning(1)[0] // 2).save(tmp_path / "frames/2.png")
    changed = extract_features(clips, settings)
    assert not changed.equals(first) and len(decoded) == 2
    monkeypatch.setenv("TORCHCROWD_CACHE", str(tmp_path / "another cache"))
    assert extract_features(clips, settings).equals(changed)


def test_fusion_leaves_a_missing_face_or_soundtrack_blank_and_counts_it(tmp_path, capsys):
    (tmp_path / "clips").mkdir()
    write_video(tmp_path / "clips/both.mkv", panning(4), sound=True)
    write_video(tmp_path / "clips/faceless.mkv", [data.brick()[:64, :64]] * 4, sound=True)
    write_video(tmp_path / "clips/mute.mkv", panning(4))
    out = torchcrowd.run(
        "features", audio=tmp_path / "clips", sets=["mfcc", "lbp"], out=tmp_path / "out"
    )
    filled = read_table(out / "features.csv").set_index("item") != ""
    assert filled.filter(like="mfcc.").any(axis=1).tolist() == [True, True, False]
    assert filled.filter(like="lbp.").any(axis=1).tolist() == [True, False, True]
    report = (out / "report.html").read_text()
    assert "1 video has no soundtrack" in report
    assert "no face" in report


@pytest.mark.parametrize("retired", [{}, {"recover_faces": False}, {"recover_faces": True}])
def test_a_model_of_any_release_finds_faint_faces(tmp_path, retired):
    tilted = np.asarray(Image.fromarray(panning(1)[0]).rotate(30, Image.BILINEAR))
    clips = [Clip("a", write_video(tmp_path / "a.mkv", [tilted] * 4))]
    state = {"settings": {"sets": ["lbp"], **retired}, "formulas": None, "given": []}
    assert np.isfinite(extract_features(clips, Extraction.from_state(state).settings)).all(
        axis=None
    )


def test_a_very_dark_face_is_found_against_a_white_wall():
    portrait = np.asarray(Image.fromarray(panning(1)[0]).rotate(20, Image.BILINEAR))
    dark = np.interp(portrait, [0, 200, 220], [0, 12, 255]).astype(np.uint8)
    found, wanted = (visual._find_faint_face(picture, 0.0) for picture in (dark, portrait))
    assert found.is_near(wanted)
