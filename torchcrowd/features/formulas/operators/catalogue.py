"""Every operator, by name."""

from torchcrowd.features.formulas.operators import (
    curves,
    filters,
    frames,
    periodicity,
    pointwise,
    positions,
    spectra,
    statistics,
)
from torchcrowd.features.formulas.operators.base import Operator

OPERATORS: dict[str, Operator] = {
    member.name: member
    for module in (pointwise, statistics, positions, curves, frames, filters, spectra, periodicity)
    for member in vars(module).values()
    if isinstance(member, Operator)
}
