"""Settings of the formula search."""

from dataclasses import dataclass

from torchcrowd.options import Options, option


@dataclass(frozen=True, kw_only=True)
class FormulaSearchOptions(Options):
    count: int = option(20, "Formulas to hand back, best first.", (1, 200))
    rounds: int = option(
        16,
        "Separate evolutions. Each after the first looks for what the best formulas so far lack.",
        (1, 1_000),
    )
    generations: int = option(16, "Generations in each round, counting the first.", (1, 100_000))
    population: int = option(64, "New formulas in each generation.", (4, 5_000))
    max_operators: int = option(10, "Most operators in a formula.", (1, 32))
    max_cost: float = option(
        60.0, "Most work in a formula, in operations per sample.", (10, 20_000)
    )
    robust: bool = option(
        True,
        "Evolve only formulas that ignore level and keep their units, favour those that survive "
        "noise and shifted boundaries, and prune them. The parrot paper did none of this.",
    )
    calls_per_class: int = option(
        100, "The search uses at most this many calls of each class, drawn at random.", (2, 100_000)
    )
    work_budget: float = option(
        600.0,
        "Billions of operations to which the search is shortened. Unlike seconds, they are the "
        "same in each run.",
        (0, 1_000_000_000),
    )
    time_budget: float | None = option(
        None,
        "Seconds to which the search is shortened; the result then varies by run.",
        (0, 10_000_000),
    )
