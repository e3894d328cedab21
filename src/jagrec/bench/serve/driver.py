"""Start the servers, and load them from this process."""

import contextlib
import json
import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import jagrec
from jagrec.bench.harness import Record, alternate, new_result, ratio, say, spread
from jagrec.bench.report import Report
from jagrec.bench.serve import load
from jagrec.data import generated
from jagrec.data.config import ReadOptions
from jagrec.data.reading.sources import find_sources
from jagrec.machine.system import resident_bytes_of
from jagrec.server.columns import inputs_of
from jagrec.server.config import KEY_VARIABLE
from jagrec.serving.model_folder import load_ranking_model
from jagrec.support.errors import InputError
from jagrec.support.files import temporary_folder

_CLIENTS, _ROWS, _HEAVY_ROWS, _OVERLOAD, _GENERATED_ROWS = 64, 2000, 100, 10, 50_000


def run(model: Path | None, data: Path | None, seconds: float, rounds: int) -> Report:
    if (model is None) != (data is None):
        raise InputError("give a model together with a file of its rows, or neither.")
    with contextlib.ExitStack() as stack:
        if model is None or data is None:
            scratch = stack.enter_context(temporary_folder())
            model, data = scratch / "run", scratch / "rows"
            data.write_bytes(
                b"".join(log.to_text() for log, _ in generated.generate(_GENERATED_ROWS, 0))
            )
            jagrec.train(data, out=model, epochs=1)
        rows = _rows_in(data, model)
        pid, port = stack.enter_context(_started("jagrec", "serve", str(model), "--port", "0"))
        _, peer = stack.enter_context(_started("jagrec.bench.serve.plain", str(model)))
        cases = _throughput(port, peer, rows, seconds, rounds)
        cases += _latency(port, _requests("/predict", rows, 1), cases[0], seconds, rounds)
        cases += _overload(pid, port, _requests("/predict", rows, _HEAVY_ROWS), seconds)
    note = f"Rows have {len(rows[0])} columns. The client runs on the same machine."
    return Report("Serving", new_result("serve", rounds, cases), "requests_per_second", note)


def _throughput(
    port: int, peer: int, rows: list[Record], seconds: float, rounds: int
) -> list[Record]:
    say("One row a request")
    routes = {
        "/predict": (port, _requests("/predict", rows, 1)),
        "an empty route": (port, [load.request("/v2/health/live")]),
        "a plain route, async": (peer, _requests("/async", rows, 1)),
        "a plain route, on threads": (peer, _requests("/threads", rows, 1)),
    }
    for route in routes.values():
        load.closed_loop(*route, _CLIENTS, seconds / 4)
    rates = alternate(
        routes, rounds, lambda name: load.closed_loop(*routes[name], _CLIENTS, seconds).rate
    )
    ours, empty, *plain = rates.values()
    cases: list[Record] = [
        {"name": name, "clients": _CLIENTS, "requests_per_second": spread(found)}
        for name, found in rates.items()
    ]
    cases[0] |= {
        "over_empty_route": ratio(ours, empty),
        "over_plain_route": ratio(ours, [*map(max, *plain)]),
    }
    return cases


def _latency(
    port: int, requests: list[bytes], fullest: Record, seconds: float, rounds: int
) -> list[Record]:
    say("Latency")
    half = fullest["requests_per_second"]["median"] / 2
    loads = {
        "one client": lambda: load.closed_loop(port, requests, 1, seconds),
        "half of the highest load": lambda: load.open_loop(port, requests, half, seconds),
    }
    found = alternate(loads, rounds, lambda name: loads[name]())
    return [{"name": name, **_figures(outcomes)} for name, outcomes in found.items()]


def _overload(pid: int, port: int, requests: list[bytes], seconds: float) -> list[Record]:
    """The requests are large, so that one client can send ten times what the server can take."""
    say("Overload")
    cases: list[Record] = []

    def case(name: str, outcome: load.Outcome) -> None:
        sent = len(outcome.served_ms) + len(outcome.refused_ms)
        own = {
            "refused_share": len(outcome.refused_ms) / sent,
            "unsent": outcome.unsent,
            "sent": sent,
        }
        own |= {"refusal_ms": float(np.median(outcome.refused_ms))} if outcome.refused_ms else {}
        memory = {"server_megabytes": resident_bytes_of(pid) / 1e6}
        cases.append(
            {"name": f"{_HEAVY_ROWS} rows: {name}", **_figures([outcome]), **own, **memory}
        )

    case(f"{_CLIENTS} clients", most := load.closed_loop(port, requests, _CLIENTS, seconds))
    for turn in "", ", again", ", a third time":
        case(
            f"{_OVERLOAD} times that{turn}",
            load.open_loop(port, requests, _OVERLOAD * most.rate, 2 * seconds),
        )
    case(f"{_CLIENTS} clients afterwards", load.closed_loop(port, requests, _CLIENTS, seconds))
    return cases


def _figures(outcomes: list[load.Outcome]) -> Record:
    medians, highs = np.transpose(
        [np.percentile(one.served_ms, [50, 99]) for one in outcomes]
    ).tolist()
    rates = spread([one.rate for one in outcomes])
    return {"requests_per_second": rates, "median_ms": spread(medians), "p99_ms": spread(highs)}


def _rows_in(data: Path, model: Path) -> list[Record]:
    features = load_ranking_model(model).features
    block = next(find_sources([data])[0].blocks(ReadOptions(), features.schema.expected))
    columns = {}
    for column in (one for one in inputs_of(features) if one.is_required):
        texts = block.shown(column.name)[:_ROWS].to_pylist()
        is_number = column.kind == "number"
        columns[column.name] = [
            (json.loads(t) if is_number and t.isdecimal() and t[0] != "0" else t or None)
            for t in texts
        ]
    return [
        dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)
    ]


def _requests(path: str, rows: list[Record], size: int) -> list[bytes]:
    bodies = (json.dumps({"rows": rows[at : at + size]}) for at in range(0, len(rows), size))
    return [load.request(path, body.encode()) for body in bodies]


@contextlib.contextmanager
def _started(*command: str) -> Iterator[tuple[int, int]]:
    variables = os.environ | {KEY_VARIABLE: ""}
    with subprocess.Popen(
        [sys.executable, "-m", *command], stdout=subprocess.PIPE, text=True, env=variables
    ) as process:
        try:
            assert process.stdout is not None
            if not (line := process.stdout.readline()):
                raise InputError("the server has ended before it was ready.")
            yield process.pid, int(line.rpartition(":")[2])
        finally:
            process.terminate()
