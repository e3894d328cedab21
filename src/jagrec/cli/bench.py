import enum
from typing import Annotated

import typer

from jagrec.cli.common import Json, Plot, print_table
from jagrec.files import to_json
from jagrec.plots import check_plot_path

app = typer.Typer(help="Measure speed.", no_args_is_help=True, rich_markup_mode=None)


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
    only: Annotated[
        str | None, typer.Option(metavar="TEXT", help="Only cases with this in their name.")
    ] = None,
    plain: Annotated[bool, typer.Option(help="Time the plain collections too.")] = True,
    threads: Annotated[
        int | None, typer.Option(min=1, help="For every contender. By default, PyTorch's.")
    ] = None,
    rounds: Annotated[int, typer.Option(min=1, help="How often the contenders take turns.")] = 5,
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
        announce=lambda line: typer.echo(line, err=True),
    )
    if as_json:
        print(to_json(result))
    else:
        print_table(results.tabulate(result))
    if plot is not None:
        results.plot(result, plot)
