"""One rank of a contender. It answers each line of JSON on its standard input with one."""

import itertools
import json
import os
import sys
import time
import warnings
from collections.abc import Iterator
from typing import Any

from jagrec.machine.tuning import active_tuning, tune_process
from jagrec.support.errors import InputError
from jagrec.training.config import TrainConfig

_WARM_UP_STEPS, _PROFILED_STEPS, _TIMEOUT_SECONDS = 3, 5, 1800


def main() -> None:
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # Libraries print.
    try:
        for answer in _serve(map(json.loads, sys.stdin)):
            answers.write(json.dumps(answer) + "\n")
    except (InputError, OSError, MemoryError) as error:
        answers.write(json.dumps({"error": str(error) or "out of memory."}) + "\n")
    except KeyboardInterrupt:
        pass


def _serve(orders: Iterator[dict[str, Any]]) -> Iterator[Any]:
    first = next(orders)
    tune_process(first["numa_nodes"])
    import torch

    from jagrec.bench import contenders
    from jagrec.bench.train import steps
    from jagrec.bench.workloads import BATCHES
    from jagrec.kernels import dense
    from jagrec.launch import job
    from jagrec.modules.precision import has_units

    warnings.simplefilter("ignore")  # The table says what is emulated.
    with job.connected("cpu", _TIMEOUT_SECONDS) as ranks:
        case = steps.make_case(TrainConfig(**first["config"]), ranks)
        builders = {
            "library": lambda: steps.library_step(case),
            "trainer": lambda: steps.trainer_step(case),
            "products": lambda: steps.products_step(case, dense.product),
            "torch.mm": lambda: steps.products_step(case, torch.mm),
            "torchrec": lambda: steps.torchrec_step(case),
        }
        kinds = [k for k in first["kinds"] if k != "torch.mm" or dense.prefers_onednn()]
        if "torchrec" in kinds and contenders.load_torchrec() is None:
            raise InputError("TorchRec is installed, but does not import. Pass --no-compare.")
        built, numbers = {kind: builders[kind]() for kind in kinds}, itertools.cycle(range(BATCHES))

        def seconds_a_step(kind: str, count: int) -> float:
            built[kind](next(numbers))  # The others' turns have emptied the caches.
            ranks.meet("starting a round")
            started = time.perf_counter()
            samples = sum(built[kind](next(numbers)) for _ in range(count))
            return (time.perf_counter() - started) * case.samples / samples

        for kind in kinds:
            seconds_a_step(kind, _WARM_UP_STEPS)
        yield {
            "kinds": kinds,
            "is_emulated": not has_units(case.config.precision, torch.device("cpu")),
            "tuning": active_tuning(),
            "table_rows": sum(table.num_embeddings for table in case.tables),
        }
        for order in orders:
            if "trace" not in order:
                yield seconds_a_step(order["kind"], order["steps"])
                continue
            with torch.profiler.profile(record_shapes=True) as profiler:
                for _ in range(_PROFILED_STEPS):
                    with torch.profiler.record_function("step"):
                        built[kinds[0]](next(numbers))
            if ranks.rank == 0:
                profiler.export_chrome_trace(order["trace"])
            yield None


if __name__ == "__main__":
    main()
