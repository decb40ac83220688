"""Settings of genetic feature selection and of the network ensemble."""

from dataclasses import dataclass
from typing import Literal, get_args

from torchcrowd.errors import InputError, listing
from torchcrowd.options import Options, check_range, option

Optimizer = Literal["nsga2", "spea", "spea2", "vega", "selfcomoga", "coevolution"]
Fusion = Literal["vote", "mean", "svm"]
Seeding = Literal["weights", "random"]

MAX_POPULATION = 5_000
MAX_NEURONS = 1_000
MAX_TRAINING_STEPS = 10_000


@dataclass(frozen=True, kw_only=True)
class GeneticOptions(Options):
    """The budget and operators of any genetic algorithm, and the two spaces that it searches."""

    population: int = option(50, "Candidates in each generation, over all islands.")
    generations: int = option(50, "Generations of the search, counting the first.")
    crossover: float = option(1.0, "Probability that two parents are mixed by uniform crossover.")
    mutation: float = option(1.0, "Expected number of bits flipped in each child.")
    archive_size: int = option(50, "Most candidates in SPEA's archive.")
    adaptation_interval: int = option(5, "Generations between the contests of islands (selfcomoga, coevolution).")
    island_penalty: float = option(0.1, "Share of its size that a losing island gives to the winner.")
    island_floor: float = option(0.1, "Share of its first size that an island always keeps.")
    search_folds: int = option(3, "Inner folds that score each candidate.")
    max_features: int | None = option(None, "Most features that --select genetic may keep. Default: 500.")
    seeding: Seeding = option(
        "weights", "First generation of --select genetic: from a linear model's weights, or random half-full masks."
    )
    tie_margin: float = option(
        1.0, "In --select genetic, a class that leads by fewer log odds shares the answer; 0 for plain accuracy."
    )
    max_neurons: int = option(50, "Widest hidden layer that --model ensemble tries; the narrowest has 2 neurons.")
    max_iterations: int = option(200, "Longest training that --model ensemble tries; the shortest has 2 iterations.")
    max_inputs: int = option(
        128, "Principal components that --model ensemble reads, beside the directions of the class means."
    )
    weight_decays: list[float] = option([1.0, 16.0], "Weight decays that --model ensemble tries.")

    def check_evolution(self) -> None:
        """Raise `InputError` for a value out of range."""
        check_range("population", self.population, 6, MAX_POPULATION)
        for name in ("generations", "archive_size", "adaptation_interval"):
            check_range(name, getattr(self, name), 1)
        for name in ("crossover", "island_penalty", "island_floor"):
            check_range(name, getattr(self, name), 0, 1)
        for name in ("mutation", "tie_margin"):
            check_range(name, getattr(self, name), 0)
        _check_choice("seeding", self.seeding, Seeding)
        check_range("search_folds", self.search_folds, 2)
        if self.max_features is not None:
            check_range("max_features", self.max_features, 1)
        check_range("max_neurons", self.max_neurons, 2, MAX_NEURONS)
        check_range("max_iterations", self.max_iterations, 2, MAX_TRAINING_STEPS)
        check_range("max_inputs", self.max_inputs, 1)
        if not len(self.weight_decays):
            raise InputError("--weight_decays is empty. List at least one value; [0] trains without decay.")
        for decay in self.weight_decays:
            check_range("weight_decays", decay, 0)


@dataclass(frozen=True, kw_only=True)
class EvolutionOptions(GeneticOptions):
    """One search: its algorithm, and how its networks are joined."""

    optimizer: Optimizer = option("nsga2", "Genetic algorithm of --select genetic and --model ensemble.")
    fusion: Fusion = option("mean", "How --model ensemble joins its networks.")

    def check_evolution(self) -> None:
        super().check_evolution()
        _check_choice("optimizer", self.optimizer, Optimizer)
        _check_choice("fusion", self.fusion, Fusion)


def _check_choice(name: str, value: str, choices: object) -> None:
    if value not in get_args(choices):
        raise InputError(f"--{name} {value} is unknown. Use one of {listing(get_args(choices))}.")
