"""From rows to codes, which hold the factors up to an affine map."""
