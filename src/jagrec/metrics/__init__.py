"""Streaming metrics."""

from jagrec.metrics.binary import BinaryMetrics

__all__ = ["BinaryMetrics"]
