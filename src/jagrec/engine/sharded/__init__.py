"""The engine's stages where cells are on several ranks, and the exchanges between them."""
