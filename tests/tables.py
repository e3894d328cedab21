"""A small table with a column of every kind and a planted signal, and ways to save and read it."""

import csv
import datetime
import io

import numpy as np

from jagrec.data.config import DataConfig, ReadOptions
from jagrec.data.encoding import encode_sources
from jagrec.data.preparing.prepare import prepare
from jagrec.data.reading.bad_rows import BadRows
from jagrec.data.reading.sources import find_sources
from jagrec.support.files import temporary_folder

CITIES = ["Zürich", "São Paulo", "Oslo", 'The "Big" Apple', "Paris, Texas"]


def clicks_table(rows=200, seed=0):
    """Rows as dicts of Python values, in which None is missing."""
    random, start = np.random.default_rng(seed), datetime.datetime(2024, 1, 1)
    table = []
    for _ in range(rows):
        user, city = int(random.integers(30)), int(random.integers(len(CITIES)))
        price = round(float(random.lognormal(5, 1.5)), 2)
        tags = [str(tag) for tag in random.choice(list("abcdef"), random.integers(4))]
        when = start + datetime.timedelta(minutes=int(random.integers(300_000)))
        logit = 2 * (user % 2) + (city == 0) - np.log(price) / 2 + 2 * ("a" in tags)
        table.append(
            {
                "user": user + 10,
                "item": 2**64 + int(random.integers(20)),
                "city": CITIES[city] if random.random() < 0.9 else None,
                "price": price if random.random() < 0.9 else None,
                "tags": tags,
                "when": when,
                "clicked": int(
                    random.random() < 1 / (1 + np.exp(-logit - 2 * (when.weekday() > 4)))
                ),
            }
        )
    return table


def as_text(value):
    return "" if value is None else "|".join(value) if isinstance(value, list) else str(value)


def to_csv(table, spell=None, **dialect):
    """`spell` has, for some columns, another way to write the values that are not missing."""
    text, spell = io.StringIO(), spell or {}
    writer = csv.writer(text, lineterminator="\n", **dialect)
    writer.writerow(table[0])
    for row in table:
        writer.writerow(
            "" if value is None else spell.get(name, as_text)(value) for name, value in row.items()
        )
    return text.getvalue()


def saved(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    content = to_csv(content) if isinstance(content, list) else content
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def prepared(data, out=None, report=lambda *_: None, **settings):
    config = DataConfig().updated({"data": data, **settings})
    with temporary_folder() as scratch:
        return prepare(config, out or scratch, report, overwrite=False)[0]


def encoded(features, path, **options):
    """The arrays that `predict` makes of a small file."""
    reading = find_sources([path]), ReadOptions(**options), BadRows(None), "ignored"
    ((_, arrays),) = encode_sources(features, features.speller, *reading)
    return arrays


def assert_same_examples(found, expected):
    for part, arrays in expected.parts.items():
        assert set(found.parts[part]) == set(arrays)
        for name, array in arrays.items():
            np.testing.assert_array_equal(found.parts[part][name], array, f"{part} {name}")
    for ours, theirs in zip(
        found.features.vocabularies, expected.features.vocabularies, strict=True
    ):
        assert ours.values.to_arrow() == theirs.values.to_arrow()


def values_in(data, column, part="train"):
    """A categorical column's values as the vocabulary has them. None is an unknown one."""
    index = data.features.id_columns.index(column)
    vocabulary = data.features.vocabularies[index]
    names = [None] * vocabulary.unknown_rows + vocabulary.values.to_arrow().to_pylist()
    arrays, singles = data.parts[part], data.parts[part]["ids"].shape[1]
    if index < singles:
        return [names[row] for row in arrays["ids"][:, index]]
    bags = np.split(arrays[f"items-{index - singles}"], arrays[f"bounds-{index - singles}"][1:-1])
    return [[names[row] for row in bag] for bag in bags]


def dense_inputs(data):
    return data.features.dense.of(data.parts["train"]["numbers"], data.parts["train"]["ids"])
