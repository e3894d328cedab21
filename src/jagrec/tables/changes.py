"""Which rows of a collection's tables this rank has changed: a bit for each."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from jagrec.kernels.interface import BAGS, FIRST_BAG, TABLE, Route, Table
from jagrec.support.devices import constant
from jagrec.support.jit import array_kernel

_BYTES_AN_ID = 64


class ChangedRows:
    """Marks may be more than the changes. A device keeps a byte a row, and needs no wait."""

    def __init__(self, sizes: Sequence[int]) -> None:
        self._bases = np.zeros(len(sizes) + 1, np.int64)
        self._bits, self._on_device = np.zeros(0, np.uint64), torch.zeros(0, dtype=torch.bool)
        self._shards: tuple[Sequence[Table], Tensor] | None = None
        self.resize(sizes)

    def resize(self, sizes: Sequence[int]) -> None:
        marked = self.take()
        self._bases[1:] = np.cumsum([-(-size // 64) * 64 for size in sizes])
        self._bits, self._shards = np.zeros(self._bases[-1] // 64, np.uint64), None
        self._on_device = self._on_device[:0]
        for table, rows in enumerate(marked):
            self.mark(table, rows[rows < sizes[table]])

    def mark(self, table: int, rows: np.ndarray) -> None:
        _mark_rows(self._bases[table] + rows, self._bits)

    def mark_route(self, route: Route, shards: Sequence[Table], table_of: Sequence[int]) -> None:
        if self._shards is None or self._shards[0] is not shards:
            firsts = [
                (t, self._bases[t] + one.first_row) for t, one in zip(table_of, shards, strict=True)
            ]
            self._shards = shards, torch.from_numpy(np.array(firsts, np.int64).reshape(-1, 2))
        if not len(route.lookups):
            return
        if route.rows.is_cpu:
            from jagrec.kernels.cpu.marking import mark_rows
            from jagrec.kernels.cpu.threads import count_workers

            workers, given = (
                count_workers(_BYTES_AN_ID * len(route.rows)),
                (route.lookups, route.offsets, route.rows),
            )
            bits = torch.from_numpy(self._bits.view(np.int64))
            mark_rows.complete(
                workers, workers, *map(Tensor.contiguous, given), self._shards[1], bits
            )
        else:
            lookups = route.lookups.numpy()
            self._mark_on_device(
                route, lookups[lookups[:, FIRST_BAG].argsort()], self._shards[1][:, 1].numpy()
            )

    def take(self) -> list[np.ndarray]:
        """Return each table's marked rows, ascending, and clear them."""
        _mark_rows(self._on_device[:-1].nonzero()[:, 0].cpu().numpy(), self._bits)
        self._on_device.zero_()
        words = np.flatnonzero(self._bits)
        bits = np.unpackbits(self._bits[words].astype("<u8").view(np.uint8), bitorder="little")
        self._bits[words], places = 0, np.flatnonzero(bits)
        rows = words[places >> 6] << 6 | places & 63
        parts = np.split(rows, rows.searchsorted(self._bases[1:-1]))
        return [part - base for part, base in zip(parts, self._bases, strict=False)]

    def _mark_on_device(self, route: Route, lookups: np.ndarray, firsts: np.ndarray) -> None:
        device, nowhere = route.rows.device, int(self._bases[-1])
        if not len(self._on_device):
            self._on_device = torch.zeros(nowhere + 1, dtype=torch.bool, device=device)
        lookups = lookups[lookups[:, BAGS] > 0]
        starts = route.offsets[constant(np.r_[0, lookups[:, FIRST_BAG]], device)]
        places = torch.searchsorted(
            starts, torch.arange(len(route.rows), device=device), right=True
        )
        bases: Tensor = constant(np.r_[0, nowhere, firsts[lookups[:, TABLE]]], device)[places]
        self._on_device.index_fill_(0, (bases + route.rows).clamp(0, nowhere), True)


@array_kernel("int64[] uint64[]!")
def _mark_rows(rows: np.ndarray, bits: np.ndarray) -> None:
    for row in rows:
        bits[np.uint64(row >> 6)] |= np.uint64(1) << np.uint64(row & 63)
