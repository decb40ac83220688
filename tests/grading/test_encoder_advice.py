"""A run without an encoder hears of it."""

import pytest

from torchcrowd.data.audio import AudioInfo, Clip
from torchcrowd.features.options import FeatureOptions
from torchcrowd.features.settings import encoder_advice


@pytest.mark.parametrize(
    ("settings", "seconds", "advised"),
    [
        ({"rate": 16000}, 2.0, True),
        ({"rate": 8000}, 2.0, True),
        ({"rate": 16000, "encoder": "auto"}, 2.0, False),
        ({"rate": 250000}, 2.0, False),
        ({"rate": 16000, "band": (2000, 8000)}, 2.0, False),
        ({"rate": 16000}, 0.1, False),
    ],
)
def test_an_encoder_is_advised_only_for_what_may_be_speech(settings, seconds, advised, tmp_path):
    clips, infos = [Clip("a", tmp_path / "a.wav")], [AudioInfo(settings["rate"], 1, seconds)]
    assert bool(encoder_advice("helps", FeatureOptions(**settings), clips, infos)) == advised
