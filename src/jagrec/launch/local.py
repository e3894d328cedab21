"""Call a Python function on ranks of this host. Importing it does not import torch."""

import contextlib
import os
import pickle
import sys
import traceback
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import cloudpickle

from jagrec.launch import launcher
from jagrec.launch.workers import STORE_VARIABLE, Worker, rank_variables
from jagrec.machine import tuning
from jagrec.machine.processes import follow_launcher
from jagrec.support.errors import InputError, RankError, is_relayed
from jagrec.support.files import job_folder

Result = TypeVar("Result")

# Unlike multiprocessing's spawn, it does not run the caller's script again.
_RANK_PROGRAM = (
    "import sys; sys.path[:] = sys.argv[3:]; "
    "from jagrec.launch.local import serve; serve(sys.argv[1], float(sys.argv[2]))"
)


class RankTraceback(Exception):
    """The traceback on a rank. It is shown as the cause of that rank's error in the caller."""


def run_on_ranks(
    function: Callable[[Any], Result], nproc: int, device: str = "cpu", timeout: float = 600
) -> Result:
    """Call `function(comm)` on `nproc` new processes, tuned and placed as `jagrec train`'s are.

    Ctrl-C and SIGTERM are passed on to the ranks, and the call ends when they have.

    Args:
        function: Takes the rank's `Communicator`. It and its result travel by cloudpickle.
        device: "cpu", or "cuda" for a GPU each.
        timeout: The seconds for which a rank may keep the others waiting.

    Returns:
        Rank 0's result.

    Raises:
        RankError: If a rank died or froze. An error that a rank raised is raised here as it is.
    """
    if nproc < 1:
        raise InputError(f"nproc is {nproc}, and must be at least 1.")
    command = [sys.executable, "-P", "-c", _RANK_PROGRAM, device, str(timeout), *map(str, sys.path)]
    variables = tuning.child_variables()
    with job_folder() as folder:
        try:
            with Path(folder, "function").open("wb") as file:
                cloudpickle.dump(function, file)
        except (TypeError, pickle.PicklingError) as error:
            raise InputError(
                f"the work cannot be sent to {nproc} processes: {error}. Make that object inside "
                "the function that uses it, or run in one process."
            ) from error
        workers = [
            Worker(f"rank {rank}", command, variables | rank_variables(rank, nproc, folder))
            for rank in range(nproc)
        ]
        statuses = launcher.run_workers(workers)
        if any(statuses):
            raise _root_cause(workers, statuses, Path(folder))
        return pickle.loads(Path(folder, "result").read_bytes())


def _root_cause(workers: list[Worker], statuses: list[int | None], folder: Path) -> BaseException:
    """The error that ended the job, as opposed to those that it caused on other ranks."""
    errors: list[BaseException] = []
    for rank, (worker, status) in enumerate(zip(workers, statuses, strict=True)):
        if (path := folder / f"error-{rank}").exists():
            error, text = pickle.loads(path.read_bytes())
            error.__cause__ = RankTraceback(f"on {worker.name}:\n{text}") if text else None
            errors.append(error)
        elif status:
            silent = f"{worker.name} ended with exit status {status}, and gave no result."
            errors.insert(0, RankError(worker.describe_failure(status) or silent))
    return min(errors, key=lambda error: (isinstance(error, RankError), is_relayed(error)))


def serve(device: str, timeout: float) -> None:
    """The main function of a rank. It leaves its result or its error in the job's folder."""
    folder, rank = Path(os.environ[STORE_VARIABLE]).parent, int(os.environ["RANK"])
    try:
        follow_launcher()
        tuning.tune_process()
        if rank > 0:
            warnings.simplefilter("ignore")  # Rank 0 gives the same ones.
        from jagrec.launch import job

        with job.connected(device, timeout) as comm:
            with comm.fail_together("receiving the work"), (folder / "function").open("rb") as file:
                function = pickle.load(file)
            if rank == 0:
                (folder / "function").unlink()  # It may hold data, which no kill should leave.
            result = function(comm)
        if rank == 0:
            (folder / "result").write_bytes(cloudpickle.dumps(result))
    except BaseException as error:
        speaks_for_itself = isinstance(error, InputError | RankError) and not error.__cause__
        text = "" if speaks_for_itself else traceback.format_exc().rstrip()
        scratch = folder / f"writing-{rank}"
        scratch.write_bytes(cloudpickle.dumps((_picklable(error), text)))
        scratch.rename(folder / f"error-{rank}")
        if isinstance(error, RankError):
            os._exit(1)  # Closing the process groups could wait for the rank that failed.
        sys.exit(1)


class _WithoutInit:
    """Pickles an error whose `__init__` does not take its `args`, as pickle assumes."""

    def __init__(self, error: BaseException) -> None:
        self.error = error

    def __reduce__(self) -> Any:
        kind = type(self.error)
        return kind.__new__, (kind, *self.error.args), vars(self.error)


def _picklable(error: BaseException) -> object:
    """What unpickles as an error with this one's message, and its class if that is possible."""
    for candidate in error, _WithoutInit(error):
        with contextlib.suppress(Exception):
            if str(pickle.loads(cloudpickle.dumps(candidate))) == str(error):
                return candidate
    return RuntimeError(f"{type(error).__name__}: {error}")
