"""One id in another spelling or type gets the row that training gave it."""

import datetime
import decimal
import json
import unicodedata
import uuid

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from pyarrow import parquet

from jagrec import Predictor
from jagrec.data.values import tokens
from jagrec.data.values.arrow_values import ArrowValues
from jagrec.data.values.base import FOR_IDS
from jagrec.data.values.cells import StringColumn
from jagrec.data.values.python_values import PythonValues
from jagrec.support.errors import InputError
from tests.commands import jagrec
from tests.tables import encoded, prepared, saved, values_in

UUIDS = [uuid.UUID(int=0), *(uuid.uuid5(uuid.NAMESPACE_OID, name) for name in "ab")]
UUID_BYTES = pa.array([one.bytes for one in UUIDS], pa.binary(16))
NUMBERS = [0, 123, 17850]
# Each family is three ids. A list is written as CSV, an array as Parquet, and a tuple as JSON.
FAMILIES = {
    "numbers": [
        ["0", "123", "17850"],
        ["000000", "000123", "017850"],
        ["0.0", "123.00", "1.785e4"],
        pa.array(NUMBERS),
        pa.array(NUMBERS, pa.float64()),
        pa.array(map(decimal.Decimal, NUMBERS), pa.decimal128(38, 18)),
        ("0.0", "123", "1785e1"),
    ],
    "UUIDs": [
        [str(one) for one in UUIDS],
        [str(one).upper() for one in UUIDS],
        UUID_BYTES,
        UUID_BYTES.cast(pa.binary()),
        *([pa.ExtensionArray.from_storage(pa.uuid(), UUID_BYTES)] if hasattr(pa, "uuid") else []),
    ],
    "fractions": [
        pa.array([0.1, 1.5, 1e-7], pa.float32()),
        pa.array(map(decimal.Decimal, ["0.1", "1.5", "1e-7"]), pa.decimal128(12, 8)),
        ("0.10", "15e-1", "1e-7"),
    ],
}


def written(folder, name, ids):
    """Each id four times."""
    labels = [0, 1] * 2 * len(ids)
    if isinstance(ids, pa.Array):
        table = pa.table({"id": pa.concat_arrays([ids] * 4), "y": labels})
        parquet.write_table(table, folder / name)
        return folder / name
    pairs = zip(ids * 4, labels, strict=True)
    if isinstance(ids, tuple):
        return saved(folder / name, "".join(f'{{"id": {one}, "y": {y}}}\n' for one, y in pairs))
    return saved(folder / name, [{"id": one, "y": y} for one, y in pairs])


def trained_on(folder, ids, **settings):
    path = written(folder, "trained", ids)
    return prepared(path, **{"categorical": "id", "split": "tail", **settings})


def rows_for(data, folder, ids):
    return encoded(data.features, written(folder, "scored", ids))["ids"][: len(ids), 0].tolist()


def own_rows(data, count=3):
    return data.parts["train"]["ids"][:count, 0].tolist()


@pytest.mark.parametrize("id_map", ["vocabulary", "hash", "mpzch"])
@pytest.mark.parametrize("family", FAMILIES)
def test_any_spelling_gets_the_rows_of_training(tmp_path, family, id_map):
    for first in FAMILIES[family]:
        data = trained_on(tmp_path, first, id_map=id_map)
        assert len(set(own_rows(data))) == 3
        for second in FAMILIES[family]:
            assert rows_for(data, tmp_path, second) == own_rows(data), (first, second)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (["7", "17850", "1017850"], ["7", "17,850", "1 017 850"]),
        (["7", "17850", "1017850"], ["7", "17.850", "1.017.850"]),
        (["7", "17,850", "1,017,850"], pa.array([7, 17850, 1017850])),
        (["01", "0002", "3"], pa.array([1, 2, 3])),
        (["01", "0002", "3"], ["1", "2", "003"]),
        (["250.10", "250.25", "4.5"], pa.array([250.1, 250.25, 4.5])),
        ([one.hex for one in UUIDS[1:]] + ["x"], [str(one).upper() for one in UUIDS[1:]] + ["x"]),
        ([str(UUIDS[0]), str(UUIDS[1]), str(UUIDS[2]).upper()], UUID_BYTES),
    ],
)
def test_a_vocabulary_settles_uneven_spellings(tmp_path, first, second):
    data = trained_on(tmp_path, first)
    assert rows_for(data, tmp_path, second) == own_rows(data)


def test_ids_that_training_keeps_apart_stay_apart(tmp_path):
    data = trained_on(tmp_path, ["012", "12", "007"])
    assert "has both '012' and '12'" in data.metadata["notices"][-1]
    assert len(set(own_rows(data))) == 3
    assert rows_for(data, tmp_path, ["012", "12", "007", "7"]) == [*own_rows(data), 0]
    assert rows_for(data, tmp_path, pa.array([7])) == own_rows(data)[2:]
    hashed = trained_on(tmp_path, ["012", "12", "007"], id_map="hash")
    assert rows_for(hashed, tmp_path, ["012", "12", "007"]) == own_rows(hashed)
    for one in data, hashed:
        with pytest.raises(InputError, match="row 1: column 'id' is '12', which may be any of"):
            rows_for(one, tmp_path, pa.array([12]))
    versions = trained_on(tmp_path, ["1.10", "1.2", "1.3"])
    assert rows_for(versions, tmp_path, ["1.1", "1.20"]) == [0, 0]


def test_a_float_too_large_to_be_exact_is_refused(tmp_path):
    data = trained_on(tmp_path, ["1", "2", "3"])
    for ids in pa.array([float(2**53 + 3)]), ("1.00001e18",):
        with pytest.raises(InputError, match=r"column 'id' .* last digits are lost"):
            rows_for(data, tmp_path, ids)


@pytest.mark.parametrize("id_map", ["vocabulary", "hash"])
def test_validation_files_and_lists_are_respelled(tmp_path, id_map):
    valid = tmp_path / "valid.parquet"
    parquet.write_table(pa.table({"id": [5, 70], "seen": [[70, 5], []], "y": [0, 1]}), valid)
    path = saved(tmp_path / "a.csv", "id,seen,y\n005,070|005,0\n070,,1\n")
    data = prepared(path, valid=valid, categorical="id", id_map=id_map)
    for name in "ids", "items-0":
        np.testing.assert_array_equal(data.parts["valid"][name], data.parts["train"][name])


def test_a_typed_word_for_nothing_is_a_value(tmp_path):
    words = ["NA", "null", "None", "nan"]
    for ids in pa.array([*words, None]), (*map(json.dumps, words), "NaN"):
        data = prepared(written(tmp_path, "a", ids), split="tail")
        assert values_in(data, "id")[:5] == [*words, ""]
    rows = own_rows(data, 5)
    # In text, a word is a value if training knew it as one.
    assert rows_for(data, tmp_path, ["NA", "NULL", ""]) == [rows[0], rows[4], rows[4]]
    assert rows_for(data, tmp_path, pa.array(["NULL"])) == [0]

    countries = prepared(written(tmp_path, "c", ["NA", "KE", ""]), split="tail")
    assert values_in(countries, "id")[:3] == ["NA", "KE", ""]
    assert rows_for(countries, tmp_path, ["NA", "KE", ""]) == own_rows(countries)

    data = trained_on(tmp_path, ["NA", "Kenya", ""])
    missing = own_rows(data)[2]
    assert rows_for(data, tmp_path, pa.array(["NA", None, "null"])) == [missing, missing, 0]

    lists = prepared(written(tmp_path, "b", pa.array([["NA", None, "a"]])), multi_valued="id")
    assert values_in(lists, "id")[0] == ["NA", "a"]


def test_an_ids_text_depends_on_no_library():
    moment, zone = datetime.datetime(2024, 1, 31, 17, 30), datetime.timedelta(hours=2)
    later = moment + datetime.timedelta(milliseconds=250)
    times = ["2024-01-31 17:30:00", "2024-01-31 17:30:00.25"]
    cases = [
        (pa.array([moment, later], pa.timestamp(unit, tz)), times)
        for unit in ("ms", "us", "ns")
        for tz in (None, "+02:00")
    ]
    cases += [
        ([(moment + zone).replace(tzinfo=datetime.timezone(zone)), np.datetime64(later)], times),
        (pa.array([moment.date()]), ["2024-01-31"]),
        (pa.array([moment.time()], pa.time64("ns")), ["17:30:00"]),
        (
            pa.array([1e-7, 1e10, 1e10 + 0.5, np.nan]),
            ["0.0000001", "10000000000", "10000000000.5", ""],
        ),
        ([1e-7, np.float32(0.1), decimal.Decimal("0E-18"), -0.0], ["0.0000001", "0.1", "0", "0"]),
        ([np.nan, pd.NA, pd.NaT, decimal.Decimal("NaN"), "NaN"], ["", "", "", "", "NaN"]),
        (pa.array([b"sixteen letters!", None], pa.binary(16)), ["sixteen letters!", ""]),
        (UUID_BYTES[1:], list(map(str, UUIDS[1:]))),
    ]
    for values, expected in cases:
        convert = ArrowValues if isinstance(values, pa.Array) else PythonValues
        assert convert(values).texts(FOR_IDS).to_list() == expected
    composed = ["\u00e9", "\ud55c", "\u1ea1\u0307"]
    apart = StringColumn.of([unicodedata.normalize("NFD", text) for text in composed])
    assert tokens.canonical_ids(tokens.clean(apart))[0].to_arrow().to_pylist() == composed


def test_every_way_to_score_agrees(tmp_path):
    rows = [
        {"account": i % 5, "device": UUIDS[i % 3], "country": ["NA", None][i % 2], "age": i % 7}
        for i in range(60)
    ]
    rows[0]["age"] = "50plus"
    spelled = [
        row | {"account": f"{row['account']:03}", "device": str(row["device"]).upper(), "y": i % 2}
        for i, row in enumerate(rows)
    ]
    path = saved(tmp_path / "a.jsonl", "".join(json.dumps(row) + "\n" for row in spelled))
    assert jagrec("train", path, "--epochs", 1, "--out", tmp_path / "run").status == 0
    expected = np.float32(jagrec("predict", tmp_path / "run", path).out.split()[1:])
    assert len(set(expected)) > 50
    predictor = Predictor.load(tmp_path / "run")
    plain = [row | {"device": str(row["device"])} for row in rows]
    for given in rows, pd.DataFrame(rows):
        np.testing.assert_allclose(predictor.predict(given), expected, atol=1e-6)
    alone = np.concatenate([predictor.predict([row]) for row in plain])
    np.testing.assert_allclose(alone, expected, atol=1e-6)
    np.testing.assert_allclose(predictor.predict(plain[1:9:2]), expected[1:9:2], atol=1e-6)
    texts = saved(tmp_path / "b.csv", [row | {"y": i % 2} for i, row in enumerate(plain)])
    measured = [jagrec("evaluate", tmp_path / "run", one, "--json").out for one in (path, texts)]
    assert measured[0] == measured[1]
