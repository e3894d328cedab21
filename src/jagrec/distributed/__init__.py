"""Models on several ranks: sharding, planning for a module, pipelines and checkpoints."""
