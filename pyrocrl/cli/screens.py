"""A screen's tables as files, and the command that predicts named conditions."""

from argparse import Namespace
from pathlib import Path
from typing import Any

import pandas as pd

from pyrocrl.cli.console import Console
from pyrocrl.cli.outputs import Outputs
from pyrocrl.estimators import load
from pyrocrl.io.files import write_csv
from pyrocrl.responses.annotate import as_text
from pyrocrl.responses.tables import Interval


def write_hits(fit: Any, path: Path) -> None:
    write_csv(as_text(fit.model.hits_).reset_index(), path)


def write_responses(fit: Any, path: Path) -> None:
    write_csv(fit.model.response().reset_index(allow_duplicates=True), path)


def run_predict(arguments: Namespace, console: Console) -> int:
    if not console.leads:
        return 0
    target, source = arguments.out, arguments.model / "model.pt" if arguments.model.is_dir() else arguments.model
    if target.is_dir() or target.suffix.lower() != ".csv":
        raise ValueError(f"--out must name a CSV file, such as predicted.csv, got {target}.")
    outputs, model = Outputs(target.parent, [target.name], [source], arguments.force), load(source)
    if not hasattr(model, "response"):
        raise ValueError(f"predict needs a fit with --method interventions, and this is {type(model).__name__}.")
    by_part = {part: amount for part, amount in arguments.dose if part is not None}
    doses = [amount for part, amount in arguments.dose if part is None]
    if by_part and doses:
        raise ValueError("--dose gives both plain amounts and PART=AMOUNT. Keep one form.")
    # A model from Python may have labels that are no text.
    known = {str(label): label for label in getattr(model, "environments_", ())}
    env, tables = [known.get(text, text) for text in arguments.conditions], []
    for dose in doses or [by_part or None]:
        found: Interval = model.response(env, dose, arguments.level)
        shown = ", ".join(f"{part}={amount:g}" for part, amount in by_part.items()) or dose
        index = pd.MultiIndex.from_product([arguments.conditions, [shown], found.mean.columns])
        values = {name: table.to_numpy().ravel() for name, table in zip(("change", "low", "high"), found, strict=True)}
        tables.append(pd.DataFrame(values, index.set_names(["experiment", "dose", "column"])).reset_index())
    outputs.write(target.name, lambda path: write_csv(pd.concat(tables, ignore_index=True), path))
    console.say(f"Wrote {len(env) * len(tables):,} conditions to {outputs.folder / target.name}.")
    return 0
