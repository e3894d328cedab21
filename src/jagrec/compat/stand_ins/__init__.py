"""On sys.path, these files give a newly started process the same imports as its parent."""
