"""Answers for each step of the user's sequences, and the table of stays in one regime."""

from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
import pandas as pd
import torch

from pyrocrl.dynamics.fit import SequenceFit
from pyrocrl.dynamics.steps import Steps, visits
from pyrocrl.io.stretches import pieces, stored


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
