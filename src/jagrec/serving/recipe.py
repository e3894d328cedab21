"""A model's inputs and feature processing as JSON and Parquet, for programs without jagrec.

docs/serving.md says how to follow them.
"""

from pathlib import Path
from typing import Any

import pyarrow as pa
from pyarrow import parquet

from jagrec.data import history
from jagrec.data.columns import format_1, text
from jagrec.data.columns.schema import CATEGORICAL, LIST_INPUTS, MULTI_VALUED, TEXT, TIME, VECTOR
from jagrec.data.features import Features
from jagrec.data.history import History
from jagrec.data.reading.joins import as_arrow
from jagrec.data.values.tokens import MISSING, words_in
from jagrec.serving.portable import INPUTS, OUTPUT
from jagrec.tasks.ranking.model import RankingModel


def write_recipe(model: RankingModel, folder: Path) -> dict[str, Any]:
    """Write the Parquet files, and return the JSON that names them."""
    features, count = model.features, len(model.batcher.keys)
    meanings = [
        f"the chance of {label.positive or 'a 1'}" if label.is_binary else "the label's value"
        for label in features.schema.labels
    ]
    output = _tensor(OUTPUT, "float32", ["batch"], meanings[0])
    if meanings[1:]:
        output = _tensor(OUTPUT, "float32", ["batch", len(meanings)], "a column for each of labels")
        pairs = zip(features.schema.labels, meanings, strict=True)
        output["labels"] = [{"column": label.name, "is": meaning} for label, meaning in pairs]
    dense, ids, lengths = INPUTS
    of_events = features.history.inputs if features.history else []
    return {
        "inputs": [
            _tensor(
                dense, "float32", ["batch", model.batcher.num_dense], "a column for each of dense"
            ),
            _tensor(ids, "int64", ["ids"], "rows: all bags of the first of sparse, then the next"),
            _tensor(lengths, "int64", [count, "batch"], "how many rows each bag has"),
        ],
        "output": output,
        "spelling": {
            "missing": ["", *MISSING],
            "accents": features.schema.accents or format_1.installed_form(),
            "decimal_mark": features.schema.decimal_mark or ".",
            "times": {
                column.name: {
                    "date_order": features.schema.date_order or column.date_order,
                    "unit": column.time_unit,
                }
                for column in features.schema.of_kind(TIME)
            },
        },
        "joins": [_join(features, i, folder) for i in range(len(features.lookups))],
        **({"events": _events(features, features.history, folder)} if features.history else {}),
        "dense": [
            *(_dense_inputs(features) or [{"constant": 1}]),
            *({"events_of": of, "take": take, "label": label} for of, take, label in of_events),
        ],
        "sparse": [_sparse_input(model, t, folder) for t in range(len(model.batcher.vocabularies))]
        or [{"constant": 0, "table_rows": 1}],
    }


def _tensor(name: str, dtype: str, shape: list[Any], meaning: str) -> dict[str, Any]:
    return {"name": name, "dtype": dtype, "shape": shape, "is": meaning}


def _dense_inputs(features: Features) -> list[dict[str, Any]]:
    dense = features.dense
    numbers: list[dict[str, Any]] = [
        {"column": name, "take": form} for name, form in features.schema.number_inputs
    ]
    for column in features.schema.of_kind(VECTOR):
        elements = [one for one in numbers if one == {"column": column.name, "take": "element"}]
        for index, one in enumerate(elements):
            one.update({"index": index} | ({"encoder": column.encoder} if column.encoder else {}))
    for one in numbers:
        if one["take"] in LIST_INPUTS[1:]:
            one["item"] = features.schema.item
    scalings = (
        dict(zip(("min", "max", "mean", "std"), s, strict=True)) for s in dense.scaling.T.tolist()
    )
    return [
        *(number | scaling for number, scaling in zip(numbers, scalings, strict=True)),
        *({"column": numbers[i]["column"], "take": "is_missing"} for i in dense.flagged),
        *({"column": features.id_columns[i], "take": "popularity"} for i in dense.popular[0]),
    ]


def _sparse_input(model: RankingModel, table: int, folder: Path) -> dict[str, Any]:
    features, batcher, known = model.features, model.batcher, model.known_ids(table)
    shared, columns = known.shared_rows, {"id": known.ids, "row": known.rows}
    described: dict[str, Any] = {
        "column": batcher.columns[table],
        "table_rows": batcher.table_rows[table],
        "known_ids": f"ids-{table}.parquet",
        "first_shared_row": shared.start,
        "shared_rows": len(shared),
    }
    if table >= len(features.vocabularies):
        parquet.write_table(pa.table(columns), folder / f"ids-{table}.parquet")
        return {"events_list": described.pop("column"), **described}
    column = features.schema.of_kind(CATEGORICAL, MULTI_VALUED)[table]
    described["spelling"] = {
        "values_in_text": words_in(features.speller.kept_words(column, is_typed=False)),
        "values_if_typed": words_in(features.speller.kept_words(column, is_typed=True)),
        "width": column.spelling.width,
        "uuid_form": column.spelling.uuid_form,
    }
    if column.has_words:
        described["words_only"] = True
    for popular, start in features.dense.popular.T.tolist():
        if popular == table:
            popularity = features.dense.popularity[start:]
            columns["popularity"] = popularity[known.rows]
            described["shared_popularity"] = popularity[shared.start : shared.stop].tolist()
    if column.form == TEXT:
        described["words"] = {"pattern": text.WORD.pattern, "most": text.MOST_WORDS}
        described["words"]["buckets"] = text.WORD_BUCKETS
    elif table >= batcher.singles:
        described["list_separator"] = features.schema.separator_of(column)
    elif batcher.bag_sizes is not None:
        described["synthetic_bag"] = batcher.bag_sizes[table]
    parquet.write_table(pa.table(columns), folder / f"ids-{table}.parquet")
    return described


def _join(features: Features, number: int, folder: Path) -> dict[str, Any]:
    lookup, file = features.lookups[number], f"join-{number}.parquet"
    fields = {name: as_arrow(cells[:-1]) for name, cells in lookup.columns.items()}
    parquet.write_table(
        pa.table({lookup.key: lookup.ids.values().to_arrow(), **fields}), folder / file
    )
    return {"on": lookup.key, "columns": list(fields), "file": file}


def _events(features: Features, events: History, folder: Path) -> dict[str, Any]:
    labels = (events.labels.astype(float) - events.label_means) / events.label_scales
    columns = {"user": events.actors[:, 0], "item": events.actors[:, 1], "time": events.clock}
    columns |= {} if features.keeps_ids else {"item_row": events.items}
    columns |= {f"label_{i}": values for i, values in enumerate(labels.T)}
    parquet.write_table(pa.table(columns), folder / "events.parquet")
    return {
        "file": "events.parquet",
        "user": features.schema.user,
        "item": features.schema.item,
        "time": events.time,
        "list_length": history.LIST_LENGTH,
        "recent_share": history.RECENT_SHARE,
        "latest_events": history.LATEST_EVENTS,
        "prior_weight": history.PRIOR_WEIGHT,
    }
