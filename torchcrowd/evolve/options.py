"""Settings of genetic feature selection, the network ensemble and the formula search."""

from math import inf
from typing import Literal

from torchcrowd.errors import InputError
from torchcrowd.options import Options, option

Optimizer = Literal["nsga2", "spea", "spea2", "vega", "selfcomoga", "coevolution"]
Fusion = Literal["vote", "mean", "svm"]
Seeding = Literal["weights", "random"]
SpaceName = Literal["wide", "paper"]


class GeneticOptions(Options):
    """The budget and operators of any genetic algorithm, and the two spaces that it searches."""

    population: int = option(50, "Candidates in each generation, over all islands.", (6, 5_000))
    generations: int = option(50, "Generations of the search, counting the first.", (1, inf))
    crossover: float = option(
        1.0, "Probability that two parents are mixed by uniform crossover.", (0, 1)
    )
    mutation: float = option(1.0, "Expected number of bits flipped in each child.", (0, inf))
    archive_size: int = option(50, "Most candidates in SPEA's archive.", (1, inf))
    adaptation_interval: int = option(
        5, "Generations between the contests of islands (selfcomoga, coevolution).", (1, inf)
    )
    island_penalty: float = option(
        0.1, "Share of its size that a losing island gives to the winner.", (0, 1)
    )
    island_floor: float = option(
        0.1, "Share of its first size that an island always keeps.", (0, 1)
    )
    search_folds: int = option(3, "Inner folds that score each candidate.", (2, inf))
    max_features: int | None = option(
        None, "Most features that --select genetic may keep. Default: 500.", (1, inf)
    )
    seeding: Seeding = option(
        "weights",
        "First generation of --select genetic: from a linear model's weights, or random half-full "
        "masks.",
    )
    tie_margin: float = option(
        1.0,
        "In --select genetic, a class that leads by fewer log odds shares the answer; 0 for plain "
        "accuracy.",
        (0, inf),
    )
    max_neurons: int = option(
        50,
        "Widest hidden layer that --model ensemble tries; the narrowest has 2 neurons.",
        (2, 1_000),
    )
    max_iterations: int = option(200, "Longest training that --model ensemble tries.", (2, 10_000))
    max_inputs: int = option(
        128,
        "Most principal components that --model ensemble reads, beside the discriminants.",
        (1, inf),
    )
    weight_decays: list[float] = option(
        [1.0, 16.0],
        "Weight decays that --model ensemble tries; the wide space adds a quarter of each.",
        (0, inf),
    )
    network_space: SpaceName = option(
        "wide",
        "What --model ensemble searches: paper is every width and training length; wide takes "
        "fewer of those, and adds the learning rate, input noise and the number of inputs.",
    )
    max_networks: int = option(
        100,
        "--model ensemble stops before --generations once it has scored this many networks.",
        (1, inf),
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if not len(self.weight_decays):
            raise InputError(
                "--weight_decays is empty. List at least one value; [0] trains without decay."
            )


class EvolutionOptions(GeneticOptions):
    """One search: its algorithm, and how its networks are joined."""

    optimizer: Optimizer = option(
        "nsga2",
        "Genetic algorithm of --select genetic and --model ensemble. coevolution seeks accuracy "
        "alone, and gives one subset or network; the others also seek a small size.",
    )
    fusion: Fusion = option("mean", "How --model ensemble joins its networks.")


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
