"""The benchmarks of id maps."""
