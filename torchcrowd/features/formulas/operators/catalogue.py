"""Every operator, by name."""

from torchcrowd.features.formulas.operators import (
    curves,
    filters,
    pointwise,
    spectra,
    statistics,
)
from torchcrowd.features.formulas.operators.base import Operator

OPERATORS: dict[str, Operator] = {
    member.name: member
    for module in (pointwise, statistics, curves, filters, spectra)
    for member in vars(module).values()
    if isinstance(member, Operator)
}
