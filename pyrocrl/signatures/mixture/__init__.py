"""Clusters, unlabelled, within which the factors are independent normals."""
