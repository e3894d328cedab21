"""How files will be read, for `jagrec data inspect`."""

import sys
import warnings
from typing import Any

from jagrec.data.columns.ids import IdReader
from jagrec.data.columns.parser import Parser
from jagrec.data.columns.quantities import TimeReader
from jagrec.data.columns.schema import LABEL, WEIGHT
from jagrec.data.columns.speller import Speller
from jagrec.data.columns.survey import Report, Survey
from jagrec.data.config import DataConfig, check_consistent
from jagrec.data.events.reading import with_event_columns
from jagrec.data.reading.bad_rows import BadRows
from jagrec.data.reading.block import key_of
from jagrec.data.reading.sources import find_sources, rereadable


def inspect(config: DataConfig, most_rows: int | None, report: Report) -> dict[str, Any]:
    """Describe each column and its kind. Bad rows are counted and shown, and do not stop it."""
    check_consistent(config)
    survey, bad_rows = Survey(config, ", ".join(config.data), BadRows(True)), BadRows(True)
    with rereadable(find_sources(config.data)) as sources:
        survey.run(sources, report, most_rows or sys.maxsize)
        schema, notices = survey.schema()
        parser = Parser(schema, IdReader(Speller(schema)), bad_rows, TimeReader(config.date_order))
        rows = 0
        for block in (block for source in sources for block in survey.blocks(source)):
            parser.parse(block, (LABEL, WEIGHT))
            report("Checking", rows := rows + len(block))
            if rows >= survey.rows and most_rows:
                break
    if with_event_columns(config).is_for_retrieval:
        notices.append("'train' reads each line as a user, and then that user's items.")
    elif not schema.of_kind(LABEL):
        notices.append(
            "no column is the label. To train, name one with --label; or give --user and --item."
        )
    if bad_rows.count:
        fate = "would be skipped" if config.skip_bad_rows else "would stop training"
        notices.append(bad_rows.notice(fate))
    for notice in notices:
        warnings.warn(notice, stacklevel=1)
    kinds = {key_of(column.name): column for column in reversed(schema.columns)}
    columns = [
        {
            "name": name,
            "kind": kinds[key].shown_kind,
            "reason": kinds[key].reason,
            "distinct": survey.profiles[key].distinct,
            "missing": survey.rows - survey.profiles[key].filled,
            "examples": survey.profiles[key].examples,
        }
        for key, name in survey.names.items()
    ]
    return {
        "files": [source.origin for source in sources],
        "format": survey.format,
        "rows": survey.rows,
        "bad_rows": bad_rows.count,
        "columns": columns,
        "notices": notices,
    }
