"""Moved to rng.py."""

from jagrec.kernels.rng import make_key as make_key
