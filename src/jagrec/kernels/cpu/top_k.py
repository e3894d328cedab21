"""Keep each row's highest scores in a heap, while blocks of columns pass by."""

import math

from jagrec.kernels.cpu.language import Span, Vector, load, maximum, part, total, zeros
from jagrec.kernels.cpu.threads import driver
from jagrec.support.jit import inlined

_RUN, _PIECE = 128, 16  # Scores that are tested at once. Few runs have one that enters the heap.


@inlined
def _is_any_above(scores: Vector, limit: float) -> bool:
    return total(maximum(scores - limit, zeros(_PIECE))) != 0


@inlined
def _is_worse(score: float, item: int, other_score: float, other_item: int) -> bool:
    return score < other_score or (score == other_score and item > other_item)


@inlined
def _replace_worst(best: Span, items: Span, score: float, item: int) -> None:
    at = 0
    while 2 * at + 1 < len(best):
        child = 2 * at + 1
        last = min(child + 1, len(best) - 1)
        if _is_worse(best[last], items[last], best[child], items[child]):
            child = last
        if not _is_worse(best[child], items[child], score, item):
            break
        best[at], items[at], at = best[child], items[child], child
    best[at], items[at] = score, item


@driver("float32[] float32[] int64 float32[] int64[] int64[] int64[] int64[] float32[] float32[]")
def keep_best(
    task: int,
    tasks: int,
    _worker: int,
    block: Span,
    bias: Span,
    first_item: int,
    all_best: Span,
    all_items: Span,
    cursors: Span,
    ends: Span,
    special: Span,
    factors: Span,
    terms: Span,
) -> bool:
    """`block` includes the bias. A row's `special` items, from its cursor on, are adjusted."""
    rows, width = len(cursors), len(bias)
    top = len(all_best) // rows
    for row in range(rows * task // tasks, rows * (task + 1) // tasks):
        scores = part(block, row * width, (row + 1) * width)
        best = part(all_best, row * top, (row + 1) * top)
        items = part(all_items, row * top, (row + 1) * top)
        at = cursors[row]
        while at < ends[row] and special[at] < first_item + width:
            column = special[at] - first_item
            if factors[at] != 1 and bias[column] > -math.inf:
                scores[column] = (scores[column] - bias[column]) * factors[at] + bias[column]
            scores[column] += terms[at]
            at += 1
        cursors[row] = at
        for run in range(0, width, _RUN):
            if run + _RUN <= width:
                highest = load(scores, run, _PIECE)
                for first in range(run + _PIECE, run + _RUN, _PIECE):
                    highest = maximum(highest, load(scores, first, _PIECE))
                if not _is_any_above(highest, best[0]):
                    continue
            for first in range(run, min(run + _RUN, width), _PIECE):
                end = min(first + _PIECE, width)
                if end - first < _PIECE or _is_any_above(load(scores, first, _PIECE), best[0]):
                    for column in range(first, end):
                        if scores[column] > best[0]:
                            _replace_worst(best, items, scores[column], first_item + column)
    return True
