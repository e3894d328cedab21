"""A generated shop's log, with names that show what a list means."""

import itertools
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import csv

from jagrec.data.events.generated import generate
from jagrec.support.files import OutputFile, gzipped_by_name

_COLOURS = "Black", "White", "Blue", "Green", "Red"
_DEPARTMENTS = (
    ("tent", "sleeping bag", "camping stove", "lantern", "rucksack"),
    ("teapot", "mug", "kettle", "tea caddy", "milk jug"),
    ("bike helmet", "bike lock", "saddle", "pannier", "bike pump"),
    ("notebook", "fountain pen", "pencil case", "ring binder", "stapler"),
    ("plant pot", "watering can", "trowel", "garden hose", "wheelbarrow"),
    ("yoga mat", "dumbbell", "skipping rope", "gym bag", "foam roller"),
    ("dog bed", "dog lead", "dog collar", "dog bowl", "chew toy"),
    ("keyboard", "mouse", "webcam", "headset", "monitor stand"),
    ("towel", "bath mat", "soap dish", "bathrobe", "shower curtain"),
    ("frying pan", "saucepan", "spatula", "colander", "baking tray"),
    ("scarf", "beanie", "pair of gloves", "raincoat", "umbrella"),
    ("cushion", "throw", "rug", "floor lamp", "vase"),
)
_EVENTS_A_CUSTOMER, _SECONDS, _PERIODS = 12, 100 * 86_400, 100
_START = np.datetime64("2025-01-01", "s")
_SCHEMA = pa.schema({"customer": pa.int64(), "product": pa.string(), "date": pa.timestamp("s")})


def write(path: Path, rows: int, seed: int, overwrite: bool) -> dict[str, Any]:
    """Write a CSV, as gzip if the name ends in .gz, and describe it. The next seed is later."""
    # Item n is in department n mod 12, and the first of each are the most popular.
    names = pa.array(
        f"{_COLOURS[(turn + kind + place) % len(_COLOURS)]} {things[kind]}"
        for turn, kind in itertools.product(range(len(_COLOURS)), range(len(_DEPARTMENTS[0])))
        for place, things in enumerate(_DEPARTMENTS)
    )
    customers, output = (
        max(rows // _EVENTS_A_CUSTOMER, 1),
        OutputFile(path, "a generated log", overwrite),
    )
    with (
        output.publishing() as scratch,
        gzipped_by_name(scratch) as file,
        csv.CSVWriter(file, _SCHEMA) as writer,
    ):
        done, start = 0, _START + seed % _PERIODS * _SECONDS
        for block in generate(rows, customers, len(names), seed):
            dates = start + (done + np.arange(len(block))) * _SECONDS // rows
            writer.write_table(
                pa.table([block["user"], names.take(block["item"]), dates], schema=_SCHEMA)
            )
            done += len(block)
    return {"data": "generated", "out": str(path), "rows": rows}
