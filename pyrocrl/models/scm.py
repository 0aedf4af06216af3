"""A structural causal model over the factors: each is a function of its parents, plus noise."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import networkx as nx
import pyro
import pyro.distributions as dist
import torch
from torch import Tensor, nn
from torch.distributions import Distribution, Transform, constraints
from torch.distributions.transforms import AffineTransform, CumulativeDistributionTransform

from pyrocrl.io.arrays import listing
from pyrocrl.io.options import check_choice

# A constant is a hard intervention, a distribution a perfect one, and a function of the factors drawn so far, shape
# (rows, latent_dim), an imperfect one.
Intervention = float | Tensor | Distribution | Callable[[Tensor], Distribution]


class Mechanisms(nn.Module):
    """Every factor's mean given its parents, at once: linear, plus a small network for each if ``hidden_dim`` > 0.

    ``adjacency[i, j]`` says that factor i is a parent of j; ``weight[i, j]`` is that edge's linear coefficient.
    """

    def __init__(self, adjacency: Tensor, hidden_dim: int = 0) -> None:
        super().__init__()
        dim = len(adjacency)
        self.adjacency: Tensor = nn.Buffer(adjacency.bool().clone())
        self.weight = nn.Parameter(torch.zeros(dim, dim))
        self.bias = nn.Parameter(torch.zeros(dim))
        self.hidden_weight = nn.Parameter(0.7 * torch.randn(dim, dim, hidden_dim))
        self.hidden_bias = nn.Parameter(torch.randn(dim, hidden_dim))
        self.output_weight = nn.Parameter(torch.zeros(dim, hidden_dim))

    def forward(self, z: Tensor) -> Tensor:
        mean = z @ (self.weight * self.adjacency) + self.bias
        if self.hidden_bias.numel() == 0:
            return mean
        hidden = (z @ (self.hidden_weight * self.adjacency[..., None]).flatten(1)).unflatten(-1, self.hidden_bias.shape)
        return mean + (nn.functional.gelu(hidden + self.hidden_bias) * self.output_weight).sum(-1)


class Noise(nn.Module):
    """Additive noise for each factor, written as a monotone map of a standard normal.

    ``family`` is ``"normal"``, ``"uniform"`` or ``"laplace"``, each with standard deviation ``exp(log_scale)``, or
    ``"flexible"``, which learns its skew and tails (the sinh-arcsinh family). ``correlation`` is that of the underlying
    normals; anything but the identity stands for hidden common causes.
    """

    def __init__(self, latent_dim: int, family: str = "normal") -> None:
        super().__init__()
        check_choice("noise", family, ("normal", "uniform", "laplace", "flexible"))
        self.family = family
        self.log_scale = nn.Parameter(torch.zeros(latent_dim))
        self.shape = nn.Parameter(torch.zeros(2, latent_dim), requires_grad=family == "flexible")
        self.correlation = nn.Buffer(torch.eye(latent_dim))

    def transforms(self, factor: int | slice = slice(None)) -> list[Transform]:
        """The maps that take standard normals to the noise of one factor, or of all."""
        steps: list[Transform] = []
        if self.family == "flexible":
            skew, tail = self.shape[:, factor].tanh()
            steps = [_SinhArcsinh(skew, 2**tail)]
        elif self.family != "normal":
            law = dist.Uniform(-(3**0.5), 3**0.5) if self.family == "uniform" else dist.Laplace(0.0, 0.5**0.5)
            steps = [CumulativeDistributionTransform(dist.Normal(0.0, 1.0)), CumulativeDistributionTransform(law).inv]
        return [*steps, AffineTransform(0.0, self.log_scale[factor].exp())]


class _SinhArcsinh(Transform):
    domain = codomain = constraints.real
    bijective = True

    def __init__(self, skew: Tensor, tail: Tensor) -> None:
        super().__init__()
        self.skew, self.tail = skew, tail

    def _call(self, x: Tensor) -> Tensor:
        return ((x.asinh() + self.skew) * self.tail).sinh() / self.tail - (self.skew * self.tail).sinh() / self.tail

    def _inverse(self, y: Tensor) -> Tensor:
        return ((y * self.tail + (self.skew * self.tail).sinh()).asinh() / self.tail - self.skew).sinh()

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return ((x.asinh() + self.skew) * self.tail).cosh().log() - x.square().log1p() / 2


class LatentSCM(nn.Module):
    """Each factor is a function of its parents plus noise.

    Calling it runs a Pyro program with one site for each factor, under the factor's name, so `pyro.do` and ChiRho
    apply. Passing ``interventions`` does the same with fewer surprises: names are checked, the trace holds the
    intervened values, and an intervention need not be a constant.

    Parameters
    ----------
    names
        A distinct name for each factor.
    adjacency
        ``adjacency[i, j]`` is true where factor i is a parent of factor j. It must have no cycle.
    mechanisms
        ``"linear"`` or ``"neural"``.
    noise
        ``"normal"``, ``"uniform"``, ``"laplace"``, or ``"flexible"``, which learns its skew and tails.

    Attributes
    ----------
    loc, scale
        The factors' units. Mechanisms and noise work on ``(z - loc) / scale``.
    mechanisms
        The module of the factors' means, with the ``adjacency`` and each edge's linear ``weight``.
    noise
        The module of the noises, with their ``log_scale`` and the ``correlation`` that hidden causes give them.

    Examples
    --------
    >>> scm = crl.models.LatentSCM(["rain", "mud"], [[0, 1], [0, 0]])
    >>> scm(3, interventions={"rain": 2.0})[:, 0].tolist()
    [2.0, 2.0, 2.0]
    """

    def __init__(self, names: Sequence[str], adjacency: Any, mechanisms: str = "linear", noise: str = "normal") -> None:
        super().__init__()
        check_choice("mechanisms", mechanisms, ("linear", "neural"))
        self.names, dim, edges = list(names), len(names), torch.as_tensor(adjacency) != 0
        if len(set(self.names)) < dim or edges.shape != (dim, dim):
            raise ValueError(f"An SCM needs distinct names and a {dim} by {dim} adjacency, got {tuple(edges.shape)}.")
        self.mechanisms = Mechanisms(edges, 32 if mechanisms == "neural" else 0)
        self.noise = Noise(dim, noise)
        self.loc = nn.Buffer(torch.zeros(dim))
        self.scale = nn.Buffer(torch.ones(dim))
        self.causal_order()

    def forward(self, num_rows: int = 1, interventions: Mapping[str, Intervention] | None = None) -> Tensor:
        """Draw factors, shape ``(num_rows, latent_dim)``."""
        with pyro.plate("rows", num_rows, dim=-1):
            return self._generate(num_rows, interventions, pyro.sample)

    def draw(self, num_rows: int = 1, interventions: Mapping[str, Intervention] | None = None) -> Tensor:
        """Draw the same factors with no Pyro statement, so that it can be done inside another program's plates."""
        return self._generate(num_rows, interventions, lambda _, law: law.expand((num_rows,))())

    def factor_dist(self, j: int, z: Tensor, normal: Distribution) -> Distribution:
        """The law of factor j given its parents' values in ``z`` and the normal behind its noise."""
        place = AffineTransform(self.expected(z)[..., j], self.scale[j])
        return dist.TransformedDistribution(normal, [*self.noise.transforms(j), place])

    def standardize(self, z: Tensor) -> Tensor:
        return (z - self.loc) / self.scale

    def expected(self, z: Tensor) -> Tensor:
        """What each factor's mechanism makes of its parents' values in ``z``."""
        return self.loc + self.scale * self.mechanisms(self.standardize(z))

    def counterfactual(self, z: Tensor, held: Tensor, values: Tensor) -> Tensor:
        """What rows ``z`` would have been, with the same noise, had the cells masked by ``held`` taken ``values``."""
        noise = z - self.expected(z)
        for _ in self.names:  # each pass settles one more generation
            z = torch.where(held, values, self.expected(z) + noise)
        return z

    def graph(self) -> nx.DiGraph:
        """The graph over the factors' names."""
        return nx.from_numpy_array(
            self.mechanisms.adjacency.cpu().numpy(), False, nx.DiGraph, None, nodelist=self.names
        )

    def causal_order(self) -> list[int]:
        graph = self.graph()
        if not nx.is_directed_acyclic_graph(graph):
            raise ValueError(f"The graph has the cycle {nx.find_cycle(graph)}. Remove one of its edges.")
        return [self.names.index(name) for name in nx.topological_sort(graph)]

    def _generate(
        self, num_rows: int, interventions: Mapping[str, Intervention] | None, sample: Callable[..., Tensor]
    ) -> Tensor:
        interventions, blank = interventions or {}, self.loc.new_zeros(num_rows)
        if unknown := [name for name in interventions if name not in self.names]:
            raise ValueError(f"Cannot intervene on {listing(unknown)}. The factors are {listing(self.names, 20)}.")
        columns = [blank] * len(self.names)
        shared, own_scale = self._confounding(num_rows, sample)
        for j in self.causal_order():
            if (name := self.names[j]) in interventions:
                law = _as_distribution(interventions[name], _stack(columns))
            else:
                # Pyro reads a program's graph from the values that reach each site, even at a weight of zero.
                is_parent = self.mechanisms.adjacency[:, j].tolist()
                parents = [column if keep else blank for column, keep in zip(columns, is_parent, strict=True)]
                law = self.factor_dist(j, _stack(parents), dist.Normal(shared[..., j], own_scale))
            columns[j] = torch.as_tensor(sample(name, law)).to(blank)
        return _stack(columns)

    def _confounding(self, num_rows: int, sample: Callable[..., Tensor]) -> tuple[Tensor, Tensor]:
        """Split the noises' normals into a shared part, drawn here, and the scale of each one's own part."""
        dim = len(self.names)
        if torch.equal(self.noise.correlation, torch.eye(dim)):
            return self.loc.new_zeros(num_rows, dim), self.loc.new_ones(())
        variances, axes = torch.linalg.eigh(self.noise.correlation)
        causes = sample("hidden causes", dist.Normal(self.loc.new_zeros(dim), 1.0).to_event(1))
        return causes * (variances - variances[0]).sqrt() @ axes.T, variances[0].sqrt()


def _stack(columns: Sequence[Tensor]) -> Tensor:
    return torch.stack(torch.broadcast_tensors(*columns), -1)


def _as_distribution(intervention: Intervention, z: Tensor) -> Distribution:
    if not isinstance(intervention, Distribution) and not callable(intervention):
        return dist.Delta(torch.as_tensor(intervention).to(z))
    law = intervention if isinstance(intervention, Distribution) else intervention(z)
    return law if callable(law) else dist.TransformedDistribution(law, [])  # Pyro cannot sample a plain torch law
