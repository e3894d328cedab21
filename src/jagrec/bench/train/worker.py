"""One rank of a contender. It answers the driver's requests, on the socket that is its stdin."""

import contextlib
import itertools
import time
import warnings
from multiprocessing.connection import Connection

from jagrec.machine.tuning import active_tuning, tune_process
from jagrec.support.errors import InputError

_WARM_UP_STEPS, _PROFILED_STEPS, _TIMEOUT_SECONDS = 3, 5, 1800


def _serve(driver: Connection) -> None:
    config, kinds, numa_nodes = driver.recv()
    tune_process(numa_nodes)
    import torch

    from jagrec.bench.train import steps
    from jagrec.bench.workloads import BATCHES
    from jagrec.launch import job
    from jagrec.modules.precision import has_units

    warnings.simplefilter("ignore")  # The table says what is emulated.
    with job.connected("cpu", _TIMEOUT_SECONDS) as comm:
        case = steps.case_on_files(config, comm) if config.data else steps.random_case(config, comm)
        built, numbers = steps.build(case, kinds), itertools.cycle(range(BATCHES))

        def seconds_a_step(kind: str, count: int) -> float:
            built[kind](next(numbers))  # The others' turns have emptied the caches.
            comm.sync("starting a round")
            started = time.perf_counter()
            samples = sum(built[kind](next(numbers)) for _ in range(count))
            return (time.perf_counter() - started) * case.samples / samples

        def write_trace(path: str) -> None:
            with torch.profiler.profile(record_shapes=True) as profiler:
                for _ in range(_PROFILED_STEPS):
                    with torch.profiler.record_function("step"):
                        built[kinds[0]](next(numbers))
            if comm.rank == 0:
                profiler.export_chrome_trace(path)

        for kind in built:
            seconds_a_step(kind, _WARM_UP_STEPS)
        answer: object = {
            "kinds": list(built),
            "is_emulated": not has_units(case.config.precision, torch.device("cpu")),
            "tuning": active_tuning(),
            "table_rows": sum(case.features.num_embeddings.values()),
        }
        while True:
            driver.send(answer)
            kind, argument = driver.recv()
            if kind == "trace":
                write_trace(argument)
            else:
                answer = seconds_a_step(kind, argument)


if __name__ == "__main__":
    with Connection(0) as connection, contextlib.suppress(EOFError, KeyboardInterrupt):
        try:
            _serve(connection)
        except (InputError, OSError, MemoryError) as error:
            connection.send(InputError(str(error) or "out of memory."))
