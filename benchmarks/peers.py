"""Other libraries' switching models. Each returns its best start's log-likelihood, in the data's units, and path."""

import numpy as np


def fit_hmmlearn(X: np.ndarray, num_regimes: int, num_starts: int, seed: int) -> tuple[float, np.ndarray]:
    from hmmlearn.hmm import GaussianHMM

    x = (X - X.mean(0)) / X.std(0)
    starts = [
        GaussianHMM(num_regimes, "full", n_iter=100, random_state=seed * num_starts + i) for i in range(num_starts)
    ]
    best = max((model.fit(x) for model in starts), key=lambda model: model.score(x))
    return best.score(x) - len(x) * np.log(X.std(0)).sum(), best.predict(x)


def fit_dynamax(X: np.ndarray, num_regimes: int, num_starts: int, seed: int) -> tuple[float, np.ndarray]:
    import jax
    from dynamax.hidden_markov_model import LinearAutoregressiveHMM

    x = jax.numpy.asarray((X - X.mean(0)) / X.std(0))
    model, fits = LinearAutoregressiveHMM(num_regimes, X.shape[1], num_lags=1), []
    x, past = x[1:], x[:-1]  # conditioned on the first step, as ours is
    for key in jax.random.split(jax.random.PRNGKey(seed), num_starts):
        parameters, properties = model.initialize(key, method="kmeans", emissions=x)
        parameters, _ = model.fit_em(parameters, properties, x, inputs=past, num_iters=50, verbose=False)
        fits.append((float(np.nan_to_num(model.marginal_log_prob(parameters, x, past), nan=-np.inf)), parameters))
    score, parameters = max(fits, key=lambda fit: fit[0])
    path = np.asarray(model.most_likely_states(parameters, x, past))
    return score - len(x) * np.log(X.std(0)).sum(), np.concatenate([path[:1], path])
