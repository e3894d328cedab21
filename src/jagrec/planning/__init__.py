"""Plans as plain data. Nothing here needs a device or a process group."""

from jagrec.planning.plan import Grid, Plan, unsharded

__all__ = ["Grid", "Plan", "unsharded"]
