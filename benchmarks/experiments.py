"""Shifts, soft changes, escapers, doses, screens and combinations."""

from typing import Any

import networkx as nx
import numpy as np
import pandas as pd
from harness import Section, grid, main
from sklearn.decomposition import PCA

import pyrocrl as crl

SIZES = {"d": [4, 8], "degree": [1, 2]}
DOSES = [0.3, 1.0, 3.0, 10.0]


def simulate(seed: int, d: int, degree: int, rows: int = 2400, **setting: Any) -> crl.datasets.Experiments:
    setting = {"num_columns": 100, "noise": 0.02, **setting}
    return crl.datasets.make_interventions(rows, d, degree=degree, random_state=seed, **setting)


class Trial:
    """A fit with defaults to five sixths of the rows. Factors are matched on the held-out control rows."""

    def __init__(self, data: crl.datasets.Experiments, seed: int, measured: int = 0, **options: Any) -> None:
        train, self.test = data.split(len(data.X) // 6)
        side: dict[str, Any] = {} if train.dose is None else {"dose": train.dose}
        if measured:
            side["measured"] = pd.DataFrame(train.Z).add_prefix("m").where(pd.Series(range(len(train.Z))) < measured)
        self.data, self.model = data, crl.Interventional(progress=False, random_state=seed, **options)
        self.model.fit(train.X, train.env, **side)
        self.verdicts = self.model.diagnose(train.X, train.env, **side).factors["verdict"].to_numpy()
        control = self.test.env == "ctrl"
        self.true, self.found = self.test.Z[control], self.model.transform(self.test.X[control])
        self.pca = PCA(data.Z.shape[1]).fit(train.X).transform(self.test.X[control])
        self.matching = crl.metrics.match_factors(self.true, self.found)
        self.names = dict(zip(self.model.get_feature_names_out()[self.matching.estimated], data.graph, strict=False))

    def recovery(self) -> dict[str, float]:
        best = np.abs(np.corrcoef(self.found.T, self.true.T)[: self.found.shape[1], self.found.shape[1] :]).max(1)
        return {
            "mcc": np.abs(self.matching.correlations).mean(),
            "pca": crl.metrics.mcc(self.true, self.pca),
            "kinds": np.mean([self.model.kinds_[label] == kind for label, kind in self.data.kinds.items()]),
            "identified": np.mean(self.verdicts == "identified"),
            "ancestral": np.mean(self.verdicts == "identified up to its ancestors"),
            "false_claims": np.sum((self.verdicts == "identified") & (best < 0.9)),
        }

    def target_f1(self) -> float:
        found = {(label, self.names.get(name)) for label, hit in self.model.targets_.items() for name in hit}
        return f1({(label, name) for label, hit in self.data.targets.items() for name in hit}, found)

    def by_main_targets(self) -> dict[str, str]:
        """Match each factor to the true target of the label that it is the target of."""
        pairs = [(hit, self.data.targets[label]) for label, hit in self.model.targets_.items()]
        return {ours[0]: true[0] for ours, true in pairs if len(ours) == 1 and true}

    def ancestral_r2(self) -> float:
        """How well a factor is explained by its true factor and that one's ancestors. An unmatched one scores 0."""
        true, ours, scores = (
            list(self.data.graph),
            list(self.model.get_feature_names_out()),
            [0.0] * len(self.data.graph),
        )
        for name, partner in self.by_main_targets().items():
            columns = [true.index(each) for each in {partner, *nx.ancestors(self.data.graph, partner)}]
            scores[true.index(partner)] = crl.metrics.affine_r2(self.found[:, ours.index(name)], self.true[:, columns])
        return float(np.min(scores))


def f1(true: set, found: set) -> float:
    return 2 * len(true & found) / (len(true) + len(found)) if true or found else 1.0


def kinds(seed: int, d: int, degree: int, each: int = 1, **setting: Any) -> dict:
    """Each factor gets ``each`` labels, of kinds drawn at random."""
    choice = setting.pop("kinds", "hard perfect shift soft").split()
    drawn = np.random.default_rng(seed).permutation(np.resize(choice, d * each)).tolist()
    data = simulate(seed, d, degree, kind=drawn, targets=[[j] for j in range(d)] * each, **setting)
    trial = Trial(data, seed)
    # A soft intervention on a factor without causes is a perfect one.
    roots = {label for label, (name,) in data.targets.items() if not data.graph.in_degree(name)}
    same = [
        {trial.model.kinds_[label], kind}
        <= ({"soft", "perfect"} if label in roots and kind in ("soft", "perfect") else {kind})
        for label, kind in data.kinds.items()
    ]
    return {**trial.recovery(), "kinds": np.mean(same)}


def shifts(seed: int, d: int, degree: int, measured: int = 0, **setting: Any) -> dict:
    trial = Trial(simulate(seed, d, degree, **{"kind": "shift", **setting}), seed, measured)
    wrong = crl.metrics.shd(trial.data.graph, trial.model.graph_, trial.matching)
    return {**trial.recovery(), "wrong_edges": wrong, "ancestral_r2": trial.ancestral_r2()}


def soft(seed: int, d: int, degree: int, kind: str = "auto", each: int = 1, **setting: Any) -> dict:
    data = simulate(seed, d, degree, kind="soft", targets=[[j] for j in range(d)] * each, **setting)
    trial = Trial(data, seed, kind=kind)
    names = trial.by_main_targets()
    closure = {(names.get(a), names.get(b)) for a, b in nx.transitive_closure(trial.model.graph_).edges}
    return {
        **trial.recovery(),
        "ancestral_r2": trial.ancestral_r2(),
        "closure_f1": f1(set(nx.transitive_closure(data.graph).edges), closure),
    }


def escapers(seed: int, d: int, degree: int, efficacy: float = 0.6, **setting: Any) -> dict:
    trial = Trial(simulate(seed, d, degree, efficacy=efficacy, **setting), seed)
    test, errors = trial.test, np.abs(np.array(list(trial.model.efficacy_.values())) - efficacy)
    right = (trial.model.responded(test.X, test.env) > 0.5) == test.responded
    return {
        **trial.recovery(),
        "efficacy_error": np.nan_to_num(errors, nan=1).max(),
        "rows_right": right[test.env != "ctrl"].mean(),
    }


def off_target(seed: int, d: int, degree: int, **setting: Any) -> dict:
    trial = Trial(simulate(seed, d, degree, off_target=0.5, **setting), seed)
    return {**trial.recovery(), "target_f1": trial.target_f1()}


def screen(seed: int, d: int, degree: int, labels: int = 600, rows: int = 12, **setting: Any) -> dict:
    """Half of the labels hit one factor, and the others none."""
    targets = [[k // 2 % d] * (k % 2) for k in range(labels)]
    trial = Trial(simulate(seed, d, degree, rows, targets=targets, control_rows=3000, **setting), seed)
    if setting.get("kind") == "shift":
        votes = pd.Series(
            [
                (hit[0], trial.data.targets[label][0])
                for label, hit in trial.model.targets_.items()
                if hit and trial.data.targets[label]
            ]
        )
        trial.names = dict(votes.value_counts().index[::-1])
    return {**trial.recovery(), "target_f1": trial.target_f1()}


def errors(drawn: np.ndarray, truth: np.ndarray, control: np.ndarray) -> tuple[float, float]:
    """The mean's error over the shift, and the columns' mean error in spread, in the control's standard deviations."""
    scale = control.std(0)
    shift, miss = (np.linalg.norm((part.mean(0) - truth.mean(0)) / scale) for part in (control, drawn))
    return miss / shift, np.abs(drawn.std(0) / truth.std(0) - 1).mean()


def observed(data: crl.datasets.Experiments, env: Any, dose: float | None = None) -> np.ndarray:
    clean = data.mixing(data.rerun(40_000, env, dose, random_state=0))
    return clean + (data.X - data.mixing(data.Z)).std(0) * np.random.default_rng(0).normal(size=clean.shape)


def doubles(seed: int, d: int, degree: int, **setting: Any) -> dict:
    """Six pairs of labels. Two interact if adding their true effects misses by more than a tenth of the shift."""
    trial = Trial(data := simulate(seed, d, degree, **setting), seed)
    control, records, rng = observed(data, ()), [], np.random.default_rng(seed)
    means = pd.DataFrame(data.X).groupby(data.env).mean()
    for first, second in rng.permutation([(a, b) for a in data.kinds for b in data.kinds if a < b])[:6].tolist():
        truth = observed(data, [first, second])
        added = control - control.mean(0) + (means.loc[first] + means.loc[second] - means.loc["ctrl"]).to_numpy()
        exact = observed(data, first) + observed(data, second) - control
        ours = errors(trial.model.sample(40_000, env=[first, second], random_state=seed), truth, control)
        records.append((*ours, errors(added, truth, control)[0], errors(exact, truth, control)[0] > 0.1))
    table = pd.DataFrame(records, columns=["mean", "spread", "additive", "interacts"])
    groups = table.groupby("interacts")[["mean", "additive"]].mean().reindex([True, False])
    ratios = groups["mean"] / groups["additive"]
    return {
        **table[["mean", "spread", "additive"]].mean(),
        "ratio_if_interacting": ratios[True],
        "ratio_if_not": ratios[False],
    }


def doses(seed: int, d: int, degree: int, **setting: Any) -> dict:
    """Predict the dose 1.8. The baseline interpolates each column's mean in the log of the dose."""
    trial = Trial(data := simulate(seed, d, degree, doses=DOSES, **setting), seed)
    control, records = observed(data, ()), []
    for label in data.kinds:
        truth, weight = observed(data, label, 1.8), np.log(1.8) / np.log(3)
        low, high = (data.X[(data.env == label) & (data.dose == dose)].mean(0) for dose in (1.0, 3.0))
        ours = errors(trial.model.sample(40_000, env=label, dose=1.8, random_state=seed), truth, control)
        records.append(
            (*ours, errors(control - control.mean(0) + (1 - weight) * low + weight * high, truth, control)[0])
        )
    return {**pd.DataFrame(records, columns=["mean", "spread", "interpolated"]).mean(), **trial.recovery()}


def null(seed: int, labels: int, rows: int, **setting: Any) -> dict:
    trial = Trial(simulate(seed, 4, 1, rows, targets=[[]] * labels, control_rows=3000, **setting), seed)
    return {"labels_with_targets": 1 - trial.recovery()["kinds"], "claims": np.sum(trial.verdicts != "not identified")}


SECTIONS = {
    "kinds": Section(
        kinds,
        grid(**SIZES, kinds=["hard perfect shift", "hard perfect shift soft"], each=[1]) + grid(**SIZES, each=[2]),
        2,
    ),
    "shifts": Section(shifts, grid(**SIZES, measured=[0, 40]), 2),
    "soft": Section(soft, grid(**SIZES, kind=["auto", "soft"]) + grid(d=[4], degree=[1], each=[2]), 2),
    "escapers": Section(escapers, grid(**SIZES, kind=["hard", "perfect"]) + grid(d=[4], degree=[1], kind=["shift"]), 2),
    "off_target": Section(off_target, grid(**SIZES, kind=["hard", "perfect"]), 2),
    "screen": Section(screen, grid(d=[4, 8], degree=[1], kind=["hard", "perfect", "shift"]), 2),
    "doubles": Section(doubles, grid(**SIZES, kind=["perfect", "shift"]), 2),
    "doses": Section(doses, grid(**SIZES, kind=["perfect", "shift"]), 2),
    "broken": Section(
        shifts,
        grid(d=[4], degree=[1], law=["nonlinear"], kind=["shift", "soft"]) + grid(d=[4], degree=[1], off_target=[1.0]),
        2,
    ),
    "null": Section(null, [{"labels": 6, "rows": 1200}, {"labels": 600, "rows": 12}], 2),
}

if __name__ == "__main__":
    main("experiments", SECTIONS)
