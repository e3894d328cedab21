"""Adam for dense parameters, all in one launch."""

import math
from array import array
from collections.abc import Sequence

import numpy as np
from torch import Tensor

from jagrec.kernels.cpu.language import Span, part, span_at
from jagrec.kernels.cpu.threads import count_workers, driver

_BYTES_A_VALUE = 8  # Far fewer than it moves: another core would have to fetch them all.


def adam_step(
    tensors: Sequence[Sequence[Tensor]], lr: float, betas: Sequence[float], eps: float
) -> None:
    """Update each (weights, gradient, means, squares, step). All are contiguous float32."""
    records, total = array("q"), 0
    for group in tensors:
        records.append(size := group[0].numel())
        records.extend(map(Tensor.data_ptr, group))
        total += size
    options, workers = array("d", [lr, *betas, eps]), count_workers(total * _BYTES_A_VALUE)
    spans = [records.buffer_info()[0], 8 * len(records), options.buffer_info()[0], 8 * len(options)]
    if workers == 1:
        _adam.complete(1, 1, spans, True)
    else:  # The steps are counted once no task reads them any more.
        _adam.complete(workers, workers, spans, False)
        _adam.complete(1, 1, [*spans[:3], 0], True)


@driver("Adam[] float64[] int64")
def _adam(
    task: int, tasks: int, _worker: int, parameters: Span, options: Span, counts: int
) -> bool:
    for p in range(len(parameters)):
        parameter = parameters[p]
        size, step = parameter.size, span_at(parameter.step, 1, "float32")
        if len(options):
            first, end = size * task // tasks, size * (task + 1) // tasks
            weights = part(span_at(parameter.weights, size, "float32"), first, end)
            gradient = part(span_at(parameter.gradient, size, "float32"), first, end)
            means = part(span_at(parameter.means, size, "float32"), first, end)
            squares = part(span_at(parameter.squares, size, "float32"), first, end)
            rate = np.float32(options[0] / (1 - options[1] ** (step[0] + 1.0)))
            unbias = np.float32(1 / math.sqrt(1 - options[2] ** (step[0] + 1.0)))
            gain1, gain2 = np.float32(1 - options[1]), np.float32(1 - options[2])
            beta2, eps = np.float32(options[2]), np.float32(options[3])
            for i in range(end - first):
                g = gradient[i]
                mean = means[i] = means[i] + gain1 * (g - means[i])
                square = squares[i] = beta2 * squares[i] + gain2 * g * g
                weights[i] -= rate * mean / (np.sqrt(square) * unbias + eps)
        if counts:
            step[0] += 1
    return True
