"""The search: rounds of genetic programming, each looking for what the best few formulas so far lack."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import median_low

import numpy as np
import torch
from torch import Tensor

from torchcrowd.data.storage import Checkpoint
from torchcrowd.errors import InputError
from torchcrowd.evaluation.tree_protocol import FEATURE_COUNTS
from torchcrowd.evolve.formulas.fitness import TreeFitness, coarsened, rank_similarity
from torchcrowd.evolve.formulas.generation import CallScale, Generator
from torchcrowd.evolve.formulas.options import FormulaSearchOptions
from torchcrowd.evolve.formulas.variation import Breeder
from torchcrowd.features.formulas.evaluator import Evaluator
from torchcrowd.features.formulas.language import Formula, analyse, parse
from torchcrowd.parallel import Progress, no_progress

SIZE_PENALTY = 0.001  # macro-F that each operator must earn
SAME_NICHE = 0.92  # rank correlation above which only the fitter of two formulas survives

REDUNDANT = 0.95  # rank correlation with a chosen formula
SHORTLIST = 24
COMPANIONS_PER_PLACE = 16
LEAST_LEAD = 0.3  # a companion's lead over guessing, as a share of the best formula's

EVOLVING = "Evolving formulas"
TEAM = FEATURE_COUNTS[0]  # the first formulas are tuned as a set, since a reader may use no others
EVOLUTION_SPLITS, QUICK_SPLITS, THOROUGH_SPLITS = 48, 24, 192
ALONE_WEIGHT = 0.1  # once the tree is nearly right, a useless formula would otherwise outbreed a promising one
WINNERS_EACH_ROUND, MOST_WINNERS, RESERVE_SIZE = 32, 320, 1500
LEAST_ROUNDS = 6  # a tight budget drops the others, rather than leave every round too short to evolve
TREE_COST = 4_000  # operations per call that judging a formula is worth
EVOLVING_SHARE = 0.9  # of the time budget; the rest is for the final selection


@dataclass(frozen=True)
class SearchResult:
    """`alone` and `together` are [formulas]: the fitness of each, and of it with all before it."""

    formulas: list[Formula]
    alone: np.ndarray
    together: np.ndarray
    evaluated: int
    cut_short: str | None


class FormulaSearch:
    """`signals` are 1-D float32 tensors on one device; `labels` is [calls] of class positions.

    Between rounds it keeps the `team`, the `winners` of the rounds, and a `reserve` of formulas that are fit alone and
    unlike each other. The places after the team's are filled from the last two.
    """

    def __init__(
        self,
        signals: Sequence[Tensor],
        rate: int,
        labels: np.ndarray,
        groups: np.ndarray | None,
        options: FormulaSearchOptions,
        seed: int,
    ) -> None:
        self.signals = signals
        self.labels = labels
        self.groups = groups
        self.options = options
        self.seed = seed
        self.evaluator = Evaluator(signals, rate)
        self.scale = call_scale(self.evaluator, median_low(map(len, signals)))
        self.team = self.winners = self.reserve = Pool.empty(len(signals))
        self._precise = Evaluator([signal.double() for signal in signals], rate, cache_bytes=0)
        self._verdicts: dict[Formula, bool] = {}
        self.rounds_done = self.evaluated = 0
        self.work = self.seconds = 0.0
        self.cut_short: str | None = None

    def run(self, checkpoint: Path | None = None, progress: Progress = no_progress) -> SearchResult:
        """Every round is saved to `checkpoint`, and an interrupted search resumes there with the same result."""
        groups = None if self.groups is None else list(self.groups)
        identity = asdict(self.options), self.seed, self.scale.rate, self.labels.tolist(), groups, *self.signals
        saved = Checkpoint(checkpoint, *identity)
        self._restore(saved.load())
        self._started = time.monotonic() - self.seconds
        while self.rounds_done < self.options.rounds:
            if not (len(self.winners) >= self.options.count and self._is_past(1)):
                self._round(progress)
            self.rounds_done += 1
            self.seconds = time.monotonic() - self._started
            saved.save(self._state())
        total = self.options.rounds * self.options.generations
        progress(EVOLVING, total, total)
        return self._result(progress)

    def measure(self, formulas: list[Formula], fitness: TreeFitness) -> Pool:
        values = coarsened(self.evaluator(formulas).cpu().numpy())
        costs = sum(analyse(formula, self.scale.rate, self.scale.samples).cost for formula in formulas)
        self.evaluated += len(formulas)
        self.work += (costs * sum(map(len, self.signals)) + TREE_COST * values.size) / 1e9
        return Pool(formulas, values, fitness(values))

    def is_sound(self, formula: Formula, values: np.ndarray) -> bool:
        """Whether float64 gives the same values: if not, the formula measures rounding error."""
        if formula not in self._verdicts:
            precise = self._precise([formula])[0].cpu().numpy()
            low, high = np.quantile(values, [0.02, 0.98])
            agreeing = np.abs(precise - values) < 0.005 * (high - low)
            self._verdicts[formula] = bool(agreeing.mean() >= 0.98 and np.isfinite(precise).all())
        return self._verdicts[formula]

    def _round(self, progress: Progress) -> None:
        """Evolve a formula to join the team; once that is full, to replace each member in turn."""
        rng = np.random.default_rng([self.seed, self.rounds_done])
        size = min(TEAM, self.options.count)
        members = range(len(self.team))
        staying = [row for row in members if len(members) < size or row != self.rounds_done % size]
        population = self._evolve(self.team.values[staying], rng, progress)
        winners = self.winners + population[range(min(len(population), WINNERS_EACH_ROUND))]
        latest = winners[range(len(winners))[-MOST_WINNERS:]]
        self.winners = (latest + self.team).usable()
        selector = self._selector(self.winners, rng)
        chosen = selector.extend(self._team_rows(self.winners), min(len(self.team) + 1, size))
        self.team = self.winners[selector.improve(chosen)]

    def _evolve(self, chosen: np.ndarray, rng: np.random.Generator, progress: Progress) -> Pool:
        """The last generation, fittest first, of formulas that add to the `chosen` values, [formulas, calls]."""
        options = self.options
        fitness = TreeFitness(self.labels, self.groups, EVOLUTION_SPLITS, rng)
        breeder = Breeder(Generator(self.scale, rng), options.max_operators, options.max_cost)
        population, merits = Pool.empty(len(self.signals)), np.zeros(0)
        budget_share = min(1, (self.rounds_done + 1) / min(options.rounds, LEAST_ROUNDS))
        for generation in range(options.generations):
            if generation and self._is_past(budget_share):
                break
            children = self.measure(breeder.offspring(population.formulas, options.population), fitness)
            self.reserve += children.usable()
            if len(self.reserve) > 2 * RESERVE_SIZE:
                self.reserve = self.reserve.fittest(RESERVE_SIZE)
            if generation == options.generations * 2 // 3:  # any earlier, old winners would crowd out new ideas
                children += self.winners
            together = fitness(children.values, chosen) if len(chosen) else children.alone
            population += children
            merits = np.r_[merits, together + ALONE_WEIGHT * children.alone - children.penalty]
            rows = population.survivors(merits, options.population)
            population, merits = population[rows], merits[rows]
            done = self.rounds_done * options.generations + generation + 1
            progress(EVOLVING, done, options.rounds * options.generations)
        return population

    def _result(self, progress: Progress) -> SearchResult:
        count = self.options.count
        pool = (self.winners + self.reserve.fittest(RESERVE_SIZE)).usable()
        selector = self._selector(pool, np.random.default_rng([self.seed, self.options.rounds]))
        team = selector.extend(self._team_rows(pool), min(TEAM, count))
        chosen = selector.extend([], len(team), among=team)
        if not chosen:
            raise InputError("No formula has a finite value that varies over the calls. Check for silent recordings.")
        companions = selector.companions(chosen, count)
        for wanted in range(len(chosen) + 1, count + 1):
            chosen = selector.extend(chosen, wanted, among=companions)
            progress("Choosing formulas", wanted, count)
        values, fitness = pool.values[chosen], selector.thorough
        together = np.concatenate([fitness(values[[row]], values[:row]) for row in range(len(chosen))])
        return SearchResult(pool[chosen].formulas, fitness(values), together, self.evaluated, self.cut_short)

    def _selector(self, pool: Pool, rng: np.random.Generator) -> ForwardSelection:
        quick, thorough = (TreeFitness(self.labels, self.groups, n, rng) for n in (QUICK_SPLITS, THOROUGH_SPLITS))
        return ForwardSelection(pool, quick, thorough, self.is_sound)

    def _team_rows(self, pool: Pool) -> list[int]:
        return [pool.formulas.index(formula) for formula in self.team.formulas]

    def _is_past(self, share: float) -> bool:
        """Whether this share of either budget is spent; the caller then leaves work undone."""
        if self.work >= share * self.options.work_budget:
            self.cut_short = self.cut_short or "work_budget"
            return True
        seconds = self.options.time_budget
        if seconds is not None and time.monotonic() - self._started >= share * EVOLVING_SHARE * seconds:
            self.cut_short = "time_budget"
            return True
        return False

    def _state(self) -> dict:
        pools = [pool.export_state() for pool in (self.team, self.winners, self.reserve)]
        return {"pools": pools, "counters": [self.rounds_done, self.evaluated, self.work, self.seconds, self.cut_short]}

    def _restore(self, state: dict | None) -> None:
        if state is not None:
            self.team, self.winners, self.reserve = map(Pool.from_state, state["pools"])
            self.rounds_done, self.evaluated, self.work, self.seconds, self.cut_short = state["counters"]


@dataclass(frozen=True)
class Pool:
    """`values` is [formulas, calls]; `alone` is [formulas], the fitness of each on its own."""

    formulas: list[Formula]
    values: np.ndarray
    alone: np.ndarray

    @classmethod
    def empty(cls, calls: int) -> Pool:
        return cls([], np.zeros((0, calls), dtype=np.float32), np.zeros(0))

    @classmethod
    def from_state(cls, state: list) -> Pool:
        texts, values, alone = state
        return cls(list(map(parse, texts)), values, alone)

    def export_state(self) -> list:
        return [[formula.text for formula in self.formulas], self.values, self.alone]

    def __len__(self) -> int:
        return len(self.formulas)

    def __getitem__(self, rows: Iterable[int]) -> Pool:
        rows = list(rows)
        return Pool([self.formulas[row] for row in rows], self.values[rows], self.alone[rows])

    def __add__(self, other: Pool) -> Pool:
        return Pool(self.formulas + other.formulas, np.r_[self.values, other.values], np.r_[self.alone, other.alone])

    @property
    def penalty(self) -> np.ndarray:
        return SIZE_PENALTY * np.array([formula.size for formula in self.formulas])

    def usable(self) -> Pool:
        """Each formula once, and only those that are finite on every call and not the same on all."""
        is_usable = np.isfinite(self.alone) & (self.values != self.values[:, :1]).any(1)
        return self[{self.formulas[row]: row for row in np.flatnonzero(is_usable).tolist()}.values()]

    def fittest(self, count: int) -> Pool:
        """The `count` that are best alone, no two of them alike."""
        return self[self.survivors(self.alone - self.penalty, count)]

    def survivors(self, merits: np.ndarray, count: int) -> list[int]:
        """The rows of the `count` best, best first, skipping any that ranks the calls much like a better one."""
        is_similar = rank_similarity(self.values) > SAME_NICHE
        is_covered = np.zeros(len(self), dtype=bool)
        kept: list[int] = []
        for row in np.argsort(-merits, kind="stable"):
            if len(kept) < count and not is_covered[row]:
                kept.append(int(row))
                is_covered |= is_similar[row]
        return kept


class ForwardSelection:
    """Forward selection, by rows of `pool`. A quick fitness makes a shortlist, which a thorough one then ranks.

    `is_sound(formula, values)` may be slow: it is asked only about a formula that is about to be chosen.
    """

    def __init__(
        self, pool: Pool, quick: TreeFitness, thorough: TreeFitness, is_sound: Callable[[Formula, np.ndarray], bool]
    ) -> None:
        self.pool = pool
        self.quick = quick
        self.thorough = thorough
        self.is_sound = is_sound
        self.is_redundant = rank_similarity(pool.values) > REDUNDANT

    def extend(self, chosen: list[int], count: int, among: list[int] | None = None) -> list[int]:
        """`chosen`, followed by the best additions up to `count`, or until there are none."""
        chosen = list(chosen)
        while len(chosen) < count and (row := self._best_addition(chosen, among)) is not None:
            chosen.append(row)
        return chosen

    def companions(self, team: list[int], places: int) -> list[int]:
        """The rows that may fill the places after `team`: useful alone, and of those the best beside it.

        Without the first condition the winners would be noise, which a tree never uses and so cannot be misled by.
        """
        alone = self.pool.alone
        chance = 1 / (self.quick.labels.max() + 1)
        useful = chance + LEAST_LEAD * (alone.max() - chance)
        enough = np.sort(alone)[-4 * places :][0]  # leaves four rivals for each place
        rows = np.flatnonzero(alone >= min(useful, enough)).tolist()
        return self._ranked(rows, team, self.quick)[: COMPANIONS_PER_PLACE * places]

    def improve(self, chosen: list[int]) -> list[int]:
        """Offer each place in turn to the formula that best completes the others."""
        for _ in range(len(chosen)):
            holder, *others = chosen
            rivals = [holder, *self._shortlist(others, None)]
            chosen = [*others, next(row for row in self._ranked(rivals, others, self.thorough) if self._sound(row))]
        return chosen

    def _best_addition(self, chosen: list[int], among: list[int] | None) -> int | None:
        rows = list(range(len(self.pool))) if among is None else among
        while shortlist := self._shortlist(chosen, rows):
            for row in self._ranked(shortlist, chosen, self.thorough):
                if self._sound(row):
                    return row
            rows = [row for row in rows if row not in shortlist]
        return None

    def _shortlist(self, chosen: list[int], among: list[int] | None) -> list[int]:
        """Near copies of chosen formulas come in only when nothing else is left."""
        rows = np.setdiff1d(np.arange(len(self.pool)) if among is None else np.array(among, dtype=int), chosen)
        novel = rows[~self.is_redundant[chosen][:, rows].any(0)]
        return self._ranked((novel if len(novel) else rows).astype(int).tolist(), chosen, self.quick)[:SHORTLIST]

    def _ranked(self, rows: list[int], chosen: list[int], fitness: TreeFitness) -> list[int]:
        candidates = self.pool[rows]
        merits = fitness(candidates.values, self.pool.values[chosen]) - candidates.penalty
        return [rows[place] for place in np.argsort(-merits, kind="stable")]

    def _sound(self, row: int) -> bool:
        return self.is_sound(self.pool.formulas[row], self.pool.values[row])


def call_scale(evaluator: Evaluator, samples: int) -> CallScale:
    shares = (0.02, 0.1, 0.3, 0.5, 0.7, 0.9, 0.98)
    rolloffs = evaluator([parse(f"Rolloff(Fft(x), {share})") for share in shares]).cpu()
    frequencies = rolloffs.nanquantile(torch.tensor([0.1, 0.5, 0.9]), dim=1).flatten().tolist()
    return CallScale(evaluator.rate, samples, tuple(frequency for frequency in frequencies if frequency > 0))
