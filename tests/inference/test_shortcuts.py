"""Each fast path gives what the plain one does."""

import subprocess
import sys
import time

import numpy as np
import pytest
import torch
from scipy import sparse

import pyrocrl as crl
from pyrocrl import progress
from pyrocrl.cli import arguments, commands
from pyrocrl.geometry.components import row_space
from pyrocrl.inference.newton import laplace
from pyrocrl.io.matrices import LazyMatrix
from pyrocrl.mixing.sizing import choose_size
from pyrocrl.mixing.working import working_values
from pyrocrl.models.likelihoods import LIKELIHOODS


def counts(rows=40, columns=30):
    return torch.poisson(torch.randn(rows, columns).mul(1.5).exp())


def test_tabulated_negative_binomial_has_the_density_and_gradient_of_torchs():
    likelihood, x, output = crl.models.NegativeBinomialLikelihood(30), counts(), torch.randn(3, 40, 30)
    assert x.max() > 16
    plain = torch.distributions.NegativeBinomial(1 / likelihood.excess, logits=output + likelihood.excess.log())
    densities = likelihood(output).log_prob(x), plain.log_prob(x).sum(-1)
    torch.testing.assert_close(*densities, rtol=1e-4, atol=1e-3)
    gradients = [torch.autograd.grad(each.sum(), likelihood.log_excess)[0] for each in densities]
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-2)


@pytest.mark.parametrize("name", LIKELIHOODS)
def test_a_kernel_differs_from_the_density_by_a_constant(name):
    likelihood, x, outputs = LIKELIHOODS[name](30), counts().clamp_max(1), torch.randn(2, 40, 30)
    gaps = [likelihood(each).log_prob(x) - likelihood.log_kernel(each, x).sum(1) for each in outputs]
    torch.testing.assert_close(*gaps, rtol=0, atol=1e-3)


@pytest.mark.parametrize("gaps", [0, 0.2])
@pytest.mark.parametrize("name", LIKELIHOODS)
def test_shared_slopes_give_the_posterior_that_each_rows_own_do(name, gaps):
    models, likelihood = crl.models, LIKELIHOODS[name](30)
    linear, flat = models.PolynomialDecoder(3, 30, 1), models.PolynomialDecoder(3, 30, 2)
    flat.coefficients.data.zero_()[:4] = linear.coefficients.data.mul_(3)
    if isinstance(likelihood, models.PoissonLikelihood):
        likelihood.usual_total.fill_(100)
    first, second = (models.LatentModel(models.MixturePrior(3), models.Frame(3), g, likelihood) for g in (linear, flat))
    x = first(num_rows=50).detach().masked_fill(torch.rand(50, 30) < gaps, torch.nan)
    found = [laplace(model, torch.zeros(50, 3), x, {}, 10) for model in (first, second)]
    assert found[0].mean.std() > 0.3
    torch.testing.assert_close(*found, rtol=1e-3, atol=1e-3)


def test_the_row_space_keeps_products_and_weights():
    x, weight = torch.randn(20, 300), torch.randn(20, 3)
    turned, widened = row_space(x)
    torch.testing.assert_close(turned @ turned.T / 20, x @ x.T / 300, atol=1e-4, rtol=0)
    torch.testing.assert_close(x @ widened(weight), turned @ weight, atol=1e-3, rtol=0)


@pytest.mark.slow
def test_a_very_wide_table_is_sized_and_solved():
    train, test = crl.datasets.make_factors(400, 2, num_columns=6000, noise=0.05, random_state=0).split(200)
    model = crl.IndependentSupport(max_steps=10, progress=False, random_state=0).fit(train.X)
    assert (model.latent_dim_, model.degree_) == (2, 2)
    assert crl.metrics.mcc(test.Z, model.transform(test.X)) > 0.95


def test_an_abundant_gene_is_no_factor():
    design = {"kind": "perfect", "degree": 1, "num_columns": 400, "random_state": 1}
    x = torch.tensor(crl.datasets.make_interventions(600, 4, **design).as_counts(random_state=1).X).float()
    assert choose_size(working_values(crl.inference.Rows(x=x), True, 60).values, None, 1, counts=True).latent_dim == 4


@pytest.mark.parametrize("index", [slice(3, 9), np.array([8, 2, 2, 5]), np.array([4, 3, 5]), np.array([], int)])
def test_lazy_rows_come_in_the_order_asked_for(index):
    X = np.arange(60.0).reshape(20, 3)
    for source in (X, sparse.csr_matrix(X)):
        np.testing.assert_array_equal(LazyMatrix(source)[index], X[index])


@pytest.mark.parametrize(("start", "checks"), [(1.0, 2), (0.0, 5)])
def test_a_warm_start_is_trained_only_if_there_is_something_to_gain(start, checks):
    class Level(torch.nn.Module):
        def forward(self, x):
            return {"loss": (self.level - x.mean()).abs()}

    level, rows = Level(), crl.inference.Rows(x=torch.ones(8, 1))
    level.level = torch.nn.Parameter(torch.tensor(start))
    schedule = crl.inference.Schedule(check_every=100, patience=1, tolerance=0.3, warm=True)
    run = crl.inference.train(level, [([level.level], 0.02)], rows, rows, schedule)
    assert (run.status, len(run.history)) == ("converged", checks)


@pytest.mark.parametrize("shown", [True, False])
def test_long_stages_are_shown_if_asked_for(correlated, capsys, monkeypatch, shown):
    monkeypatch.setattr(progress, "_SECONDS", 0.001)
    crl.IndependentSupport(max_steps=0, progress=shown, random_state=0).fit(correlated[0].X)
    said = capsys.readouterr().err
    assert ("Choosing sizes" in said and "Warm start" in said) if shown else said == ""


def test_a_stage_keeps_its_clock_running(capsys, monkeypatch):
    monkeypatch.setattr(progress, "_SECONDS", 0.01)
    with progress.shown(True), progress.stage("Waiting"):
        time.sleep(0.6)
    assert capsys.readouterr().err.count("Waiting") > 1


def test_a_warning_points_at_the_callers_line(correlated):
    with pytest.warns(UserWarning, match="max_steps") as caught:
        crl.IndependentSupport(3, init="affine", max_steps=1, progress=False).fit_transform(correlated[0].X)
    assert {each.filename for each in caught} == {__file__}


def test_help_does_not_import_torch_and_offers_every_choice():
    code = "import sys, pyrocrl.cli; pyrocrl.cli.parse(['demo']); print({'torch', 'pandas'} & {*sys.modules})"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
    for method, likelihood in zip(commands.METHODS, [*LIKELIHOODS] * 2, strict=False):
        flags = ["--measured", "a"] * (method == "measured")
        parsed = arguments.parse(["fit", "x", "--out", "y", "--method", method, "--likelihood", likelihood, *flags])
        assert (parsed.method, parsed.likelihood) == (method, likelihood)
