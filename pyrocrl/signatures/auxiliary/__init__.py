"""A label given which the factors are independent."""
