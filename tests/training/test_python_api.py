"""jagrec.train gives what the command gives."""

import io
import re
from unittest import mock

import duckdb
import polars
import pytest
import yaml
from pyarrow import parquet

import jagrec as library
from tests.commands import jagrec, snapshot
from tests.own_models import SETTINGS, log

FLAGS = ["--label", "y", "--categorical", "user,item", "--epochs", 2, "--batch-size", 64]


def weights(run):
    return (run / "model/tensors.safetensors").read_bytes()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("command")
    parquet.write_table(log(), folder / "log.parquet")
    assert jagrec("train", folder / "log.parquet", *FLAGS, "--out", folder / "run").status == 0
    return folder


SOURCES = {
    "a path": lambda folder: folder / "log.parquet",
    "pandas": lambda _: log().to_pandas(),
    "Polars": lambda _: polars.from_arrow(log()),
    "lazy Polars": lambda folder: polars.scan_parquet(folder / "log.parquet"),
    "DuckDB": lambda folder: duckdb.read_parquet(str(folder / "log.parquet")),
    "a stream": lambda _: log().to_reader(100),
    "parts": lambda _: [log()[:300], log()[300:].to_pandas()],
}


@pytest.mark.parametrize("source", SOURCES)
def test_any_frame_gives_the_commands_model(folder, source):
    run = library.train(SOURCES[source](folder), **SETTINGS)
    assert weights(run.path) == weights(folder / "run")
    assert not any(b"/jagrec-" in content for content in snapshot(run.path).values())


def test_validation_frames_are_like_validation_files(folder, tmp_path):
    parquet.write_table(log(99, seed=1), tmp_path / "valid.parquet")
    flags = [*FLAGS, "--valid", tmp_path / "valid.parquet", "--out", tmp_path / "run"]
    jagrec("train", folder / "log.parquet", *flags)
    run = library.train(log(), valid=log(99, seed=1), **SETTINGS)
    assert (run.metrics["valid_rows"], run.metrics["refit_rows"]) == (99, 0)
    assert weights(run.path) == weights(tmp_path / "run")


def test_a_config_may_be_an_object_or_a_file_and_keywords_override_it(folder):
    for config in library.TrainConfig(**SETTINGS | {"epochs": 1}), folder / "run/config.yaml":
        assert weights(library.train(log(), config=config, epochs=2).path) == weights(
            folder / "run"
        )


def test_the_config_of_a_run_on_frames_does_not_train_on_generated_data():
    run = library.train(log(), **SETTINGS)
    with pytest.raises(ValueError, match="Pass the data again"):
        library.train(config=run.path / "config.yaml")


def test_every_setting_is_a_flag_under_its_subject(tmp_path, folder):
    shown = jagrec("train", "--help").out
    assert re.findall(r"(?m)^(\w[\w ]*):$", shown)[:3] == ["Arguments", "Usual options", "Columns"]
    usual = shown.partition("Usual options")[2].partition("Columns:")[0]
    assert "--label" in usual
    assert len(re.findall(r"(?m)^  --", usual)) <= 12
    hidden = {"data", "id_rules", "accents", "from_frames"}
    for name in set(vars(library.TrainConfig())) - hidden:
        assert f"--{name.removesuffix('_run').replace('_', '-')} " in shown
    flags = [
        "--embedding-dim",
        16,
        "--top-layers",
        "8,4",
        "--bottom-layers",
        "",
        "--table-lr",
        "1e-2",
    ]
    jagrec("train", folder / "log.parquet", *FLAGS, *flags, "--out", tmp_path)
    found = yaml.safe_load((tmp_path / "config.yaml").read_text())
    assert (found["top_layers"], found["bottom_layers"], found["table_lr"]) == ([8, 4], [], 0.01)


def test_a_notebook_gets_one_output_in_which_names_stay_text():
    pytest.importorskip("IPython")
    with (
        mock.patch("rich.console._is_jupyter", return_value=True),
        mock.patch("IPython.display.DisplayHandle") as handle,
        mock.patch("sys.stderr", io.StringIO()) as stderr,
    ):
        run = library.train(log().rename_columns({"price": "<b>"}), **SETTINGS)
    assert (handle.call_count, handle().display.call_count, stderr.getvalue()) == (1, 1, "")
    page = handle().update.call_args.args[0]["text/html"]
    assert "&lt;b&gt;" in page
    assert "epoch  2.00/2" in page
    assert f"<td>{run.metrics['auc']:.4f}  (95%: " in run._repr_html_()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"epoch": 1}, r"jagrec.train\(\): there is no setting 'epoch'. Did you mean 'epochs'"),
        ({"lr": -1}, "lr is -1, and must be greater than 0"),
        ({"label": "clicked"}, "no column 'clicked'"),
        ({"data": {"y": [0, 1]}}, r"pyarrow.table\(columns\)"),
        ({"data": []}, "empty list"),
        ({"valid": log(), "split": "tail"}, "leave out split"),
        ({"resume": True}, "needs `out`"),
    ],
)
def test_a_mistake_names_its_cause(arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        library.train(**{"data": log(), **SETTINGS, **arguments})
