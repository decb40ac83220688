"""Making an analysis of audio by its name."""

from copy import deepcopy
from pathlib import Path
from pkgutil import resolve_name

from torchcrowd.features.analysis import FeatureSet, FrameAnalysis
from torchcrowd.features.options import AUDIO_SETS, EXTENT, FeatureOptions, FrameOptions, is_birdnet
from torchcrowd.options import check_choice

# Each is imported on first use: voice and emobase load numba (0.2 s), and the encoder an extra.
CLASSES = {
    "mfcc": "torchcrowd.features.spectral:Mfcc",
    "subband": "torchcrowd.features.spectral:Subband",
    "timing": "torchcrowd.features.spectral:Timing",
    "extent": "torchcrowd.features.spectral:DurationAndBands",
    "voice": "torchcrowd.features.voice:Voice",
    "emobase": "torchcrowd.features.emobase:Emobase",
    "encoder": "torchcrowd.features.encoder:PooledEncoder",
    "birdnet": "torchcrowd.features.birdnet:BirdNet",
    "mfcc frames": "torchcrowd.features.spectral:MfccFrames",
    "encoder frames": "torchcrowd.features.encoder:EncoderFrames",
    "levelled frames": "torchcrowd.features.encoder:LevelledFrames",
}


def feature_set(name: str, settings: FeatureOptions, *, shared: bool = False) -> FeatureSet:
    """The audio set of that name, on the CPU. `settings` must have a rate.

    An encoder's weights are frozen, and the caller's to train. With `shared` they are not copied,
    and so must not be changed.
    """
    if name != EXTENT:
        check_choice("The audio set", name, AUDIO_SETS)
    if name == "encoder" and is_birdnet(settings.encoder):
        name = "birdnet"
    analysis = resolve_name(CLASSES[name])(settings)
    return analysis if shared else deepcopy(analysis).cpu()


def frame_analysis(settings: FrameOptions) -> FrameAnalysis:
    """The encoder's frames if one is named, else MFCC frames. The weights are the caller's."""
    name = "mfcc frames" if settings.encoder is None else "encoder frames"
    return deepcopy(resolve_name(CLASSES[name])(settings)).cpu()


def search_analysis(settings: FrameOptions) -> FrameAnalysis:
    """The frames of search and discovery. An encoder is shared, and hears clips at one volume."""
    name = "mfcc frames" if settings.encoder is None else "levelled frames"
    return resolve_name(CLASSES[name])(settings)


def pinned_encoder(name: str) -> str:
    """What finds the same weights later and from anywhere."""
    if is_birdnet(name):
        return str(Path(name).expanduser().absolute())  # a link's target may lack the suffix
    from torchcrowd.features.pretrained import pinned_name  # needs the `encoder` extra

    return pinned_name(name)
