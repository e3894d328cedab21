"""Deltas: what has changed of a model from one version to the next."""
