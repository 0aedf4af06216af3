"""The flags, and which method takes which. Nothing slow is imported here, so help and mistakes show at once."""

import argparse
import csv
import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from pyrocrl._version import __version__

LABELLED = ("interventions", "domains", "auxiliary")
_ROWS = ("support", "mixture", "non-gaussian", "measured", *LABELLED)
_LIKELIHOODS = ("normal", "student_t", "bernoulli", "poisson", "negative_binomial")
# The estimators' options that flags set. A flag is spelled as its option, unless it is renamed.
_OPTIONS = ["latent_dim", "nuisance_dim", "degree", "outliers", "decoder", "likelihood", "covariates", "size_factors"]
_OPTIONS += ["control", "kind", "separator", "relative", "stable_dim", "num_components"]
_OPTIONS += ["num_regimes", "lags", "dynamics", "expected_duration"]
_OPTIONS += ["random_state", "num_restarts", "n_jobs", "max_steps", "device", "checkpoint"]
_RENAMED = {"random_state": "--seed", "num_restarts": "--restarts", "n_jobs": "--jobs"}
_OF_FIT = ("dose", "domain", "groups", "time", "sequence")
_FLAGS = {name: f"--{name.replace('_', '-')}" for name in (*_OPTIONS, *_OF_FIT)} | _RENAMED
_KINDS = ("auto", "hard", "perfect", "imperfect", "soft", "shift")
# An option is told from the plain word by an underscore or a following "=". In quotes it is some column's name.
_OPTION = re.compile(rf"(?<![\w'-])(?:({'|'.join(_FLAGS)})=|({'|'.join(name for name in _FLAGS if '_' in name)})\b)")
_ONLY_FOR = {
    **dict.fromkeys(("--control", "--kind", "--separator", "--relative", "--dose"), ("interventions",)),
    "--domain": ("interventions", "switching"),
    "--stable-dim": ("domains",),
    "--num-components": ("mixture",),
    **dict.fromkeys(("--size-factors", "--groups", "--measured", "--nuisance-dim", "--outliers"), _ROWS),
    **dict.fromkeys(
        ("--num-regimes", "--lags", "--dynamics", "--expected-duration", "--sequence", "--time", "--labels"),
        ("switching",),
    ),
}
_FILE = (
    "CSV or TSV (also compressed), xlsx, Parquet, npy, npz, MATLAB, h5ad, zarr, a 10x folder or h5, a TIFF stack, or a "
    "folder of images with a subfolder for each label. Several files' names label their rows"
)
_FIT = """\
Find the factors behind the rows of FILE. Writes factors.csv, model.pt, posterior.nc and
report.html to DIR, and prints how far the factors are identified. For interventions it adds
edges.csv, experiments.csv, loadings.csv, hits.csv and responses.csv.

methods:
  support        rows alone; the factors are bounded
  mixture        rows alone; the factors form clusters, and are independent within each
  non-gaussian   rows alone; the factors are independent and not normal
  measured       rows of which a few have the factors' values (--measured)
  interventions  rows labelled by experiment (--env), one of them the --control
  domains        rows labelled by domain (--env); finds the factors that stay the same
  auxiliary      rows with a label (--env) given which the factors are independent
  switching      rows in time order, which switch between regimes"""
_EXAMPLES = """\
examples:
  pyrocrl fit sensors.csv --method support --out results
  pyrocrl fit plates.xlsx --method interventions --env drug --control none --out results
  pyrocrl fit screen.csv --method interventions --env drug --dose uM --domain plate --out results
  pyrocrl fit rig.csv --method support --measured wear,load --out results
  pyrocrl fit motion.csv --method switching --sequence take --num-regimes 4 --out results"""


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="pyrocrl", description="Causal representation learning on Pyro.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True)
    demo = commands.add_parser("demo", help="recover simulated correlated factors, beside PCA, FastICA and a VAE")
    demo.add_argument("--out", type=Path, default=Path("pyrocrl-demo"), help="folder for the picture (%(default)s)")
    fetch = commands.add_parser("fetch", help="download a real data set as a CSV file, and say how to fit it")
    fetch.add_argument("name", type=str.lower, choices=("air", "corn", "emg", "korkut", "lincs", "mocap6"))
    fetch.add_argument("--out", type=_path, metavar="FILE", help="the CSV file to write (NAME.csv)")
    fetch.add_argument("--force", action="store_true", help="replace that file")

    fit = commands.add_parser(
        "fit",
        help="find the factors in a file, and report on them",
        usage="pyrocrl fit FILE... --method METHOD --out DIR [options]",
        description=_FIT,
        epilog=_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    fit.add_argument("files", type=_path, nargs="+", metavar="FILE", help=_FILE)
    fit.add_argument(
        "--method",
        required=True,
        type=_method,
        choices=(*_ROWS, "switching"),
        metavar="METHOD",
        help="one of those above",
    )
    fit.add_argument("--out", required=True, type=_path, metavar="DIR", help="folder for the results")
    fit.add_argument(
        "--posterior-rows",
        action="store_true",
        help="add each row's id, cells, factors and predictions to posterior.nc, which otherwise holds only parameters",
    )
    _add_model(fit)
    _add_columns(fit, fitting=True)

    transform = commands.add_parser(
        "transform",
        help="apply a fitted model to a file",
        usage="pyrocrl transform MODEL FILE... --out FILE [options]",
        description="Write the factors of FILE's rows, with their ids and labels. Columns are found by name.",
    )
    transform.add_argument("model", type=_model_path, metavar="MODEL", help="the model.pt that fit wrote")
    transform.add_argument("files", type=_path, nargs="+", metavar="FILE", help=_FILE)
    transform.add_argument("--out", required=True, type=_path, metavar="FILE", help="the CSV or TSV file to write")
    transform.add_argument("--segments", action="store_true", help="switching: write the stays in each regime instead")
    _add_columns(transform, fitting=False)

    predict = commands.add_parser(
        "predict",
        help="predict what experiments do, also at new doses and in new combinations",
        description="Write each column's expected change from the control's mean, with its interval.",
    )
    predict.add_argument("model", type=_model_path, metavar="MODEL", help="the model.pt of a fit to interventions")
    predict.add_argument("conditions", nargs="+", metavar="LABEL", help="an experiment, or a combination such as A+B")
    dose = "an amount, or PART=AMOUNT; repeat it for several amounts, or for each part (the full effect)"
    predict.add_argument("--dose", type=_dose, action="append", default=[], help=dose)
    predict.add_argument("--level", type=float, default=0.9, help="of the interval (%(default)s)")
    predict.add_argument("--out", required=True, type=_path, metavar="FILE", help="the CSV file to write")
    predict.add_argument("--force", action="store_true", help="replace that file")

    for command in (fit, transform):
        command.add_argument("--force", action="store_true", help="replace earlier results")
        command.add_argument("--quiet", action="store_true", help="say only notes, warnings and errors on stderr")
        _add_reading(command)
    arguments = parser.parse_args(argv)
    if getattr(arguments, "method", None) in ("domains", "auxiliary") and arguments.env is None:
        arguments.env, arguments.domain = arguments.domain, None
    if arguments.command == "fit" and (mistake := _mistake(arguments)):
        fit.error(mistake)
    return arguments


def estimator_options(arguments: argparse.Namespace) -> dict[str, Any]:
    """The options that were given. The others keep the estimator's defaults."""
    return {option: value for option in _OPTIONS if (value := _value(arguments, _FLAGS[option])) is not None}


def in_flags(message: str) -> str:
    """An estimator's message in the command line's terms."""
    message = _OPTION.sub(lambda found: f"{_FLAGS[found[1]]} " if found[1] else _FLAGS[found[2]], message)
    return message.replace("diagnose()", "report.html")


def _add_model(parser: argparse.ArgumentParser) -> None:
    add, size = parser.add_argument_group("model").add_argument, _count(1, auto=True)
    add("--latent-dim", type=size, metavar="N", help="number of factors (auto; images need a number; switching: none)")
    add("--nuisance-dim", type=_count(0, auto=True), metavar="N", help="directions of no interest beside them (auto)")
    add("--outliers", choices=("auto", "keep"), help="whether rows far from all others may be set aside (auto)")
    add("--degree", type=size, metavar="P", help="degree of the polynomial that mixes the factors (auto; switching: 2)")
    add("--decoder", choices=("auto", "polynomial", "mlp", "conv"), help="the mixing (auto; switching: mlp, or conv)")
    add("--likelihood", choices=_LIKELIHOODS, metavar="NAME", help=f"the noise: {', '.join(_LIKELIHOODS)} (normal)")
    add(
        "--control",
        action="append",
        metavar="LABEL",
        help="interventions: label of the rows without intervention (ctrl); repeat it for several",
    )
    add(
        "--kind",
        type=_kind,
        action="append",
        metavar="KIND",
        help=f"interventions: {', '.join(_KINDS)}; or LABEL=KIND for one experiment, which may be repeated (auto)",
    )
    add("--separator", metavar="TEXT", help="interventions: what joins the parts of a combination, as + does in A+B")
    add("--relative", action="store_const", const=True, help="interventions: rows are already changes from a control")
    add("--stable-dim", type=size, metavar="N", help="domains: number of stable factors (auto)")
    add("--num-components", type=size, metavar="K", help="mixture: number of clusters (auto)")
    add("--num-regimes", type=size, metavar="K", help="switching: number of regimes (auto)")
    add("--lags", type=_count(0, auto=True), metavar="L", help="switching: earlier steps that drive a step (auto)")
    add("--expected-duration", type=float, metavar="STEPS", help="switching: how long regimes should last (auto)")
    add("--dynamics", choices=("linear", "polynomial", "neural"), help="switching: each regime's law (neural)")
    add = parser.add_argument_group("training").add_argument
    add("--seed", type=_count(0), metavar="S", help="makes the fit repeatable")
    add("--restarts", type=_count(1), metavar="N", help="independent fits, of which the best is kept (1; switching: 4)")
    add("--jobs", type=int, metavar="N", help="processes that share the restarts; -1 for one on each core")
    add("--max-steps", type=_count(0), metavar="N", help="the most training steps; 0 keeps the warm start (3000)")
    add("--device", help="where to train, such as cuda (cpu)")
    add(
        "--checkpoint",
        type=lambda text: str(_path(text)),
        metavar="DIR",
        help="keep progress here; the same command resumes from it",
    )


def _add_columns(parser: argparse.ArgumentParser, fitting: bool) -> None:
    add = parser.add_argument_group("columns").add_argument
    several: dict[str, Any] = {"type": _names, "action": "extend", "metavar": "A,B"}
    add("--env", metavar="COLUMN", help="each row's experiment, domain or other label")
    add("--domain", metavar="COLUMN", help="interventions: each row's plate or other batch; switching: its subject")
    add("--id", metavar="COLUMN", help="each row's name")
    add("--sequence", metavar="COLUMN", help="switching: the sequence that each row belongs to (all are one)")
    if fitting:
        add("--time", **several, help="switching: each row's time, or date and time, which orders them and shows gaps")
        add("--groups", metavar="COLUMN", help="the well, animal or specimen, if its rows are not independent")
        add("--labels", metavar="COLUMN", help="switching: the regime of some rows, and empty in the others")
        add(
            "--dose",
            metavar="COLUMN",
            help="interventions: how much each row got; 0 is untreated, empty the full effect",
        )
        add("--features", **several, help="columns, or patterns such as 'Cells_*', to model (all measurements)")
        add("--include", **several, help="columns to model although they look like an id, time or label")
        add("--exclude", **several, help="columns not to model")
        add("--measured", **several, help="columns with the values of factors on some rows, and empty in the others")
        add("--covariates", **several, help="nuisances, such as batch, to keep out of the factors; switching: inputs")
        add("--size-factors", metavar="COLUMN", help="each row's depth, for a likelihood of counts")
    add("--samples", type=_path, metavar="SHEET", help="a table of the rows' labels and the like, joined by name")
    add("--drop-unlabelled", action="store_true", help="leave out the rows whose label is empty, nan or NA")
    add("--similar-labels", choices=("merge", "keep"), help="what to do with labels that differ only in case or spaces")


def _add_reading(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("reading", "Needed only where a file leaves these unclear.").add_argument
    add("--transpose", action="store_true", help="the samples or steps are the file's columns")
    add("--sample-axis", type=_count(1), metavar="N", help="the axis of an array that counts its images, from 1")
    add("--shared-columns", action="store_true", help="of several files, keep only the columns that all have")
    add("--header", type=_count(0), metavar="LINE", help="line of the column names; 0 if there is none")
    add("--sep", type=_separator, metavar="CHAR", help="what separates the fields: a character, tab or space")
    add("--decimal", choices=(".", ","), metavar="MARK", help="the decimal mark, '.' or ','")
    add("--encoding", metavar="NAME", help="of a text file that is not Unicode (cp1252)")
    add("--missing", type=_names, action="extend", metavar="A,B", help="codes for missing, as --missing=-999, or none")
    add("--sheet", metavar="NAME", help="the sheet of a workbook")
    add("--array", metavar="NAME", help="the array of an npz or MATLAB file")
    add("--layer", metavar="NAME", help="a layer of an h5ad file, or raw, to use instead of X")


def _mistake(arguments: argparse.Namespace) -> str | None:
    method = arguments.method
    for flag, methods in _ONLY_FOR.items():
        if _value(arguments, flag) is not None and method not in methods:
            return f"{flag} does not apply to --method {method}; it is for {', '.join(methods)}. Leave it out."
    if method == "measured" and not arguments.measured:
        return "--method measured needs the columns that hold the measured values. Name them with --measured."
    if method in LABELLED and arguments.env in (arguments.covariates or ()):
        return f"{arguments.env!r} is both --env and a covariate, which would remove the labels' effects. Keep one."
    named = [name for name in (arguments.env, arguments.domain, arguments.dose) if name is not None]
    if arguments.domain in (arguments.covariates or ()) or arguments.dose in (arguments.covariates or ()):
        return "A column given to --domain or --dose cannot be a covariate too. Take it out of --covariates."
    if arguments.dose is not None and named.count(arguments.dose) > 1:
        return f"{arguments.dose!r} is both --dose and a label. Name the treatment in --env, and its amount in --dose."
    if len(dict(arguments.kind or ())) < len({*(arguments.kind or ())}):
        return "--kind gives two kinds for the same experiments. Keep one, or write LABEL=KIND for each."
    if method == "switching" and arguments.degree == "auto":
        return "--method switching cannot choose --degree. Give a number, or leave it out."
    return None


def _value(arguments: argparse.Namespace, flag: str) -> Any:
    return getattr(arguments, flag[2:].replace("-", "_"))


def _count(minimum: int, auto: bool = False) -> Callable[[str], int | str]:
    def convert(text: str) -> int | str:
        if auto and text == "auto":
            return text
        if not text.isdecimal() or int(text) < minimum:
            raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from {minimum}{' or auto' * auto}")
        return int(text)

    return convert


def _kind(text: str) -> tuple[str | None, str]:
    """The label, or ``None`` for all, and its kind."""
    label, equals, kind = text.rpartition("=")
    if kind not in _KINDS:
        raise argparse.ArgumentTypeError(f"{kind!r} is none of {', '.join(_KINDS)}")
    return label if equals else None, kind


def _dose(text: str) -> tuple[str | None, float]:
    """The part, or ``None`` for all, and its amount."""
    part, equals, amount = text.rpartition("=")
    try:
        return part if equals else None, float(amount)
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is neither a number nor PART=AMOUNT") from None


def _method(text: str) -> str:
    return "non-gaussian" if text.lower() in ("non_gaussian", "nongaussian") else text


def _names(text: str) -> list[str]:
    """Names between commas. One that holds a comma is quoted, as in a CSV file."""
    cells = next(csv.reader([text.replace("\r", " ").replace("\n", ",")], skipinitialspace=True))
    if not (names := [cell.strip() for cell in cells if cell.strip()]):
        raise argparse.ArgumentTypeError("give at least one name")
    return names


def _separator(text: str) -> str:
    return {"tab": "\t", "\\t": "\t", "space": " "}.get(text, text)


def _path(text: str) -> Path:
    if not text:
        raise argparse.ArgumentTypeError("the path is empty")
    return Path(text).expanduser()


def _model_path(text: str) -> Path:
    """The file, or the folder that fit wrote it to."""
    return path / "model.pt" if os.path.isdir(path := _path(text)) else path
