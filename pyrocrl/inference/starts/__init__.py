"""Warm starts: solve the geometry directly, then hand the result to the model and guide as starting weights."""
