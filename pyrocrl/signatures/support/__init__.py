"""Independent support."""
