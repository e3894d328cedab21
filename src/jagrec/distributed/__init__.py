"""Models on several ranks: sharding, planning for a module, gradient sync and pipelines."""
