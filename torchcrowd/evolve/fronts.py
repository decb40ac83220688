"""Pareto fronts of objectives [candidates, objectives], all minimised."""

import numpy as np
from pymoo.util.nds.non_dominated_sorting import NonDominatedSorting
from scipy.cluster.hierarchy import cut_tree, linkage
from scipy.spatial.distance import cdist


def non_dominated(objectives: np.ndarray) -> np.ndarray:
    """Positions of the candidates that no other beats, equal ones included."""
    return np.sort(NonDominatedSorting().do(objectives, only_non_dominated_front=True))


def pareto_front(objectives: np.ndarray) -> np.ndarray:
    """Positions of one candidate (the earliest) per non-dominated point, best first objective first."""
    front = non_dominated(objectives)
    return front[np.unique(objectives[front], axis=0, return_index=True)[1]]


def cluster_medoids(objectives: np.ndarray, count: int) -> np.ndarray:
    """Positions of at most `count` representatives: the medoids of average-linkage clusters."""
    if len(objectives) <= count:
        return np.arange(len(objectives))
    spread = np.ptp(objectives, axis=0)
    points = objectives / np.where(spread > 0, spread, 1)
    cluster = cut_tree(linkage(points, "average"), count).ravel()
    distance_to_mates = (cdist(points, points) * (cluster[:, None] == cluster)).sum(1)
    order = np.lexsort((distance_to_mates, cluster))
    return order[np.unique(cluster[order], return_index=True)[1]]
