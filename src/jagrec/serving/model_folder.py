"""Write and read a MODEL folder: model.json, and tensors.safetensors with the weights."""

import hashlib
import json
from collections import deque
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from jagrec.comm.communicator import Communicator
from jagrec.distributed.model_parallel import ranks_of
from jagrec.distributed.planner import collections_of
from jagrec.engine.sharded.moving import geometry_of, stream_rows
from jagrec.models.factories import import_factory
from jagrec.models.features import Factory
from jagrec.modules.collection import SequenceCollection
from jagrec.serving.quantize import quantize_inference_model
from jagrec.support import tensor_files
from jagrec.support.errors import InputError
from jagrec.support.files import RUN_MARKER, BundleFormat, stored_format
from jagrec.tables.configs import DataType
from jagrec.tables.state_format import torchrec_format
from jagrec.tasks.built_in import saved_model_for
from jagrec.tasks.interfaces import Earlier, SavedModel
from jagrec.tasks.ranking.model import RankingModel
from jagrec.tasks.retrieval.model import RetrievalModel

_FORMAT = BundleFormat("model", version=2)
_OF_THE_FOLDER = "format", "format_version", "written_by", "tensors_crc32"
WEIGHTS = "weights/"


class Stored(NamedTuple):
    """What a MODEL folder holds."""

    folder: Path
    document: dict[str, Any]
    tensors: dict[str, Tensor]

    @staticmethod
    def read(folder: Path) -> "Stored":
        """Check a MODEL, or that of a RUN, and map its tensors from the file."""
        folder = model_in(folder)
        return Stored(folder, *_FORMAT.load(folder, tensor_files.read))

    @property
    def version(self) -> str:
        return version_in(self.document)

    def write(self, folder: Path) -> None:
        _write(folder, Communicator.single_process(), metadata_in(self.document), self.tensors)

    def built(self, factory: Factory | str | None, earlier: Earlier | None = None) -> SavedModel:
        """Return the model over these tensors. The caller has yet to `check_loaded`."""
        factory = import_factory(factory) if isinstance(factory, str) else factory
        kind = saved_model_for(self.document)
        with torch.random.fork_rng(devices=[]):  # Loading does not shift the caller's numbers.
            model = kind.from_stored(self.document, self.tensors, factory, earlier)
            _load_weights(model.network, model.table_dtype, self.tensors)
        return model

    def loaded(self, factory: Factory | str | None = None) -> SavedModel:
        try:
            model = self.built(factory)
            model.check_loaded(self.tensors)
        except InputError as error:
            raise InputError(f"{self.folder}: {error}") from None
        return model


def read_document(folder: Path) -> dict[str, Any]:
    """Return the model.json of a MODEL or a RUN, without reading its tensors."""
    return _FORMAT.load_metadata(model_in(folder))


def version_in(document: Mapping[str, Any]) -> str:
    """A trained model's version follows from its content. An export keeps that of its source."""
    text = json.dumps(document, sort_keys=True).encode()
    return document.get("version") or hashlib.blake2b(text, digest_size=8).hexdigest()


def metadata_in(document: Mapping[str, Any]) -> dict[str, Any]:
    """Return what describes the model, with its version."""
    kept = {name: value for name, value in document.items() if name not in _OF_THE_FOLDER}
    return kept | {"version": version_in(document)}


def save_model(
    folder: Path,
    network: nn.Module,
    metadata: Mapping[str, Any],
    others: Mapping[str, Tensor],
    version: str | None = None,
) -> None:
    """Write the network's state with other tensors. Collective if the network is sharded."""
    with torchrec_format(False):
        comm, state = ranks_of(network), network.state_dict()
    for key, value in state.items():
        if not isinstance(value, Tensor):
            raise InputError(f"a MODEL holds only tensors, and '{key}' is none. Make it a buffer.")
    weights = {WEIGHTS + key: tensor for key, tensor in state.items()}
    last = {"tables": _tables_of(network), **({"version": version} if version else {})}
    _write(folder, comm, {**metadata, **last}, {**others, **weights})


def _write(
    folder: Path, comm: Communicator, metadata: Mapping[str, Any], tensors: Mapping[str, Tensor]
) -> None:
    """Rank 0 writes one file, from blocks of rows that it holds one at a time."""
    tensors = tensor_files.widest_first(tensors)
    pairs = zip(tensors.values(), geometry_of(comm, list(tensors.values())), strict=True)
    blocks = (block for pair in pairs for block in stream_rows(comm, *pair))

    def write(path: Path) -> None:
        with tensor_files.writing(path, tensors) as file:
            for block in blocks:
                tensor_files.write(file, block)

    with comm.fail_together("writing the model"):
        try:
            if comm.rank == 0:
                _FORMAT.save(folder, metadata, write)
        finally:
            deque(blocks, maxlen=0)  # The others are sending, even if the disk is full.


def load_model(folder: Path, factory: Factory | str | None = None) -> SavedModel:
    """Read a MODEL, or that of a RUN. Its tables are mapped from the file.

    Args:
        factory: For a model of the user's own: its factory, or "package.module:factory".
    """
    return Stored.read(folder).loaded(factory)


def load_ranking_model(folder: Path, factory: Factory | str | None = None) -> RankingModel:
    if not isinstance(model := load_model(folder, factory), RankingModel):
        raise InputError(f"{folder} is not a ranking model, which this command needs.")
    return model


def retrieval_model(model: SavedModel) -> RetrievalModel:
    if not isinstance(model, RetrievalModel):
        raise InputError(
            "this model scores rows, and makes no lists. Train one with --user and --item."
        )
    return model


def stored_tables(folder: Path) -> list[dict[str, Any]]:
    """Return a MODEL's tables as `jagrec plan` reads them, with no need of the model's code."""
    metadata = read_document(folder)
    return metadata["tables"] if "tables" in metadata else _tables_of(load_model(folder).network)


def _tables_of(network: nn.Module) -> list[dict[str, Any]]:
    collections = collections_of(network)
    return [
        {
            "name": table.name,
            "num_embeddings": table.num_embeddings,
            "embedding_dim": table.embedding_dim,
            "sequence": isinstance(collection, SequenceCollection),
            "path": path if len(collections) > 1 else "",
        }
        for path, collection in collections.items()
        for table in collection.configs
    ]


def _load_weights(network: nn.Module, table_dtype: str, tensors: Mapping[str, Tensor]) -> None:
    if collections_of(network):  # A quantized collection serves float tables too.
        quantize_inference_model(network, quantization_dtype=DataType[table_dtype.upper()])
    weights = {k.removeprefix(WEIGHTS): t for k, t in tensors.items() if k.startswith(WEIGHTS)}
    try:
        network.load_state_dict(weights, assign=True)
    except RuntimeError as error:
        raise InputError(f"the factory builds another model than was trained. {error}") from None


def model_in(folder: Path) -> Path:
    if (folder / "model").is_dir() and not _FORMAT.document(folder).exists():
        folder = folder / "model"
    for run in [folder, folder.parent] if folder.name == "model" else [folder]:
        if (run / RUN_MARKER).exists() and not (run / "model").exists():
            earlier = run / "replaced" / "model"
            hint = f" The model that it replaces is {earlier}." if earlier.exists() else ""
            raise InputError(
                f"the run {run} has not finished, so it has no model. Use --resume.{hint}"
            )
    if (form := stored_format(folder)) == "delta":
        raise InputError(f"{folder} is a delta. Give a MODEL, and apply the delta to that.")
    if form not in (None, "model"):
        raise InputError(f"{folder} is a {form} export, for other programs. Give a MODEL.")
    return folder
