"""The driver of an update, which decides who owns which rows.

Each row has one owner among the tasks, which adds its gradients in the order of the batch. So the
result is the same for any number of threads, and nothing needs an atomic operation.
"""

from jagrec.kernels.cpu.language import Span, call, part, piece
from jagrec.kernels.cpu.summing import BAGS, SCRATCH, bag_scale, count_ids, has_hot_rows
from jagrec.kernels.cpu.threads import driver
from jagrec.kernels.rng import GOLDEN_64
from jagrec.support.jit import inlined

_SHARES = 1 << 16  # A table's rows fall into this many shares, which tasks own in runs.


@inlined
def _keep_shares(
    lookups: Span,
    bags: tuple[Span, Span, Span],
    mean: bool,
    low: int,
    high: int,
    kept: tuple[Span, Span, Span],
) -> tuple[Span, Span, Span]:
    """The bags with only the ids of shares low to high. A mean's divisor joins the weights."""
    rows, offsets, weights = bags
    kept_rows, kept_offsets, kept_weights = kept
    count = 0
    for i in range(len(lookups)):
        first = lookups[i].first_bag
        kept_offsets[first] = count
        for bag in range(first, first + lookups[i].bags):
            scale = bag_scale(mean, offsets[bag + 1] - offsets[bag])
            for j in range(offsets[bag], offsets[bag + 1]):
                row = kept_rows[count] = rows[j]
                kept_weights[count] = scale * weights[j] if len(weights) else scale
                # Runs of 16 rows have one owner, so that threads share no cache line.
                share = (row >> 4) * GOLDEN_64 >> 48 & _SHARES - 1
                count += (low <= share) & (share < high)  # A branch could not be predicted.
            kept_offsets[bag + 1] = count
    return kept_rows, kept_offsets, part(kept_weights, 0, count if mean or len(weights) else 0)


@inlined
def _share_at(position: int, cost: int, slack: int) -> int:
    """The share at which a border between tasks cuts a table.

    Every owner reads all of a table's ids, so a border within `slack` of an end moves there.
    """
    if position < slack and 2 * position < cost:
        return 0
    if cost - position < slack:
        return _SHARES
    return int(position / cost * _SHARES)


@driver(f"Table[] Hyperparameters[] int64[] Lookup[] {BAGS} float32[] int64 {BAGS} {SCRATCH}")
def update_tables(
    task: int,
    tasks: int,
    worker: int,
    tables: Span,
    hyperparameters: Span,
    steps: Span,
    lookups: Span,
    rows: Span,
    offsets: Span,
    weights: Span,
    grads: Span,
    workers: int,
    kept_rows: Span,
    kept_offsets: Span,
    kept_weights: Span,
    uses: Span,
    firsts: Span,
    slots: Span,
    sums: Span,
) -> bool:
    """Update the rows that this task owns. Tasks get about equal numbers of bytes."""
    kept = (
        piece(kept_rows, worker, workers),
        piece(kept_offsets, worker, workers),
        piece(kept_weights, worker, workers),
    )
    scratch = (
        piece(uses, worker, workers),
        piece(firsts, worker, workers),
        piece(slots, worker, workers),
        piece(sums, worker, workers),
    )
    # A worker goes through its tasks backwards, since the cache holds what it looked up last.
    each = tasks // workers
    task += each - 1 - 2 * (task % each)
    whole = 0
    for i in range(len(lookups)):
        whole += count_ids(lookups[i], offsets) * tables[lookups[i].table].update_cost
    # Counted from the start of the table at hand.
    low, high = whole * task // tasks, whole * (task + 1) // tasks
    slack = whole // (5 * workers) + 1

    first = ids = 0
    for i in range(len(lookups)):
        t = lookups[i].table
        ids += count_ids(lookups[i], offsets)
        if i + 1 < len(lookups) and lookups[i + 1].table == t:
            continue
        table, cost = tables[t], ids * tables[t].update_cost
        low_share, high_share = _share_at(low, cost, slack), _share_at(high, cost, slack)
        if cost > 0 and low_share < high_share:
            mine, bags = part(lookups, first, i + 1), (rows, offsets, weights)
            mean, linear = table.mean != 0, table.linear != 0
            if linear:
                counts = piece(slots, worker, workers)
                linear = not has_hot_rows(table, ids, mine, rows, offsets, counts)
            if high_share - low_share < _SHARES:
                bags, mean = _keep_shares(mine, bags, mean, low_share, high_share, kept), False
            optimizer = (table, hyperparameters[table.param_group], steps[t], ids, linear)
            if not call(table.table_kernel, (*optimizer, mine, *bags, mean, grads, *scratch)):
                return False
        low, high, first, ids = low - cost, high - cost, i + 1, 0
    return True
