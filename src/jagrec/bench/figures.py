"""What a benchmark reports of its rounds."""

import statistics
from collections.abc import Sequence


def spread(values: Sequence[float]) -> dict[str, float]:
    return {"median": statistics.median(values), "min": min(values), "max": max(values)}


def ratio(slow: Sequence[float], fast: Sequence[float]) -> dict[str, float]:
    """Round by round, so that both sides of each ratio met the same noise."""
    return spread([a / b for a, b in zip(slow, fast, strict=True)])
