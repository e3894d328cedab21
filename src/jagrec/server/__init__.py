"""`jagrec serve`: a model behind HTTP. It needs the extra `serve`."""
