"""From `train` to `predict`: padding changes no grade and no mark, and a lost band is marked."""

import numpy as np
import pandas as pd
from scipy.signal import resample_poly

from torchcrowd.data.audio import write_wav

RATE = 16000


def test_padding_is_ignored_and_a_lost_band_is_marked(tmp_path, command):
    rng, time = np.random.default_rng(0), np.arange(RATE // 2) / RATE
    old = {f"v{k}": 0.2 * (rng.uniform(110, 200) * time % 1 - 0.5) for k in range(24)}
    old = {
        name: wave + rng.normal(0, 0.03 if k % 2 else 0.003, len(time))
        for k, (name, wave) in enumerate(old.items())
    }
    vowel, pause = old["v2"], rng.normal(0, 3e-4, RATE)
    new = {
        "plain": vowel,
        "padded": np.r_[pause, vowel, pause],
        "thrice": np.r_[vowel, pause, vowel, pause, vowel],
        "telephone": resample_poly(resample_poly(vowel, 1, 2), 2, 1),
    }
    for folder, waves in (("old", old), ("new", new)):
        (tmp_path / folder).mkdir()
        for name, wave in waves.items():
            write_wav(tmp_path / folder / f"{name}.wav", wave, RATE)
    pd.DataFrame({"item": list(old), "label": ["clear", "hoarse"] * 12}).to_csv(
        tmp_path / "labels.csv", index=False
    )
    model = command(
        "train", audio=tmp_path / "old", labels=tmp_path / "labels.csv", model="softmax", folds=0
    )
    predictions = command("predict", model, audio=tmp_path / "new") / "predictions.csv"
    found = pd.read_csv(predictions, index_col="item", keep_default_na=False)
    same = found.loc[["plain", "padded", "thrice"]]
    assert (
        set(same.label) == {"clear"}
        and set(same.unfamiliar) == {""}
        and np.ptp(same.confidence) < 0.01
    )
    assert "band" in found.unfamiliar["telephone"]
