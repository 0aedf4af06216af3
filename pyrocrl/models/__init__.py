"""Parts of Pyro models. All are plain ``torch.nn`` modules that own their parameters."""

from pyrocrl.models.decoders import ConvDecoder, MLPDecoder, PolynomialDecoder
from pyrocrl.models.domains import DomainPrior, MMDPenalty, RangePenalty
from pyrocrl.models.evidence import Evidence, sample_frame
from pyrocrl.models.interventions import InterventionalPrior
from pyrocrl.models.latent import Frame, LatentModel
from pyrocrl.models.likelihoods import (
    BernoulliLikelihood,
    Likelihood,
    NegativeBinomialLikelihood,
    NormalLikelihood,
    PoissonLikelihood,
    StudentTLikelihood,
)
from pyrocrl.models.pairs import AgreementPenalty, OneChangePenalty
from pyrocrl.models.penalties import Penalty, SupportPenalty, invariance_factor, ioss_factor, penalty_factor
from pyrocrl.models.priors import MixturePrior
from pyrocrl.models.scm import LatentSCM
from pyrocrl.models.sensors import SensorModel, Sensors
from pyrocrl.models.shapes import DiagonalMixturePrior, IndependentPrior
from pyrocrl.models.switching import LatentSwitchingModel, MarkovSwitching, SwitchingModel
from pyrocrl.models.transitions import Transitions

__all__ = [
    "AgreementPenalty",
    "BernoulliLikelihood",
    "ConvDecoder",
    "DiagonalMixturePrior",
    "DomainPrior",
    "Evidence",
    "Frame",
    "IndependentPrior",
    "InterventionalPrior",
    "LatentModel",
    "LatentSCM",
    "LatentSwitchingModel",
    "Likelihood",
    "MLPDecoder",
    "MMDPenalty",
    "MarkovSwitching",
    "MixturePrior",
    "NegativeBinomialLikelihood",
    "NormalLikelihood",
    "OneChangePenalty",
    "Penalty",
    "PoissonLikelihood",
    "PolynomialDecoder",
    "RangePenalty",
    "SensorModel",
    "Sensors",
    "StudentTLikelihood",
    "SupportPenalty",
    "SwitchingModel",
    "Transitions",
    "invariance_factor",
    "ioss_factor",
    "penalty_factor",
    "sample_frame",
]
