"""Any Pyro program as a causal representation: its guide, its warm start, its fit and its queries."""
