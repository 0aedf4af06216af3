"""Kinds of evidence that single factors out, and what a signature of your own is made of."""

from pyrocrl.diagnostics.checks import Assessment, Check, Claim
from pyrocrl.mixing.wide_code import Wide
from pyrocrl.signatures.auxiliary import Auxiliary
from pyrocrl.signatures.base import Factors, Identification, Signature
from pyrocrl.signatures.domains.signature import Domains
from pyrocrl.signatures.interventions.signature import Interventions
from pyrocrl.signatures.measured import Measured
from pyrocrl.signatures.mixture.signature import Mixture
from pyrocrl.signatures.non_gaussian import NonGaussian
from pyrocrl.signatures.pairs import Pairs
from pyrocrl.signatures.support.signature import Support

__all__ = [
    "Assessment",
    "Auxiliary",
    "Check",
    "Claim",
    "Domains",
    "Factors",
    "Identification",
    "Interventions",
    "Measured",
    "Mixture",
    "NonGaussian",
    "Pairs",
    "Signature",
    "Support",
    "Wide",
]
