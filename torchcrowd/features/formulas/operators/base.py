from torchcrowd.features.formulas.series import Constant, Operator, points_in

__all__ = ["Constant", "Operator", "points_in"]
