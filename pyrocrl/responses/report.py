"""A screen's part of the report."""

from typing import Any

import numpy as np
import pandas as pd

from pyrocrl.diagnostics.report import Picture

_LABELS_DRAWN = 30


def screen_parts(fitted: Any, sample: pd.DataFrame, labels: np.ndarray) -> tuple[dict[str, Any], list[Picture]]:
    """The tables and pictures of a representation that keeps responses, for a ``sample`` of factors."""
    hits, evidence, similarity = fitted.hits, fitted.response_evidence.copy(), fitted.similarity
    drawn = similarity.index.isin(hits.index[:_LABELS_DRAWN])
    alike = f"The cosine between the responses of the {drawn.sum()} labels whose responses are largest."
    pictures: list[Picture] = [
        ("The rows, with the labels that lie furthest out in colour.", "embedding", {"Z": sample, "env": labels}),
        (alike, "similarity", {"model": similarity.loc[drawn, drawn]}),
        ("Prediction of left-out conditions, beside simple baselines.", "response_errors", {"model": evidence}),
    ]
    shown = [True, drawn.sum() > 2, len(evidence)]
    return {"hits": hits, "responses": evidence}, [each for each, show in zip(pictures, shown, strict=True) if show]
