"""Lay out the report's line charts, which its template draws. Matplotlib would take a second."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from jagrec.tasks.task import Chart

LEFT, RIGHT, TOP, BOTTOM = 68, 505, 10, 250  # The axes' edges, in the units of the SVG.
_COLOURS, _REFERENCE_COLOURS = ("#2563eb", "#d97706"), ("#6b7280", "#059669", "#9333ea")
_MOST_TICKS = 7


class Axis(NamedTuple):
    low: float
    high: float
    start: float  # Where `low` is drawn.
    end: float

    @staticmethod
    def around(values: Sequence[float], start: float, end: float) -> "Axis":
        low, high = min(values, default=0), max(values, default=1)
        margin = max((high - low) / 20, abs(high) * 1e-9) if high > low else abs(high) / 20 or 1
        return Axis(low - margin, high + margin, start, end)

    def place(self, value: float) -> float:
        share = (value - self.low) / (self.high - self.low)
        return round(self.start + share * (self.end - self.start), 1)

    def ticks(self) -> list[tuple[float, str]]:
        """Return the places and texts of the multiples of a round step."""
        least = (self.high - self.low) / _MOST_TICKS
        power = 10.0 ** math.floor(math.log10(least))
        step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= least)
        counts = range(math.ceil(self.low / step), math.floor(self.high / step) + 1)
        return [(self.place(count * step), f"{count * step:.12g}") for count in counts]


class Curve(NamedTuple):
    label: str
    colour: str
    is_reference: bool
    points: list[tuple[float, float]]


def laid_out(chart: Chart) -> tuple[Axis, Axis, list[Curve]]:
    """Return the axes, and the lines without their points that are not finite."""
    kept = [[p for p in line.points if all(map(math.isfinite, p))] for line in chart.lines]
    across = Axis.around([x for points in kept for x, _ in points], LEFT, RIGHT)
    up = Axis.around([y for points in kept for _, y in points], BOTTOM, TOP)
    colours = {False: itertools.cycle(_COLOURS), True: itertools.cycle(_REFERENCE_COLOURS)}
    curves = []
    for line, points in zip(chart.lines, kept, strict=True):
        placed = [(across.place(x), up.place(y)) for x, y in points]
        curves.append(
            Curve(line.label, next(colours[line.is_reference]), line.is_reference, placed)
        )
    return across, up, curves
