"""The speed of `jagrec serve`."""
