"""Cut real motion capture into exercises without seeing a label."""

import pyrocrl as crl

data = crl.datasets.fetch("mocap6")
print(data)
motion, exercise = data.table.drop(columns="exercise"), data.rows["exercise"]

# Rare exercises have too few steps for a regime of their own, and the fit warns that some regimes stay empty.
model = crl.SwitchingDynamics(12, dynamics="linear", random_state=0)
paths = model.fit(motion, sequence="sequence").predict(motion)
matching = crl.metrics.match_regimes(exercise, paths)
print(f"accuracy {matching.accuracy:.3f} against the labels of the data's authors")
for label, regime in matching.pairs.items():
    print(f"  regime {regime:2d}, lasting {model.expected_durations_[regime]:3.0f} steps, is nearest to {label}")

first = motion["sequence"] == motion["sequence"][0]
probabilities = model.predict_proba(motion)[0]
ax = crl.plots.regime_probabilities(probabilities, X=data.X[first], labels=exercise[first])
ax.figure.savefig("mocap6.png")
print("Saved mocap6.png")
