from torchcrowd.features.formulas.language import OPERATORS

__all__ = ["OPERATORS"]
