"""What holds for every audio set."""

import numpy as np
import pytest
import torch

from torchcrowd.data.audio import read_audio
from torchcrowd.features import engine
from torchcrowd.features.options import FeatureOptions
from torchcrowd.features.sets import feature_set

WIDTHS = {"mfcc": 78, "subband": 48, "emobase": 988, "voice": 18}


@pytest.fixture(params=WIDTHS)
def name(request):
    return request.param


@pytest.fixture
def analysis(name):
    return feature_set(name, FeatureOptions(rate=16000))


def assert_same(ours, theirs, analysis):
    """Equal to rounding.

    A tie between frames may move the place of a maximum, so places are left out.
    """
    kept = [not column.endswith("Pos") for column in analysis.names]
    np.testing.assert_allclose(
        np.asarray(ours)[..., kept], np.asarray(theirs)[..., kept], rtol=2e-3, atol=2e-4
    )


def test_columns_are_named_once(name, analysis, speech_like):
    assert analysis([speech_like()]).shape == (1, WIDTHS[name])
    assert len(set(analysis.names)) == WIDTHS[name]


def test_a_batch_equals_its_clips_alone(analysis, speech_like, device):
    noise = torch.randn(9000, generator=torch.Generator().manual_seed(0))
    waves = [
        noise,
        1e-5 * noise[:5001],
        speech_like(),
        torch.zeros(3000),
        noise[:3],
        1e-4 * speech_like(0.9, seed=1),
    ]
    alone = torch.cat([analysis([wave]) for wave in waves])
    assert_same(analysis.to(device)([wave.to(device) for wave in waves]).cpu(), alone, analysis)


def test_tensors_follow_the_input_which_is_left_unchanged(analysis, speech_like, meta_default):
    waves = [speech_like(0.5), speech_like(0.3, seed=1)]
    copies, expected = [wave.clone() for wave in waves], analysis(waves)
    with meta_default:
        found = analysis(waves)
    torch.testing.assert_close(found, expected, equal_nan=True)
    assert all(map(torch.equal, waves, copies))


@pytest.mark.parametrize("samples", [0, 1, 700, 4000])
def test_silence_gives_no_infinity(analysis, samples):
    assert not analysis([torch.zeros(samples)]).isinf().any()


@pytest.mark.parametrize("rate", [8000, 44100])
def test_other_rates_give_the_same_columns(name, rate, speech_like):
    values = feature_set(name, FeatureOptions(rate=rate))([speech_like()])
    assert values.shape == (1, WIDTHS[name]) and values.isfinite().float().mean() > 0.8


def test_a_streamed_clip_equals_the_whole(name, analysis, speech_like, saved_clip):
    clip = saved_clip("long", speech_like(3.017))
    ((_, (whole,)),) = engine.analyse_short([clip], [analysis], torch.device("cpu"))
    analysis.piece_samples = 16000
    (pieces,) = engine.analyse_long(clip, [analysis], torch.device("cpu"), lambda seconds: None)
    assert_same(analysis([torch.from_numpy(read_audio(clip)), torch.zeros(1)])[0], pieces, analysis)
    if name == "voice":  # the cycles and long windows that span a cut are lost
        np.testing.assert_allclose(pieces, whole, rtol=0.1, atol=0.05)
    else:
        assert_same(pieces, whole, analysis)
