"""Domains, in which a block of factors is stable."""
