"""Training on a simulated accelerator: its tensors lie in ordinary memory, but refuse to meet those of the CPU."""

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map

import pyrocrl as crl

DEVICE, CPU = torch.device("cuda", 0), torch.device("cpu")
# These take tensors of two devices on real hardware too.
MIXING = {"copy_", "__getitem__", "__setitem__", "__set__", "_has_compatible_shallow_copy_type", "_fused_adam_"}
MIXING |= {"expand_as", "view_as", "reshape_as", "is_same_size", "_foreach_add_", "index_put", "index_put_"}


def on_device(tensor):
    return getattr(tensor.untyped_storage(), "on_device", False)


class Accelerator(TorchFunctionMode):
    def __init__(self, float64=True):
        super().__init__()
        self.float64, self.calls = float64, 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        given = [each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
        here = [on_device(each) for each in given]
        if name == "__get__" and func.__self__.__name__ == "device":
            return DEVICE if here[0] else CPU
        if name in ("_parse_to", "device", "untyped_storage"):
            return func(*args, **kwargs)
        if name in ("numpy", "__array__") and here[0]:
            raise TypeError("can't convert a device's tensor to numpy")
        target = self.target(name, args, kwargs)
        mixed = any(here) and any(not on and each.ndim for on, each in zip(here, given, strict=True))
        indexes_wrongly = name in ("__getitem__", "__setitem__") and not here[0] and any(here)
        if indexes_wrongly or (mixed and target is None and name not in MIXING):
            raise RuntimeError(f"Expected all tensors to be on the same device in {name}")
        if target is not None:
            args, kwargs = tree_map(lambda each: CPU if names_device(each) else each, (args, kwargs))
        result = func(*args, **kwargs)
        wanted = (here[0] if name in MIXING else any(here)) if target is None else target
        if target is not None and isinstance(result, torch.Tensor) and on_device(result) != target:
            result = result.clone()
        self.calls += wanted
        for each in tree_leaves(result) if wanted else ():
            if isinstance(each, torch.Tensor) and not any(each is other for other in given):
                if each.dtype == torch.float64 and not self.float64:
                    raise TypeError("This device doesn't support float64")
                each.untyped_storage().on_device = True
        return result

    @staticmethod
    def target(name, args, kwargs):
        """Whether a call asks for the device, or for the CPU. ``None`` if it names neither."""
        for each in (kwargs.get("device"), *(args[1:2] if name in ("to", "type_as") else ())):
            if isinstance(each, torch.Tensor | torch.device | str):
                return on_device(each) if isinstance(each, torch.Tensor) else names_device(each)
        return False if name == "cpu" else None


def names_device(value):
    return isinstance(value, str | torch.device) and str(value).startswith(("cuda", "mps"))


@pytest.fixture(autouse=True)
def _no_driver(monkeypatch):
    monkeypatch.setattr(torch.cuda, "_lazy_init", lambda: None)
    monkeypatch.setattr(torch.cuda, "get_rng_state", lambda *_: None)
    monkeypatch.setattr(torch.cuda, "set_rng_state", lambda *_: None)


def with_gaps(X):
    return np.where(np.random.default_rng(0).random(X.shape) < 0.05, np.nan, X)


ROWS = crl.datasets.make_factors(300, 2, num_columns=8, noise=0.05, random_state=0).X
COUNTS = with_gaps(np.random.default_rng(0).poisson(np.exp(2 + 0.5 * ROWS / ROWS.std(0))))
LABELLED = crl.datasets.make_interventions(100, 2, num_columns=8, random_state=0)
PAIRS = crl.datasets.make_pairs(200, 2, shared_dim=1, num_columns=8, random_state=0)
STEPS = crl.datasets.make_switching(3, 60, num_regimes=2, random_state=0).X
IMAGES = np.random.default_rng(0).integers(255, size=(40, 8, 8), dtype=np.uint8)
SEQUENTIAL = {"num_regimes": 2, "lags": 1, "num_restarts": 1}
CASES = {
    "support": (crl.IndependentSupport, {}, [ROWS]),
    "counts with gaps": (crl.IndependentSupport, {"likelihood": "negative_binomial"}, [COUNTS]),
    "nuisance": (crl.IndependentSupport, {"nuisance_dim": 1, "likelihood": "student_t"}, [with_gaps(ROWS)]),
    "network": (crl.IndependentSupport, {"decoder": "mlp"}, [ROWS]),
    "images": (crl.IndependentSupport, {}, [IMAGES]),
    "mixture": (crl.CausalRepresentation, {"signatures": [crl.signatures.Mixture(2)]}, [ROWS]),
    "non-Gaussian": (crl.CausalRepresentation, {"signatures": [crl.signatures.NonGaussian()]}, [ROWS]),
    "interventions": (crl.Interventional, {}, [LABELLED.X, LABELLED.env]),
    "domains": (crl.MultiDomain, {"stable_dim": 1}, [LABELLED.X, LABELLED.env]),
    "auxiliary": (crl.AuxiliaryICA, {}, [LABELLED.X, LABELLED.env]),
    "pairs": (crl.PairedViews, {}, [PAIRS.X, PAIRS.X_other]),
    "switching": (crl.SwitchingDynamics, {**SEQUENTIAL, "latent_dim": None}, [STEPS]),
    "latent switching": (crl.SwitchingDynamics, {**SEQUENTIAL, "dynamics": "linear", "decoder": "polynomial"}, [STEPS]),
}


def unfitted(case, **more):
    kind, options, _ = CASES[case]
    return kind(
        **{"latent_dim": 2, "degree": 1, "max_steps": 2, "progress": False, "random_state": 0, **options, **more}
    )


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("case", CASES)
@pytest.mark.slow_after_first
def test_each_estimator_trains_on_a_device_and_comes_back(case):
    with Accelerator() as accelerator:
        model = unfitted(case, device="cuda").fit(*CASES[case][2])
        factors = model.transform(CASES[case][2][0])
        assert accelerator.calls > 100
        assert not any(map(on_device, model.model_.state_dict().values()))
        batch = {name: part.to("cuda") for name, part in model.prepare(*CASES[case][2]).items()}
        assert crl.inference.PenalizedELBO(model.model_, model.guide_).to("cuda")(**batch)["loss"].isfinite()
    assert np.isfinite(np.concatenate(factors)).all()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("case", [case for case in CASES if case != "images"])
@pytest.mark.slow_after_first
def test_the_programs_run_where_the_default_type_is_float64(case):
    model, given = unfitted(case, max_steps=0).fit(*CASES[case][2]), CASES[case][2]
    usual = model.transform(given[0])
    torch.set_default_dtype(torch.float64)
    try:
        np.testing.assert_array_equal(model.transform(given[0]), usual)
        for program in (model.model_, model.guide_):
            program(**model.prepare(*given))
        assert case != "interventions" or model.scm_(5).shape == (5, 2)
    finally:
        torch.set_default_dtype(torch.float32)


class WithOutcome(torch.nn.Module):
    """It makes its constants as users do, with no device."""

    def __init__(self):
        super().__init__()
        self.decoder = torch.nn.Linear(2, 8)

    def forward(self, x, y=None):
        weight = pyro.sample("weight", dist.Normal(torch.zeros(2), 2.0).to_event(1))
        scale = pyro.sample("scale", dist.Uniform(torch.full((8,), 0.01), torch.ones(8)).to_event(1))
        with pyro.plate("rows", len(x)):
            z = pyro.sample("z", dist.StudentT(4.0, torch.zeros(2), 1.0).to_event(1))
            pyro.sample("x", dist.Normal(self.decoder(z), scale).to_event(1), obs=x)
            pyro.sample("y", dist.Bernoulli(logits=z @ weight), obs=y)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.slow
def test_a_users_model_trains_on_a_device():
    options = {"model": WithOutcome(), "degree": 1, "max_steps": 2, "device": "cuda", "progress": False}
    with Accelerator() as accelerator:
        model = crl.CausalRepresentation([crl.signatures.Support()], 2, **options).fit(ROWS, data={"y": ROWS[:, 0] > 0})
        assert accelerator.calls > 100
        assert not any(map(on_device, model.model_.state_dict().values()))
    assert np.isfinite(model.transform(ROWS)).all()


def test_the_simulation_refuses_what_hardware_does():
    with Accelerator(), pytest.raises(RuntimeError, match="same device"):
        torch.ones(2).to("cuda") + torch.ones(1)


def test_a_device_without_float64_is_refused():
    with Accelerator(float64=False), pytest.raises(ValueError, match="has no float64.*device='cpu'"):
        unfitted("support", device="mps").fit(ROWS)
