"""The scorecard's rows for sequences."""

from harness import Case

CASES: dict[str, Case] = {}
