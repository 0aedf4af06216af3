"""Real data sets, downloaded from where they are published and laid out as one table each."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import scipy.io

from pyrocrl.io.options import check_choice

# Each set's paths on the server, with their SHA-256.
REGISTRY = Path(__file__).with_name("published.csv")


@dataclass(frozen=True, repr=False)
class Published:
    """A real data set, as `fetch` returns it.

    Parameters
    ----------
    X
        The measurements, with a row for each sample or step.
    rows
        What is known of each row: its labels, and any true quantities.
    description, credit
        What was measured, and whom to cite.
    flags
        Those with which ``pyrocrl fit`` fits the `table`.

    Examples
    --------
    >>> import pandas as pd
    >>> data = crl.datasets.Published(pd.DataFrame({"a": [0.5]}), pd.DataFrame({"drug": ["x"]}), "One well.", "Us", "")
    >>> list(data.table)
    ['drug', 'a']
    """

    X: pd.DataFrame
    rows: pd.DataFrame
    description: str
    credit: str
    flags: str

    @property
    def table(self) -> pd.DataFrame:
        """``rows`` and ``X`` side by side."""
        return self.rows.join(self.X)

    def __repr__(self) -> str:
        return f"{self.description} {len(self.X):,} rows of {self.X.shape[1]} features.\nCredit: {self.credit}"


def fetch(name: str) -> Published:
    """Return a real data set: ``"air"``, ``"corn"``, ``"emg"``, ``"korkut"``, ``"lincs"`` or ``"mocap6"``.

    Its files are downloaded once and checked against their SHA-256. They are kept in the folder ``PYROCRL_CACHE``, or
    else in the user's cache. ``PYROCRL_MIRROR`` names another server that has the same paths.
    """
    import pooch

    check_choice("name", name, SOURCES)
    source, paths = SOURCES[name], []
    folder = Path(os.getenv("PYROCRL_CACHE") or pooch.os_cache("pyrocrl")).expanduser() / name
    server = os.getenv("PYROCRL_MIRROR") or "https://raw.githubusercontent.com"
    for path, digest in pd.read_csv(REGISTRY, index_col="name").loc[[name]].to_numpy():
        url, file = f"{server.rstrip('/')}/{path}", folder / path.rpartition("/")[2]
        try:
            paths.append(Path(pooch.retrieve(url, digest, file.name, folder)))
        except ValueError as error:
            raise ValueError(
                f"{url} is not the published file: its SHA-256 differs, so it was not kept. Check any proxy or "
                "PYROCRL_MIRROR, and try again."
            ) from error
        except OSError as error:
            raise OSError(
                f"Cannot download {url} to {file} ({error.strerror or type(error).__name__}). Check the connection "
                "and the folder, or download the file elsewhere and copy it there."
            ) from error
    X, rows = (part.reset_index(drop=True) for part in source.parse(*paths))
    return Published(X, rows, source.description, source.credit, source.flags)


Parts = tuple[pd.DataFrame, pd.DataFrame]


def _air(path: Path) -> Parts:
    table = pd.read_csv(path, sep=";", decimal=",", na_values=[-200], usecols=range(15)).dropna(subset="T")
    time = pd.to_datetime(table["Date"] + table["Time"], format="%d/%m/%Y%H.%M.%S")
    gases = {name: table[f"{name}(GT)"] for name in ("CO", "NOx", "NO2")}
    rows = pd.DataFrame({"time": time, "month": time.dt.strftime("%Y-%m"), **gases})
    return table.filter(regex="^(PT08|T$|RH|AH)"), rows


def _corn(spectra_path: Path, properties_path: Path) -> Parts:
    """One file has all instruments. The other has all properties, beside the spectra of the second instrument."""
    spectra, known = (scipy.io.loadmat(path, simplify_cells=True) for path in (spectra_path, properties_path))
    each = [np.vstack([spectra[f"X{part}{number}"] for part in ("cal", "trans", "test")]) for number in "123"]
    specimen = np.abs(each[1][:, None] - known["X"]).sum(2).argmin(1)
    rows = pd.DataFrame(known["Y"][specimen], columns=["moisture", "oil", "protein", "starch"])
    rows.insert(0, "specimen", [f"corn{number + 1}" for number in specimen])
    rows = pd.concat(rows.assign(instrument=name) for name in ("m5", "mp5", "mp6"))
    return pd.DataFrame(np.vstack(each), columns=[f"nm{length}" for length in spectra["wv"]]), rows


def _emg(*paths: Path) -> Parts:
    names = {0: "rest", 1: "flexion", 2: "extension", 3: "radial deviation", 4: "ulnar deviation", 7: "fist"}
    table = pd.concat(pd.read_csv(path, header=None).assign(take=f"take{path.stem}") for path in paths)
    return table.iloc[:, :8].add_prefix("emg"), table[["take"]].assign(gesture=table[8].map(names).to_numpy())


def _korkut(values_path: Path, conditions_path: Path, names_path: Path) -> Parts:
    """The last twelve columns are the activities of the drugs' targets, which are 0 where a drug was not given."""
    table = pd.read_csv(values_path, names=names_path.read_text().split())
    conditions = pd.Series([line.split()[0] for line in conditions_path.read_text().splitlines()])
    drugs = table.iloc[:, -12:].ne(0).apply(lambda given: "+".join(f"{n[1:]}i" for n in given.index[given]), axis=1)
    dose = conditions.str.rpartition("|")[2].astype(float)
    rows = {"condition": conditions, "drug": drugs, "dose": dose / dose.groupby(drugs).transform("min")}
    return table.iloc[:, :-12], pd.DataFrame(rows)


def _lincs(path: Path) -> Parts:
    table = pd.read_csv(path)
    names = {"Well": "well", "broad_sample": "compound", "mmoles_per_liter": "dose", "moa": "mechanism"}
    return table.filter(regex="^(?!Metadata)"), pd.DataFrame(
        {new: table[f"Metadata_{old}"] for old, new in names.items()}
    )


def _mocap6(path: Path) -> Parts:
    content = scipy.io.loadmat(path, simplify_cells=True)
    takes, actions = content["DataBySeq"], content["ActionNames"]
    rows = (pd.DataFrame({"sequence": f"cmu_{t['filename']}", "exercise": actions[t["TrueZ"] - 1]}) for t in takes)
    return pd.DataFrame(np.vstack([take["X"] for take in takes]), columns=content["ChannelNames"]), pd.concat(rows)


class Source(NamedTuple):
    description: str
    credit: str
    flags: str
    parse: Callable[..., Parts]


SOURCES = {
    "air": Source(
        "Hourly readings of five gas sensors and the weather at a roadside, beside a reference analyser.",
        "De Vito et al. 2008, UCI data set 360. For research use.",
        "--method measured --measured CO,NOx,NO2",
        _air,
    ),
    "corn": Source(
        "Near-infrared spectra of 80 corn specimens on three instruments, with four properties of each.",
        "Cargill, through Eigenvector Research, who state no terms. Copies by JinZhangLab.",
        "--method measured --measured moisture,oil,protein,starch",
        _corn,
    ),
    "emg": Source(
        "Eight muscle signals of a forearm at 200 Hz, in five takes that alternate rest and a gesture.",
        "aljazfrancic/myo-readings-dataset (MIT).",
        "--method switching --sequence take --dynamics linear",
        _emg,
    ),
    "korkut": Source(
        "Protein and phenotype log ratios of melanoma cells under twelve drugs, alone and in pairs.",
        "Korkut et al., eLife 2015, from sanderlab/CellBox (MIT).",
        "--method interventions --env drug --dose dose --separator + --relative",
        _korkut,
    ),
    "lincs": Source(
        "Cell Painting profiles of one plate: DMSO and 58 compounds, most at six doses.",
        "Broad Institute LINCS; Way et al., Cell Systems 2022, from cytomining/cytominer-eval.",
        "--method interventions --env compound --control DMSO --dose dose",
        _lincs,
    ),
    "mocap6": Source(
        "Motion capture of twelve exercises in six sequences, labelled by the data's authors.",
        "Fox, Hughes, Sudderth and Jordan 2014 (BSD); mocap.cs.cmu.edu, funded by NSF EIA-0196217. Not for resale.",
        "--method switching --sequence sequence --dynamics linear",
        _mocap6,
    ),
}
