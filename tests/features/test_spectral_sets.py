import numpy as np
import pytest
import scipy.fft
import torch
from hypothesis import given
from hypothesis import strategies as st

from torchcrowd.features.options import FeatureOptions
from torchcrowd.features.ragged import Ragged
from torchcrowd.features.spectral import BARK_EDGES, Mfcc, MfccFrames, Subband


def slow_deltas(rows):
    edged = np.pad(rows, ((2, 2), (0, 0)), mode="edge")
    return (
        sum(
            k * (edged[2 + k : len(edged) - 2 + k] - edged[2 - k : len(edged) - 2 - k])
            for k in (1, 2)
        )
        / 10
    )


def slow_mfcc(wave, count):
    edges = 700 * (10 ** (np.linspace(0, 2595 * np.log10(1 + 8000 / 700), 28) / 2595) - 1)
    filters = np.array(
        [np.interp(np.arange(257) * 31.25, edges[k : k + 3], [0, 1, 0]) for k in range(26)]
    )
    rows = []
    for start in range(0, len(wave) - 399, 160):
        frame = wave[start : start + 400]
        power = (
            np.abs(np.fft.rfft((frame - 0.97 * np.r_[frame[0], frame[:-1]]) * np.hamming(400), 512))
            ** 2
        )
        rows.append(
            [
                np.log(power.sum()),
                *scipy.fft.dct(np.log(filters @ power), norm="ortho")[1 : count + 1],
            ]
        )
    return np.hstack([rows, slow_deltas(np.array(rows)), slow_deltas(slow_deltas(np.array(rows)))])


@pytest.mark.parametrize(("count", "values"), [(3, 12), (6, 21), (12, 39)])
def test_mfcc_equals_the_textbook_loop(count, values, speech_like):
    wave, settings = speech_like(0.4), FeatureOptions(rate=16000, mfcc_count=count)
    expected = slow_mfcc(wave.double().numpy(), count)
    assert expected.shape[1] == values
    np.testing.assert_allclose(MfccFrames(settings)([wave])[0], expected, atol=1e-3)
    np.testing.assert_allclose(
        Mfcc(settings)([wave])[0], np.r_[expected.mean(0), expected.std(0)], atol=1e-3
    )


def test_pooling_by_the_mean_keeps_the_first_half(speech_like):
    both, mean = (
        Mfcc(FeatureOptions(rate=16000, pooling=pooling)) for pooling in ("mean_sd", "mean")
    )
    assert mean.names == both.names[:39]
    assert torch.equal(mean([speech_like()]), both([speech_like()])[:, :39])


def test_gain_moves_only_the_energy(speech_like):
    loud, faint = MfccFrames(FeatureOptions(rate=16000))([speech_like(), 1e-4 * speech_like()])
    np.testing.assert_allclose(loud[:, 0] - faint[:, 0], np.log(1e8), atol=1e-3)
    np.testing.assert_allclose(loud[:, 1:], faint[:, 1:], atol=1e-3)


def test_sound_outside_the_band_is_not_seen(speech_like):
    whistle = 0.01 * torch.sin(2 * torch.pi * 7000 * torch.arange(16000) / 16000)
    waves = [speech_like(), speech_like() + whistle]
    narrow, wide = (
        Mfcc(FeatureOptions(rate=16000, band=band))(waves).diff(dim=0) for band in [(0, 4000), None]
    )
    assert narrow.abs().max() < 0.01 < 0.5 < wide.abs().max()


@given(st.lists(st.integers(1, 9), min_size=1, max_size=5))
def test_deltas_never_cross_clips(counts):
    rows = Ragged(torch.randn(sum(counts), 2, generator=torch.Generator().manual_seed(0)), counts)
    for found, clip in zip(rows.deltas().split(), rows.split(), strict=True):
        np.testing.assert_allclose(found, slow_deltas(clip.numpy()), atol=1e-6)


def test_subband_equals_the_formulas():
    wave, hertz, rows = (
        np.random.default_rng(0).normal(size=66150),
        np.arange(257) * 22050 / 512,
        [],
    )
    for start in range(0, len(wave) - 511, 384):
        power = np.abs(np.fft.rfft(wave[start : start + 512] * np.hanning(513)[:-1])) ** 2
        share = power / power.sum()
        bands = np.histogram(hertz, BARK_EDGES, weights=share)[0]
        rows.append([share @ hertz, np.sqrt(share @ (hertz - share @ hertz) ** 2), *np.log(bands)])
    assert len(rows) == 171  # three seconds, as in the paper
    found = Subband(FeatureOptions(rate=22050))([torch.tensor(wave, dtype=torch.float32)])[0]
    np.testing.assert_allclose(found, np.r_[np.mean(rows, 0), np.std(rows, 0)], rtol=1e-3)


def test_subband_leaves_bands_above_the_audio_and_silence_undefined(speech_like):
    subband = Subband(FeatureOptions(rate=8000))
    sound, silence = subband([speech_like(), torch.zeros(4000)])
    undefined = {
        name.split("_")[0]
        for name, value in zip(subband.names, sound, strict=True)
        if value.isnan()
    }
    assert undefined == {"band19", "band20", "band21", "band22"} and silence.isnan().all()
