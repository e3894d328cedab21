"""Go through a file's blocks, with the checks that every reader of rows makes."""

import functools
import re
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import TypeVar

import numpy as np

from jagrec.data.reading.block import Block, Fault, no_column
from jagrec.data.values.cells import StringColumn
from jagrec.data.values.numbers import numbers_in
from jagrec.support.errors import InputError

_LISTED_ROWS, _MOST_HELD_BLOCKS = 5, 2
_TOTALS = re.compile(r"((grand )?totals?|sum):?", re.IGNORECASE)
Item = TypeVar("Item")


@dataclass
class BadRows:
    """Stops at the first bad row, or counts them."""

    are_skipped: bool | None  # None where skipping is no option.
    count: int = 0
    first: list[str] = field(default_factory=list)

    def note(self, block: Block, faults: Sequence[Fault]) -> None:
        if not faults:
            return
        by_line = sorted(dict(reversed(faults)).items())
        if not self.are_skipped:
            are_few = len(by_line) <= max(len(block) / 5, 2)  # Or else a setting is at fault.
            remedy = " --skip-bad-rows leaves such rows out." * (
                are_few and self.are_skipped is False
            )
            raise InputError(block.describe(by_line[0]) + remedy)
        self.count += len(by_line)
        self.first += map(block.describe, by_line[: _LISTED_ROWS - len(self.first)])

    def notice(self, fate: str = "skipped") -> str:
        lines = "".join(f"\n  {fault}" for fault in self.first)
        more = "\n  ..." * (self.count > len(self.first))
        return f"{self.count:,} bad row{'s' * (self.count > 1)} {fate}:{lines}{more}"


def checked(
    blocks: Iterator[Block], origin: str, needed: Sequence[str], may_be_empty: bool = False
) -> Iterator[Block]:
    """Raises if a file has no rows or lacks a column, which in JSON only its end shows.

    A few blocks are held back until then, so that a small file fails before it gives any output.
    """
    absent, seen, has_rows, held = list(needed), {}, False, []
    for block in blocks:
        absent = [name for name in absent if block.name_for(name) is None]
        seen.update(dict.fromkeys(block.columns if absent else ()))
        if absent and not block.may_omit_columns:
            raise no_column(origin, absent[0], seen)
        has_rows = has_rows or len(block) > 0 or len(block.faults) > 0
        held.append(block)
        if not absent or len(held) > _MOST_HELD_BLOCKS:
            yield from held
            held.clear()
    if not has_rows and not may_be_empty:
        raise InputError(f"{origin}, line 1: the file is empty, or has no rows.")
    if absent and has_rows:
        raise no_column(origin, absent[0], seen)


def without_blank_rows(block: Block) -> Block:
    """Without what spreadsheets leave: rows of bare separators, and a last row of totals."""
    if block.typed or block.may_omit_columns:
        return block
    blank = np.arange(len(block))
    for cells in block.columns.values():
        if not len(blank := blank[cells()[blank].are_empty()]):
            break
    kept = np.delete(np.arange(len(block)), blank)
    if _ends_in_totals(block, kept):
        warnings.warn(
            f"{block.origin}, line {block.lines[kept[-1]]} is taken for a row of totals, and is "
            "left out.",
            stacklevel=1,
        )
        kept = kept[:-1]
    if len(kept) == len(block):
        return block
    columns = {name: functools.partial(_part, get, kept) for name, get in block.columns.items()}
    return replace(block, columns=columns, lines=block.lines[kept])


def ahead(items: Iterator[Item]) -> Iterator[Item]:
    """The next item is made on a second thread. Kernels and files release the GIL."""
    with ThreadPoolExecutor(1, "jagrec-data") as thread:
        coming = thread.submit(next, items, None)
        while (item := coming.result()) is not None:
            coming = thread.submit(next, items, None)
            yield item


def _ends_in_totals(block: Block, rows: np.ndarray) -> bool:
    """Whether the last row starts with a word such as Total, and is unlike the others.

    The word alone may be a value, such as a brand.
    """
    if len(rows) < 2:
        return False
    firsts = next(iter(block.columns.values()))()
    last = firsts[rows[-1:]].to_arrow()[0].as_py()
    if not _TOTALS.fullmatch(last) or firsts.to_arrow().to_pylist().count(last) > 1:
        return False
    return any(_ends_in_a_gap_or_a_sum(get()[rows]) for get in block.columns.values())


def _ends_in_a_gap_or_a_sum(cells: StringColumn) -> bool:
    is_empty, values = cells.are_empty(), numbers_in(cells, None).values
    is_a_sum = values[-1] > 0 and values[-1] >= 0.99 * np.nansum(np.abs(values[:-1]))
    return bool(is_empty[-1] and not is_empty[:-1].any()) or bool(is_a_sum)


def _part(get: Callable[[], StringColumn], rows: np.ndarray) -> StringColumn:
    return get()[rows]
