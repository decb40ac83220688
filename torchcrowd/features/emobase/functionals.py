"""The 19 statistics that summarise a contour."""

import torch
from torch import Tensor

from torchcrowd.features.frontend import block_samples
from torchcrowd.features.kernels import ascending
from torchcrowd.features.ragged import Ragged

FUNCTIONALS = (
    *("max", "min", "range", "maxPos", "minPos", "amean", "linregc1", "linregc2", "linregerrA", "linregerrQ"),
    *("stddev", "skewness", "kurtosis", "quartile1", "quartile2", "quartile3", "iqr1-2", "iqr2-3", "iqr1-3"),
)


def functionals(contours: Ragged) -> Tensor:
    """[clips, contours, 19]. Positions and slopes are in frames; a constant has skewness and kurtosis 0.

    Time is counted from the start of each stretch, so a sound repeated after a pause keeps its slope and positions.
    """
    values = contours.values
    timed = contours.like(torch.column_stack([values, contours.places().to(values.dtype)]))
    budget = block_samples(values.device)
    result = values.new_empty(len(contours.counts), values.shape[1], len(FUNCTIONALS))
    for clips, block, lengths in timed.buckets(budget // values.shape[1]):
        time = block[:, -1:].contiguous()
        # A long clip goes a few contours at a time.
        parts = block[:, :-1].split(max(1, budget // (len(clips) * block.shape[2])), dim=1)
        result[clips] = torch.cat([_describe(part.contiguous(), time, lengths) for part in parts], dim=1)
    return result


def _describe(values: Tensor, time: Tensor, lengths: Tensor) -> Tensor:
    """`values` is [clips, contours, frames] and `time` [clips, 1, frames]; the last frame repeats beyond a length."""
    inside = (torch.arange(values.shape[2], device=values.device) < lengths[:, None, None]).float()
    count = lengths[:, None].float()
    (highest, highest_at), (lowest, lowest_at) = values.max(2), values.min(2)

    # Working in units of the range keeps the fourth power of a faint contour within float32.
    span = highest - lowest
    centred = (values - lowest[..., None]).div_(span.clamp_min(1e-30)[..., None]).mul_(inside)
    level = centred.sum(2) / count
    centred.sub_(level[..., None]).mul_(inside)
    squares = centred.square()
    variance = squares.sum(2) / count
    skewness = (squares * centred).sum(2) / count / variance.clamp_min(1e-12) ** 1.5
    kurtosis = squares.square_().sum(2) / count / variance.clamp_min(1e-12) ** 2

    middle = (time * inside).sum(2) / count
    offset_time = (time - middle[..., None]) * inside
    slope = (centred * offset_time).sum(2) / offset_time.square().sum(2).clamp_min(0.5)
    errors = centred.addcmul_(slope[..., None], offset_time, value=-1).abs_()
    mean = lowest + span * level
    fit = [slope * span, mean - slope * span * middle, errors.sum(2) / count * span]
    fit.append(errors.square_().sum(2) / count * span.square())

    q1, q2, q3 = _quartiles(values.masked_fill(inside == 0, torch.inf), lengths)
    shape = [variance.sqrt() * span, skewness, kurtosis, q1, q2, q3, q2 - q1, q3 - q2, q3 - q1]
    positions = [time[:, 0].gather(1, frame) for frame in (highest_at, lowest_at)]
    return torch.stack([highest, lowest, span, *positions, mean, *fit, *shape], dim=2)


def _quartiles(values: Tensor, lengths: Tensor) -> tuple[Tensor, ...]:
    ordered = ascending(values)
    quarters = (lengths[:, None, None] - 1) * torch.arange(1, 4, device=values.device)
    below, above = (ordered.take_along_dim(index, dim=2) for index in (quarters // 4, (quarters + 3) // 4))
    return torch.lerp(below, above, quarters % 4 / 4).unbind(2)
