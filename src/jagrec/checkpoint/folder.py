"""Save and load named tensors and facts: collectively, atomically, and with every byte checked."""

import contextlib
import math
import os
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from jagrec.comm.communicator import Communicator
from jagrec.support import files, tensor_files
from jagrec.support.errors import InputError
from jagrec.tables.offload.sparse import restart
from jagrec.tables.offload.store import Initial

FORMAT = files.BundleFormat("checkpoint", version=1)
_DATA_FILES = "rank-*.safetensors"


def save(
    folder: Path, ranks: Communicator, tensors: Mapping[str, Tensor], metadata: Mapping[str, Any]
) -> None:
    """A checkpoint that is already there stays whole until the new one has taken its place."""
    from torch.distributed import checkpoint as dcp  # Slow to import.

    from jagrec.checkpoint.storage import Writer

    with contextlib.ExitStack() as publication:
        place = None
        with ranks.together("save_checkpoint()"), files.writing_errors(folder):
            if ranks.rank == 0:
                generation = _next_generation(folder)
                scratch = publication.enter_context(files.publishing(folder, _earlier))
                scratch.mkdir()
                place = os.path.relpath(scratch, os.path.realpath(folder)), generation
        relative, generation = ranks.gather(place)[0]
        shared = Path(os.path.normpath(os.path.join(os.path.realpath(folder), relative)))
        with ranks.together("save_checkpoint()"):
            if not shared.is_dir():
                raise InputError(
                    f"rank {ranks.rank} does not see what rank 0 writes to {folder}. All ranks "
                    "have to give the same path, on a file system that all hosts share."
                )
        writer = Writer(shared / f"rank-{ranks.rank}.{generation}.safetensors")
        planner = dcp.DefaultSavePlanner(flatten_state_dict=False, dedup_save_to_lowest_rank=True)
        with files.writing_errors(folder), ranks.watching("save_checkpoint()"), _plain_errors():
            dcp.save(
                tensor_files.widest_first(tensors),
                storage_writer=writer,
                planner=planner,
                process_group=ranks.control_group,
                no_dist=ranks.size == 1,
            )
        with ranks.together("save_checkpoint()"), files.writing_errors(folder):
            if ranks.rank == 0:
                sizes = {path.name: path.stat().st_size for path in sorted(shared.iterdir())}
                FORMAT.write_facts(shared, {**metadata, "files": sizes, "tensors": writer.tensors})
                publication.close()


def read_metadata(folder: Path) -> dict[str, Any]:
    """The document of a checkpoint whose files all exist, and whose shards cover each tensor."""
    document = FORMAT.load_metadata(folder)
    for name, size in document["files"].items():
        if not (folder / name).is_file():
            raise InputError(f"the checkpoint {folder} is incomplete: {name} is missing.")
        if (found := (folder / name).stat().st_size) != size:
            raise InputError(f"{folder / name} is damaged: it has {found:,} bytes, not {size:,}.")
    for name, whole in document["tensors"].items():
        if sum(math.prod(shard["shape"]) for shard in whole["cells"]) != math.prod(whole["shape"]):
            raise InputError(f"the checkpoint {folder} is incomplete: '{name}' has gaps.")
    return document


def load(
    folder: Path, document: Mapping[str, Any], targets: Mapping[str, Tensor], dry_run: bool
) -> None:
    """Fill this rank's part of the targets; or, in a dry run, only check what that would read."""
    from torch.distributed import checkpoint as dcp

    from jagrec.checkpoint.storage import Reader

    for name, target in targets.items():
        if not dry_run and (initial := document["tensors"][name].get("initial")):
            restart(target, Initial(**initial))
    with _plain_errors():
        dcp.load(
            dict(targets),
            storage_reader=Reader(folder, document["tensors"], dry_run),
            planner=dcp.DefaultLoadPlanner(flatten_state_dict=False),
            no_dist=True,
        )


def _next_generation(folder: Path) -> int:
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file, and a checkpoint is a folder. Choose another path.")
    files.finish_switch(folder)
    is_in_a_run = (folder.parent.parent / files.RUN_MARKER).exists()
    if files.contents(folder) and not _earlier(folder) and not is_in_a_run:
        raise InputError(f"{folder} holds files, and no checkpoint. Choose another path.")
    taken = [path.name.split(".")[1] for path in folder.glob(_DATA_FILES)]
    return max((int(number) for number in taken if number.isdecimal()), default=0) + 1


def _earlier(folder: Path) -> list[Path]:
    return files.stored_files(FORMAT.document(folder))


@contextlib.contextmanager
def _plain_errors() -> Iterator[None]:
    from torch.distributed.checkpoint import CheckpointException

    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is disabled")
            yield
    except CheckpointException as wrapper:  # It is no Exception, and all ranks have the same.
        raise wrapper.failures[min(wrapper.failures)][0] from None
