"""The engine's stages where shards are on several ranks, and the exchanges between them."""
