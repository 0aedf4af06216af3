"""Targets, graphs and causal queries."""
