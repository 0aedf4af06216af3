"""A signature of your own: rows in time order, from factors that each drift at a pace of their own."""

import numpy as np
import torch
from torch import Tensor

import pyrocrl as crl
from pyrocrl.inference import Rows
from pyrocrl.signatures import Assessment, Check, Claim, Factors, Identification, Signature


def lagged_covariance(z: Tensor) -> Tensor:
    z = (z - z.mean(0)) / z.std(0)
    products = z[1:].T @ z[:-1] / len(z)
    return (products + products.T) / 2


class Paces(Signature):
    """Uncorrelated factors whose autocorrelations differ by at least ``gap``."""

    def __init__(self, gap: float = 0.1) -> None:
        self.gap = gap

    def identify(self, codes: Tensor, rows: Rows, fixed: Identification) -> Identification:
        # The codes are white and keep the rows' order, so the factors are the axes of their lagged covariance.
        paces, axes = torch.linalg.eigh(lagged_covariance(codes))
        return Identification(axes, evidence={"autocorrelations_": paces.numpy()})

    def assess(self, factors: Factors) -> Assessment:
        paces = lagged_covariance(factors.z).diagonal()
        gaps = (paces - paces[:, None]).abs().fill_diagonal_(1).amin(1).tolist()
        # The search spreads even equal paces apart, by about this much.
        least = self.gap + 4 * (len(paces) / len(factors.z)) ** 0.5
        checks = [
            Check("The paces differ", name, gap, least, False, f"{name} shares its pace.", "Add labels.", [j])
            for j, (name, gap) in enumerate(zip(factors.names, gaps, strict=True))
        ]
        claim = Claim("identified", "No other factor has its autocorrelation.")
        return Assessment([claim] * len(gaps), checks, ["Correlated factors come out as uncorrelated mixtures."])


rng, paces = np.random.default_rng(0), np.array([0.9, 0.4, -0.3])
Z = rng.normal(size=(4000, 3)) * np.sqrt(1 - paces**2)
for step in range(1, len(Z)):
    Z[step] += paces * Z[step - 1]
X = Z @ rng.normal(size=(3, 20)) + rng.normal(0, 0.1, (len(Z), 20))

crl.CausalRepresentation([Paces()], random_state=0).fit(X[:3000]).save("paces.pt")
model = crl.load("paces.pt")
print(model.diagnose(X[:3000]))
print("autocorrelations", model.autocorrelations_.round(2))
print(f"held-out MCC {crl.metrics.mcc(Z[3000:], model.transform(X[3000:])):.3f}")
print("with the rows shuffled, the level is", model.diagnose(rng.permutation(X[3000:])).level)
