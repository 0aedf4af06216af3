"""Regimes: their EM, search, graphs and checks."""
