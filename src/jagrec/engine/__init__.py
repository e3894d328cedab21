"""Route ids to the cells that hold them, look them up there, and combine the results."""
