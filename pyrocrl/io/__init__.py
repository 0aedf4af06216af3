"""Input checks and model files."""
