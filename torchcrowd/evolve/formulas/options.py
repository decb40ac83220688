"""Settings of the formula search."""

from dataclasses import dataclass

from torchcrowd.options import Options, check_range, option

RANGES = {
    "count": (1, 200),
    "rounds": (1, 1_000),
    "generations": (1, 100_000),
    "population": (4, 5_000),
    "max_operators": (1, 32),
    "max_cost": (10, 20_000),
    "calls_per_class": (2, 100_000),
    "work_budget": (0, 10**9),
    "time_budget": (0, 10**7),
}


@dataclass(frozen=True, kw_only=True)
class FormulaSearchOptions(Options):
    count: int = option(20, "Formulas to hand back, best first.")
    rounds: int = option(16, "Separate evolutions. Each after the first looks for what the best formulas so far lack.")
    generations: int = option(16, "Generations in each round, counting the first.")
    population: int = option(64, "New formulas in each generation.")
    max_operators: int = option(10, "Most operators in a formula.")
    max_cost: float = option(60.0, "Most work in a formula, in operations per sample.")
    calls_per_class: int = option(100, "The search uses at most this many calls of each class, drawn at random.")
    work_budget: float = option(
        600.0, "Billions of operations to which the search is shortened. Unlike seconds, they are the same in each run."
    )
    time_budget: float | None = option(None, "Seconds to which the search is shortened; the result then varies by run.")

    def __post_init__(self) -> None:
        for name, (low, high) in RANGES.items():
            if (value := getattr(self, name)) is not None:
                check_range(name, value, low, high)
