"""Save and load named tensors and metadata: collectively, atomically, and with checksums."""

import contextlib
import itertools
import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from jagrec.checkpoint import storage
from jagrec.comm.communicator import Communicator
from jagrec.support import files, tensor_files
from jagrec.support.errors import InputError

FORMAT = files.BundleFormat("checkpoint", version=1)
_DATA_FILES = "rank-*.safetensors"


def save(
    folder: Path, comm: Communicator, tensors: Mapping[str, Tensor], metadata: Mapping[str, Any]
) -> None:
    """Write the folder. A checkpoint that is there stays whole until the new one replaces it."""
    with contextlib.ExitStack() as publication:
        place = None
        with comm.fail_together("save_checkpoint()"), files.writing_errors(folder):
            if comm.rank == 0:
                generation = _next_generation(folder)
                scratch = publication.enter_context(files.publishing(folder, _earlier))
                scratch.mkdir()
                place = os.path.relpath(scratch, os.path.realpath(folder)), generation
        relative, generation = comm.all_gather_object(place)[0]
        shared = Path(os.path.normpath(os.path.join(os.path.realpath(folder), relative)))
        with comm.fail_together("save_checkpoint()"):
            if not shared.is_dir():
                raise InputError(
                    f"rank {comm.rank} does not see what rank 0 writes to {folder}. All ranks "
                    "have to give the same path, on a file system that all hosts share."
                )
        wholes, mine = _shards_to_write(comm, tensor_files.widest_first(tensors))
        with comm.fail_together("save_checkpoint()"), files.writing_errors(folder):
            path = shared / f"rank-{comm.rank}.{generation}.safetensors"
            entries = storage.write_shards(path, mine)
        everyones = itertools.chain.from_iterable(comm.all_gather_object(entries))
        with comm.fail_together("save_checkpoint()"), files.writing_errors(folder):
            if comm.rank == 0:
                sizes = {path.name: path.stat().st_size for path in sorted(shared.iterdir())}
                index = storage.index_shards(wholes, everyones)
                FORMAT.write_facts(shared, {**metadata, "files": sizes, "tensors": index})
                publication.close()


def _shards_to_write(
    comm: Communicator, tensors: Mapping[str, Tensor]
) -> tuple[dict[str, storage.Entry], dict[storage.ShardKey, Tensor]]:
    """Return every tensor's dtype and shape, and the shards that no lower rank has a copy of."""
    wholes = {
        name: {"dtype": str(tensor.dtype).removeprefix("torch."), "shape": list(tensor.shape)}
        for name, tensor in tensors.items()
    }
    held = {(name, at): p for name, t in tensors.items() for p, at in storage.local_shards(t)}
    everyone = comm.all_gather_object((wholes, list(held)))
    taken = {key for _, keys in everyone[: comm.rank] for key in keys}
    for theirs, _ in everyone:
        wholes = theirs | wholes
    return wholes, {key: piece for key, piece in held.items() if key not in taken}


def read_metadata(folder: Path) -> dict[str, Any]:
    """Return a checkpoint's document, after checking that its files and shards are complete."""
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
    for name, target in targets.items():
        storage.read_tensor(folder, name, document["tensors"][name], target, dry_run)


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
