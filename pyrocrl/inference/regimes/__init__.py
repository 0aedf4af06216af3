"""Fitting regimes to sequences of states, whether those were measured or encoded."""
