"""Checkpoints of models and optimizers, which load under any plan and number of ranks."""
