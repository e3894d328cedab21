import enum
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from jagrec.cli.common import Json, Plot, print_table
from jagrec.files import to_json
from jagrec.plots import check_plot_path
from jagrec.training import launcher

app = typer.Typer(help="Measure speed.", no_args_is_help=True, rich_markup_mode=None)
Only = Annotated[
    str | None, typer.Option(metavar="TEXT", help="Only cases with this in their name.")
]
Rounds = Annotated[int, typer.Option(min=1, help="How often the contenders take turns.")]


class ShardingSuite(enum.StrEnum):
    strategies = "strategies"
    planner = "planner"
    pipeline = "pipeline"
    memory = "memory"


class DataSuite(enum.StrEnum):
    convert = "convert"
    growth = "growth"
    wait = "wait"


class Suite(enum.StrEnum):
    dlrm = "dlrm"
    growth = "growth"
    scaling = "scaling"
    shapes = "shapes"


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
    rounds: Rounds = 5,
    plot: Plot = None,
    as_json: Json = False,
) -> None:
    """Time a training step of plain and fused collections, and of TorchRec's if installed."""
    import torch

    from jagrec.bench import embeddings, results

    cases = embeddings.choose_workloads(suite.value, full, only)
    check_plot_path(plot)
    result = embeddings.run(
        suite.value,
        cases,
        threads or torch.get_num_threads(),
        rounds,
        plain,
        _announce,
    )
    _present(result, as_json, results.tabulate, plot, results.plot)


@app.command()
def sharding(
    suite: Annotated[ShardingSuite, typer.Option(help="Which cases.")] = ShardingSuite.strategies,
    nproc: Annotated[int, typer.Option(min=2, help="Ranks, unless torchrun starts them.")] = 2,
    batch_size: Annotated[int, typer.Option(min=1, help="Of each rank.")] = 2048,
    only: Only = None,
    rounds: Rounds = 5,
    plot: Plot = None,
    as_json: Json = False,
) -> None:
    """Time sharded steps beside TorchRec's, and check the planner, the pipeline and memory."""
    check_plot_path(plot)
    if not launcher.is_a_rank():
        raise typer.Exit(launcher.run_again(nproc))
    from jagrec.bench import results, sharding

    result = sharding.run(suite.value, batch_size, rounds, only or "", _announce)
    if launcher.is_first_rank():
        _present(result, as_json, results.tabulate_sharding, plot, results.plot_sharding)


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
    as_json: Json = False,
) -> None:
    """Time the preparation of Criteo's text beside TorchRec's, and the trainer's wait for data."""
    check_plot_path(plot)
    from jagrec.bench import data, results

    result = data.run(suite.value, file, rows or [], rounds, _announce)
    _present(result, as_json, results.tabulate_data, plot, results.plot_data)


def _present(
    result: Any,
    as_json: bool,
    tabulate: Callable[[Any], Any],
    plot: Path | None,
    draw: Callable[[Any, Path], None],
) -> None:
    if as_json:
        print(to_json(result))
    else:
        print_table(tabulate(result))
    if plot is not None:
        draw(result, plot)


def _announce(line: str) -> None:
    typer.echo(line, err=True)
