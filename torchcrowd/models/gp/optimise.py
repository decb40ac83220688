"""L-BFGS over parameters of very different sensitivity."""

from collections.abc import Callable
from functools import cache

import numpy as np
import torch
from scipy.optimize import minimize
from threadpoolctl import ThreadpoolController
from torch import Tensor
from torch.nn.utils import parameters_to_vector, vector_to_parameters

GRADIENT_TOLERANCE = 0.01  # nats per standard error
GAIN_TOLERANCE = 1e-5  # of the whole gain so far
REJECTED = 1e6


def maximise(objective: Callable[[], Tensor], steps: dict[Tensor, Tensor | float], max_iter: int) -> None:
    """Move parameters, in place, to the maximum of a log density. `steps` maps each to its rough standard error.

    In those units a rater of five ratings and one of five thousand converge together. SciPy's L-BFGS stands in for
    torch.optim's, whose first use takes longer, importing the compiler, than a small fit does.
    """
    parameters = [parameter for parameter in steps if parameter.requires_grad and parameter.numel()]
    if not parameters or not max_iter:
        return
    start = parameters_to_vector(parameters).detach()
    step = parameters_to_vector(torch.ones_like(parameter) * steps[parameter] for parameter in parameters).detach()
    first: list[float] = []

    def move_to(position: np.ndarray) -> None:
        vector_to_parameters(start + step * start.new_tensor(position), parameters)

    @torch.enable_grad()
    def loss(position: np.ndarray) -> tuple[float, np.ndarray]:
        move_to(position)
        value = objective()
        if not value.isfinite():
            return REJECTED, np.zeros_like(position)
        if not first:
            first.append(value.item())
        gradients = torch.autograd.grad(value, parameters, materialize_grads=True)
        gradient = torch.cat([part.flatten() for part in gradients])
        return first[0] - value.item(), (-step * gradient).cpu().numpy()

    options = {"maxiter": max_iter, "gtol": GRADIENT_TOLERANCE, "ftol": GAIN_TOLERANCE, "maxcor": 30}
    with _scipy_blas().limit(limits=1):
        move_to(minimize(loss, np.zeros(len(start)), jac=True, method="L-BFGS-B", options=options).x)


@cache
def _scipy_blas() -> ThreadpoolController:
    """Between L-BFGS's tiny products its idle threads spin on torch's cores, which makes a fit four times as long."""
    return ThreadpoolController().select(prefix="libscipy_openblas")
