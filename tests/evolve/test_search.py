import pickle
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pymoo.indicators.hv import HV
from pymoo.problems import get_problem

from torchcrowd.data.storage import Checkpoint
from torchcrowd.evolve.ensemble import decode_genes, gene_bits
from torchcrowd.evolve.ga import (
    SPEA,
    IslandModel,
    cluster_medoids,
    draw_by_rank,
    draw_by_tournament,
    draw_in_proportion,
    held_the_best,
    pareto_front,
    resize,
    run_search,
    share_of_front,
    strength_fitness,
)
from torchcrowd.evolve.options import EvolutionOptions
from torchcrowd.evolve.selector import CountRepair

MULTI_OBJECTIVE = ["nsga2", "spea", "spea2", "vega", "selfcomoga"]
OPTIMIZERS = [*MULTI_OBJECTIVE, "coevolution"]


def random_bits(count, bits, seed=0):
    return np.random.default_rng(seed).random((count, bits)) < 0.5


def zdt(name, variables=10):
    problem = get_problem(name, n_var=variables)
    return lambda genomes: problem.evaluate(decode_genes(genomes, [256] * variables) / 255)


class Counted:
    def __init__(self, objective):
        self.objective, self.seen = objective, []

    def __call__(self, genomes):
        self.seen += list(genomes.copy())
        return self.objective(genomes)


@pytest.mark.parametrize("name", ["zdt1", "zdt2", "zdt3"])
@pytest.mark.parametrize("optimizer", MULTI_OBJECTIVE)
def test_each_algorithm_beats_random_search_by_hypervolume(optimizer, name):
    objective, volume = zdt(name), HV(ref_point=np.array([1.1, 7.0]))
    history = run_search(
        objective,
        random_bits(36, 80),
        EvolutionOptions(optimizer=optimizer, generations=30),
        seed=0,
    )
    assert volume(history.costs[history.front]) > volume(
        objective(random_bits(36 * 30, 80, seed=1))
    )


def test_coevolution_beats_random_search_on_one_objective():
    def objective(genomes):
        return zdt("zdt1")(genomes)[:, ::-1]

    history = run_search(
        objective,
        random_bits(36, 80),
        EvolutionOptions(optimizer="coevolution", generations=30),
        seed=0,
    )
    assert history.costs[history.front, 0].tolist() == [history.costs[:, 0].min()]
    assert history.costs[:, 0].min() < 0.5 * objective(random_bits(36 * 30, 80, seed=1))[:, 0].min()


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_a_restart_gives_the_same_front_and_scores_nothing_twice(optimizer, tmp_path):
    def search(generations, path):
        objective = Counted(zdt("zdt1"))
        options = EvolutionOptions(
            optimizer=optimizer, generations=generations, adaptation_interval=2
        )
        return run_search(
            objective, random_bits(18, 80), options, seed=3, checkpoint=Checkpoint(path)
        ), objective.seen

    (whole, all_seen), (again, _) = search(6, None), search(6, None)
    (_, early), (resumed, late) = search(3, tmp_path / "search"), search(6, tmp_path / "search")
    for other in (again, resumed):
        np.testing.assert_array_equal(other.genomes[other.front], whole.genomes[whole.front])
        np.testing.assert_array_equal(other.costs, whole.costs)
    np.testing.assert_array_equal(early + late, all_seen)


def test_a_checkpoint_of_other_inputs_is_ignored(tmp_path):
    Checkpoint(tmp_path / "search", 1).save({"done": 3})
    assert Checkpoint(tmp_path / "search", 1).load() == {"done": 3}
    assert Checkpoint(tmp_path / "search", 2).load() is None


def test_a_pickle_in_place_of_a_checkpoint_is_ignored_and_not_run(tmp_path):
    class Marker:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    (tmp_path / "search").write_bytes(pickle.dumps(Marker()))
    assert Checkpoint(tmp_path / "search", 1).load() is None
    assert not (tmp_path / "ran").exists()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_three_features_and_a_constant_objective(optimizer):
    objective = Counted(lambda genomes: np.ones((len(genomes), 2)))
    options = EvolutionOptions(optimizer=optimizer, generations=12)
    history = run_search(objective, random_bits(50, 3), options, seed=0, repair=CountRepair(3))
    assert len(objective.seen) <= 7 and all(mask.any() for mask in objective.seen)
    assert len(history.front) == 1


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_every_candidate_is_within_the_cap(optimizer):
    objective = Counted(lambda genomes: np.column_stack([-genomes.sum(1), genomes.sum(1)]) / 5)
    options = EvolutionOptions(optimizer=optimizer, generations=7)
    run_search(objective, random_bits(18, 1000), options, seed=0, repair=CountRepair(5))
    assert len(objective.seen) > 50 and all(1 <= mask.sum() <= 5 for mask in objective.seen)


def test_the_papers_table_3_has_four_dominated_rows():
    neurons = [10, 12, 13, 24, 14, 11, 29, 39, 15, 23]
    accuracy = np.array([10.88, 29.49, 30.34, 33.38, 33.69, 15.88, 35.38, 32.02, 15.44, 27.89])
    assert (pareto_front(np.column_stack([-accuracy, neurons])) + 1).tolist() == [7, 5, 3, 2, 6, 1]


@given(st.lists(st.tuples(st.integers(0, 5), st.integers(0, 5)), min_size=1, max_size=25))
def test_the_front_matches_a_loop(points):
    unbeaten = {
        p for p in points if not any(q != p and q[0] <= p[0] and q[1] <= p[1] for q in points)
    }
    assert pareto_front(np.array(points, float)).tolist() == [
        points.index(point) for point in sorted(unbeaten)
    ]


def test_spea_strengths_by_hand():
    archive, population = np.array([[0, 2], [2, 0]]), np.array([[1, 3], [3, 3], [2, 0], [3, 1]])
    np.testing.assert_allclose(
        strength_fitness(archive, population), [0.4, 0.6, 1.4, 2.0, 1.6, 1.6]
    )


def test_the_archive_shrinks_to_the_middle_of_each_cluster():
    along = np.array([0, 0.01, 0.02, 0.5, 0.51, 0.52, 1])
    assert sorted(cluster_medoids(np.column_stack([along, 100 * (1 - along)]), 3)) == [1, 4, 6]


@pytest.mark.parametrize(
    ("draw", "shares"),
    [(draw_by_tournament, [5, 3, 1]), (draw_by_rank, [3, 2, 1]), (draw_in_proportion, [4, 3, 0])],
)
def test_parents_are_drawn_with_the_textbook_probabilities(draw, shares):
    drawn = draw(np.array([0.0, 1.0, 4.0]), 20_000, np.random.default_rng(0))
    np.testing.assert_allclose(
        np.bincount(drawn, minlength=3) / 20_000, np.divide(shares, sum(shares)), atol=0.015
    )


def test_islands_are_scored_by_their_own_rules():
    best, worse = np.array([[0.0]]), np.array([[1.0]])
    assert held_the_best([[best, worse], [best, worse], [worse, best]]) == [
        (pytest.approx(1 + 1 / 3),),
        (3,),
    ]
    scores = share_of_front(
        [[np.array([[0.0, 1], [2, 2]]), np.array([[1.0, 0]]), np.array([[3.0, 3]])]]
    )
    assert [share for share, _ in scores] == [0.5, 1, 0]


def test_losers_pay_the_winner_down_to_their_floor():
    assert resize([17, 17, 3], [2, 2, 3], [(0,), (1,), (0,)], 0.1) == [15, 19, 3]
    assert resize([17, 17, 16], [2, 2, 2], [(1,), (1,), (0,)], 0.1) == [17, 17, 16]


def after_each_generation(monkeypatch, algorithm, measure, **settings):
    """`measure(algorithm, children)` after each generation of a search with 60 candidates."""
    measured, tell = [], algorithm.tell

    def tell_and_measure(self, infills):
        tell(self, infills=infills)
        measured.append(measure(self, infills))

    with monkeypatch.context() as patch:
        patch.setattr(algorithm, "tell", tell_and_measure)
        run_search(zdt("zdt1"), random_bits(60, 80), EvolutionOptions(**settings), seed=0)
    return measured


def island_sizes(monkeypatch, **settings):
    """By generation, in a search whose every contest the first island wins."""
    monkeypatch.setattr("torchcrowd.evolve.ga.held_the_best", lambda record: [(1,), (0,), (0,)])
    return after_each_generation(
        monkeypatch,
        IslandModel,
        lambda model, _: [len(island.pop) for island in model.islands],
        optimizer="coevolution",
        **settings,
    )


def test_speas_archive_holds_at_most_archive_size(monkeypatch):
    def largest_archive(archive_size):
        sizes = after_each_generation(
            monkeypatch,
            SPEA,
            lambda spea, children: len(spea.pop) - len(children),
            optimizer="spea",
            generations=6,
            archive_size=archive_size,
        )
        return max(sizes)

    assert largest_archive(3) == 3
    assert largest_archive(50) > 3


def test_losing_islands_pay_the_penalty_at_each_adaptation_interval(monkeypatch):
    sizes = island_sizes(monkeypatch, generations=6, adaptation_interval=3, island_penalty=0.25)
    assert sizes == [[20, 20, 20]] * 2 + [[30, 15, 15]] * 3 + [[38, 11, 11]]


def test_no_island_falls_below_the_floor(monkeypatch):
    sizes = island_sizes(
        monkeypatch, generations=3, adaptation_interval=1, island_penalty=0.5, island_floor=0.4
    )
    assert sizes == [[40, 10, 10], [44, 8, 8], [44, 8, 8]]


@pytest.mark.parametrize("size", [1, 2, 49, 64, 199])
def test_gray_genes_reach_every_value_in_single_flips(size):
    bits = gene_bits([size])[0]
    codes = np.arange(2**bits) ^ (np.arange(2**bits) >> 1)
    values = decode_genes((codes[:, None] >> np.arange(bits)[::-1] & 1).astype(bool), [size])[:, 0]
    assert values[0] == 0 and values[-1] == size - 1 and set(np.diff(values)) <= {0, 1}
