"""A ranking and a retrieval run of one shop, each with three updates and their deltas."""

import pyarrow as pa
import pytest

import jagrec
from tests.days import RANKING, RETRIEVAL, day, days, written

ODD_TITLE = '<img src=x onerror="document.title=1"> & <b>bold</b>'


@pytest.fixture(scope="session")
def shop(tmp_path_factory):
    folder, numbers = tmp_path_factory.mktemp("shop"), range(200)
    titles = [ODD_TITLE if i == 7 else f"The {['red', 'blue'][i % 2]} thing {i}" for i in numbers]
    items = {
        "item": [f"i{i}" for i in numbers],
        "title": titles,
        "kind": [f"k{i % 4}" for i in numbers],
    }
    join = f"{written(folder / 'items.csv', pa.table(items))}:item"
    settings = {
        "ranking": RANKING | {"user": "user", "item": "item", "crosses": 2},
        "retrieval": RETRIEVAL,
    }
    for task, own in settings.items():
        run = jagrec.train(days(range(3)), out=folder / f"{task}-0", join=join, **own)
        for number in 1, 2, 3:
            before = run
            run = jagrec.train(
                day(2 + number), from_run=run, out=folder / f"{task}-{number}", max_idle=2
            )
            run.export(folder / f"{task}-delta-{number}", since=before)
    return folder


@pytest.fixture(scope="session")
def rows():
    found = days([2, 4], rows=40).drop(["click"]).to_pylist()
    return [row | {"when": str(row["when"])} for row in found]
