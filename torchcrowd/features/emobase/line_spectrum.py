"""Line spectral frequencies of an eighth-order linear predictor, in closed form."""

import math

import torch
from torch import Tensor

ORDER = 8


def line_spectral_frequencies(autocorrelation: Tensor) -> Tensor:
    """[frames, 9] lags to [frames, 8] rising angles in (0, pi). Silence gives evenly spaced ones."""
    predictor = _levinson(autocorrelation.double().T.contiguous())
    cosines = []
    for sign in (1, -1):
        # A(z) +- A(1/z) / z^9, divided by its trivial root, is symmetric: five coefficients describe it.
        half = [predictor[0]]
        for k in range(1, 5):
            half.append(predictor[k] + sign * (predictor[ORDER + 1 - k] - half[-1]))
        # On the unit circle it is this quartic in x = 2 cos(angle).
        cosines.append(_real_quartic_roots(half[1], half[2] - 4, half[3] - 3 * half[1], half[4] - 2 * half[2] + 2) / 2)
    # The two polynomials' roots alternate.
    return torch.stack(cosines, dim=1).flatten(0, 1).clamp(-1, 1).acos().T.float()


def _levinson(lags: Tensor) -> Tensor:
    """[9, frames] lags to the inverse filter's coefficients, the first of them 1."""
    predictor = torch.zeros_like(lags)
    predictor[0] = 1
    error = lags[0].clamp_min(1e-30)
    for order in range(1, ORDER + 1):
        reflection = -(predictor[:order] * lags[1 : order + 1].flip(0)).sum(0) / error
        reflection = reflection.clamp(-0.999999, 0.999999)  # rounding must not make the filter unstable
        predictor[1 : order + 1] += reflection * predictor[:order].flip(0)
        error = error * (1 - reflection.square())
    return predictor


def _real_quartic_roots(a: Tensor, b: Tensor, c: Tensor, d: Tensor) -> Tensor:
    """The roots of x^4 + a x^3 + b x^2 + c x + d, known to be real, largest first: [4, frames]. Euler's method."""
    p = b - 3 * a**2 / 8
    q = c - a * b / 2 + a**3 / 8
    r = d - a * c / 4 + a**2 * b / 16 - 3 * (a**2) ** 2 / 256
    # The resolvent cubic z^3 + 2 p z^2 + (p^2 - 4 r) z - q^2 has three real roots, so it is solved by cosines.
    radius = ((p**2 + 12 * r).clamp_min(1e-30) / 9).sqrt()
    angle = ((2 * p**3 / 27 - 8 * p * r / 3 + q**2) / (2 * radius**3)).clamp(-1, 1).acos() / 3
    large, middle, small = (
        (2 * radius * (angle - 2 * math.pi * k / 3).cos() - 2 * p / 3).clamp_min(0).sqrt() for k in range(3)
    )
    small = small.copysign(-q)
    roots = [large + middle + small, large - middle - small, middle - large - small, small - large - middle]
    return torch.stack(roots) / 2 - a / 4
