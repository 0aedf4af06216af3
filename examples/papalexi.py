"""Which programmes of genes do the knock-outs of a CRISPR screen move? The data are from Papalexi et al. (2021)."""

import anndata
from data_path import parse_arguments

import pyrocrl as crl

arguments = parse_arguments(__doc__, "papalexi.h5ad", factors=0, steps=3000)
if arguments.path:
    cells = anndata.read_h5ad(arguments.path)
else:
    screen = crl.datasets.make_interventions(500, 3, kind="perfect", shift=2, degree=1, num_columns=60, random_state=0)
    cells = anndata.AnnData(screen.as_counts(random_state=0).X)
    cells.var_names = "gene" + cells.var_names
    cells.obs["target"] = ["non-targeting" if label == "ctrl" else label for label in screen.env]
    cells.obs["replicate"] = ["rep1", "rep2"] * (len(cells) // 2)

model = crl.Interventional(
    arguments.factors or "auto",
    control="non-targeting",
    degree=1,  # log-linear, which is also what "auto" chooses here
    likelihood="negative_binomial",
    covariates="replicate",
    max_steps=arguments.steps,
    random_state=0,
).fit(cells, env="target")

factors = model.set_output(transform="pandas").transform(cells)
shifts = factors.groupby(cells.obs["target"].to_numpy()).mean()
for gene, targets in model.targets_.items():
    if targets:
        strongest = shifts.loc[gene].abs().idxmax()
        print(f"{gene} moves {strongest} by {shifts.loc[gene, strongest]:+.1f} sd; targets: {', '.join(targets)}")
print("\nTop genes")
for factor, genes in model.top_columns(cells, top=6).groupby("factor", sort=False):
    print(f"{factor}: {', '.join(genes['column'])}")

report = model.diagnose(cells)
print(f"\n{report}\nSaved {report.to_html('papalexi.html')}")
