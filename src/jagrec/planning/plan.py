"""Where each table lives."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from jagrec.tables.configs import TableConfig


@dataclass(frozen=True)
class Grid:
    """Cell (i, j) holds rows row_cuts[i]:row_cuts[i + 1] of column block j, on ranks[i][j]."""

    row_cuts: tuple[int, ...]
    column_cuts: tuple[int, ...]
    ranks: tuple[tuple[int, ...], ...]

    def describe(self) -> str:
        ranks = sorted({rank for row in self.ranks for rank in row})
        cells = f"{len(self.row_cuts) - 1} by {len(self.column_cuts) - 1} cells"
        if len(self.row_cuts) == len(self.column_cuts) == 2:
            cells = "whole"
        return f"{cells}, on rank {', '.join(map(str, ranks))}"


Plan = Mapping[str, Grid]


def unsharded(tables: Sequence[TableConfig]) -> Plan:
    """The plan of one process: each table is one cell."""
    return {t.name: Grid((0, t.num_embeddings), (0, t.embedding_dim), ((0,),)) for t in tables}
