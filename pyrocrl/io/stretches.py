"""Sequences on disk that are too long to load, read a stretch at a time."""

import math
from collections.abc import Hashable, Iterator, Mapping
from typing import Any

import numpy as np

from pyrocrl.io.matrices import is_on_disk
from pyrocrl.io.recordings import for_each

# The cells that are loaded at once.
_MAX_CELLS = 2**22
_STRETCH = 5000


def stored(sequences: Any) -> dict[Hashable, Any] | None:
    """The sequences by name, if they are large, and all lie in files as memory-mapped arrays and HDF5 datasets do."""
    if isinstance(sequences, Mapping | list | tuple):
        named = dict(sequences.items() if isinstance(sequences, Mapping) else enumerate(sequences))
    else:
        named = (
            dict(enumerate(sequences)) if isinstance(sequences, np.memmap) and sequences.ndim == 3 else {0: sequences}
        )
    if not all(_is_stored(each) for each in named.values()):
        return None
    return named if sum(math.prod(each.shape) for each in named.values()) > _MAX_CELLS else None


def sampled(sequences: Any, domain: Any, labels: Any) -> tuple[Any, Any]:
    """For a fit, evenly spaced stretches of `stored` sequences, and the subject of each. Labels need all steps."""
    if (named := stored(sequences)) is None or labels is not None:
        return sequences, domain
    subjects = (
        dict(for_each(domain, list(named.items()), "domain")) if domain is not None else {key: key for key in named}
    )
    starts = [
        (key, start) for key, each in named.items() for start in range(0, max(1, len(each) - _STRETCH + 1), _STRETCH)
    ]
    starts = starts[:: -(-sum(math.prod(each.shape) for each in named.values()) // _MAX_CELLS)]
    stretches = {(key, start): np.asarray(named[key][start : start + _STRETCH]) for key, start in starts}
    return stretches, [subjects[key] for key, _ in starts]


def pieces(steps: Any) -> Iterator[tuple[np.ndarray, slice]]:
    """Overlapping parts of one sequence, with the slice of each that lies far from the cuts."""
    size = max(_STRETCH, _MAX_CELLS // (4 * math.prod(steps.shape[1:])))
    for start in range(0, len(steps), size):
        margin = min(start, _STRETCH)
        yield np.asarray(steps[start - margin : start + size + _STRETCH]), slice(margin, margin + size)


def _is_stored(steps: Any) -> bool:
    return (isinstance(steps, np.memmap) or is_on_disk(steps)) and len(steps.shape) <= 2
