"""Results in the places of an AnnData where scanpy and enrichment tools look, in types that h5ad can store."""

from typing import Any

import numpy as np
import pandas as pd


def annotate(model: Any, adata: Any, factors: np.ndarray | None, key: str) -> None:
    if factors is None or not isinstance(key, str) or not key or "/" in key:
        raise ValueError(
            f"annotate needs an AnnData, and a text without '/' as key, got {type(adata).__name__} and {key!r:.40}. "
            "For a table, use transform and loadings_."
        )
    if not hasattr(model, "loadings_"):
        raise ValueError("This model was fitted by an earlier release, which kept no loadings. Fit it again.")
    by_column, tables = {"loadings": model.loadings_}, {}
    tables["factors"] = model.stability_.to_frame().assign(explained_variance_ratio=model.explained_variance_ratio_)
    for name in ("hits", "similarity", "response_evidence", "experiments", "edges"):
        if (table := getattr(model, f"{name}_", None)) is not None:
            tables[name] = table
    if "hits" in tables:
        by_column["response"] = model.response()
    adata.obsm[f"X_{key}"], adata.uns[key] = factors, {name: as_plain_table(table) for name, table in tables.items()}
    for name, table in by_column.items():
        named = table.reindex(columns=adata.var_names) if hasattr(model, "feature_names_in_") else table
        adata.varm[f"{key}_{name}"] = as_plain_table(named.T).set_axis(adata.var_names)


def as_plain_table(table: pd.DataFrame) -> pd.DataFrame:
    """With names and lists as plain text. A column's name cannot hold a slash, which in HDF5 would make a folder."""

    def text(value: Any) -> str:
        return ", ".join(map(str, value)) if isinstance(value, list | tuple) else "" if value is None else str(value)

    table = table.apply(
        lambda column: column if pd.api.types.is_numeric_dtype(column) else column.astype(object).map(text)
    )
    index = pd.Index([*map(text, table.index)], object, name=table.index.name)
    return table.set_axis(index).set_axis(pd.Index([text(name).replace("/", "∕") for name in table], object), axis=1)
