"""Prepare data frames for training."""

import contextlib
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import pyarrow as pa
from pyarrow import parquet

from jagrec.data.columns.survey import Report
from jagrec.data.config import DataConfig
from jagrec.data.preparing.prepare import prepare


def is_frame(value: Any) -> bool:
    """Whether this is pandas, Polars, Arrow or DuckDB data."""
    return any(hasattr(type(value), name) for name in ("__arrow_c_stream__", "collect_schema"))


def table_of(frame: Any) -> pa.Table:
    return pa.table(frame.collect() if hasattr(type(frame), "collect") else frame)


@contextlib.contextmanager
def prepared_frames(
    data: Sequence[Any], valid: Sequence[Any], config: DataConfig, report: Report
) -> Iterator[Path]:
    """Prepare frames and files in a private folder, which is deleted afterwards."""
    with tempfile.TemporaryDirectory(prefix="jagrec-") as scratch:
        names: dict[str, Any] = {"data": list(data), "valid": list(valid)}
        for part, items in names.items():
            for i, item in enumerate(items):
                if is_frame(item):
                    items[i] = Path(scratch, f"{part}-{i}.parquet")
                    parquet.write_table(table_of(item), items[i])
        prepare(replace(config, **names), Path(scratch, "prepared"), report, overwrite=False)
        yield Path(scratch, "prepared")
