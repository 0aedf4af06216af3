"""Independent factors that are not normal."""
