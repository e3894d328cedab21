"""Route ids to the shards that hold them, look them up there, and combine the results."""
