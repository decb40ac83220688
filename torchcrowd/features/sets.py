"""From settings to the analyses that they name. A set's libraries are imported only when it is used."""

from torchcrowd.features.base import FeatureSet, FrameAnalysis
from torchcrowd.features.options import EXTENT, FeatureOptions, FrameOptions
from torchcrowd.features.pauses import Extent
from torchcrowd.features.spectral import Mfcc, MfccFrames, Subband


def feature_set(name: str, settings: FeatureOptions) -> FeatureSet:
    """The audio set of that name, on the CPU. `settings` must have a rate."""
    if name == "voice":
        from torchcrowd.features.voice.feature_set import Voice

        return Voice(settings)
    if name == "emobase":
        from torchcrowd.features.emobase import Emobase

        return Emobase(settings)
    if name == "encoder":
        from torchcrowd.features.encoder.feature_set import PooledEncoder

        return PooledEncoder(settings)
    sets: dict[str, type[FeatureSet]] = {"mfcc": Mfcc, "subband": Subband, EXTENT: Extent}
    return sets[name](settings)


def frame_analysis(settings: FrameOptions) -> FrameAnalysis:
    """The encoder's frames if one is named, else MFCC frames."""
    if settings.encoder is not None:
        from torchcrowd.features.encoder.feature_set import EncoderFrames

        return EncoderFrames(settings)
    return MfccFrames(settings)
