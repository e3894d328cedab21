"""Route ids to the cells that hold them, look them up there, and combine the results."""

from jagrec.engine.engine import Engine

__all__ = ["Engine"]
