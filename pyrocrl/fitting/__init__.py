"""The fit sequence for rows, and the verdict on its result."""
