from pathlib import Path
from typing import Annotated, Any

import typer

from jagrec.cli.common import Json, Plot, print_table
from jagrec.errors import InputError
from jagrec.files import belongs_to_a_run, to_json
from jagrec.settings import bytes_in


def _option(text: str, *names: str, **more: Any) -> Any:
    return typer.Option(*names, help=text, **more)


def plan(
    tables: Annotated[
        Path | None,
        typer.Argument(
            help="A YAML or JSON list of tables, or a MODEL. By default, MLPerf's DLRM."
        ),
    ] = None,
    world_size: Annotated[
        int | None, _option("Ranks in all. By default, 8.", "--world-size", "--nproc", min=1)
    ] = None,
    local_world_size: Annotated[
        int | None, _option("Ranks a host. By default, all.", min=1)
    ] = None,
    device: Annotated[str, _option("What computes.", metavar="cpu|cuda")] = "cpu",
    memory: Annotated[
        str | None, _option("Of a rank, as in 80GB. By default 128GiB, or 32GiB.", metavar="SIZE")
    ] = None,
    offload_memory: Annotated[
        str | None,
        _option(
            "A rank's disk, or under cuda its host memory; 0 for no offloading.", metavar="SIZE"
        ),
    ] = None,
    intra_host_bw: Annotated[
        float | None, _option("A rank's link within a host, in GB/s.", min=1e-6)
    ] = None,
    inter_host_bw: Annotated[
        float | None, _option("Its link between hosts, in GB/s.", min=1e-6)
    ] = None,
    batch_size: Annotated[int | None, _option("Global. By default, 512 a rank.", min=1)] = None,
    optimizer: Annotated[str, _option("For tables that name none.")] = "rowwise_adagrad",
    sharding: Annotated[
        str,
        _option("A strategy for tables that name none, or a plan to show.", metavar="NAME|FILE"),
    ] = "auto",
    out: Annotated[Path | None, _option("Write the plan here, as JSON.", metavar="FILE")] = None,
    plot: Plot = None,
    as_json: Json = False,
) -> None:
    """Plan for hardware that need not be there, and show each rank's memory and load."""
    from jagrec import plots
    from jagrec.planning import summary
    from jagrec.planning.plan import ShardingPlan
    from jagrec.planning.topology import Topology
    from jagrec.training import planning

    plots.check_plot_path(plot)
    if out is not None and out.is_file():
        is_input = tables is not None and tables.exists() and out.samefile(tables)
        if is_input or belongs_to_a_run(out):
            raise InputError(f"{out} is an input or part of a run. Write the plan to another file.")
    if Path(sharding).is_file():
        written = ShardingPlan.load(sharding)
        world_size = world_size or written.world_size
        local_world_size = local_world_size or written.local_world_size
    world_size = world_size or 8
    capacity, backing = _size("--memory", memory), _size("--offload-memory", offload_memory, 0)
    caps = (None, capacity, backing) if device == "cpu" else (capacity, backing, None)
    topology = Topology(
        world_size,
        device,
        *caps,
        local_world_size=local_world_size,
        intra_host_bw=intra_host_bw and intra_host_bw * 1e6,
        inter_host_bw=inter_host_bw and inter_host_bw * 1e6,
    )
    per_rank = -(-batch_size // world_size) if batch_size else 512
    demands, chosen = planning.plan_tables(tables, topology, per_rank, optimizer, sharding)
    result = summary.summarise(demands, chosen, topology, per_rank)
    if as_json:
        print(to_json(result))
    else:
        print_table(summary.tabulate_tables(result))
        print_table(summary.tabulate_ranks(result))
    if not result["fits"]:
        typer.echo("warning: this plan needs more memory than a rank has.", err=True)
    if out is not None:
        chosen.save(out)
    if plot is not None:
        summary.plot(result, plot)


def _size(flag: str, text: str | None, least: int = 1) -> int | None:
    try:
        return None if text is None else bytes_in(text, least)
    except ValueError as wanted:
        raise InputError(f"{flag} is {text!r}. Give {wanted}.") from None
