"""The verdict on a switching model."""

import pandas as pd
import torch

from pyrocrl.diagnostics.checks import BLOCK, Check, Claim
from pyrocrl.diagnostics.predictive import predictive_table
from pyrocrl.diagnostics.report import Report
from pyrocrl.dynamics.checks import (
    COARSE,
    agreement_checks,
    assess_regimes,
    beyond_theorem,
    identity_checks,
    residual_checks,
    split_checks,
)
from pyrocrl.dynamics.fit import Loaded, SequenceFit
from pyrocrl.dynamics.posterior import ahead, pointwise, top_columns
from pyrocrl.dynamics.residuals import residuals
from pyrocrl.dynamics.steps import CHECKED_STEPS, Steps, positions
from pyrocrl.inference.isolation import isolated
from pyrocrl.io.rows import Rows
from pyrocrl.io.stored import chunk_rows
from pyrocrl.mixing.checks import above_noise, explains_data, explains_images
from pyrocrl.models.windows import WindowSwitching
from pyrocrl.progress import stage


@torch.no_grad()
@stage("Testing the assumptions")
def diagnose(fit: SequenceFit, whole: Loaded) -> Report:
    prior, spec, regimes = fit.summary, fit.spec, fit.regime_names
    data = whole.first(CHECKED_STEPS // (10 if spec.image_shape else 1), fit.plan.lags)
    states = fit.states(data)
    with isolated():
        # A regime that lasts may not have begun within the first steps.
        spread = states if fit.latent_dim or len(states) == len(whole.observed) else fit.states(whole)
        spread = spread.some(CHECKED_STEPS, 1000, fit.plan.lags)
        lasting = fit.segmenter is not None
        found, names = assess_regimes(prior, spread, regimes, lasting), regimes
        weights = spread.posterior(fit.finder).smoothed
        left = residuals(fit.prior if isinstance(prior, WindowSwitching) else prior, spread)
        found.checks += identity_checks(weights, spread, regimes)
        found.caveats += beyond_theorem(fit.prior)
        if not fit.latent_dim:
            found.checks += residual_checks(left, fit.state_names, lasting)
            if lasting or not left.are_noise:
                found.checks += split_checks(weights, spread, regimes, lasting)
        if fit.regimes.agreement is not None:
            found.checks += agreement_checks(fit.regimes.agreement, regimes, lasting)
        found.caveats += [COARSE] * lasting
        if fit.latent_dim:
            names, sound = regimes + fit.state_names, all(check.passed for check in found.checks)
            finding, state = (
                "The state is identified through the regimes, which are not.",
                range(len(regimes), len(names)),
            )
            found.checks[:0] = _decoder_checks(fit, data, states)
            found.checks.append(Check("The regimes are identified", "the state", sound, 0.5, False, finding, "", state))
            found.claims += [Claim(BLOCK, "Distinct regimes fix the state up to an affine map.")] * fit.latent_dim
        smoothed = states.posterior(fit.finder).smoothed
        sample = pd.DataFrame(smoothed.numpy(), columns=regimes)
        usable = (positions(states.lengths) >= fit.plan.lags).nonzero()[:, 0]
        some = usable[torch.randperm(len(usable))[: 2 * chunk_rows(spec.num_columns)]]
        simulated = ahead(fit, states, torch.multinomial(smoothed, 1)[:, 0], some.numpy())
        pair = data.cells(some).numpy(), (fit.coder.emit(simulated) if fit.latent_dim else simulated).numpy()
        first, best = sample.iloc[: min(1000, int(states.lengths[0]))], "affine" if fit.latent_dim else "factors"
        return Report.of(
            spec.title,
            found,
            names,
            best if all(check.passed for check in found.checks) else found.level(False) if lasting else "none",
            basis=f"Based on {len(spread):,} of {len(whole.observed):,} steps, with an allowance for overfitting."
            + _beside_hmm(fit.regimes.candidates),
            num_draws=(num_draws := 100 if spec.image_shape else 250),
            pointwise=pointwise(fit, data, states, 200, num_draws),
            predictive=predictive_table(*pair, smoothed.argmax(1)[some].numpy(), regimes, spec.column_names),
            columns=top_columns(fit, states, 10),
            sample=sample,
            sizes=fit.regimes.time_scales if fit.regimes.evidence is None else fit.regimes.evidence.reset_index(),
            noun="regime",
            pictures=[
                ("The regimes at the start of the first sequence.", "regime_probabilities", {"probabilities": first})
            ],
        )


def _beside_hmm(candidates: pd.DataFrame | None) -> str:
    if candidates is None or candidates["lags"][0]:
        return ""
    scores = candidates["log_likelihood"]
    gain = scores[candidates["chosen"]].item() - scores[0]
    return f" On held-out stretches, the model gains {gain:.2f} nats a step over a Gaussian hidden Markov model."


def _decoder_checks(fit: SequenceFit, data: Loaded, states: Steps) -> list[Check]:
    present, images, degree = data.observed.any(1).nonzero()[:, 0], fit.spec.image_shape, fit.mixing.degree
    rows = present[torch.randperm(len(present))[: 400 if images else 3000]]
    if images:
        return [explains_images(data.cells(rows), fit.coder.decode(states.values[rows]))]
    found = fit.coder.decoded(Rows(x=data.cells(rows), code=fit.model.frame.inverse(states.values[rows])))
    polynomial = fit.mixing.decoder == "polynomial"
    return [explains_data(found.lack_of_fit(degree), degree if polynomial else None), above_noise(found)]
