"""`auto` finds which of an encoder's layers tell, and a run without an encoder hears of it."""

import numpy as np
import pandas as pd
import pytest

from torchcrowd.data.audio import AudioInfo, Clip
from torchcrowd.data.ratings import Ratings
from torchcrowd.features.options import FeatureOptions
from torchcrowd.features.settings import encoder_advice
from torchcrowd.grading.auto import Learner
from torchcrowd.grading.extraction import Extraction
from torchcrowd.grading.options import ModelOptions
from torchcrowd.models.preprocess import Examples


@pytest.mark.parametrize(("telling", "expected"), [(0, "0 to 2"), (3, "2 to 4"), (6, "4 to 6")])
def test_the_layers_that_tell_lead_the_blend(telling, expected):
    rng = np.random.default_rng(0)
    columns = [f"encoder.layer{layer}.h{k}_mean" for layer in range(7) for k in range(12)]
    table = pd.DataFrame(rng.normal(size=(80, len(columns))), columns=columns)
    truth = table.filter(like=f"layer{telling}.").sum(axis=1).to_numpy()
    extraction = Extraction(FeatureOptions(sets=["encoder"], layer=list(range(7))), None, [])
    examples = Examples(
        table,
        extraction.columns_by_set(table),
        {"label": Ratings.coerce(truth, scale="continuous")},
    )
    blend = Learner(ModelOptions(), [("encoder",)], "cpu").fit(examples)
    assert blend.components_of("label")[0][0].sets == (f"encoder layers {expected}",)
    assert blend.sets == ("encoder",)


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
