"""The flags that decide how recordings are analysed."""

import math
from typing import Literal

from torchcrowd.options import Needs, Options, option

TIMING = "timing"
AUDIO_SETS = ("mfcc", "voice", "subband", "emobase", TIMING, "encoder")
VISUAL_SETS = ("lbp", "lbp_top", "qlzm")
EXTENT = "extent"  # measured like a set, for `unfamiliar`; it is no model's feature
SAMPLES_PER_LONGEST_PERIOD = 16  # the fewest that the pitch floor's period may have
# What `auto` stands for.
RECOMMENDED_ENCODER = "openai/whisper-base@e37978b90ca9030d5170a5c07aadb050351a65bb"
LOWEST_RATE, HIGHEST_RATE = 100, 2_000_000
MAX_MEL_BANDS = 512
BIRDNET_RATE, BIRDNET_HIGHEST = 48_000, 15_000.0  # it hears nothing higher, in Hz
# Flags, and the sets that use them.
SET_FLAGS = {
    "pitch_range": "voice",
    "mfcc_count": "mfcc",
    "mel_bands": "mfcc or emobase",
    "pooling": "mfcc or encoder",
    "frame": "mfcc or subband or emobase",
    "hop": "mfcc or subband or emobase or voice",
    "band": " or ".join(AUDIO_SETS),
}

PAUSE_WORDS = {
    "kept": "",
    "dropped": ", pauses left out",
    "trimmed": ", pauses left out (Whisper hears those within a clip)",
}


def is_birdnet(encoder: str | None) -> bool:
    return str(encoder).lower().endswith(".tflite")


class FrameOptions(Options):
    """How a recording becomes frames: MFCCs, or a pretrained encoder's states."""

    rate: int | None = option(
        None,
        "Analysis rate in Hz. Default: 16000 (22050 with subband), or what the sound and the "
        "recordings need.",
        within=(LOWEST_RATE, HIGHEST_RATE),
    )
    band: tuple[float, float] | None = option(
        None,
        "Frequencies that spectral features see, as [low,high] in Hz. Default: all that every "
        "recording has.",
    )
    frame: float | None = option(
        None,
        "Frame length in seconds. Default: 0.025 (0.0232 for subband).",
        within=(1e-5, math.inf),
    )
    hop: float | None = option(
        None, "Seconds between frames. Default: 0.01 (0.0174 for subband).", within=(1e-6, math.inf)
    )
    mfcc_count: int = option(
        12,
        "Cepstral coefficients. With energy and deltas, 3, 6 and 12 give 12, 21, 39 values.",
        within=(1, MAX_MEL_BANDS - 1),
    )
    mel_bands: int = option(26, "Mel filters under the MFCCs.", within=(2, MAX_MEL_BANDS))
    encoder: str | None = option(
        None,
        "A pretrained speech model: auto (a 290 MB download), a Hugging Face name, name@revision "
        "or a folder. Or BirdNET's .tflite file, for animal sounds.",
    )
    layer: int | list[int] | None = option(
        None,
        "The encoder's layer, or a list of them; 0 is its input. Default: for Whisper, all "
        "layers, or the last three in search and discover. For other models, the layer at a sixth "
        "of the depth, or at half of it in search and discover.",
    )
    posteriorgram: bool = option(
        False, "Use a CTC encoder's output probabilities instead of a layer."
    )
    pad_whisper = False  # not a flag: see `StoredSettings`

    def unmet_needs(self) -> Needs:
        if self.encoder and not isinstance(self, FeatureOptions):  # which may measure both
            yield "frame hop mfcc_count mel_bands", "MFCCs, not --encoder"


class FeatureOptions(FrameOptions):
    """How a recording becomes one vector."""

    sets: list[str] | None = option(
        None, f"Feature sets, as a list from: {', '.join(AUDIO_SETS + VISUAL_SETS)}."
    )
    pitch_range: tuple[float, float] = option(
        (75.0, 600.0), "Lowest and highest pitch for the voice set, in Hz."
    )
    pooling: Literal["mean", "mean_sd"] = option(
        "mean_sd", "Statistics of a clip's mfcc and encoder frames. BirdNET gives only the mean."
    )
    keep_pauses: bool = option(
        False, "Measure pauses and the quiet around a sound too, as when rating fluency."
    )

    def unmet_needs(self) -> Needs:
        possible = self._possible_sets()
        for flags, sets in SET_FLAGS.items():
            if possible.isdisjoint(sets.split()):
                yield flags, f"the {sets} set"

    def _possible_sets(self) -> set[str]:
        """Those that may be measured. Only some commands have --model and --formulas."""
        if self.sets is not None:
            return set(self.sets)
        if self.encoder:
            compares = getattr(self, "model", None) == "auto" and not is_birdnet(self.encoder)
            return set(AUDIO_SETS) if compares else {"encoder"}
        return set() if getattr(self, "formulas", None) else set(AUDIO_SETS)


class StoredSettings(FeatureOptions):
    """The settings in a model's file. The defaults are 0.1.0's, whose files lack these keys.

    `pad_whisper` pads what Whisper hears to 30 s.
    """

    keep_pauses: bool = True
    pad_whisper: bool = True


class ScaleOptions(Options):
    time_scale: float | None = option(
        None,
        "Seconds that a typical sound lasts. Default: from each recording, or the model.",
        within=(1e-4, 60),
    )


class SegmentOptions(ScaleOptions):
    """How a recording becomes sounds, and they a repertoire."""

    band: tuple[float, float] | None = option(
        None, "Where the sounds lie, as [low,high] in Hz. Default: anywhere."
    )
    clusters: int | None = option(
        None, "Groups of like sounds. Default: chosen, up to 24.", within=(1, 1000)
    )
