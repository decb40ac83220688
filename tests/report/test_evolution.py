import numpy as np

from torchcrowd.evolve.ensemble import ParetoEnsemble
from torchcrowd.evolve.selector import GeneticSelector
from torchcrowd.report.evolution import ensemble_sections, selection_sections
from torchcrowd.report.page import render_page

y = np.arange(90) % 3
X = np.random.default_rng(0).normal(size=(90, 6)) + 4 * np.eye(3, 6)[y]
NAMES = ["<b>", *"bcdef"]


def test_selection_report_counts_the_folds_that_keep_each_feature():
    final, *others = (
        GeneticSelector(2, generations=3).fit(X[start:], y[start:]) for start in (0, 20, 40)
    )
    folds = [selector.get_support() for selector in others]
    table = selection_sections(final, folds, NAMES)[1].blocks[-1].set_index("feature")
    for column, name in enumerate(NAMES):
        assert table["folds"].get(name, 0) == sum(int(fold[column]) for fold in folds)
    page = render_page("", selection_sections(final, folds, NAMES))
    assert (
        "kept 2 of 6 features" in page
        and "optimistic" in page
        and "data:image/svg+xml" in page
        and "<b>" not in page
    )
    assert len(selection_sections(final, [], NAMES)[1].blocks[0]) == 2


def test_ensemble_report_lists_the_members():
    ensemble = ParetoEnsemble(max_neurons=4, max_iterations=6, generations=2).fit(X, y)
    (section,) = ensemble_sections(ensemble)
    assert section.blocks[-1] is ensemble.front_
    assert f"compared {ensemble.evaluations_} networks" in render_page("", [section])
