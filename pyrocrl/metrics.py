"""Scores on plain arrays. Where a score compares two, the truth comes first, as in scikit-learn."""

from typing import Any, NamedTuple

import networkx as nx
import numpy as np
import torch
from scipy.optimize import linear_sum_assignment
from scipy.stats import rankdata
from sklearn.linear_model import LinearRegression
from sklearn.metrics import r2_score
from sklearn.metrics.cluster import contingency_matrix

from pyrocrl.geometry import support
from pyrocrl.io.arrays import as_matrix, as_tensor
from pyrocrl.io.options import as_seed, check_choice, check_count

__all__ = [
    "BlockScores",
    "Matching",
    "RegimeMatching",
    "affine_r2",
    "block_r2",
    "edge_f1",
    "ioss",
    "irs",
    "match_factors",
    "match_regimes",
    "mcc",
    "regime_f1",
    "regime_graph_f1",
    "shd",
    "total_correlation",
    "wasserstein_dependency",
]


class Matching(NamedTuple):
    """True factor ``true[i]`` is matched to estimate ``estimated[i]``, with the signed ``correlations[i]``.

    ``matrix`` holds all correlations, true factors by estimates.
    """

    true: np.ndarray
    estimated: np.ndarray
    correlations: np.ndarray
    matrix: np.ndarray


def match_factors(Z_true: Any, Z_estimated: Any, method: str = "pearson") -> Matching:
    """Pair true and estimated factors one to one, for the largest total absolute correlation.

    ``method="spearman"`` forgives a monotone distortion of each factor. A constant column correlates with nothing.
    """
    check_choice("method", method, ("pearson", "spearman"))
    true, estimated = _pair(Z_true, Z_estimated)
    if method == "spearman":
        true, estimated = rankdata(true, axis=0), rankdata(estimated, axis=0)
    matrix = np.clip(_standardized(true).T @ _standardized(estimated) / len(true), -1, 1)
    rows, columns = linear_sum_assignment(np.abs(matrix), maximize=True)
    return Matching(rows, columns, matrix[rows, columns], matrix)


def mcc(Z_true: Any, Z_estimated: Any, method: str = "pearson") -> float:
    """The mean absolute correlation of matched factors. A true factor left without a partner counts as 0."""
    matching = match_factors(Z_true, Z_estimated, method)
    return float(np.abs(matching.correlations).sum() / len(matching.matrix))


def affine_r2(Z_true: Any, Z_estimated: Any, *, random_state: int | None = 0) -> float:
    """How well an affine map of the estimates predicts the true factors, as the mean R² over those.

    The map is fitted on a random half of the rows and scored on the other, so an unrelated estimate scores about 0,
    or slightly below, however many columns it has.
    """
    true, estimated = _pair(Z_true, Z_estimated)
    if len(true) < 2 * estimated.shape[1] + 4:
        raise ValueError(f"affine_r2 needs at least {2 * estimated.shape[1] + 4} rows here, got {len(true)}.")
    estimated = _standardized(estimated)
    fitting, scoring = np.array_split(np.random.default_rng(random_state).permutation(len(true)), 2)
    probe = LinearRegression().fit(estimated[fitting], true[fitting])
    return float(r2_score(true[scoring], probe.predict(estimated[scoring])))


class BlockScores(NamedTuple):
    """R²_S, which should be near 1, and R²_U, which should be near 0."""

    stable: float
    unstable: float


def block_r2(Z_true: Any, Z_estimated: Any, stable_dim: int, *, random_state: int | None = 0) -> BlockScores:
    """The `affine_r2` from the estimate's first ``stable_dim`` columns to the true stable block, and to the rest.

    If the true blocks are dependent, even a perfect estimate predicts the rest: compare with ``Z_estimated=Z_true``.
    """
    true, estimated = _pair(Z_true, Z_estimated)
    if stable_dim not in range(1, min(true.shape[1], estimated.shape[1] + 1)):
        raise ValueError(f"stable_dim must leave both blocks non-empty and fit in Z_estimated, got {stable_dim!r}.")
    blocks = np.split(true, [stable_dim], axis=1)
    return BlockScores(*(affine_r2(block, estimated[:, :stable_dim], random_state=random_state) for block in blocks))


def ioss(
    Z: Any,
    *,
    pairwise: bool = False,
    estimator: str = "robust",
    trim: float = 0.01,
    num_probes: int = 10_000,
    random_state: int | None = 0,
) -> float:
    """The independence-of-support score; see `pyrocrl.geometry.ioss`. Lower is better.

    It grows with the number of factors and falls with the number of rows, so compare it only at equal shapes.
    """
    check_count("num_probes", num_probes)
    z, generator = as_tensor(_factors(Z, "Z"), float), torch.Generator().manual_seed(as_seed(random_state))
    score = support.ioss(
        z, pairwise=pairwise, estimator=estimator, trim=trim, num_probes=num_probes, generator=generator
    )
    return float(score)


def total_correlation(Z: Any) -> float:
    """The total correlation, in nats, of a normal with the covariance of ``Z``. Constant columns are left out."""
    z = _standardized(_factors(Z, "Z"))
    z = z[:, z.any(0)]
    return float(-np.linalg.slogdet(z.T @ z / len(z)).logabsdet / 2)


def wasserstein_dependency(Z: Any) -> float:
    """The squared Wasserstein distance between normals with ``Z``'s covariance and its diagonal, over its trace."""
    covariance = np.atleast_2d(np.cov(_factors(Z, "Z").T))
    if not covariance.any():
        return 0.0
    spread = np.sqrt(covariance.diagonal())
    shared = np.sqrt(np.linalg.eigvalsh(spread[:, None] * covariance * spread).clip(0)).sum()
    return float(2 * (1 - shared / covariance.trace()))


def irs(Z_true: Any, Z_estimated: Any, *, max_levels: int = 200, num_bins: int = 20) -> float:
    """The interventional robustness score of Suter et al. (ICML 2019). Higher is better.

    It asks how little each estimate varies while one true factor is held. A true factor with more than ``max_levels``
    values is cut into ``num_bins`` quantile bins. Heavy-tailed noise scores high, so prefer `mcc`.
    """
    true, estimated = _pair(Z_true, Z_estimated)
    reach = np.abs(estimated - estimated.mean(0)).max(0)
    if not reach.any():
        return 0.0
    deviations = []
    for factor in true.T:
        if len(np.unique(factor)) > max_levels:
            factor = (rankdata(factor, "min") - 1) * num_bins // len(factor)
        groups = [estimated[factor == level] for level in np.unique(factor)]
        deviations.append(np.mean([np.quantile(np.abs(group - group.mean(0)), 0.99, axis=0) for group in groups], 0))
    return float((reach - np.min(deviations, 0)).sum() / reach.sum())


def shd(true: Any, estimated: Any, matching: Matching | None = None) -> int:
    """The structural Hamming distance: the pairs of factors whose edge is missing, extra or reversed.

    Graphs are `networkx.DiGraph` or adjacency matrices with a row for each parent. Factors are paired by ``matching``,
    from `match_factors`; without it by name if both graphs have the same names, and otherwise by position.
    """
    first, second = _adjacencies(true, estimated, matching)
    differs = first != second
    return int(np.triu(differs | differs.T).sum())


def edge_f1(true: Any, estimated: Any, matching: Matching | None = None) -> float:
    """The F1 score of directed edges, and 1 if neither graph has any. The arguments are as for `shd`."""
    first, second = _adjacencies(true, estimated, matching)
    return float(2 * (first & second).sum() / (first.sum() + second.sum())) if first.any() or second.any() else 1.0


class RegimeMatching(NamedTuple):
    """``pairs`` maps true labels to estimated ones. ``f1`` is the mean over true regimes, 0 for one left unmatched."""

    pairs: dict[Any, Any]
    accuracy: float
    f1: float


def match_regimes(true: Any, estimated: Any) -> RegimeMatching:
    """Pair regimes one to one, for the most steps in agreement. Arguments are paths, or lists of paths."""
    paths = [np.concatenate([np.ravel(path) for path in given]) for given in (true, estimated)]
    if len(paths[0]) != len(paths[1]):
        raise ValueError(f"true has {len(paths[0])} steps and estimated {len(paths[1])}. Pass the same steps in both.")
    (labels, first), (others, second) = (np.unique(path, return_inverse=True) for path in paths)
    table = contingency_matrix(first, second)
    rows, columns = linear_sum_assignment(table, maximize=True)
    f1 = 2 * table[rows, columns] / (table.sum(1)[rows] + table.sum(0)[columns])
    pairs = dict(zip(labels[rows].tolist(), others[columns].tolist(), strict=True))
    return RegimeMatching(pairs, float(table[rows, columns].sum() / table.sum()), float(f1.sum() / len(labels)))


def regime_f1(true: Any, estimated: Any) -> float:
    """The mean F1 score of the regimes, once `match_regimes` has paired them."""
    return match_regimes(true, estimated).f1


def regime_graph_f1(true: Any, estimated: Any, matching: RegimeMatching, *, self_loops: bool = False) -> float:
    """The mean `edge_f1` of matched regimes, given a graph for each. Self-loops, being easy, are optional."""
    total = 0.0
    for label, other in matching.pairs.items():
        first, second = _adjacencies(true[label], estimated[other], None)
        counted = self_loops | ~np.eye(len(first), dtype=bool)
        total += edge_f1(first & counted, second & counted)
    return total / len(true)


def _adjacencies(true: Any, estimated: Any, matching: Matching | None) -> tuple[np.ndarray, np.ndarray]:
    by_name = all(isinstance(graph, nx.Graph) for graph in (true, estimated)) and set(true) == set(estimated)
    nodes = list(true) if by_name and matching is None else None
    first, second = (
        (nx.to_numpy_array(graph, nodes, weight=None) if isinstance(graph, nx.Graph) else as_matrix(graph, "A graph"))
        != 0
        for graph in (true, estimated)
    )
    if first.shape != second.shape or first.shape != first.T.shape:
        raise ValueError(f"The graphs must be square and of one size, got shapes {first.shape} and {second.shape}.")
    return first, second if matching is None else second[np.ix_(matching.estimated, matching.estimated)]


def _factors(Z: Any, name: str) -> np.ndarray:
    values = as_matrix(Z, name, vector_is_column=True).astype(float)
    if len(values) < 2:
        raise ValueError(f"{name} needs at least 2 rows to be scored, got {len(values)}.")
    return values


def _pair(Z_true: Any, Z_estimated: Any) -> tuple[np.ndarray, np.ndarray]:
    true, estimated = _factors(Z_true, "Z_true"), _factors(Z_estimated, "Z_estimated")
    if len(true) != len(estimated):
        raise ValueError(f"Z_true has {len(true)} rows and Z_estimated {len(estimated)}. Pass the same rows in both.")
    return true, estimated


def _standardized(values: np.ndarray) -> np.ndarray:
    return (values - values.mean(0)) / np.where(np.ptp(values, axis=0) > 0, values.std(0), np.inf)
