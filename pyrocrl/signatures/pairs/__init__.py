"""Pairs of rows."""
