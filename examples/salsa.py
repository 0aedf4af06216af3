"""Compare linear and neural regimes on real salsa dancing. docs/data.md describes the file and its makers."""

import pandas as pd
from data_path import parse_arguments

import pyrocrl as crl

arguments = parse_arguments(__doc__, "cmu_salsa.csv", joints="^(?!t$|hip)", steps=3000)
if arguments.path:
    table = pd.read_csv(arguments.path).filter(regex=f"sequence|{arguments.joints}")
else:
    dances = crl.datasets.make_switching(20, 200, random_state=0).X
    joints = ["leftFoot_y", "rightFoot_y"]
    table = pd.concat(pd.DataFrame(x, columns=joints).assign(sequence=f"{n:02}") for n, x in enumerate(dances))
# Dances n and n + 15 appear to be partners, so they stay on one side of the split.
held = table["sequence"].str[-2:].astype(int) % 15 % 5 == 0

for dynamics in ("linear", "neural"):
    model = crl.SwitchingDynamics(3, lags=1, dynamics=dynamics, max_steps=arguments.steps, random_state=0)
    model.fit(table[~held], sequence="sequence")
    print(f"{dynamics} {model.score(table[held]):.2f} nats a step on held-out dances")

dance = table[table["sequence"] == table["sequence"][held].iloc[0]]
shown = dance.filter(regex="(Foot|Hand|head)_y")
crl.plots.regime_probabilities(model.predict_proba(dance)[0], X=shown).figure.savefig("salsa.png")
print("Saved salsa.png")
