"""The surface that a cloud lies on: coordinates that unroll it, from nearest neighbours, and a Gaussian process."""

import numpy as np
import torch
from scipy.sparse import csr_matrix
from scipy.sparse.csgraph import connected_components, dijkstra
from scipy.spatial import KDTree
from torch import Tensor

from pyrocrl.geometry.linear import affine_regression, whiten
from pyrocrl.geometry.optimize import minimize

_LANDMARKS = 200
_KNOTS_PER_DIM = 30


def spread_rows(points: Tensor, count: int) -> Tensor:
    """The positions of up to ``count`` distinct rows, each as far as can be from those before it.

    They cover the support evenly, whatever the density, so rare corners count as much as the crowded middle.
    """
    columns, chosen, gaps = points.T.contiguous().numpy(), [0], np.full(len(points), np.inf)
    while len(chosen) < count:
        gaps = np.minimum(gaps, np.square(columns - columns[:, chosen[-1], None]).sum(0))
        if gaps.max() <= 1e-10:
            break
        chosen.append(int(gaps.argmax()))
    return torch.tensor(chosen)


def _nearest(codes: Tensor, count: int) -> tuple[Tensor, Tensor]:
    distances, positions = KDTree(codes.numpy()).query(codes.numpy(), count + 1)
    return torch.from_numpy(distances[:, 1:]).to(codes), torch.from_numpy(positions[:, 1:])


def neighbour_error(codes: Tensor, targets: Tensor, count: int = 6) -> float:
    """The share of the variance of ``targets`` that is left when each row's neighbours in ``codes`` predict it."""
    guess = targets[_nearest(codes / codes.std(0).clamp_min(1e-12), count)[1]].mean(1)
    return float((targets - guess).square().mean() / targets.var(0).mean().clamp_min(1e-20))


def cell_shares(codes: Tensor) -> Tensor:
    """The share of the support's volume that each row stands for. Weighting by it divides the density out."""
    volumes = _nearest(codes, 8)[0][:, -1].pow(codes.shape[1]) + 1e-20
    volumes = volumes.clamp(max=volumes.quantile(0.95))
    return volumes / volumes.sum()


def neighbour_graph(distances: Tensor, count: int) -> tuple[csr_matrix, float]:
    """Link each row to its nearest, and separate parts by their shortest links. Add the largest part's share."""
    size, (lengths, ends) = len(distances), distances.topk(count + 1, largest=False)
    links = np.zeros((size, size))
    np.put_along_axis(links, ends[:, 1:].numpy(), lengths[:, 1:].numpy() + 1e-9, 1)
    parts = connected_components(csr_matrix(links), directed=False)[1]
    joined = parts == np.bincount(parts).argmax()
    share = float(joined.mean())
    while not joined.all():
        inside, outside = np.flatnonzero(joined), np.flatnonzero(~joined)
        across = distances.numpy()[np.ix_(inside, outside)]
        i, j = np.unravel_index(across.argmin(), across.shape)
        links[inside[i], outside[j]] = across[i, j] + 1e-9
        joined |= parts == parts[outside[j]]
    return csr_matrix(np.maximum(links, links.T)), share


def geodesic_coordinates(graph: csr_matrix, count: int) -> Tensor:
    """Landmark Isomap: the leading axes of a space whose distances are the graph's. The first rows are landmarks."""
    squared = torch.from_numpy(dijkstra(graph, indices=np.arange(min(_LANDMARKS, graph.shape[0])))).square()
    squared = squared - squared.mean(0)
    products = (squared.mean(1, keepdim=True) - squared) / 2
    values, vectors = torch.linalg.eigh(products @ products.T)
    return (products.T @ vectors.flip(1)[:, :count] / values.flip(0)[:count].clamp_min(1e-20) ** 0.25).float()


def diffusion_coordinates(graph: csr_matrix, count: int) -> Tensor:
    """The slowest modes of a walk on the graph with the density divided out. One false link moves them little."""
    lengths = torch.from_numpy(graph.toarray()).float()
    weights = ((-(lengths / float(np.median(graph.data))).square().clamp(max=30) / 2).exp() + 1e-3) * (lengths > 0)
    weights = weights + torch.eye(len(weights))
    weights = weights / weights.sum(0) / weights.sum(1, keepdim=True)
    root = weights.sum(1, keepdim=True).rsqrt()
    return (root * torch.linalg.eigh(root * weights * root.T).eigenvectors[:, -count - 1 : -1]).flip(1)


def new_columns(coordinates: Tensor, count: int) -> list[int]:
    """Up to ``count`` columns that are no harmonics: neighbours in the earlier ones predict under half of each."""
    kept = [0]
    for j in range(1, coordinates.shape[1]):
        if len(kept) < count and neighbour_error(coordinates[:, kept], coordinates[:, [j]], 10) > 0.5:
            kept.append(j)
    return kept


def without_harmonics(coordinates: Tensor, count: int) -> Tensor:
    """The `new_columns`, made up to ``count`` by the leading others."""
    kept = new_columns(coordinates, count)
    return coordinates[:, (kept + [j for j in range(coordinates.shape[1]) if j not in kept])[:count]]


def isolated_rows(x: Tensor) -> Tensor:
    """Mask the rows that are much further from their neighbours than nearly all others, and so off the surface."""
    centred = (x - x.median(0).values).double()
    others = centred[:: 1 + len(x) // 1000]
    reach = torch.cat([torch.cdist(part, others).kthvalue(min(6, len(others))).values for part in centred.split(2048)])
    usual = torch.minimum(reach.quantile(0.98), 3 * reach.quantile(0.9))
    return reach > 4 * usual + 0.25 * centred.norm(dim=1).median()


def _bumps(codes: Tensor, knots: Tensor) -> Tensor:
    squared = codes.square().sum(1, keepdim=True) + knots.square().sum(1) - 2 * codes @ knots.T
    return (-squared.clamp(0, 60) / 2).exp()


def _knots(white: Tensor) -> Tensor:
    return spread_rows(white, _KNOTS_PER_DIM * white.shape[1])


def relaxed(codes: Tensor, targets: Tensor) -> tuple[Tensor, float]:
    """Move the codes to where a smooth surface explains ``targets`` best. Return them and the loss for each cell.

    The loss is the negative evidence bound of a sparse Gaussian process, so it compares starts without held-out rows.
    The codes come on their principal axes, scaled by how fast the surface changes along each.
    """
    start, targets = whiten(codes.double()), targets.double() - targets.mean(0)
    (rows, dim), knots, targets = start.shape, _knots(start), targets / targets.std()
    eye = torch.eye(len(knots))

    # The small multipliers put the few shared numbers on the footing of one row's code, which L-BFGS needs.
    def placed(point: Tensor) -> Tensor:
        free = point[: rows * dim].view(rows, dim)
        free = free - free.mean(0)
        white = free @ torch.linalg.cholesky(free.T @ free / rows).inverse().T
        return white @ (torch.eye(dim) + 0.05 * point[rows * dim : -2].view(dim, dim))

    def loss(point: Tensor) -> Tensor:
        z, signal, noise = placed(point), (0.1 * point[-2]).exp(), 0.05 * (0.1 * point[-1]).exp()
        cross = _bumps(z[knots], z)
        root = torch.linalg.cholesky(cross[:, knots] + 1e-5 * eye)
        features = torch.linalg.solve_triangular(root, cross, upper=False) * (signal / noise).sqrt()
        gram = features @ features.T
        posterior = torch.linalg.cholesky(gram + eye)
        explained = torch.linalg.solve_triangular(posterior, features @ targets, upper=False).square().sum()
        misfit = (1 - explained / targets.numel() + signal) / noise - gram.trace() / rows
        return 100 * ((noise.log() + misfit) / 2 + posterior.diagonal().log().sum() / rows)

    point, value = minimize(loss, torch.cat([start.flatten(), start.new_zeros(dim**2 + 2)]), 60, tolerance=0.1)
    left, lengths, _ = torch.linalg.svd(placed(point), full_matrices=False)
    return (left * lengths).float(), value / 100


def surface_metric(white: Tensor, targets: Tensor) -> Tensor:
    """At each row, the inner products of the surface's slopes along the ``white`` codes, up to a multiple."""
    dim, knots = white.shape[1], white[_knots(white)]
    bumps = _bumps(white, knots)
    weight = affine_regression(torch.cat([white, bumps], 1).double(), targets.double(), 1e-4)[0].float()
    slopes = weight[:dim] + (bumps[:, None] * (knots.T - white[..., None])) @ weight[dim:]
    metric = slopes @ slopes.mT / slopes.square().sum((1, 2), keepdim=True).clamp_min(1e-20)
    return metric + 0.1 * metric.mean(0) + 1e-5 * torch.eye(dim)
