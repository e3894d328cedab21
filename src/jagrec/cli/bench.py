import contextlib
import enum
import os
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from jagrec.cli.common import Json, Overwrite, Plot, print_table
from jagrec.cli.flags import (
    COLUMNS,
    PREPARING,
    READING,
    TRAINING,
    GroupedHelp,
    split_names,
    with_flags,
)
from jagrec.cli.launching import Nproc, NumaNodes, become_a_rank, parse_nodes
from jagrec.launch import launcher
from jagrec.machine import tuning
from jagrec.server.config import check_installed
from jagrec.support.errors import InputError
from jagrec.support.files import OutputFile, to_json
from jagrec.support.plots import plot_file

if TYPE_CHECKING:
    from jagrec.bench.report import Report

app = typer.Typer(help="Measure speed and quality.", no_args_is_help=True, rich_markup_mode=None)
Only = Annotated[
    str | None, typer.Option(metavar="TEXT", help="Only cases with this in their name.")
]
Rounds = Annotated[int, typer.Option(min=1, help="How often the contenders take turns.")]
Suite = enum.StrEnum("Suite", "bandwidth dlrm growth limit offload scaling shapes")
ShardingSuite = enum.StrEnum("ShardingSuite", "strategies planner pipeline memory")
DataSuite = enum.StrEnum("DataSuite", "convert growth wait")
InferenceSuite = enum.StrEnum("InferenceSuite", "lookup model")
RetrievalSuite = enum.StrEnum("RetrievalSuite", "quality lists prepare")
ZchSuite = enum.StrEnum("ZchSuite", "quality speed")


@app.command()
def embeddings(
    suite: Annotated[Suite, typer.Option(help="Which cases.")] = Suite.scaling,
    full: Annotated[
        bool, typer.Option("--full", help="All of the scaling suite, not its quick subset.")
    ] = False,
    only: Only = None,
    plain: Annotated[bool, typer.Option(help="Time the plain collections too.")] = True,
    threads: Annotated[
        int | None, typer.Option(min=1, help="For every contender. By default, PyTorch's.")
    ] = None,
    device: Annotated[str, typer.Option(help="Where. TorchRec joins only on the CPU.")] = "cpu",
    rounds: Rounds = 5,
    plot: Plot = None,
    overwrite: Overwrite = False,
    as_json: Json = False,
) -> None:
    """Time a training step of plain and fused collections, and of TorchRec's if installed."""
    picture = plot_file(plot, overwrite)
    from jagrec.bench import embeddings

    _show(embeddings.run(suite.value, full, only, plain, threads, device, rounds), as_json, picture)


@app.command()
def sharding(
    suite: Annotated[ShardingSuite, typer.Option(help="Which cases.")] = ShardingSuite.strategies,
    nproc: Annotated[int, typer.Option(min=2, help="Ranks, unless torchrun starts them.")] = 2,
    batch_size: Annotated[int, typer.Option(min=1, help="Of each rank.")] = 2048,
    only: Only = None,
    rounds: Rounds = 5,
    plot: Plot = None,
    overwrite: Overwrite = False,
    as_json: Json = False,
) -> None:
    """Time sharded steps beside TorchRec's, and check the planner, the pipeline and memory."""
    picture = plot_file(plot, overwrite)
    if suite is ShardingSuite.memory:
        os.environ[tuning.SWITCH] = "off"  # Kept memory would count as used.
    become_a_rank(nproc)
    from jagrec.bench import sharding

    _show(sharding.run(suite.value, batch_size, rounds, only), as_json, picture)


@app.command()
def data(
    file: Annotated[
        Path | None, typer.Argument(help="Plain text in Criteo's layout. By default, generated.")
    ] = None,
    suite: Annotated[DataSuite, typer.Option(help="Which cases.")] = DataSuite.convert,
    rows: Annotated[
        list[int] | None, typer.Option(min=100, help="How many to generate. It may be repeated.")
    ] = None,
    rounds: Rounds = 3,
    plot: Plot = None,
    overwrite: Overwrite = False,
    as_json: Json = False,
) -> None:
    """Time the preparation of Criteo's text beside TorchRec's, and the trainer's wait for data."""
    picture = plot_file(plot, overwrite, [file])
    from jagrec.bench import data

    _show(data.run(suite.value, file, rows or [], rounds), as_json, picture)


@app.command(cls=GroupedHelp)
@with_flags({name: PREPARING[name] for name in (*COLUMNS, "valid_fraction", "split")})
def zch(
    data: Annotated[
        list[Path] | None,
        typer.Argument(help="Files, as for train. By default, a generated stream whose ids drift."),
    ] = None,
    suite: Annotated[ZchSuite, typer.Option(help="Which cases.")] = ZchSuite.quality,
    table_rows: Annotated[
        list[int] | None,
        typer.Option(min=2, help="Of each table. It may be repeated. By default, three sizes."),
    ] = None,
    input_hash_size: Annotated[
        int | None, typer.Option(min=1, max=2**63 - 1, help="First hash the ids to this range.")
    ] = None,
    ttl: Annotated[
        int | None,
        typer.Option(min=0, metavar="STEPS", help="For MPZCH. By default a tenth of the stream."),
    ] = None,
    batch_size: Annotated[int | None, typer.Option(min=1, help="By default it adapts.")] = None,
    rows: Annotated[int | None, typer.Option(min=1000, help="How many to generate.")] = None,
    rounds: Annotated[int, typer.Option(min=1, help="Seeds, or turns for the speed.")] = 3,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="For CSV, JSON and plots of every batch.")
    ] = None,
    flags: Any = None,
    plot: Plot = None,
    overwrite: Overwrite = False,
    as_json: Json = False,
) -> None:
    """Compare hashing, sorted ZCH and MPZCH in a DLRM-DCNv2: quality, collisions and speed."""
    picture = plot_file(plot, overwrite, data or [])
    from jagrec.bench.zch import quality, speed

    options = quality.Options(table_rows or None, input_hash_size, ttl, batch_size, rows, out)
    if suite is ZchSuite.quality:
        report = quality.run({"data": data or [], **flags}, options, rounds)
        _show(report, as_json, picture)
        if out is not None:
            report.save(out)
    elif data or flags or any(option is not None for option in options):
        raise InputError("--suite speed has its own cases. It takes --rounds, --json and --plot.")
    else:
        _show(speed.run(rounds), as_json, picture)


@app.command(cls=GroupedHelp)
@with_flags(
    {
        **{name: TRAINING[name] for name in (*COLUMNS, "multi_hot", "table_dtype")},
        "table_rows": replace(TRAINING["table_rows"], help="The most. If random, 300000."),
        "batch_size": replace(TRAINING["batch_size"], help="Over all ranks.", default="2048"),
    }
)
def train(
    data: Annotated[
        list[Path] | None, typer.Argument(help="As for train. By default, random batches.")
    ] = None,
    preset: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME,...", help="Presets, or default. By default kaggle and mlperf-v1."
        ),
    ] = None,
    precision: Annotated[
        list[str] | None, typer.Option(metavar="NAME,...", help="To time beside fp32; or all.")
    ] = None,
    compile: Annotated[bool, typer.Option("--compile", help="Time them compiled too.")] = False,
    compare: Annotated[
        bool, typer.Option(help="Time an untuned process too, and TorchRec if it is installed.")
    ] = True,
    nproc: Nproc = None,
    numa_nodes: NumaNodes = None,
    rounds: Rounds = 9,
    profile: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write a trace of five steps, for Perfetto.")
    ] = None,
    flags: Any = None,
    plot: Plot = None,
    overwrite: Overwrite = False,
    as_json: Json = False,
) -> None:
    """Time whole DLRM steps beside their matrix products alone, and beside TorchRec's."""
    picture = plot_file(plot, overwrite, data or [])
    from jagrec.bench.train import driver

    trace = OutputFile(profile, "a trace", overwrite, data or []) if profile else None
    variants = split_names(preset or []), split_names(precision or []), compile, compare
    with trace.publishing() if trace else contextlib.nullcontext() as scratch:
        options = driver.Options(*variants, nproc, parse_nodes(numa_nodes), rounds, scratch)
        report = driver.run({"data": data or [], **flags}, options)
    _show(report, as_json, picture)


@app.command()
def inference(
    model: Annotated[
        Path | None, typer.Argument(help="For --suite model. By default, one is trained.")
    ] = None,
    data: Annotated[Path | None, typer.Argument(help="A file of rows for that model.")] = None,
    suite: Annotated[
        InferenceSuite | None, typer.Option(help="By default lookup, unless a model is given.")
    ] = None,
    rounds: Rounds = 7,
    plot: Plot = None,
    overwrite: Overwrite = False,
    as_json: Json = False,
) -> None:
    """Time quantized look-ups beside TorchRec's, or a whole model on raw rows, by dtype."""
    picture = plot_file(plot, overwrite, [data])
    from jagrec.bench import inference

    _show(inference.run(suite and suite.value, model, data, rounds), as_json, picture)


@app.command(cls=GroupedHelp)
@with_flags(
    {
        name: TRAINING[name]
        for name in (
            *READING,
            "user",
            "item",
            "time",
            "sequences",
            "split",
            "seen",
            "epochs",
            "seed",
        )
    }
)
def retrieval(
    data: Annotated[list[Path] | None, typer.Argument(help="A log, for --suite quality.")] = None,
    suite: Annotated[
        RetrievalSuite | None, typer.Option(help="By default lists, unless a log is given.")
    ] = None,
    model: Annotated[
        list[str] | None, typer.Option(metavar="NAME,...", help="By default sasrec.")
    ] = None,
    peers: Annotated[bool, typer.Option(help="Score ALS and EASE too, with implicit.")] = True,
    size: Annotated[
        list[int] | None,
        typer.Option(
            min=100, help="lists: users and items. prepare: events, and it may be repeated."
        ),
    ] = None,
    rounds: Rounds = 3,
    flags: Any = None,
    plot: Plot = None,
    overwrite: Overwrite = False,
    as_json: Json = False,
) -> None:
    """Score lists beside baselines, ALS and EASE; or time lists, or the preparation of a log."""
    picture = plot_file(plot, overwrite, data or [])
    launcher.tune()
    from jagrec.bench.retrieval import cost, quality

    if suite is RetrievalSuite.quality or (suite is None and data):
        report = quality.run({"data": data or [], **flags}, split_names(model or ["sasrec"]), peers)
    elif data or flags or model:
        raise InputError("lists and prepare use generated logs. They take --size and --rounds.")
    elif suite is RetrievalSuite.prepare:
        report = cost.preparing(size or [2_000_000, 20_000_000], rounds)
    else:
        report = cost.lists(size[-1] if size else 100_000, rounds)
    _show(report, as_json, picture)


@app.command(cls=GroupedHelp)
@with_flags(COLUMNS | {name: PREPARING[name] for name in ("split", "valid_fraction")})
def quality(
    data: Annotated[
        list[Path] | None,
        typer.Argument(help="A case each: a file of rows, or of settings. By default, generated."),
    ] = None,
    rows: Annotated[int, typer.Option(min=1000, help="How many to generate.")] = 50_000,
    rounds: Annotated[int, typer.Option(min=1, help="Seeds.")] = 1,
    flags: Any = None,
    plot: Plot = None,
    overwrite: Overwrite = False,
    as_json: Json = False,
) -> None:
    """Train the default ranking model, CatBoost and logistic regression: AUC, time and memory."""
    picture = plot_file(plot, overwrite, data or [])
    from jagrec.bench import quality

    _show(quality.run(data or [], flags, rows, rounds), as_json, picture)


@app.command(cls=GroupedHelp)
@with_flags(COLUMNS | {name: TRAINING[name] for name in ("user", "item", "model")})
def updates(
    data: Annotated[
        list[Path] | None, typer.Argument(help="A log, to measure quality. With none: costs.")
    ] = None,
    rows: Annotated[int, typer.Option(min=20_000, help="Of the smaller table.")] = 500_000,
    rounds: Rounds = 5,
    flags: Any = None,
    as_json: Json = False,
) -> None:
    """Score ten updates beside training anew; or time deltas for tables ten times apart."""
    launcher.tune()
    from jagrec.bench import updates

    is_for_quality = data or flags
    report = (
        updates.quality({"data": data or [], **flags})
        if is_for_quality
        else updates.cost(rows, rounds)
    )
    _show(report, as_json, None)


@app.command()
def serve(
    model: Annotated[
        Path | None, typer.Argument(help="A ranking model. By default, the demo's.")
    ] = None,
    data: Annotated[Path | None, typer.Argument(help="A file of rows for it.")] = None,
    seconds: Annotated[float, typer.Option(min=0.1, help="Of each measurement.")] = 3,
    rounds: Rounds = 3,
    as_json: Json = False,
) -> None:
    """Load `jagrec serve` beside an empty route and a plain FastAPI one, and then overload it."""
    check_installed()
    from jagrec.bench.serve import driver

    _show(driver.run(model, data, seconds, rounds), as_json, None)


def _show(report: "Report", as_json: bool, picture: OutputFile | None) -> None:
    if not launcher.is_first_rank():
        return
    if as_json:
        print(to_json(report.result))
    else:
        print_table(report.table())
    if picture is not None:
        with picture.publishing() as scratch:
            report.plot(scratch)
