"""Answers for each step of the user's sequences, and tables of the stays in each regime."""

from collections.abc import Callable, Hashable, Mapping
from typing import Any

import numpy as np
import pandas as pd
import torch

from pyrocrl.dynamics.fit import SequenceFit
from pyrocrl.dynamics.steps import Steps, visits
from pyrocrl.io.arrays import listing
from pyrocrl.io.stretches import pieces, stored

# The draws of a bootstrap, and the fewest sequences whose spread it can measure.
_NUM_DRAWS, _MIN_SEQUENCES = 1000, 5


def each_step(
    fit: SequenceFit, sequences: Any, sequence: Hashable | None, answer: Callable[[Steps], Any], look_ahead: bool = True
) -> tuple[dict[Hashable, pd.Index], list[np.ndarray]]:
    """Each sequence's name and index, and the rows of the ``answer`` that are its own."""
    if sequence is not None or (named := stored(sequences)) is None:
        data = fit.load(sequences, sequence)
        return dict(zip(data.names, data.source.indexes, strict=True)), data.apart(answer(fit.states(data, look_ahead)))
    parts = [
        np.concatenate(
            [each_step(fit, {key: part}, None, answer, look_ahead)[1][0][kept] for part, kept in pieces(steps)]
        )
        for key, steps in named.items()
    ]
    return {key: pd.RangeIndex(len(steps)) for key, steps in named.items()}, parts


def segment_table(fit: SequenceFit, sequences: Any, sequence: Hashable | None) -> pd.DataFrame:
    @torch.no_grad()
    def answer(states: Steps) -> torch.Tensor:
        chain, evidence = states.chain(fit.finder), states.evidence(fit.finder)
        path = chain.viterbi(evidence)[:, None]
        return torch.cat([path, chain.smooth(evidence).smoothed.gather(1, path)], 1)

    names, tables = pd.Series(fit.regime_labels), []
    index, parts = each_step(fit, sequences, sequence, answer)
    for (key, rows), part in zip(index.items(), parts, strict=True):
        starts, lengths = (each.numpy() for each in visits(torch.from_numpy(part[:, 0]), torch.tensor([len(part)])))
        regime, ends = part[starts, 0].astype(int), starts + lengths
        table = {"sequence": [key] * len(starts), "start": starts, "end": ends, "regime": regime}
        table |= {
            "name": names[regime].to_numpy(),
            "probability": (np.add.reduceat(part[:, 1], starts) / lengths).clip(max=1),
        }
        if fit.layout.time is not None and rows.name == fit.layout.time:
            table |= {"start_time": rows[starts], "end_time": rows[ends - 1]}
        tables.append(pd.DataFrame(table))
    return pd.concat(tables, ignore_index=True)


def typical_segments(fit: SequenceFit, sequences: Any, sequence: Hashable | None, count: int) -> pd.DataFrame:
    """Among a regime's longer half of stays, those whose means and spreads are nearest to the median stay's."""
    table = segment_table(fit, sequences, sequence)
    values = np.concatenate(each_step(fit, sequences, sequence, lambda states: states.values)[1])
    lengths = table["end"] - table["start"]
    stays = pd.DataFrame(values).groupby(np.repeat(table.index, lengths))
    features = pd.concat([stays.mean(), stays.std(ddof=0)], axis=1, ignore_index=True)
    distances = (features - features.groupby(table["regime"]).transform("median")).pow(2).mean(axis=1) ** 0.5
    table = table.assign(distance=distances)[lengths >= lengths.groupby(table["regime"]).transform("median")]
    return table.sort_values(["regime", "distance"], kind="stable").groupby("regime").head(count).reset_index(drop=True)


def usage_table(fit: SequenceFit, sequences: Any, sequence: Hashable | None, by: Any, level: float) -> pd.DataFrame:
    """The intervals are a Bayesian bootstrap (Rubin, 1981) of a group's sequences or, if they are few, of its stays."""
    table, rng, rows = segment_table(fit, sequences, sequence), np.random.default_rng(0), []
    codes, keys = pd.factorize(table["sequence"])
    if by is None:
        by = list(keys) if fit.layout.domain is None else fit.load(sequences, sequence).source.subjects
    elif isinstance(by, Mapping | pd.Series):
        by = [by[key] for key in keys if key in by]
    if isinstance(by, str) or len(by) != len(keys):
        raise ValueError(f"by must be a list or dict with a group for each of the sequences {listing(list(keys))}.")
    groups = pd.Series(list(by), dtype=object).take(codes).to_numpy()
    for group, stays in table.assign(code=codes).groupby(groups, sort=False, dropna=False):
        lengths, own = (stays["end"] - stays["start"]).to_numpy(), pd.factorize(stays["code"])[0]
        units = own if own.max() + 1 >= _MIN_SEQUENCES else np.arange(len(own))
        weights = rng.exponential(size=(_NUM_DRAWS, units.max() + 1))[:, units]
        weights[0] = 1  # the estimate itself
        members = stays["regime"].to_numpy()[:, None] == np.arange(fit.regimes.count)
        steps, counts = weights * lengths @ members, weights @ members
        columns: dict[str, Any] = {
            "regime": range(fit.regimes.count),
            "name": fit.regime_labels,
            "stays": members.sum(0),
        }
        durations = steps / np.where(counts > 0, counts, np.nan)
        for name, draws in (("share", steps / steps.sum(1, keepdims=True)), ("duration", durations)):
            ends = np.quantile(draws[1:], [(1 - level) / 2, (1 + level) / 2], axis=0)
            low, high = np.where(columns["stays"] > 1, ends, np.nan)
            columns |= {name: draws[0], f"{name}_low": low, f"{name}_high": high}
        rows.append(pd.DataFrame({"group": [group] * fit.regimes.count, **columns}))
    return pd.concat(rows, ignore_index=True)
