"""Streaming metrics."""

from jagrec.metrics.streaming import Metrics

__all__ = ["Metrics"]
