"""What each command does."""

import io
import shlex
import time
from argparse import Namespace
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, fields
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from pyrocrl.cli.arguments import LABELLED, estimator_options, in_flags
from pyrocrl.cli.console import Console
from pyrocrl.cli.inputs import RowInput, SequenceInput
from pyrocrl.cli.outputs import Outputs
from pyrocrl.datasets import fetch
from pyrocrl.demo import run_demo
from pyrocrl.diagnostics.export import without_rows
from pyrocrl.estimators import (
    AuxiliaryICA,
    CausalRepresentation,
    IndependentSupport,
    Interventional,
    MultiDomain,
    SwitchingDynamics,
    load,
)
from pyrocrl.inference import DivergenceError
from pyrocrl.io.arrays import listing
from pyrocrl.io.files import Data, Request, read, write_csv
from pyrocrl.io.files.names import as_text, folded
from pyrocrl.io.matrices import annotations
from pyrocrl.io.side import SideColumns
from pyrocrl.responses.annotate import as_plain_table
from pyrocrl.signatures import Measured, Mixture, NonGaussian

_CHOSEN = ("latent_dim", "nuisance_dim", "degree", "stable_dim", "num_components", "num_regimes", "lags")
# torchrun ends every rank once one fails, so the silent ones give the first this many seconds to say why.
_GRACE = 10


def _mixture(num_components: int | str = "auto", **options: Any) -> CausalRepresentation:
    return CausalRepresentation([Mixture(num_components)], **options)


METHODS: dict[str, Any] = {
    "support": IndependentSupport,
    "mixture": _mixture,
    "non-gaussian": partial(CausalRepresentation, [NonGaussian()]),
    "measured": partial(CausalRepresentation, [Measured()]),
    "interventions": Interventional,
    "domains": MultiDomain,
    "auxiliary": AuxiliaryICA,
    "switching": SwitchingDynamics,
}


@dataclass
class _Fit:
    """A fitted model, and the files that follow from it."""

    model: Any
    given: Any  # a RowInput or a SequenceInput
    posterior_rows: bool
    verdict: str | None = None

    def write_report(self, path: Path) -> None:
        report = self.given.call(self.model.diagnose)
        self.verdict = in_flags(str(report))
        report.to_html(path)

    def write_posterior(self, path: Path) -> None:
        draws = self.given.call(self.model.to_arviz)
        # ArviZ's own container would spend seconds on compressing random numbers by a tenth.
        tree = draws.to_datatree() if hasattr(draws, "to_datatree") else draws
        # HDF5 does not survive a full disk, so it writes to memory.
        (tree if self.posterior_rows else without_rows(tree)).to_netcdf(buffer := io.BytesIO(), engine="h5netcdf")
        path.write_bytes(buffer.getbuffer())


def _csv(table: Callable[[_Fit], pd.DataFrame]) -> Callable[[_Fit, Path], None]:
    return lambda fit, path: write_csv(table(fit), path)


def _loadings(fit: _Fit) -> pd.DataFrame:
    return fit.model.loadings_.T.rename_axis(index="column", columns=None).reset_index(allow_duplicates=True)


def _edges(fit: _Fit) -> pd.DataFrame:
    edges = fit.model.edges_
    return edges.assign(in_graph=list(map(fit.model.graph_.has_edge, edges["cause"], edges["effect"])))


def _experiment_table(fit: _Fit) -> pd.DataFrame:
    table = fit.model.experiments_.rename_axis("experiment").reset_index()
    return table.assign(targets=table["targets"].map(", ".join))


DERIVED = {
    "factors.csv": _csv(lambda fit: fit.given.factors(fit.model)),
    "report.html": _Fit.write_report,
    "posterior.nc": _Fit.write_posterior,
}
_LOADINGS = {"loadings.csv": _csv(_loadings)}
_CAUSAL = {"edges.csv": _csv(_edges), "experiments.csv": _csv(_experiment_table)}
_SCREEN = {
    "hits.csv": _csv(lambda fit: as_plain_table(fit.model.hits_).reset_index()),
    "responses.csv": _csv(lambda fit: fit.model.response().reset_index(allow_duplicates=True)),
}
_REGIMES = {
    "segments.csv": _csv(lambda fit: fit.given.segments(fit.model)),
    "usage.csv": _csv(lambda fit: fit.given.call(fit.model.usage)),
}
_PARTICULAR = {"interventions": _LOADINGS | _CAUSAL | _SCREEN, "switching": _REGIMES}


def run(arguments: Namespace) -> int:
    console = Console(getattr(arguments, "quiet", False))
    try:
        with console.plain_warnings():
            if arguments.command == "demo":
                return _demo(arguments.out)
            commands = {"fetch": run_fetch, "fit": run_fit, "transform": run_transform, "predict": run_predict}
            return commands[arguments.command](arguments, console)
    except (ValueError, DivergenceError) as error:
        console.error(str(error))
    except OSError as error:
        console.error(f"{error.filename}: {error.strerror}. Check the path." if error.filename else str(error))
    except MemoryError:
        console.error("Ran out of memory. Use fewer rows or columns, or save the data as npy or h5ad.")
    except KeyboardInterrupt:
        console.error("Interrupted.")
        return 130
    if not console.leads:
        time.sleep(_GRACE)
    return 1


def _demo(folder: Path) -> int:
    try:
        run_demo(folder)
    except OSError as error:
        raise ValueError(f"Cannot write to {folder} ({error.strerror}). Choose another --out.") from error
    return 0


def run_fetch(arguments: Namespace, console: Console) -> int:
    target = arguments.out or Path(f"{arguments.name}.csv")
    target = target / f"{arguments.name}.csv" if target.is_dir() or not target.suffix else target
    if target.suffix.lower() != ".csv":
        raise ValueError(f"--out must name a CSV file or a folder, got {target}.")
    outputs, data = Outputs(target.parent, [target.name], [], arguments.force), fetch(arguments.name)
    outputs.write(target.name, partial(write_csv, data.table))
    command = (
        f"pyrocrl fit {shlex.quote(str(outputs.folder / target.name))} {data.flags} --out {arguments.name}-results"
    )
    console.result(f"{data}\nFor its factors and a report, run:\n  {command}")
    return 0


def run_fit(arguments: Namespace, console: Console) -> int:
    derived = _PARTICULAR.get(arguments.method, _LOADINGS) | DERIVED
    outputs = (
        Outputs(arguments.out, ["model.pt", *derived], _inputs(arguments), arguments.force) if console.leads else None
    )
    data, options = read(arguments.files, **_reading_options(arguments)), estimator_options(arguments)
    console.describe(data)
    given = _prepare(arguments, data, options, console)
    model, start = METHODS[arguments.method](**options, progress=console.shows_bars), time.monotonic()
    console.say(f"Fitting {type(model).__name__}...")
    try:
        given.fit(model)
    except ValueError as error:
        raise ValueError(in_flags(str(error))) from error
    if outputs is None:
        return 0
    if chosen := [name for name in _CHOSEN if hasattr(model, f"{name}_") and _was_auto(model, options, name)]:
        console.say(in_flags("Chose " + " ".join(f"{name}={getattr(model, f'{name}_')}" for name in chosen) + "."))
    console.say(f"Fitted in {time.monotonic() - start:.0f} s. Writing the results...")
    others = {name for own in _PARTICULAR.values() for name in own} - {*derived}
    stale = sorted(name for name in others if (outputs.folder / name).exists())
    if stale and (outputs.folder / "model.pt").exists():
        console.warn(f"This fit does not write {listing(stale)}. Delete what is left of an earlier one.")
    lacking = [*_CAUSAL] * bool(arguments.relative) + [*_SCREEN] * bool(model.spec_.image_shape)
    derived = {name: writer for name, writer in derived.items() if name not in lacking}
    return _write_results(_Fit(model, given, arguments.posterior_rows), derived, outputs, console)


def run_transform(arguments: Namespace, console: Console) -> int:
    if not console.leads:
        return 0
    target, source = arguments.out, arguments.model
    if target.is_dir() or target.suffix.lower() not in (".csv", ".tsv", ".txt", ".gz", ""):
        raise ValueError(f"--out must name a CSV or TSV file, such as factors.csv, got {target}.")
    outputs = Outputs(target.parent, [target.name], [*_inputs(arguments), source], arguments.force)
    model, options = load(source), _reading_options(arguments)
    switching = isinstance(model, SwitchingDynamics)
    if (arguments.sequence or arguments.segments) and not switching:
        flag = "--sequence" if arguments.sequence else "--segments"
        raise ValueError(f"{flag} is for switching models, and this is {type(model).__name__}. Leave it out.")
    if arguments.domain and not (model.layout_.domain == arguments.domain if switching else model.spec_.batches):
        raise ValueError("--domain is for models that were fitted with it, and this was not. Leave it out.")
    if hasattr(model, "feature_names_in_"):
        options["features"] = list(model.feature_names_in_)
    options |= {name: value for name in ("covariates", "size_factors") if (value := getattr(model, name, None))}
    data = read(arguments.files, **options)
    # The columns that held the sequences, subjects and times in fitting still do, where the file has them.
    roles = ("sequence", "domain", "time") if switching else ()
    present = {folded(name): name for name in data.left_out}
    remembered = {role: name for role in roles if (name := getattr(model.layout_, role)) is not None}
    found: dict[str, Any] = {role: name for role, name in remembered.items() if folded(str(name)) in present}
    if "time" in remembered:  # a time of several columns has their names, with commas between
        parts = [found["time"]] if "time" in found else str(remembered["time"]).split(",")
        found |= {"time": parts} if {*map(folded, parts)} <= {*present} else {}
    if found:
        options = found | options
        data = read(arguments.files, **options)
    console.describe(data)
    if data.domain is not None and not switching:
        data.domain = _as_fitted(data.domain, model.domains_)
    if "covariates" in options and not switching:
        _match_covariates(data, model.spec_.side)
    given: Any = _sequences(data, options, console) if switching else RowInput(data)
    factors = given.segments(model) if arguments.segments else given.factors(model)
    outputs.write(target.name, lambda path: write_csv(factors, path, "\t" if ".tsv" in target.name.lower() else ","))
    console.say(f"Wrote {len(factors):,} rows to {outputs.folder / target.name}.")
    return 0


def run_predict(arguments: Namespace, console: Console) -> int:
    if not console.leads:
        return 0
    target, source = arguments.out, arguments.model
    if target.is_dir() or target.suffix.lower() != ".csv":
        raise ValueError(f"--out must name a CSV file, such as predicted.csv, got {target}.")
    outputs, model = Outputs(target.parent, [target.name], [source], arguments.force), load(source)
    if not hasattr(model, "response"):
        raise ValueError(f"predict needs a fit with --method interventions, and this is {type(model).__name__}.")
    by_part = {part: amount for part, amount in arguments.dose if part is not None}
    doses = [amount for part, amount in arguments.dose if part is None]
    if by_part and doses:
        raise ValueError("--dose gives both plain amounts and PART=AMOUNT. Keep one form.")
    env, tables = _as_fitted(arguments.conditions, getattr(model, "environments_", ())).tolist(), []
    for dose in doses or [by_part or None]:
        found = model.response(env, dose, arguments.level)
        shown = ", ".join(f"{part}={amount:g}" for part, amount in by_part.items()) or dose
        index = pd.MultiIndex.from_product([arguments.conditions, [shown], found.mean.columns])
        values = {name: table.to_numpy().ravel() for name, table in zip(("change", "low", "high"), found, strict=True)}
        tables.append(pd.DataFrame(values, index.set_names(["experiment", "dose", "column"])).reset_index())
    outputs.write(target.name, lambda path: write_csv(pd.concat(tables, ignore_index=True), path))
    console.say(f"Wrote {len(env) * len(tables):,} conditions to {outputs.folder / target.name}.")
    return 0


def _reading_options(arguments: Namespace) -> dict[str, Any]:
    given = {field.name: getattr(arguments, field.name, None) for field in fields(Request)}
    return {name: value for name, value in given.items() if value is not None}


def _inputs(arguments: Namespace) -> list[Path]:
    return [*arguments.files, *filter(None, [arguments.samples])]


def _was_auto(model: Any, options: dict[str, Any], name: str) -> bool:
    return options.get(name, getattr(model, name, "auto")) == "auto"


def _as_fitted(texts: Iterable[str], labels: Sequence[Hashable]) -> np.ndarray:
    """Each text as the label that it spells, if any. A model from Python may have labels that are no text."""
    known = {spell(label): label for spell in (as_text, str) for label in labels}
    return np.fromiter((known.get(text, text) for text in texts), object)


def _match_covariates(data: Data, side: SideColumns) -> None:
    """Give each covariate the type that it had in fitting, which text alone cannot show."""
    columns: Any = annotations(data.X)
    for name, levels in side.levels.items():
        columns[name] = pd.Series(_as_fitted(data.rows[name], levels), columns.index, object)
    for name in side.units:
        columns[name] = pd.to_numeric(columns[name], errors="coerce")


def _prepare(arguments: Namespace, data: Data, options: dict[str, Any], console: Console) -> RowInput | SequenceInput:
    """Check that the file suits the method, and complete the ``options`` from what it holds."""
    switching = arguments.method == "switching"
    if arguments.method in LABELLED and data.env is None:
        fitting = [name for name in data.rows if 1 < data.rows[name].nunique() <= len(data.rows) / 10]
        raise ValueError(
            f"--method {arguments.method} needs a label for each row. Name its column with --env"
            + (f", perhaps {listing(fitting)}." if fitting else ", or put images in a subfolder for each label.")
        )
    if arguments.method == "interventions" and (not arguments.relative or arguments.control or arguments.kind):
        options |= _experiments(options, pd.unique(data.env).tolist())
    if len(data.X.shape) - (switching and _is_stacked(data, arguments.sequence)) > 2:
        options.setdefault("decoder", "conv")
        if not isinstance(options.get("latent_dim"), int):
            raise ValueError("The number of factors in images is not chosen for you. Pass it to --latent-dim.")
    return _sequences(data, vars(arguments), console) if switching else RowInput(data)


def _experiments(options: Mapping[str, Any], labels: list[str]) -> dict[str, Any]:
    """The options ``control`` and ``kind``, with the labels as the file spells them."""
    whole = {folded(label) for label in labels}  # a comma divides controls, unless it is part of a label
    given = [as_text(text) for text in options.get("control", ["ctrl"])]
    names = [name for text in given for name in ([text] if folded(text) in whole else text.split(","))]
    advice = "Pass that of the rows without intervention to --control."
    controls = list(dict.fromkeys(_label(name, labels, "the control's label,", advice) for name in names))
    kinds = dict(options.get("kind", ()))
    usual, advice = kinds.pop(None, "auto"), "Correct it in --kind."
    kinds = {_label(name, labels, "the label", advice): kind for name, kind in kinds.items()}
    others = {label: usual for label in labels if label not in controls and usual != "auto"}
    return {"control": controls if controls[1:] else controls[0], "kind": others | kinds if kinds else usual}


def _label(text: str, labels: list[str], what: str, advice: str) -> str:
    label = as_text(text)
    similar = [other for other in labels if folded(other) == folded(label)]
    if label not in labels and len(similar) != 1:
        raise ValueError(f"No row has {what} {label!r}; the labels are {listing(labels, 30)}. {advice}")
    return label if label in labels else similar[0]


def _is_stacked(data: Data, sequence: str | None) -> bool:
    """Whether the first axis of an array counts sequences."""
    return len(data.X.shape) > 2 and sequence is None and not data.frames


def _sequences(data: Data, columns: Mapping[str, Any], console: Console) -> SequenceInput:
    stacked = _is_stacked(data, sequence := columns.get("sequence"))
    if (sequence := sequence or (None if stacked else data.label)) is None and not stacked:
        console.say("The rows are taken as one sequence. If there are several, name their column with --sequence.")
    return SequenceInput(data, sequence, stacked, columns, console.note)


def _write_results(
    fit: _Fit, derived: Mapping[str, Callable[[_Fit, Path], None]], outputs: Outputs, console: Console
) -> int:
    failed = False
    outputs.write("model.pt", fit.model.save)  # first, so that nothing which fails later can lose the fit
    for name, writer in derived.items():
        try:
            outputs.write(name, partial(writer, fit))
        except Exception as error:
            kept, failed = outputs.folder / "model.pt", True
            console.error(f"Could not write {name} ({type(error).__name__}: {error}). The fit is kept in {kept}.")
    console.say(f"The results are in {outputs.folder}.")
    if fit.verdict:
        console.result(fit.verdict)
    return int(failed)
