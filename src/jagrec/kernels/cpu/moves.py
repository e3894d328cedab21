"""Copy listed rows within host memory."""

from collections.abc import Sequence

import numpy as np
import torch

from jagrec.kernels.cpu.language import Span, copy_span, part, prefetch, span_at
from jagrec.kernels.cpu.threads import count_workers, driver
from jagrec.kernels.interface import Move

_AHEAD, _LINE = 8, 64  # Rows between a prefetch and its use; bytes.


def move_rows(moves: Sequence[Move]) -> None:
    records, end, moved = [], 0, 0
    for target, rows, source, _ in moves:
        size, start, end = target.nbytes // len(target), end, end + len(rows)
        memory = target.data_ptr(), target.nbytes, source.data_ptr(), source.nbytes
        records.append((*memory, size, start, end))
        moved += (size + 2 * _LINE) * len(rows)
    into = np.concatenate([move.target_rows for move in moves])
    out_of = np.concatenate([move.source_rows for move in moves])
    workers = count_workers(moved)
    arrays = np.array(records, np.int64), into, out_of
    _move.complete(workers, workers, *map(torch.from_numpy, arrays))


@driver("Move[] int64[] int64[]")
def _move(task: int, tasks: int, _worker: int, moves: Span, into: Span, out_of: Span) -> bool:
    for m in range(len(moves)):
        move = moves[m]
        target = span_at(move.target, move.target_bytes, "uint8")
        source = span_at(move.source, move.source_bytes, "uint8")
        size, count = move.row_bytes, move.end - move.start
        end = move.start + count * (task + 1) // tasks
        for i in range(move.start + count * task // tasks, end):
            coming = min(i + _AHEAD, end - 1)
            for byte in range(0, size, _LINE):
                prefetch(source, out_of[coming] * size + byte, 1)
                prefetch(target, into[coming] * size + byte, 1)
            at, origin = into[i] * size, out_of[i] * size
            copy_span(part(target, at, at + size), part(source, origin, origin + size))
    return True
