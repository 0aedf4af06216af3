"""Find what seven runs of a real optical device have in common. The light's colour changes; two polarisers do not.

light_tunnel.py credits the data's makers, and says how to get them.
"""

from light_tunnel import SENSORS, read_tunnel

import pyrocrl as crl

train, test = read_tunnel(__doc__)
if train["env"].nunique() < 2:
    raise SystemExit("The file holds one run. Delete it, and get all seven: python studies/fetch.py light_tunnel.csv")
model = crl.MultiDomain(5, stable_dim=2, random_state=0).set_output(transform="pandas")
Z = model.fit(train[SENSORS], train["env"]).transform(test[SENSORS])
print(model.stable_dim_evidence_)
scores = crl.metrics.block_r2(test[["pol_1", "pol_2", "red", "green", "blue"]], Z, stable_dim=2)
print(f"R² from the stable block, on held-out rows: polarisers {scores.stable:.3f}, colours {scores.unstable:.3f}")
crl.plots.domain_ranges(Z, test["env"], stable_dim=2).figure.savefig("tunnel_domains.png")
print("Saved tunnel_domains.png")
