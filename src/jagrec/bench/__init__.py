"""Benchmarks, with TorchRec beside jagrec where it is installed.

A benchmark is a `run` function that measures its cases with `harness`, and returns a `Report`.
"""
