"""The options that steer a fit."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from pyrocrl.inference.checkpoints import Folder


@dataclass(frozen=True)
class FitOptions:
    """The estimators' options of these names, with ``batch_size`` decided. ``title`` heads a progress bar."""

    title: str
    batch_size: int
    init: str
    num_restarts: int
    max_steps: int
    device: str
    n_jobs: int | None
    checkpoint: Folder
    progress: bool

    @classmethod
    def of(cls, options: Mapping[str, Any], **decided: Any) -> "FitOptions":
        return cls(**{each.name: {**options, **decided}[each.name] for each in fields(cls)})

    @property
    def bar(self) -> str | None:
        return self.title if self.progress else None
