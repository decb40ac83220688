"""GPyTorch kernels as the GP uses them: by name or as given, with starts and weak priors that suit
the data.
"""

from copy import deepcopy

import torch
from gpytorch.constraints import Positive
from gpytorch.kernels import Kernel, MaternKernel, PeriodicKernel, RBFKernel
from torch import Tensor

from torchcrowd.errors import InputError, listing

KERNELS = {"rbf": RBFKernel, "matern": MaternKernel}
LOG_SCALE_SD = 2.0  # of the weak log-normal priors on the length scale and the signal's size
RELEVANCE_SD = 0.7  # of the log length scales of single features about their mean
LOG_SCALE_STEP = 0.2  # the rough standard error of a log scale


def new_kernel(kernel: str | Kernel, ard_num_dims: int | None) -> Kernel:
    """The kernel of that name, or a copy of the one given."""
    if isinstance(kernel, Kernel):
        if ard_num_dims is not None:
            raise InputError(
                "ard applies to kernels given by name. Drop it, and give the kernel ard_num_dims."
            )
        return deepcopy(kernel)
    if not isinstance(kernel, str) or kernel not in KERNELS:
        raise InputError(
            f"The GP has no kernel {kernel!r}. Choose from {listing(KERNELS)}, or give a GPyTorch "
            "kernel instance."
        )
    logarithmic = Positive(transform=torch.exp, inv_transform=torch.log)
    return KERNELS[kernel](ard_num_dims=ard_num_dims, lengthscale_constraint=logarithmic)


def kernel_matrix(kernel: Kernel, left: Tensor, right: Tensor) -> Tensor:
    """[left, right]. Calling the kernel would give a lazy operator, whose first use imports torch's
    compiler.
    """
    if kernel.active_dims is not None:
        left, right = left[:, kernel.active_dims], right[:, kernel.active_dims]
    return kernel.forward(left, right).to_dense()


def kernel_of_distances(kernel: Kernel, squared: Tensor) -> Tensor:
    """A named kernel with one length scale, from `squared` distances.

    A fit then need not measure them at each step.
    """
    length = kernel.lengthscale[0, 0]
    if isinstance(kernel, RBFKernel):
        return (squared * (-0.5 / length**2)).exp()
    scaled = squared.sqrt() * (5**0.5 / length)
    return (1 + scaled + scaled.square() / 3) * (-scaled).exp()


def check_kernel(kernel: Kernel, x: Tensor) -> None:
    """Refuse a kernel that does not give one number for each pair of rows of `x`."""
    sample = x[:3]
    try:
        shape = kernel(sample).to_dense().shape
    except (RuntimeError, IndexError) as error:
        raise InputError(
            f"The kernel fails on {x.shape[1]} features: {error} Check its ard_num_dims and "
            "active_dims."
        ) from error
    if shape != (len(sample), len(sample)):
        raise InputError(
            "The kernel has a batch shape or several outputs. Give a plain one; MultiTaskGP adds "
            "traits."
        )


def start_length_scales(kernel: Kernel, typical_length: Tensor) -> None:
    """Replace GPyTorch's default of 0.69, at which items with many features are all unrelated and
    nothing is learnt.
    """
    for part in _with_length_scales(kernel):
        raw, constraint = part.raw_lengthscale, part.raw_lengthscale_constraint
        start = constraint.inverse_transform(typical_length)
        if raw.requires_grad and not raw.any() and start.isfinite():
            raw.fill_(start)


def kernel_log_prior(kernel: Kernel, typical_length: Tensor) -> Tensor:
    """The kernel's own priors.

    Length scales that have none get a weak log-normal about `typical_length`.
    """
    total = torch.zeros_like(typical_length)
    for _, owner, prior, value_of, _ in kernel.named_priors():
        total = total + prior.log_prob(value_of(owner)).sum()
    for part in _with_length_scales(kernel):
        if not hasattr(part, "lengthscale_prior"):
            lengths = (part.lengthscale / typical_length).log()
            common = lengths.mean()
            total = (
                total
                - (common / LOG_SCALE_SD) ** 2 / 2
                - ((lengths - common) / RELEVANCE_SD).square().sum() / 2
            )
    return total


@torch.enable_grad()
def kernel_steps(kernel: Kernel) -> dict[Tensor, Tensor | float]:
    """Each raw parameter's rough standard error.

    A length scale's is a share of its size, whatever its constraint.
    """
    steps: dict[Tensor, Tensor | float] = dict.fromkeys(kernel.parameters(), LOG_SCALE_STEP)
    for part in _with_length_scales(kernel):
        raw = part.raw_lengthscale
        if raw.requires_grad:
            (slope,) = torch.autograd.grad(part.lengthscale.log().sum(), raw)
            steps[raw] = (LOG_SCALE_STEP if raw.numel() == 1 else RELEVANCE_SD / 2) / slope
    return steps


def _with_length_scales(kernel: Kernel) -> list[Kernel]:
    """The parts whose length scale is in the features' units, which a periodic kernel's is not."""
    parts = [part for part in kernel.modules() if isinstance(part, Kernel) and part.has_lengthscale]
    return [part for part in parts if not isinstance(part, PeriodicKernel)]
