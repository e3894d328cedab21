"""Keep the dense input for ids' popularity up to date. Only the rows of the new data change."""

import numpy as np

_LARGEST_SCALE, _HALVINGS = 8.0, 30


def with_room(rows: int) -> int:
    """Round up by at most a quarter, so that what is stored after these rows seldom shifts."""
    step = 1 << max(rows.bit_length() - 3, 0)
    return -(-rows // step) * step


def scaling_of(values: np.ndarray, rows: int) -> list[float]:
    """Return the mean and the scale by which known ids' log counts became these values.

    A model stores neither. The counts add up to `rows`, and weighted by them the mean is 0.
    """
    values, low, high = values.astype(np.float64), 1.0, _LARGEST_SCALE
    for _ in range(_HALVINGS):
        scale = (low + high) / 2
        low, high = (scale, high) if np.exp(scale * values) @ values < 0 else (low, scale)
    return [float(np.log(rows / np.exp(low * values).sum())), low]


def counted(
    values: np.ndarray,
    rows: np.ndarray,
    counts: np.ndarray,
    is_new: np.ndarray,
    scaling: list[float],
) -> np.ndarray:
    """Return the values after these distinct rows have occurred this often."""
    (mean, scale), values = scaling, values.copy()
    totals = np.exp(mean + scale * values[rows].astype(np.float64)) * ~is_new + counts
    values[rows[counts > 0]] = (np.log(totals[counts > 0]) - mean) / scale
    return values
