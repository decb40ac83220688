"""The search: rounds of genetic programming, each looking for what the best formulas lack."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import median_low
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchcrowd.data.storage import Checkpoint
from torchcrowd.errors import InputError
from torchcrowd.evolve.formulas.breeding import Breeder, CallScale, plain_formulas
from torchcrowd.evolve.formulas.fitness import (
    TEAM,
    TreeFitness,
    coarsened,
    degraded,
    rank_similarity,
    rows_to_copy,
)
from torchcrowd.evolve.options import FormulaSearchOptions
from torchcrowd.features.formulas.formula_set import Evaluator
from torchcrowd.features.formulas.language import Formula, analyse, parse
from torchcrowd.parallel import Progress, no_progress

EVOLVING = "Evolving formulas"
EVOLUTION_SPLITS, QUICK_SPLITS, THOROUGH_SPLITS = 48, 24, 192
# Once the tree is nearly right, a useless formula would otherwise outbreed a promising one.
ALONE_WEIGHT = 0.1
WINNERS_EACH_ROUND, MAX_WINNERS, RESERVE_SIZE = 32, 320, 1500
MIN_ROUNDS = 6  # a tight budget drops the others, rather than leave every round too short to evolve
TREE_COST = 4_000  # operations per call that judging a formula is worth
# Times the usual size penalty: pruning cannot undo operators that have evolved to need each other.
ROBUST_PARSIMONY = 5
DISTANT_GAIN = 0.01  # at which a robust formula must still give the same values
EVOLVING_SHARE = 0.9  # of the time budget; the rest is for the final selection

SIZE_PENALTY = 0.001  # macro-F that each operator must earn
SAME_NICHE = 0.92  # rank correlation above which only the fitter of two formulas survives

REDUNDANT = 0.95  # rank correlation with a chosen formula
SHORTLIST = 24
COMPANIONS_PER_PLACE = 16
MIN_LEAD = 0.3  # a companion's lead over guessing, as a share of the best formula's

# The macro-F that a shorter formula may lose, beside the team and alone, and still count as fit.
NEAR_TOGETHER, NEAR_ALONE = 0.005, 0.02


class SearchResult(NamedTuple):
    """`alone` and `together` are [formulas]: the fitness of each, and of it with all before it."""

    formulas: list[Formula]
    alone: np.ndarray
    together: np.ndarray


class FormulaSearch:
    """`signals` are 1-D float32 tensors on one device; `labels` is [calls] of class positions.

    Between rounds it keeps the `team`, the `winners` of the rounds, and a `reserve` of formulas
    that are fit alone and unlike each other. The places after the team's are filled from the last
    two. A robust search adds degraded copies of the `copied` calls to `signals`.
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
        self.scale = call_scale(Evaluator(signals, rate), median_low(map(len, signals)))
        self.copied = None
        if options.robust:
            rng = np.random.default_rng([seed, options.rounds + 1])
            self.copied = rows_to_copy(labels, rng)
            signals = [*signals, *degraded([signals[row] for row in self.copied], rng)]
        self.signals = signals
        self.labels = labels
        self.groups = groups
        self.options = options
        self.seed = seed
        self.evaluator = Evaluator(signals, rate)
        self.team = self.winners = self.reserve = Pool.empty(len(signals))
        gain = DISTANT_GAIN if options.robust else 1.0
        in_float64 = [gain * signal.double() for signal in signals]
        self._precise = Evaluator(in_float64, rate, cache_bytes=0)
        self._soundness: dict[Formula, bool] = {}
        self.rounds_done = self.evaluated = 0
        self.work = 0.0
        self.cut_short: str | None = None

    def run(
        self, checkpoint: str | Path | None = None, progress: Progress = no_progress
    ) -> SearchResult:
        """Each round is saved to `checkpoint`, from which a search resumes to the same result."""
        options = self.options
        groups = None if self.groups is None else list(self.groups)
        problem = (self.scale.rate, self.labels.tolist(), groups, *self.signals)
        saved = Checkpoint(checkpoint, asdict(options), self.seed, *problem)
        seconds = 0.0
        if state := saved.load():
            self.team, self.winners, self.reserve = map(Pool.from_state, state["pools"])
            self.rounds_done, self.evaluated, self.work, seconds, self.cut_short = state["counters"]
        self._started = time.monotonic() - seconds
        while self.rounds_done < options.rounds:
            if len(self.winners) < options.count or not self._is_past(1):
                self._round(progress)
            self.rounds_done += 1
            seconds = time.monotonic() - self._started
            pools = [pool.export_state() for pool in (self.team, self.winners, self.reserve)]
            counters = [self.rounds_done, self.evaluated, self.work, seconds, self.cut_short]
            saved.save({"pools": pools, "counters": counters})
        total = options.rounds * options.generations
        progress(EVOLVING, total, total)
        return self._result(progress)

    def measure(self, formulas: list[Formula], fitness: TreeFitness) -> Pool:
        values = coarsened(self.evaluator(formulas).cpu().numpy())
        return Pool(formulas, values, fitness(values))

    def is_sound(self, formula: Formula, values: np.ndarray) -> bool:
        """Whether float64 gives the same values: if not, the formula measures rounding error.

        A robust search also lowers the level, which catches the floor of a logarithm.
        """
        if formula not in self._soundness:
            precise = self._precise([formula])[0].cpu().numpy()
            low, high = np.quantile(values, [0.02, 0.98])
            agreeing = np.abs(precise - values) < 0.005 * (high - low)
            self._soundness[formula] = bool(agreeing.mean() >= 0.98 and np.isfinite(precise).all())
        return self._soundness[formula]

    def _round(self, progress: Progress) -> None:
        """Evolve a formula to join the team; once that is full, to replace each member in turn."""
        rng = np.random.default_rng([self.seed, self.rounds_done])
        size = min(TEAM, self.options.count)
        members = range(len(self.team))
        staying = [row for row in members if len(members) < size or row != self.rounds_done % size]
        population = self._evolve(self.team.values[staying], rng, progress)
        winners = self.winners + population[:WINNERS_EACH_ROUND]
        self.winners = (winners[-MAX_WINNERS:] + self.team).usable()
        selector = self._selector(self.winners, rng)
        chosen = selector.extend(self._team_rows(self.winners), min(len(self.team) + 1, size))
        self.team = self.winners[selector.improve(chosen)]

    def _evolve(self, chosen: np.ndarray, rng: np.random.Generator, progress: Progress) -> Pool:
        """The last generation, fittest first, of formulas that add to the `chosen` values."""
        options = self.options
        fitness = self._fitness(EVOLUTION_SPLITS, rng)
        breeder = Breeder(self.scale, rng, options)
        population, merits = Pool.empty(len(self.signals)), np.zeros(0)
        parsimony = ROBUST_PARSIMONY if options.robust else 1
        budget_share = min(1, (self.rounds_done + 1) / min(options.rounds, MIN_ROUNDS))
        for generation in range(options.generations):
            if generation and self._is_past(budget_share):
                break
            offspring = breeder.offspring(population.formulas, options.population)
            children = self.measure(offspring, fitness)
            self._charge(children)
            self.reserve += children.usable()
            if len(self.reserve) > 2 * RESERVE_SIZE:
                self.reserve = self.reserve.fittest()
            # Any earlier, old winners would crowd out new ideas.
            if generation == options.generations * 2 // 3:
                children += self.winners
            together = fitness(children.values, chosen) if len(chosen) else children.alone
            population += children
            merit = together + ALONE_WEIGHT * children.alone - parsimony * children.penalty
            merits = np.r_[merits, merit]
            rows = population.survivors(merits, options.population)
            population, merits = population[rows], merits[rows]
            done = self.rounds_done * options.generations + generation + 1
            progress(EVOLVING, done, options.rounds * options.generations)
        return population

    def _result(self, progress: Progress) -> SearchResult:
        count = self.options.count
        rng = np.random.default_rng([self.seed, self.options.rounds])
        pool = (self.winners + self.reserve.fittest()).usable()
        selector = self._selector(pool, rng)
        team = selector.extend(self._team_rows(pool), min(TEAM, count))
        chosen = selector.extend([], len(team), among=team)
        if not chosen:
            raise InputError(
                "No formula has a finite value that varies over the calls. Check for silent "
                "recordings."
            )
        companions = selector.companions(chosen, count)
        for wanted in range(len(chosen) + 1, count + 1):
            chosen = selector.extend(chosen, wanted, among=companions)
            progress("Choosing formulas", wanted, count)
        best = self._pruned(pool[chosen], selector, rng) if self.options.robust else pool[chosen]
        values, fitness = best.values, selector.thorough
        together = [fitness(values[[row]], values[:row])[0] for row in range(len(best))]
        return SearchResult(best.formulas, fitness(values), np.array(together))

    def _pruned(self, chosen: Pool, selector: ForwardSelection, rng: np.random.Generator) -> Pool:
        """Each formula without the operators that earn nothing, or a plain one that is as fit."""
        breeder = Breeder(self.scale, rng, self.options)
        allowed = list(filter(breeder.allows, plain_formulas(self.scale)))
        plain = self.measure(allowed, selector.quick)
        for position in range(len(chosen)):
            while True:
                prunings = self.measure(breeder.prunings(chosen.formulas[position]), selector.quick)
                shorter = selector.stand_in(chosen, position, (plain + prunings).usable())
                if shorter is None:
                    break
                chosen = chosen[:position] + shorter + chosen[position + 1 :]
        return chosen

    def _fitness(self, splits: int, rng: np.random.Generator) -> TreeFitness:
        return TreeFitness(self.labels, self.groups, splits, rng, self.copied)

    def _selector(self, pool: Pool, rng: np.random.Generator) -> ForwardSelection:
        quick = self._fitness(QUICK_SPLITS, rng)
        thorough = self._fitness(THOROUGH_SPLITS, rng)
        return ForwardSelection(pool, quick, thorough, self.is_sound)

    def _team_rows(self, pool: Pool) -> list[int]:
        return [pool.formulas.index(formula) for formula in self.team.formulas]

    def _charge(self, tried: Pool) -> None:
        rate, samples, _ = self.scale
        cost = sum(analyse(formula, rate, samples).cost for formula in tried.formulas)
        self.work += (cost * sum(map(len, self.signals)) + TREE_COST * tried.values.size) / 1e9
        self.evaluated += len(tried)

    def _is_past(self, share: float) -> bool:
        """Whether this share of either budget is spent; the caller then leaves work undone."""
        if self.work >= share * self.options.work_budget:
            self.cut_short = self.cut_short or "work_budget"
            return True
        seconds = self.options.time_budget
        elapsed = time.monotonic() - self._started
        if seconds is not None and elapsed >= share * EVOLVING_SHARE * seconds:
            self.cut_short = "time_budget"
            return True
        return False


def call_scale(evaluator: Evaluator, samples: int) -> CallScale:
    shares = (0.02, 0.1, 0.3, 0.5, 0.7, 0.9, 0.98)
    rolloffs = evaluator([parse(f"Rolloff(Fft(x), {share})") for share in shares]).cpu()
    frequencies = rolloffs.nanquantile(torch.tensor([0.1, 0.5, 0.9]), dim=1)
    return CallScale(evaluator.rate, samples, tuple(frequencies[frequencies > 0].tolist()))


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

    def __getitem__(self, rows: Iterable[int] | slice) -> Pool:
        rows = list(range(len(self))[rows] if isinstance(rows, slice) else rows)
        return Pool([self.formulas[row] for row in rows], self.values[rows], self.alone[rows])

    def __add__(self, other: Pool) -> Pool:
        return Pool(
            self.formulas + other.formulas,
            np.r_[self.values, other.values],
            np.r_[self.alone, other.alone],
        )

    @property
    def penalty(self) -> np.ndarray:
        return SIZE_PENALTY * np.array([formula.size for formula in self.formulas])

    def usable(self) -> Pool:
        """Each formula once, if it is finite on every call and is not constant."""
        is_usable = np.isfinite(self.alone) & (self.values != self.values[:, :1]).any(1)
        row_of = {self.formulas[row]: row for row in np.flatnonzero(is_usable).tolist()}
        return self[row_of.values()]

    def fittest(self) -> Pool:
        """The `RESERVE_SIZE` that are best alone, no two of them alike."""
        return self[self.survivors(self.alone - self.penalty, RESERVE_SIZE)]

    def survivors(self, merits: np.ndarray, count: int) -> list[int]:
        """The `count` best rows, in order, but none that ranks the calls like a better one."""
        is_similar = rank_similarity(self.values) > SAME_NICHE
        is_covered = np.zeros(len(self), dtype=bool)
        kept: list[int] = []
        for row in np.argsort(-merits, kind="stable"):
            if len(kept) < count and not is_covered[row]:
                kept.append(int(row))
                is_covered |= is_similar[row]
        return kept


@dataclass
class ForwardSelection:
    """Forward selection of rows of `pool`: a quick fitness shortlists, and a thorough one ranks.

    `is_sound(formula, values)` may be slow: it is asked only about a formula that is about to be
    chosen.
    """

    pool: Pool
    quick: TreeFitness
    thorough: TreeFitness
    is_sound: Callable[[Formula, np.ndarray], bool]

    def __post_init__(self) -> None:
        self.is_redundant = rank_similarity(self.pool.values) > REDUNDANT

    def extend(self, chosen: list[int], count: int, among: list[int] | None = None) -> list[int]:
        """`chosen`, followed by the best additions up to `count`, or until there are none."""
        chosen = list(chosen)
        rows = set(range(len(self.pool)) if among is None else among)
        while len(chosen) < count and (shortlist := self._shortlist(chosen, rows)):
            if (best := self._best_sound(shortlist, chosen)) is None:
                rows -= set(shortlist)
            else:
                chosen.append(best)
        return chosen

    def companions(self, team: list[int], places: int) -> list[int]:
        """The rows that may fill the places after `team`: useful alone, and best beside it.

        Without the first condition the winners would be noise, which a tree never uses and so
        cannot be misled by.
        """
        alone = self.pool.alone
        chance = 1 / (self.quick.labels.max() + 1)
        useful = chance + MIN_LEAD * (alone.max() - chance)
        enough = np.sort(alone)[-4 * places :][0]  # leaves four rivals for each place
        rows = np.flatnonzero(alone >= min(useful, enough)).tolist()
        return self._ranked(rows, team, self.quick)[: COMPANIONS_PER_PLACE * places]

    def improve(self, chosen: list[int]) -> list[int]:
        """Offer each place in turn to the formula that best completes the others."""
        for _ in range(len(chosen)):
            holder, *others = chosen
            rivals = [holder, *self._shortlist(others, set(range(len(self.pool))))]
            best = self._best_sound(rivals, others)
            chosen = [*others, holder if best is None else best]
        return chosen

    def stand_in(self, chosen: Pool, position: int, rivals: Pool) -> Pool | None:
        """The best shorter rival that is as fit as `chosen[position]`, alone and beside the team.

        It may not be a near copy of another chosen formula, unless the holder of the place is too.
        """
        holder = chosen[[position]]
        others = [row for row in range(len(chosen)) if row != position]
        shorter = [
            row
            for row, rival in enumerate(rivals.formulas)
            if rival.size < holder.formulas[0].size and rival not in chosen.formulas
        ]
        field = holder + rivals[shorter]  # the holder stays in row 0
        similarity = rank_similarity((field + chosen[others]).values)
        is_copy = similarity[: len(field), len(field) :].max(1, initial=0) > REDUNDANT
        field = field[np.flatnonzero(~is_copy | is_copy[0])]
        alone = self.thorough(field.values)
        field = field[np.flatnonzero(alone >= alone[0] - NEAR_ALONE)]
        if len(field) == 1:
            return None
        team = chosen.values[[row for row in others if row < TEAM]]
        together = self.thorough(field.values, team)
        for row in np.argsort(field.penalty - together, kind="stable"):
            is_near = row > 0 and together[row] >= together[0] - NEAR_TOGETHER
            if is_near and self.is_sound(field.formulas[row], field.values[row]):
                return field[[row]]
        return None

    def _best_sound(self, rows: list[int], chosen: list[int]) -> int | None:
        for row in self._ranked(rows, chosen, self.thorough):
            if self.is_sound(self.pool.formulas[row], self.pool.values[row]):
                return row
        return None

    def _shortlist(self, chosen: list[int], among: set[int]) -> list[int]:
        """Near copies of chosen formulas come in only when nothing else is left."""
        rows = sorted(among.difference(chosen))
        novel = sorted(among.difference(chosen, self.is_redundant[chosen].nonzero()[1]))
        return self._ranked(novel or rows, chosen, self.quick)[:SHORTLIST]

    def _ranked(self, rows: list[int], chosen: list[int], fitness: TreeFitness) -> list[int]:
        candidates = self.pool[rows]
        merits = fitness(candidates.values, self.pool.values[chosen]) - candidates.penalty
        return [rows[k] for k in np.argsort(-merits, kind="stable")]
