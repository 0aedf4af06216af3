"""Cut real motion capture into exercises without seeing a label. docs/data.md describes the file and its makers."""

import pandas as pd
from data_path import parse_arguments

import pyrocrl as crl

table = pd.read_csv(parse_arguments(__doc__, "mocap6.csv").path)
motion = table.drop(columns=["t", "label"])

# Rare exercises have too few steps for a regime of their own, and the fit warns that some regimes stay empty.
model = crl.SwitchingDynamics(12, dynamics="linear", random_state=0)
paths = model.fit(motion, sequence="sequence").predict(motion)
matching = crl.metrics.match_regimes(table["label"], paths)
print(f"accuracy {matching.accuracy:.3f} against the labels of the data's authors")
for label, regime in matching.pairs.items():
    print(f"  regime {regime:2d}, lasting {model.expected_durations_[regime]:3.0f} steps, is nearest to {label}")

first = table["sequence"] == table["sequence"][0]
probabilities = model.predict_proba(motion)[0]
ax = crl.plots.regime_probabilities(probabilities, X=motion[first].iloc[:, 1:], labels=table["label"][first])
ax.figure.savefig("mocap6.png")
print("Saved mocap6.png")
