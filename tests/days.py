"""A generated log in days, whose users and items come and go."""

import datetime

import numpy as np
import pyarrow as pa
from pyarrow import csv

RANKING = {"label": "click", "time": "when", "categorical": ["user", "item"], "epochs": 3}
RETRIEVAL = {"user": "user", "item": "item", "time": "when", "epochs": 2, "embedding_dim": 8}
RETRIEVAL |= {"max_len": 6, "layers": 1, "negatives": 32}


def day(number, rows=300, ids=120, seed=0):
    """Of every 20 items, the first ten are liked."""
    random = np.random.default_rng([seed, number])
    users, items = (number * ids // 10 + (ids * random.random((2, rows)) ** 2)).astype(int)
    price = random.normal(size=rows).round(2)
    logits = 3.0 * (items % 20 < 10) - 1.5 + price / 2
    start = datetime.datetime(2024, 1, 1) + datetime.timedelta(days=number)
    return pa.table(
        {
            "user": [f"user-number-{user}" for user in users],
            "item": [f"i{item}" for item in items],
            "when": [
                start + datetime.timedelta(seconds=80_000 * row // rows) for row in range(rows)
            ],
            "price": price,
            "shop": random.choice(["north", "south", "east"], rows),
            "tags": [f"t{item % 7}|t{item // 9}" for item in items],
            "click": (random.random(rows) < 1 / (1 + np.exp(-logits))).astype(int),
        }
    )


def days(numbers, **options):
    return pa.concat_tables(day(number, **options) for number in numbers)


def written(path, table):
    csv.write_csv(table, path)
    return path


def changed(table, name, values):
    return table.set_column(table.column_names.index(name), name, pa.array(values))
