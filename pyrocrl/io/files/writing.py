"""Write tables that a spreadsheet can open safely."""

import os
import re
from typing import Any

import pandas as pd

_FORMULA = re.compile(r"\s*[=+\-@＝＋－＠]|[\t\r\n]")
_NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|\.\d+)([eE][+-]?\d+)?")


def write_csv(frame: pd.DataFrame, path: str | os.PathLike[str], sep: str = ",") -> None:
    """Write UTF-8 without the index. Text that a spreadsheet would run as a formula gets an apostrophe before it."""
    columns = [
        column if pd.api.types.is_numeric_dtype(column) else column.astype(object).map(_inert)
        for _, column in frame.items()
    ]
    header = [_inert(str(name)) for name in frame.columns]
    pd.concat(columns, axis=1).to_csv(path, sep=sep, header=header, index=False, errors="replace")


def _inert(cell: Any) -> Any:
    return f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) and not _NUMBER.fullmatch(cell) else cell
