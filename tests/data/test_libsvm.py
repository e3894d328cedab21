"""libsvm's lines give the matrix that scikit-learn wrote, in training and in scoring."""

import io
import json

import numpy as np
import pytest
from sklearn.datasets import dump_svmlight_file

from jagrec import Predictor
from jagrec.data.config import ReadOptions
from jagrec.data.reading import streams
from jagrec.data.reading.data_file import Expected
from jagrec.data.reading.readers import libsvm
from jagrec.data.reading.sources import find_sources
from jagrec.support.errors import InputError
from tests.commands import jagrec
from tests.tables import assert_same_examples, prepared, saved, values_in

pytestmark = pytest.mark.filterwarnings("ignore:.*'qid' is left out")

RANDOM = np.random.default_rng(0)
MATRIX = (RANDOM.random((300, 12)) < 0.3).astype(float)
MATRIX[:, 4] *= RANDOM.normal(size=300).round(3)
MATRIX[250:, 9] *= 3  # It looks like an id in all but the last lines.
LABELS = (MATRIX[:, 4] + MATRIX[:, 0] > 0.5).astype(int)
IDS = [[str(i) for i in np.flatnonzero(row) if i not in (4, 9)] for row in MATRIX]


def dumped(labels=LABELS, **options):
    dump_svmlight_file(MATRIX, labels, text := io.BytesIO(), **options)
    return text.getvalue().decode()


CLEAN = dumped()


def columns_in(path):
    (block,) = find_sources([path])[0].blocks(ReadOptions(), Expected())
    return {name: block.shown(name).to_pylist() for name in block.columns}


@pytest.mark.parametrize("blocks", ["one", "many chunks", "cut chunks"])
def test_no_value_is_lost(tmp_path, monkeypatch, blocks):
    if blocks == "many chunks":
        monkeypatch.setattr(streams, "CHUNK_BYTES", 1000)
    if blocks == "cut chunks":
        monkeypatch.setattr(libsvm, "_BLOCK_CELLS", 200)
    data = prepared(saved(tmp_path / "a", CLEAN), valid=saved(tmp_path / "b", "1 0:1\n0 4:1\n"))
    assert data.features.schema.features == ["feature_4", "feature_9", "features"]
    numbers = MATRIX[:, [4, 9]]
    logged = np.sign(numbers) * np.log1p(np.abs(numbers))
    np.testing.assert_allclose(data.parts["train"]["numbers"], logged, rtol=1e-6)
    assert data.parts["train"]["labels"].tolist() == LABELS.tolist()
    assert values_in(data, "features") == IDS
    np.testing.assert_allclose(data.parts["valid"]["numbers"], np.log([[1, 1], [2, 1]]))
    assert values_in(data, "features", "valid") == [["0"], []]


SPELLINGS = {
    "signed labels": dumped(2 * LABELS - 1).replace("\n1 ", "\n+1 "),
    "comments and qid": dumped(comment="a: b", query_id=np.arange(300) // 7).replace("\n", " #x\n"),
    "tabs and CRLF": CLEAN.replace(" ", "\t").replace("\n", " \r\n\r\n"),
    "zeros and padding": CLEAN.replace(":1 ", ":1.0e0  77:0 ").replace(" 7:", " 007:"),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_other_spellings_give_the_same_examples(tmp_path, spelling):
    found, clean = (prepared(saved(tmp_path / "a", text)) for text in (SPELLINGS[spelling], CLEAN))
    assert_same_examples(found, clean)


def test_labels_of_a_regression_keep_their_sign_and_three_classes_are_refused(tmp_path):
    path = saved(tmp_path / "a", dumped(np.arange(300) % 3 - 1))
    assert prepared(path).parts["train"]["labels"][:3].tolist() == [-1, 0, 1]
    with pytest.raises(InputError, match="column 'label' is '-1'"):
        prepared(path, task="binary")


def test_each_field_of_libffm_is_a_list(tmp_path):
    path = saved(tmp_path / "a", f"1 0:{2**64 - 1}:1 1:7:1 1:8:1\n0 2:9:0.5 0:3:1\n")
    assert columns_in(path) == {
        "label": ["1", "0"],
        "feature_2_9": ["0", "0.5"],
        "field_0": [str(2**64 - 1), "3"],
        "field_1": ["7|8", ""],
    }


def test_an_ignored_index_is_not_among_the_ids_either(tmp_path):
    data = prepared(saved(tmp_path / "a", CLEAN), ignore=["feature_9", "feature_0"], split="tail")
    assert values_in(data, "features") == [[i for i in ids if i != "0"] for ids in IDS[:270]]


def test_a_model_scores_any_lines_as_it_scores_their_columns(tmp_path):
    run, train = tmp_path / "run", saved(tmp_path / "a", SPELLINGS["signed labels"])
    assert jagrec("train", train, "--out", run, "--epochs", 1).status == 0
    assert json.loads(jagrec("evaluate", run, train, "--json").out)["rows"] == 300
    rows = [
        {"features": [0, 500], "feature_4": 0, "feature_9": 1},
        {"features": [], "feature_4": -0.5, "feature_9": 0},
    ]
    for text in "0:1 9:1 500:2\n4:-.5\n", "0 0:1 9:1 500:1\n0 4:-0.5\n":
        found = jagrec("predict", run, saved(tmp_path / "b", text)).out.split()[1:]
        np.testing.assert_allclose(np.float32(found), Predictor.load(run).predict(rows), atol=1e-6)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("1 3:x", "libsvm.*'3:x'"),
        ("1,2 3:1", "libsvm.*'1,2'"),
        ("1 3:1 4", "libsvm.*'4'"),
        ("1 user:1", "libsvm.*'user:1'"),
        ("1 4:2 4:3", "libsvm.*two values for feature_4"),
    ],
)
def test_a_bad_line_is_named_or_skipped(tmp_path, line, cause):
    path = saved(tmp_path / "a", f"{line}\n{CLEAN}")
    with pytest.raises(InputError, match=f"line 1: .*{cause}"):
        prepared(path)
    assert_same_examples(prepared(path, skip_bad_rows=True), prepared(saved(path, CLEAN)))


def test_ids_have_no_limit_and_rare_numeric_indices_have_one(tmp_path):
    lines = "".join(f"{i % 2} {i * 1000}:1\n" for i in range(30_000))
    assert list(columns_in(saved(tmp_path / "a", lines))) == ["label", "features"]
    lines = "".join(f"{i % 2} {i % 1000}:0.5\n" for i in range(30_000))
    with pytest.raises(InputError, match=r"libsvm's format.*have 1,000, and the limit"):
        prepared(saved(tmp_path / "a", lines))


@pytest.mark.parametrize(
    "text",
    [
        "y\tat\n1\t12:30\n0\t9:15\n",
        "Report\ny\tat\n1\t12:30\n0\t9:15\n",
        "y,at\n1,3:1 4:1\n",
        "at\n12:30\n",
        "at\n2024-01-31 17:30:00\n",
    ],
)
@pytest.mark.filterwarnings("ignore:.*taken for a title")
def test_other_text_with_colons_is_not_taken_for_it(tmp_path, text):
    assert "at" in columns_in(saved(tmp_path / "a", text))
