"""The visual feature sets of one clip."""

from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import Tensor

from torchcrowd.data.audio import Clip
from torchcrowd.data.video import stream_pictures
from torchcrowd.features.visual import descriptors as lbp
from torchcrowd.features.visual import descriptors as qlzm
from torchcrowd.features.visual.faces import FaceRun, crop_faces

NAMES = {
    "lbp": [f"bin{k}" for k in range(lbp.BINS)],
    "lbp_top": [f"{plane}_bin{k}" for plane in ("xy", "xt", "yt") for k in range(lbp.BINS)],
    "qlzm": [f"cell{cell}_code{code}" for cell in range(qlzm.CELLS) for code in range(qlzm.CODES)],
}


def visual_vectors(clip: Clip, sets: Sequence[str], device: torch.device) -> dict[str, np.ndarray]:
    """Each set's values, in the order of its NAMES. All are NaN for a clip that shows no face, or has no pictures."""
    vectors = describe_faces(crop_faces(stream_pictures(clip)), sets, device)
    return {name: values.float().cpu().numpy() for name, values in vectors.items()}


def describe_faces(runs: Iterable[FaceRun], sets: Sequence[str], device: torch.device) -> dict[str, Tensor]:
    """Each set's vector, pooled over all frames; NaN where there were too few. Only one run is in memory at a time."""
    planes = torch.zeros(3, lbp.BINS, dtype=torch.float64, device=device)
    moments = torch.zeros(qlzm.CELLS, qlzm.CODES, dtype=torch.float64, device=device)
    frames, first, recent = 0, 0, None
    for run in runs:
        faces = torch.from_numpy(run.faces).to(device)
        frames += len(faces)
        if "lbp" in sets or "lbp_top" in sets:
            planes[0] += lbp.lbp_counts(faces)
        if "lbp_top" in sets:
            # Two frames of overlap give every frame its neighbours in time exactly once.
            if run.continues and recent is not None:
                first, recent = first + len(recent[:-2]), torch.cat([recent[-2:], faces])
            else:
                first, recent = 0, faces
            planes[1:] += lbp.temporal_counts(recent, first)
        if "qlzm" in sets:
            moments += qlzm.qlzm_histograms(faces).sum(0)
    shares = planes / planes.sum(1, keepdim=True)
    vectors = {"lbp": shares[0], "lbp_top": shares.flatten(), "qlzm": moments.flatten() / frames}
    return {name: vectors[name] for name in sets}
