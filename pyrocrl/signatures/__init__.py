"""Kinds of evidence that single factors out."""
