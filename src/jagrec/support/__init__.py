"""Plumbing that knows nothing of recommenders: errors, files, settings, the compile cache."""
