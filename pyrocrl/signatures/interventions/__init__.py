"""Experiments: their targets, the graph, and causal queries."""
