"""What a cell's text means: a number, a time, an id or a list."""
