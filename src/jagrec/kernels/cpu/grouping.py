"""Group equal keys, by a stable radix sort that makes only the passes that their range needs."""

from jagrec.kernels.cpu.language import Span, piece
from jagrec.kernels.cpu.threads import driver

MOST_DIGIT_BITS = 11  # So that the counters, and a cache line for each, stay near the core.


@driver("int64[] int64 int64[] int64[] int64[] int64[]")
def group_keys(
    _task: int,
    _tasks: int,
    _worker: int,
    keys: Span,
    bits: int,
    counts: Span,
    scratch: Span,
    results: Span,
    offsets: Span,
) -> bool:
    """`results` gets the distinct keys, the order and the index. counts[0] gets their number."""
    distinct, order, index = piece(results, 0, 3), piece(results, 1, 3), piece(results, 2, 3)
    passes = max((bits + MOST_DIGIT_BITS - 1) // MOST_DIGIT_BITS, 1)
    width = (bits + passes - 1) // passes
    mask = (1 << width) - 1
    source, positions = keys, order
    for turn in range(passes):
        # The two pairs of buffers alternate, and the last pass fills the results.
        target, moved = piece(scratch, 0, 2), piece(scratch, 1, 2)
        if (passes - turn) % 2:
            target, moved = distinct, order
        shift = turn * width
        for digit in range(mask + 1):
            counts[digit] = 0
        for i in range(len(keys)):
            counts[source[i] >> shift & mask] += 1
        start = 0
        for digit in range(mask + 1):
            start, counts[digit] = start + counts[digit], start
        for i in range(len(keys)):
            digit = source[i] >> shift & mask
            place = counts[digit]
            counts[digit] = place + 1
            target[place], moved[place] = source[i], positions[i] if turn else i
        source, positions = target, moved

    count, previous = 0, -1
    for i in range(len(keys)):
        key = distinct[i]
        distinct[count], offsets[count] = key, i
        count += key != previous
        index[order[i]], previous = count - 1, key
    offsets[count], counts[0] = len(keys), count
    return True
