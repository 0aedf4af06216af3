"""A screen's everyday results, as tables of conditions."""

import math
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from scipy.stats import norm
from torch import Tensor

from pyrocrl.inference.crossfit import NUM_FOLDS
from pyrocrl.io.arrays import listing
from pyrocrl.io.labels import plain
from pyrocrl.io.options import check_level
from pyrocrl.io.side import DOSE_WITHOUT_ENV, NO_DOSE, read_dose
from pyrocrl.responses.means import Means
from pyrocrl.responses.predictor import Predictor
from pyrocrl.responses.process import Condition

_ERRORS = ["model", "no_change", "mean_response", "adding", "nearest_doses"]


class Interval(NamedTuple):
    """Three tables of conditions by columns."""

    mean: pd.DataFrame
    low: pd.DataFrame
    high: pd.DataFrame


def response(predictor: Predictor, env: Any, dose: Any, level: float | None) -> pd.DataFrame | Interval:
    means = predictor.means
    if env is None and dose is not None:
        raise ValueError(DOSE_WITHOUT_ENV)
    queries, index = (means.conditions, _index(means)) if env is None else _queries(means, env, dose)
    return _tables(predictor, *predictor.predict(queries), index, level, predictor.in_units)


def interactions(predictor: Predictor, level: float | None) -> pd.DataFrame | Interval:
    """Each combination that was seen, less its parts alone at the same doses."""
    means = predictor.means
    alone = {part for own in means.conditions if len(own) == 1 for part in own}
    rows = [row for row, own in enumerate(means.conditions) if len(own) > 1 and alone.issuperset(own)]
    found = [(torch.zeros(0, len(means.unit)),) * 2]
    for some in torch.tensor(rows).split(100) if rows else ():
        pairs = [means.conditions[row] for row in some.tolist()]
        singles = list(dict.fromkeys(each for own in pairs for each in own.items()))
        shares = torch.tensor([[each in own.items() for each in singles] for own in pairs]).double()
        found.append(
            predictor.predict(
                pairs + [dict([each]) for each in singles], torch.cat([torch.eye(len(pairs)), -shares], 1)
            )
        )
    mean, spread = map(torch.cat, zip(*found, strict=True))
    return _tables(predictor, mean, spread, _index(means)[rows], level, lambda change: change)


def similarity(predictor: Predictor) -> pd.DataFrame:
    """The cosine between the labels' responses, summed over their doses, in units of the columns' noise."""
    changes, codes, labels = _by_label(predictor)
    unit = torch.nn.functional.normalize(torch.tensor(pd.DataFrame(changes.numpy()).groupby(codes).sum().to_numpy()))
    return pd.DataFrame((unit @ unit.T).numpy(), labels, labels)


def hits(predictor: Predictor, experiments: pd.DataFrame | None) -> pd.DataFrame:
    """For each label, at the dose where it is largest, the size of its response and the columns that lead it."""
    means, names = predictor.means, np.array(predictor.fit.spec.column_names, object)
    changes, codes, labels = _by_label(predictor)
    sizes = pd.Series(changes.square().mean(1).sqrt().numpy())
    best = sizes.groupby(codes).idxmax().to_numpy()
    table = pd.DataFrame({"rows": np.bincount(codes, means.rows).astype(int), "size": sizes[best].to_numpy()}, labels)
    for name, signed in (("rises", changes[best]), ("falls", -changes[best])):
        values, columns = signed.topk(min(5, len(names)))
        table[name] = [names[own[kept].numpy()].tolist() for own, kept in zip(columns, values > 0, strict=True)]
    if experiments is not None and "fdr" in experiments:
        rates = experiments["fdr"].to_dict()
        table.insert(2, "fdr", [rates[label] for label in labels])
    return table.sort_values("size", ascending=False, kind="stable")


def evidence(predictor: Predictor) -> pd.DataFrame:
    """Errors on conditions that were left out in turns: combinations, and doses of a part that has other doses.

    The SCM's dose curves were fitted to every dose, so doses are predicted without it.
    """
    means, found = predictor.means, {}
    seen, everyone = means.conditions, torch.arange(len(means.conditions))
    part = pd.Series([min(own) if len(own) == 1 else np.nan for own in seen])
    rank = pd.Series([min(own.values()) for own in seen]).groupby(part).rank()
    combined = part.isna().cumsum().where(part.isna())
    for kind, turn in (("combinations", combined), ("doses", (rank + part).where(part.duplicated(False)))):
        causal, errors, covered, theta = predictor.causal and kind == "combinations", [], [], None
        for fold in (turn % NUM_FOLDS).dropna().unique():
            rest = everyone[(turn % NUM_FOLDS != fold).to_numpy()]
            known = {code for row in rest.tolist() for code in seen[row]}
            left_out: list[int] = np.flatnonzero(turn % NUM_FOLDS == fold).tolist()
            if not (rows := [row for row in left_out if known.issuperset(seen[row])]):
                continue
            posterior = predictor.conditioned(rest, causal, theta)
            theta, queries, true = posterior.process.theta, [seen[row] for row in rows], means.changes[rows]
            mean, spread = predictor.predict(queries, posterior=posterior)
            added = torch.stack(
                [torch.stack([_nearest(means, rest, *each) for each in own.items()]).sum(0) for own in queries]
            )
            usual = means.changes[rest].nanmean(0).expand_as(added)
            guesses = [predictor.in_units(mean), 0 * added, usual, added, added]
            errors.append(torch.stack(guesses, -1) - true[..., None])
            spread = (spread.square() + means.replicated * means.errors[rows, None] * means.unit.square()).sqrt()
            covered.append(
                ((predictor.observed[rows] * means.unit - mean).abs() <= norm.ppf(0.95) * spread)[~true.isnan()]
            )
        if errors:
            row = dict(zip(_ERRORS, torch.cat(errors).square().nanmean((0, 1)).sqrt().tolist(), strict=True))
            row["nearest_doses" if kind == "combinations" else "adding"] = math.nan
            found[kind] = {
                "conditions": sum(map(len, errors)),
                **row,
                "coverage": float(torch.cat(covered).double().mean()),
            }
    return pd.DataFrame(found.values(), pd.Index(found, name="left_out"), ["conditions", *_ERRORS, "coverage"])


def _by_label(predictor: Predictor) -> tuple[Tensor, np.ndarray, pd.Index]:
    """Each condition's response in units of the columns' noise, the code of its label, and the labels."""
    means = predictor.means
    codes, labels = pd.factorize(np.fromiter(means.labels, object))
    return predictor.predict(means.conditions)[0] / means.unit, codes, _labelled(labels)


def _nearest(means: Means, rows: Tensor, part: int, dose: float) -> Tensor:
    """The mean response to a part alone at this dose, or at the doses next below and above it. 0 if it has none."""
    tried = sorted((own[part], row) for row in rows.tolist() if (own := means.conditions[row]).keys() == {part})
    chosen = [row for other, row in tried if other <= dose][-1:] + [row for other, row in tried if other >= dose][:1]
    return means.changes[chosen].nanmean(0).nan_to_num().double()


def _queries(means: Means, env: Any, dose: Any) -> tuple[list[Condition], pd.Index]:
    """A list holds several conditions, a tuple one combination. One label with several doses is a dose curve."""

    def listed(given: Any) -> list[Any]:
        return list(given) if isinstance(given, list | np.ndarray | pd.Series | pd.Index | pd.Categorical) else [given]

    labels = [tuple(each) if isinstance(each, list | set) else plain(each) for each in listed(env)]
    doses = list(dose) if isinstance(dose, tuple) else listed(dose)
    labels, doses = (own * len(other) if len(own) == 1 else own for own, other in ((labels, doses), (doses, labels)))
    if not labels or len(labels) != len(doses) or not all(isinstance(label, Hashable) for label in labels):
        raise ValueError(
            f"env must be a label or a list of labels, and dose one value or one for each, got env={env!r:.60} and "
            f"dose={dose!r:.60}. For a dose of each part of a combination, make its entry in dose a dict."
        )
    if dose is not None and not means.dosed:
        raise ValueError(NO_DOSE)
    for label, own in zip(labels, doses, strict=True):
        allowed = labels if isinstance(dose, Mapping) else [label]
        allowed = allowed + [part for each in allowed for part in means.naming.split(each)]
        if isinstance(own, Mapping) and (unknown := [key for key in own if key not in allowed]):
            raise ValueError(
                f"dose has the labels {listing(unknown)}, which are not among those applied. Leave them out."
            )
        for amount in own.values() if isinstance(own, Mapping) else [own]:
            read_dose(None, [math.nan if amount is None else amount], 1)
    return [means.naming.condition(*each) for each in zip(labels, doses, strict=True)], _labelled(labels)


def _labelled(labels: Sequence[Hashable]) -> pd.Index:
    return pd.Index(np.fromiter(labels, object), name="experiment", tupleize_cols=False)


def _index(means: Means) -> pd.Index:
    """The conditions that were seen. Where parts differ in dose, it is a tuple in the order of the label."""
    if not means.dosed:
        return _labelled(means.labels)
    doses = []
    for label, own in zip(means.labels, means.conditions, strict=True):
        each = tuple(own.get(means.naming.parts.index(part), 0.0) for part in means.naming.split(label))
        doses.append(each if len(set(each)) > 1 else each[0] if each[0] < math.inf else math.nan)
    return pd.MultiIndex.from_arrays(
        [_labelled(means.labels), _labelled(doses).infer_objects()], names=["experiment", "dose"]
    )


def _tables(
    predictor: Predictor, mean: Tensor, spread: Tensor, index: pd.Index, level: float | None, convert: Any
) -> pd.DataFrame | Interval:
    def table(change: Tensor) -> pd.DataFrame:
        return pd.DataFrame(convert(change).numpy(), index, predictor.fit.spec.column_names)

    if level is None:
        return table(mean)
    check_level(level)
    margin = norm.ppf((1 + level) / 2) * spread
    return Interval(table(mean), table(mean - margin), table(mean + margin))
