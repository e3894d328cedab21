"""Benchmarks, with TorchRec beside jagrec where it is installed."""
