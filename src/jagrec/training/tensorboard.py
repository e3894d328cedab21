"""A run's curves, for TensorBoard."""

import contextlib
import importlib.util
import math
from collections.abc import Callable, Iterator
from pathlib import Path

from jagrec.metrics.tally import ratio
from jagrec.support.errors import InputError
from jagrec.training.progress import Record, metrics_in
from jagrec.training.run_folder import EVENTS_SUFFIX, event_files


def check_installed() -> None:
    if importlib.util.find_spec("tensorboard") is None:
        raise InputError("--tensorboard needs TensorBoard: pip install tensorboard")


@contextlib.contextmanager
def logging_to(folder: Path | None, history: list[Record]) -> Iterator[Callable[[Record], None]]:
    """Yield a function that logs a validation, or with no folder does nothing.

    The log starts anew with `history`, so that resuming repeats no step.
    """
    if folder is None:
        yield lambda _: None
        return
    from torch.utils.tensorboard import SummaryWriter

    for earlier in event_files(folder):
        earlier.unlink()
    with SummaryWriter(str(folder), filename_suffix=EVENTS_SUFFIX) as writer:

        def log(record: Record) -> None:
            for tag, value in _scalars(record).items():
                if value is not None and math.isfinite(value):
                    writer.add_scalar(tag, value, record["step"])
            writer.flush()

        for record in history:
            log(record)
        yield log


def _scalars(record: Record) -> dict[str, float | None]:
    maps = record.get("id_maps", {})
    return {
        "train/loss": record["train_loss"],
        "train/samples_per_second": ratio(record["timed_samples"], record["seconds"]),
        **{f"valid/{name}": value for name, value in metrics_in(record).items()},
        **{f"{name}/{table}": n for table in maps for name, n in maps[table].items()},
    }
