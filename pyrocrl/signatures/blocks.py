"""The size of a block, as an option and as evidence."""

from typing import Any

import pandas as pd
import torch

from pyrocrl.io.options import check_choice, check_count


def check_block_size(name: str, value: Any, latent_dim: int, init: str, minimum: int = 1) -> int:
    """Return the size of a block, or 0 while it is "auto" and undecided."""
    if isinstance(value, str):
        check_choice(f"{name}, unless it is a number,", value, ("auto",))
        if init == "random":
            raise ValueError(f"{name}='auto' is decided in the warm start, which init='random' skips. Give a number.")
        return 0
    check_count(name, value, minimum)
    if value >= latent_dim:
        raise ValueError(
            f"{name}={value} must be below latent_dim={latent_dim}, which also counts the factors that change. "
            f"Lower {name} or raise latent_dim."
        )
    return int(value)


def block_evidence(index: str, values: torch.Tensor, measure: str, verdict: str, limit: float) -> pd.DataFrame:
    """Tabulate, for each size of block, the worst of its directions' ``values`` and if that is within ``limit``."""
    worst = values.cummax(0).values.double().numpy()
    return pd.DataFrame({measure: worst, verdict: worst <= limit}, pd.RangeIndex(1, len(worst) + 1, name=index))
