"""Preparing event logs. The oracle is Python's sort."""

import itertools
import random

import pyarrow as pa
import pytest
from pyarrow import parquet

from jagrec.data.config import DataConfig
from jagrec.data.events import histories
from jagrec.data.events.catalogue import Catalogue
from jagrec.data.preparing.cache import load_prepared, prepare_for_one_use
from tests.logs import COLUMNS, shop, write


def prepared(*paths, **settings):
    return prepare_for_one_use(
        DataConfig().updated({"data": list(paths), **settings}), lambda *_: None
    )


def catalogue_of(data):
    return Catalogue.from_stored(data.metadata["catalogue"], data.tensors)


def parts_of(data):
    """The training rows and the held-out ones, in the order in which they are stored."""
    catalogue, events, parts = catalogue_of(data), data.parts["events"], ([], [])
    users, items = catalogue.users.written.to_list(), catalogue.items.written.to_list()
    for number, user in enumerate(users):
        for at in range(*events["bounds"][number : number + 2]):
            row = user, items[events["items"][at]], events["times"][at]
            parts[int(at >= events["known"][number])].append(row)
    return parts


@pytest.mark.parametrize("shift", [0, -1_700_000_750.5], ids=["seconds", "of both signs"])
def test_any_order_of_rows_and_files_gives_the_same_log(shift, tmp_path, monkeypatch):
    rows = [(user, item, time + shift) for user, item, time in shop()]
    whole = prepared(write(tmp_path / "all.csv", rows), **COLUMNS)
    cut = sorted(time for *_, time in rows)[len(rows) * 9 // 10]
    before, after = parts_of(whole)
    assert sorted(before) == sorted(row for row in rows if row[2] < cut)
    assert sorted(after) == sorted(row for row in rows if row[2] >= cut)
    assert before == sorted(before, key=lambda row: (len(row[0]), row[0], row[2]))
    first, had = {}, {}
    for user, item, time in before:
        first.setdefault(user, time), had.setdefault((user, item), time)
    repeats = sum(time > had[user, item] for user, item, time in before)
    later = sum(time > first[user] for user, _, time in before)
    assert whole.metadata["events"]["repeat_share"] == repeats / later

    monkeypatch.setattr(histories, "CHUNK_EVENTS", 100)
    random.Random(0).shuffle(rows)
    files = [write(tmp_path / f"{i}.csv", rows[i::3]) for i in range(3)]
    assert prepared(*files, **COLUMNS).fingerprint == whole.fingerprint


def test_rows_with_no_user_or_item_are_counted_and_one_with_no_time_is_bad(tmp_path):
    rows = [*shop(), ("", "i1", ""), ("NA", "i1", 1.8e9), ("u1", "", 1.8e9)]
    counts = prepared(write(tmp_path / "a.csv", rows), **COLUMNS).summary()
    assert (counts["rows_without_user"], counts["rows_without_item"]) == (2, 1)
    assert counts["train_events"] + counts["valid_events"] == len(rows) - 3
    path = write(tmp_path / "b.csv", [*rows, ("u1", "i1", "")])
    with pytest.raises(ValueError, match="line 1505: column 'when' is empty, but every event"):
        prepared(path, **COLUMNS)
    assert prepared(path, skip_bad_rows=True, **COLUMNS).summary()["skipped_rows"] == 1


SEQUENCES = {f"u{user}": [f"i{(user + k) % 7}" for k in range(1 + user % 5)] for user in range(20)}
POSITIONS = [(u, item, k) for u, items in SEQUENCES.items() for k, item in enumerate(items, 1)]


@pytest.mark.parametrize("form", [" ", "\t", ",", "mixed", "lists", "rows", "positions"])
def test_where_only_each_users_order_is_known_the_last_events_are_held_out(form, tmp_path):
    path, settings = tmp_path / "log", {"user": "who", "item": "what"}
    if form == "lists":
        parquet.write_table(
            pa.table({"who": list(SEQUENCES), "what": list(SEQUENCES.values())}), path
        )
    elif form == "rows":
        write(path, [row[:2] for row in POSITIONS], "who,what")
    elif form == "positions":
        write(path, POSITIONS[::-1])
        settings = COLUMNS
    else:
        first, others = ("\t", " ") if form == "mixed" else (form, form)
        path.write_text("".join(f"{u}{first}{others.join(i)}\r\n\n" for u, i in SEQUENCES.items()))
        settings = {"sequences": form == "mixed"}
    before, after = parts_of(prepared(path, **settings))
    assert [row[:2] for row in after] == [(u, i[-1]) for u, i in SEQUENCES.items() if i[1:]]
    assert [row[:2] for row in before] == [
        (u, j) for u, i in SEQUENCES.items() for j in i[:-1] or i
    ]


def test_with_no_time_the_rows_are_in_order_and_an_unused_one_is_named(tmp_path):
    rows = shop()
    data = prepared(write(tmp_path / "log.csv", rows, "who,what,date"), user="who", item="what")
    assert sorted(row[:2] for row in parts_of(data)[1]) == sorted(row[:2] for row in rows[1350:])
    assert "To go by 'date', pass --time" in data.metadata["notices"][0]


def test_a_table_whose_columns_are_misnamed_is_not_read_as_sequences(tmp_path):
    path = write(tmp_path / "log.csv", [(n, "a b c"[: n % 6], n) for n in range(50)], "a,b,c")
    with pytest.raises(ValueError, match="has no column 'who'"):
        prepared(path, user="who", item="what")


def test_a_later_file_says_whether_the_day_is_first(tmp_path):
    for name, day in ("a", 2), ("b", 13):
        write(
            tmp_path / f"{name}.csv",
            [(u, u + day, f"{day - k}/1/2024") for u in range(20) for k in (0, 1)],
        )
    times = {
        row[2] for part in parts_of(prepared(tmp_path, split="last", **COLUMNS)) for row in part
    }
    assert sorted((time - min(times)) / 86400 for time in times) == [0, 1, 11, 12]


def test_joined_values_that_items_share_are_their_features_and_a_change_is_noticed(tmp_path):
    log = write(tmp_path / "log.csv", [(u, f"00{i[1:]}"[-3:], t) for u, i, t in shop()])
    rows = [(1, "red", "a|b"), (2, "red", "b"), (3, "blue", ""), (999, "green", "a|c")]
    side = write(tmp_path / "items.csv", rows, "id,colour,tags")
    config = DataConfig().updated({"data": log, "join": f"{side}:id", **COLUMNS})

    def features():
        found = catalogue_of(load_prepared(config, lambda *_: None)[0])
        items, bounds = found.items.written.to_list(), found.feature_bounds
        bags = (set(found.feature_tokens[a:b]) for a, b in itertools.pairwise(bounds))
        return {item: bag for item, bag in zip(items, bags, strict=True) if bag}

    found = features()
    assert {item: len(bag) for item, bag in found.items()} == {"001": 3, "002": 2, "999": 1}
    assert found["001"] == found["002"] | found["999"]
    write(side, [*rows, (4, "blue", "")], "id,colour,tags")
    assert features()["003"] == features()["004"]


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"item": None}, "needs both --user and --item"),
        ({"weight": "row"}, "--weight is for ranking"),
        ({"item": "WHO"}, "each take one column of their own"),
        ({"split": "random"}, "no --split random"),
        ({"ignore": "x"}, "for the columns of a --join file"),
        ({"user": "row"}, "nothing to learn from"),
        ({"join": "log.csv:who"}, "not of users"),
        ({"join": "log.csv:row"}, "no 'row' there is a 'what' of the log"),
        ({"join": "log.csv"}, "such as items.csv:id"),
        ({"user": None, "item": None, "split": "last"}, "is for retrieval"),
    ],
)
def test_settings_that_cannot_work_are_refused(settings, cause, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "log.csv", [(*row, n) for n, row in enumerate(shop())], "who,what,when,row")
    with pytest.raises(ValueError, match=cause):
        prepared("log.csv", **COLUMNS | settings)


def test_a_table_with_an_empty_last_cell_is_not_read_as_sequences(tmp_path):
    rows = [(n, 20 + n % 9, n % 2, "yes" if n % 3 else "") for n in range(100)]
    for header in "id,age,clicked,coupon", "id,age1,clicked,coupon":
        assert prepared(write(tmp_path / "rank.csv", rows, header)).settings.label == "clicked"
    with pytest.raises(ValueError, match="has no column 'user'"):
        prepared(write(tmp_path / "a.csv", rows, "id,a,b,c"), sequences=True)


def test_sequences_may_have_a_header_and_spaces_in_their_ids(tmp_path):
    lines = ["\t".join([user, *(f"red {i}" for i in items)]) for user, items in SEQUENCES.items()]
    (path := tmp_path / "log").write_text("\n".join(["user_id\titem_ids", *lines]))
    found = catalogue_of(prepared(path, sequences=True))
    assert found.users.written.to_list() == list(SEQUENCES)
    assert sorted(found.items.written.to_list()) == [f"red i{n}" for n in range(7)]
    path.write_text('u1,"[3, 5]"\nu2,"[3, 4, 5]"')
    with pytest.raises(ValueError, match="line 1: a file of sequences has no quotes"):
        prepared(path, sequences=True)


def test_positions_may_have_gaps_and_a_split_in_time_overrules_them(tmp_path):
    path = write(tmp_path / "log.csv", POSITIONS[:7] + POSITIONS[8:])
    assert catalogue_of(prepared(path, **COLUMNS)).order == "positions"
    assert catalogue_of(prepared(path, split="time", **COLUMNS)).order == "times"


@pytest.mark.parametrize("has_times", [True, False])
def test_validation_files_may_repeat_the_training_events(has_times, tmp_path, monkeypatch):
    monkeypatch.setattr(histories, "CHUNK_EVENTS", 100)
    rows = [(user, item, 1.7e9 + n) for n, (user, item, _) in enumerate(shop())]
    settings = (
        COLUMNS | {"valid": write(tmp_path / "all.csv", rows)} | ({} if has_times else {"time": []})
    )
    data = prepared(write(tmp_path / "some.csv", rows[:1400]), **settings)
    assert sorted(row[:2] for row in parts_of(data)[1]) == sorted(row[:2] for row in rows[1400:])
    assert "1,400 of the events to score are among the training" in data.metadata["notices"][-1]


def test_joined_items_take_the_logs_type_and_no_column_is_a_label(tmp_path):
    lists = pa.table({"who": [1, 2, 3, 4], "what": [[1, 2, 3], [2, 3, 1], [], None]})
    parquet.write_table(lists, tmp_path / "log.parquet")
    side = write(
        tmp_path / "items.csv", [(1, "EMI"), (2, "Warp"), (8, "EMI"), (9, "Sony")], "id,label"
    )
    data = prepared(tmp_path / "log.parquet", user="who", item="what", join=f"{side}:id")
    found = catalogue_of(data)
    assert sorted(found.items.spelled(found.is_joined).to_pylist()) == [1, 8]
    assert data.summary()["rows_without_item"] == 2
    assert any("1 joined items have no events" in notice for notice in data.metadata["notices"])
