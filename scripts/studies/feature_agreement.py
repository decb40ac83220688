"""How closely `voice` follows Praat, and `emobase` openSMILE, on PVQD and on samples of RAVDESS.

The peers measure whole clips, so pauses are kept here too.

Usage: scripts/study feature_agreement
"""

import numpy as np
import opensmile
import pandas as pd
import torch
from benchmarks.features import PRAAT_MEASURES, RATE, praat_voice
from benchmarks.harness import data_set
from scipy.signal import resample_poly

from torchcrowd.data.audio import Clip, read_audio
from torchcrowd.features.emobase import CONTOURS, Emobase
from torchcrowd.features.frontend import FrontEnd
from torchcrowd.features.options import FeatureOptions
from torchcrowd.features.voice import Voice


def read_folder(folder, every=1):
    """On the 16-bit grid, to which openSMILE's Python package would bring them."""
    waves = [read_audio(Clip(path.stem, path), RATE) for path in sorted(folder.iterdir())[::every]]
    return [torch.from_numpy(np.round(wave * 32768).clip(-32768, 32767) / 32768) for wave in waves]


def voice_agreement(waves):
    voice = Voice(FeatureOptions(rate=RATE, keep_pauses=True))
    ours = pd.DataFrame(voice(waves).numpy(), columns=voice.names)[PRAAT_MEASURES]
    theirs = pd.DataFrame([praat_voice(wave.numpy()) for wave in waves], columns=PRAAT_MEASURES)
    return pd.DataFrame(
        {
            "clips": (ours - theirs).count(),
            "rank correlation": ours.corrwith(theirs, method="spearman"),
            "median difference": (ours - theirs).median(),
            "median absolute difference": (ours - theirs).abs().median(),
            "Praat's median": theirs.median(),
        }
    )


def emobase_agreement(waves):
    """By contour: the correlation over all frames, and the median over its 38 functionals of that
    over clips.
    """
    emobase = Emobase(FeatureOptions(rate=RATE, keep_pauses=True))
    by_frame, by_clip = (
        opensmile.Smile(opensmile.FeatureSet.emobase, level)
        for level in (
            opensmile.FeatureLevel.LowLevelDescriptors,
            opensmile.FeatureLevel.Functionals,
        )
    )
    ours = emobase.contours(emobase.measure(FrontEnd(waves, emobase.reach)))
    theirs = [
        by_frame.process_signal(w.numpy(), RATE).to_numpy()[:n]
        for w, n in zip(waves, ours.counts, strict=True)
    ]
    frames = pd.DataFrame(ours.values.numpy()).corrwith(pd.DataFrame(np.vstack(theirs)))
    their_functionals = pd.DataFrame([by_clip(wave.numpy(), RATE).ravel() for wave in waves])
    clips = (
        pd.DataFrame(emobase(waves).numpy())
        .corrwith(their_functionals)
        .to_numpy()
        .reshape(2, len(CONTOURS), -1)
    )
    return pd.DataFrame(
        {"frames": frames.to_numpy(), "functionals": np.nanmedian(clips, axis=(0, 2))}, CONTOURS
    )


if __name__ == "__main__":
    vowels = read_folder(data_set("pvqd") / "audio")
    raised = [torch.from_numpy(resample_poly(wave.numpy(), 10, 19)) for wave in vowels[::6]]
    speech = read_folder(data_set("ravdess") / "audio", every=29)
    for title, waves in {
        "PVQD": vowels,
        "PVQD, played 1.9 times as fast": raised,
        "RAVDESS": speech,
    }.items():
        print(title, voice_agreement(waves).to_string(float_format="%.4g"), sep="\n")
    print(
        emobase_agreement(read_folder(data_set("ravdess") / "audio", every=24)).to_string(
            float_format="%.4f"
        )
    )
