import numpy as np
import pytest
import scipy.linalg
import scipy.stats
import torch

from torchcrowd.features.emobase import CONTOURS, Emobase, functionals, line_spectral_frequencies
from torchcrowd.features.frontend import FrontEnd
from torchcrowd.features.options import FeatureOptions
from torchcrowd.features.ragged import Ragged


def slow_functionals(x):
    time, (q1, q2, q3) = np.arange(len(x)), np.percentile(x, [25, 50, 75])
    slope, offset = np.polyfit(time, x, 1)
    errors = np.abs(x - slope * time - offset)
    extremes = [x.max(), x.min(), np.ptp(x), x.argmax(), x.argmin(), x.mean()]
    moments = [x.std(), scipy.stats.skew(x), scipy.stats.kurtosis(x, fisher=False)]
    return [
        *extremes,
        slope,
        offset,
        errors.mean(),
        (errors**2).mean(),
        *moments,
        q1,
        q2,
        q3,
        q2 - q1,
        q3 - q2,
        q3 - q1,
    ]


def contours_of(wave):
    emobase = Emobase(FeatureOptions(rate=16000))
    return emobase.contours(emobase.measure(FrontEnd([wave], emobase.reach))).values.numpy()


@pytest.mark.parametrize("scale", [1.0, 1e-12])
def test_functionals_equal_numpy(scale):
    counts = [50, 5, 47, 200, 44]
    rows = Ragged(
        scale * torch.randn(sum(counts), 3, generator=torch.Generator().manual_seed(0)).exp(),
        counts,
    )
    expected = [
        [slow_functionals(contour) for contour in clip.double().numpy().T] for clip in rows.split()
    ]
    np.testing.assert_allclose(functionals(rows), expected, rtol=2e-3)


def test_a_constant_and_a_single_frame_have_no_spread():
    found = functionals(Ragged(torch.full((8, 1), 0.7), [7, 1]))
    assert set(found.unique().tolist()) == {0.0, np.float32(0.7)} and (found[..., 8:13] == 0).all()


@pytest.mark.parametrize("seed", range(5))
def test_line_spectral_frequencies_are_the_polynomials_roots(seed, speech_like):
    wave = speech_like(0.03, seed).double().numpy()
    lags = np.correlate(wave, wave, "full")[len(wave) - 1 :][:9]
    inverse = np.r_[1, -scipy.linalg.solve_toeplitz(lags[:8], lags[1:]), 0]
    angles = np.angle(np.r_[np.roots(inverse + inverse[::-1]), np.roots(inverse - inverse[::-1])])
    expected = np.sort(angles[(angles > 1e-6) & (angles < np.pi - 1e-6)])
    np.testing.assert_allclose(
        line_spectral_frequencies(torch.tensor(lags)[None])[0], expected, atol=1e-5
    )


def test_intensity_and_crossings_of_a_tone():
    middle = contours_of(0.5 * torch.sin(2 * torch.pi * 1000 * torch.arange(4000) / 16000 + 0.1))[
        10
    ]
    found = dict(zip(CONTOURS, middle, strict=True))
    assert found["intensity"] == pytest.approx(0.125, rel=0.01) and found["zcr"] == pytest.approx(
        0.125, abs=0.005
    )
    assert found["loudness"] == pytest.approx(125_000**0.3, rel=0.01)


def test_contours_agree_with_opensmile(speech_like):
    opensmile = pytest.importorskip("opensmile")
    hiss = (300 * torch.randn(4000, generator=torch.Generator().manual_seed(0))).round() / 32768
    wave = torch.cat([speech_like(0.6), hiss, speech_like(0.6, seed=1)])
    peer = opensmile.Smile(opensmile.FeatureSet.emobase, opensmile.FeatureLevel.LowLevelDescriptors)
    ours = contours_of(wave)
    theirs = peer.process_signal(wave.numpy(), 16000).to_numpy()[: len(ours)]
    # openSMILE's intensity and loudness read two samples of a frame.
    for k, name in list(enumerate(CONTOURS))[2:]:
        assert np.abs(ours[:, k] - theirs[:, k]).mean() < 0.1 * theirs[:, k].std(), name
