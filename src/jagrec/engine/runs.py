"""Index arithmetic over runs of a flat tensor, with no Python loop over the runs.

Small arrays that describe runs are NumPy's. What has an entry for each id is on the device.
"""

import numpy as np
import torch
from torch import Tensor

from jagrec.support.devices import upload

_LONG_RUN = 256  # From here on, copying runs one by one beats indexing their elements.


def starts_of(counts: np.ndarray) -> np.ndarray:
    """Return the exclusive running sum: [2, 0, 3] gives [0, 2, 2]."""
    return counts.cumsum().reshape(counts.shape) - counts


def totals_by(groups: np.ndarray, values: np.ndarray, count: int) -> np.ndarray:
    return np.bincount(groups.ravel(), values.ravel(), count).astype(np.int64)


def repeat(
    values: np.ndarray | Tensor,
    counts: np.ndarray | Tensor,
    device: torch.device,
    total: int | None = None,
) -> Tensor:
    """Return values[i] counts[i] times. Counts that are on the device need their `total`."""
    if device.type == "cpu":  # NumPy's is several times as fast.
        return torch.from_numpy(np.repeat(np.asarray(values), np.asarray(counts)))
    size = int(counts.sum()) if total is None else total
    return upload(values, device).repeat_interleave(upload(counts, device), dim=0, output_size=size)


def progressions(
    starts: np.ndarray, steps: np.ndarray, counts: np.ndarray, device: torch.device
) -> Tensor:
    """Return, for each i, counts[i] numbers that rise from starts[i] by steps[i]."""
    numbers = torch.arange(int(counts.sum()), device=device).mul_(repeat(steps, counts, device))
    return numbers.add_(repeat(starts - steps * starts_of(counts), counts, device))


def take_runs(source: Tensor, starts: np.ndarray, counts: np.ndarray) -> Tensor:
    """Join source[starts[i]:starts[i] + counts[i]] for all i. The result may be a view."""
    starts, counts = starts[counts > 0], counts[counts > 0]
    shifts, total = starts - starts_of(counts), int(counts.sum())
    if not total or (shifts == shifts[0]).all():
        return source.narrow(0, int(shifts[0]) if total else 0, total)
    if total >= _LONG_RUN * len(counts):
        pairs = zip(starts.tolist(), (starts + counts).tolist(), strict=True)
        return torch.cat([source[start:end] for start, end in pairs])
    positions = torch.arange(total, device=source.device)
    return source.index_select(0, positions.add_(repeat(shifts, counts, source.device)))
