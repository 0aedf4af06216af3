"""What a fit to experiments does besides finding factors: it notes each condition's mean response."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch

from pyrocrl.io.labels import plain
from pyrocrl.io.options import is_auto
from pyrocrl.io.rows import Rows
from pyrocrl.io.spec import DataSpec
from pyrocrl.io.stored import some_rows
from pyrocrl.mixing.sizing import MAX_AUTO_DIM
from pyrocrl.models.likelihoods import COUNTS
from pyrocrl.responses.means import Grouping, Naming, group_rows
from pyrocrl.signatures import Interventions, Signature
from pyrocrl.signatures.changes import Changes

# Without replicates, a strong response cannot be told from an outlier, nor a curve from noise.
_RELATIVE = {"degree": 1, "decoder": "polynomial", "nuisance_dim": 0, "outliers": "keep"}


def relative_options(options: Mapping[str, Any], env: Any) -> Mapping[str, Any]:
    if not isinstance(relative := options.get("relative", False), bool | np.bool_):
        raise ValueError(f"relative must be True or False, got {relative!r:.80}.")
    if not relative:
        return options
    if env is None:
        raise ValueError("relative=True needs each row's experiment. Pass env.")
    if options["likelihood"] in (*COUNTS, "bernoulli"):
        raise ValueError("relative=True takes changes, such as log ratios, and no counts. Use likelihood='normal'.")
    usual = Interventions().get_params()
    for name in sorted(usual.keys() - Changes().get_params().keys()):
        if not (options[name] is None or is_auto(options[name])):
            raise ValueError(f"relative=True fits no causal model, so {name} has no use. Leave one of them out.")
    return {**options, **{name: value for name, value in _RELATIVE.items() if is_auto(options[name])}}


def num_programmes(rows: Rows, given: int | str) -> int | str:
    """By default, the principal components that hold nine tenths of the variance, with a few rows for each."""
    if not is_auto(given):
        return given
    variances = torch.linalg.svdvals((x := some_rows(rows.x, 500).nan_to_num()) - x.mean(0)).square()
    return max(1, min(int((variances.cumsum(0) < 0.9 * variances.sum()).sum()) + 1, len(rows) // 4, MAX_AUTO_DIM))


def conditions_of(
    signatures: Sequence[Signature], spec: DataSpec, X: Any, env: Any, dose: Any, num_rows: int
) -> Grouping | None:
    """``None`` for other signatures, and for images."""
    reader = next((each for each in signatures if isinstance(each, Interventions | Changes)), None)
    if reader is None or spec.image_shape:
        return None
    if not (reader.separator is None or isinstance(reader.separator, str) and reader.separator):
        raise ValueError(f"separator must be a text such as '+', or None, got {reader.separator!r:.80}.")
    several = isinstance(reader.control, list | np.ndarray | pd.Index | pd.Series)
    controls = list(map(plain, reader.control if several else [reader.control]))
    return group_rows(X, env, dose, num_rows, Naming([], controls, reader.separator))
