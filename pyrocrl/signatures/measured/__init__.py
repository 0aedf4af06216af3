"""A few rows on which factors were measured."""
