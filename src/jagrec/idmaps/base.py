"""What all id maps have in common: buckets, counters, and the calls that they answer."""

import operator
import secrets
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor

from jagrec.idmaps.locks import ReadWriteLock
from jagrec.jagged import JaggedTensor, KeyedJaggedTensor
from jagrec.jagged.faults import raise_fault
from jagrec.jagged.graphs import is_recorded
from jagrec.jagged.validation import check_tensors, drop_ids
from jagrec.kernels.slots import DROPPED, INSERTED, OUTCOMES
from jagrec.support import torch_compat
from jagrec.tables.sharded import Sharded, phantom, pieces_of
from jagrec.tables.weights import allocate

# A map's tally has the count of each outcome, and then these.
QUERIES, STEPS, SEED = range(len(OUTCOMES), len(OUTCOMES) + 3)


class Request(NamedTuple):
    """What one call asks of one map."""

    map: "IdMap"
    runs: list[tuple[str, int, int]]  # A feature, and where its ids start and end.
    writes: bool
    now: int
    pinned: Tensor  # The rows that must keep their owners, ascending.


class Answer(NamedTuple):
    counts: np.ndarray  # of each outcome
    changed: np.ndarray  # the rows that have a new owner, and need fresh values
    backlog: int = 0  # the most ids that a bucket has kept for its next revision


class IdMap(torch_compat.Module):
    """Id x belongs to bucket x mod `buckets`, and each bucket has a run of rows.

    Sharded, a rank holds a run of buckets. Every rank has the tally of all.
    Calls that may write take turns, and others run side by side.
    """

    # The tensors with an entry for each row. Without the first, a state_dict is not of this map.
    _STATE: ClassVar[tuple[str, ...]] = ()
    # torch.jit.trace would stumble over their annotations before a call can refuse it.
    __jit_ignored_attributes__: ClassVar[list[str]] = ["_backend", "_input_hash", "_STATE"]
    __jit_unused_properties__: ClassVar[list[str]] = ["device"]
    _evicts = _is_inference = False
    _input_hash: Callable[[Tensor, int], Tensor] | None = None
    _lock = ReadWriteLock()  # For a map that was pickled without one.

    def __init__(self, size: int, buckets: int, name: str | None) -> None:
        super().__init__()
        self._size, self._buckets = whole("zch_size", size), whole("the bucket count", buckets)
        if self._size % self._buckets:
            raise ValueError(f"{size} rows do not make {buckets} equal buckets. Choose a divisor.")
        self._bucket_size, self._name = self._size // self._buckets, name
        self._tally = np.zeros(SEED + 1, np.int64)
        self._held = range(self._buckets)
        self._ranks: Tensor | None = None  # Of each bucket, if it is sharded.
        self._evicted: list[np.ndarray] = []
        self._lock = ReadWriteLock()

    def forward(self, features: Mapping[str, JaggedTensor]) -> dict[str, JaggedTensor]:
        """The features with rows in the place of their ids. In training mode it learns the ids."""
        if self._ranks is not None:
            raise ValueError("this id map is sharded. Call it through its collection.")
        refuse_recording(features)
        may_write = self._may_write()
        with self._lock.held(may_write):
            return self._map_features(features, may_write and self.training)

    def _map_features(
        self, features: Mapping[str, JaggedTensor], trains: bool
    ) -> dict[str, JaggedTensor]:
        runs, start = [], 0
        for name, bags in features.items():
            content = bags.values(), bags.weights_or_none(), bags.lengths(), bags.offsets_or_none()
            batch = KeyedJaggedTensor([name], *content)
            check_tensors(batch, False, self._device_for(bags.values()))
            raise_fault(batch._fault())
            runs.append((name, start, start := start + len(bags.values())))
        if not runs:
            return {}
        self._check_features(list(features))
        ids = torch.cat([self._preprocessed(bags.values().long()) for bags in features.values()])
        request, rows = self._request(runs, trains, ids[:0]), torch.empty_like(ids)
        (answer,) = self._answer([request], ids, rows)
        if request.writes:
            self._note(answer, len(ids))
            self._keep_evicted(answer.changed)
        mapped = {}
        for (name, start, end), bags in zip(runs, features.values(), strict=True):
            bags = JaggedTensor(rows[start:end], bags.weights_or_none(), bags.lengths())
            mapped[name] = drop_ids(bags, bags.values() == DROPPED) if self._drops() else bags
        return mapped

    def evict(self) -> Tensor | None:
        """The rows that have changed owner since the last call, for you to reset."""
        with self._lock.reading():
            parts, self._evicted = self._evicted, []
        return torch.from_numpy(_united(parts)).to(self.device) if parts else None

    def counters(self) -> dict[str, float]:
        """Over all training calls, on all ranks. The five outcomes add up to the queries."""
        with self._lock.reading():
            tally = self._tally.tolist()
        counts = dict(zip(OUTCOMES, tally, strict=False))
        occupancy = counts["inserts"] / self._capacity()
        return {"queries": tally[QUERIES], **counts, "occupancy": occupancy}

    def resident_ids(self) -> tuple[Tensor, Tensor]:
        """Return the ids that have a row of their own, and those rows. Sharded, this rank's."""
        nothing = torch.zeros(0, dtype=torch.int64, device=self.device)
        return nothing, nothing

    def shared_rows(self, bucket: int = 0) -> range:
        """Return the rows that a bucket's other ids share."""
        return range(bucket * self._bucket_size, (bucket + 1) * self._bucket_size)

    def reset_inference_mode(self) -> None:
        """From now on it writes nothing, in either mode."""
        self._is_inference = True

    def open_slots(self) -> Tensor:
        return torch.tensor([self._capacity() - int(self._tally[INSERTED])])

    def output_size(self) -> int:
        return self._size

    def buckets(self) -> int:
        return self._buckets

    @property
    def device(self) -> torch.device:
        buffers = torch_compat.buffers_of(self)
        return buffers[self._STATE[0]].device if self._STATE else torch.device("cpu")

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={value!r}" for name, value in self._settings().items())

    # What each kind defines.

    @classmethod
    def _answer(cls, requests: Sequence[Request], ids: Tensor, rows: Tensor) -> list[Answer]:
        """Fill in the rows of ids whose buckets are held here."""
        raise NotImplementedError

    def _settings(self) -> dict[str, Any]:
        """What ranks have to agree on."""
        return {"zch_size": self._size, "buckets": self._buckets}

    def _blank(self, name: str, rows: range) -> Tensor:
        """These rows of a tensor of the state, in an empty map. It may have just one row."""
        raise NotImplementedError

    def _capacity(self) -> int:
        return self._size

    def _drops(self) -> bool:
        return False

    def _preprocessed(self, ids: Tensor) -> Tensor:
        return ids

    def _check_features(self, names: Sequence[str]) -> None:
        pass

    def _request(self, runs: list[tuple[str, int, int]], trains: bool, pinned: Tensor) -> Request:
        return Request(
            self, runs, trains and not self._is_inference, int(self._tally[STEPS]) + 1, pinned
        )

    def _note(self, answer: Answer, queries: int) -> None:
        """After a call that wrote, with the figures of all ranks."""
        self._tally[: len(OUTCOMES)] += answer.counts
        self._tally[QUERIES] += queries
        self._tally[STEPS] += 1

    def _may_write(self) -> bool:
        """On the meta device, any call allocates the map."""
        return (self.training and not self._is_inference) or self.device.type == "meta"

    # Its memory.

    def _allocate(self, device: torch.device | str | None) -> None:
        """Empty, for the buckets that are held here."""
        place = torch.get_default_device() if device is None else torch.device(device)
        rows = range(self._held.start * self._bucket_size, self._held.stop * self._bucket_size)
        for name in self._STATE:
            blank = self._blank(name, rows if place.type != "meta" else range(0))
            with torch.inference_mode(False):
                shape = (len(rows), *blank.shape[1:])
                pieces = allocate([(shape, torch.int64)], place) if rows else []
                if pieces and place.type != "meta":
                    pieces[0].copy_(blank)
                self.register_buffer(name, self._whole(pieces, (self._size, *shape[1:]), place))

    def _whole(self, pieces: list[Tensor], shape: Sequence[int], device: torch.device) -> Tensor:
        """From this rank's part, if any, of a tensor whose first dimension follows the buckets."""
        if self._ranks is None:
            return pieces[0]
        origin = (self._held.start * shape[0] // self._buckets, *[0] * (len(shape) - 1))
        return Sharded(phantom(shape, torch.int64, device), pieces, [origin] * len(pieces))

    def _local(self, name: str) -> Tensor:
        """The held buckets' part of a tensor of the state, flat. Kernels get its address."""
        tensor = torch_compat.buffers_of(self)[name]
        piece = tensor.pieces[0] if isinstance(tensor, Sharded) else tensor
        if piece.dtype != torch.int64 or piece.numel() != len(self._held) * self._bucket_size:
            raise ValueError(f"'{name}' of an id map was replaced. Set it with load_state_dict.")
        return piece.view(-1)

    def _device_for(self, ids: Tensor) -> torch.device:
        if self.device.type == "meta":
            self._allocate(ids.device)
        return self.device if self._STATE else ids.device

    def _keep_evicted(self, rows: np.ndarray) -> None:
        self._evicted += [rows] * bool(len(rows))
        if len(self._evicted) > 64:  # Nobody may ever ask for them.
            self._evicted = [_united(self._evicted)]

    def _convert_tensors(self, convert: Callable[[Tensor], Tensor], recurse: bool) -> None:
        """to_empty() leaves garbage, and the map then has to be an empty one."""
        mark = torch.tensor([secrets.randbits(62) + 1], device="cpu")
        moved, was_meta = convert(mark.clone()), self.device.type == "meta"
        super()._convert_tensors(convert, recurse)
        if not moved.is_meta and moved.dtype == mark.dtype and not moved.cpu().equal(mark):
            self._tally[:], was_meta = 0, True
        if was_meta and self.device.type != "meta":
            self._allocate(self.device)

    # Its state_dict.

    def _layout(self) -> dict[str, int]:
        """The settings under which ids were placed. Under others, they would not be found."""
        return {"buckets": self._buckets}

    def _check_layout(self, saved: Tensor, key: str) -> None:
        for (name, value), before in zip(self._layout().items(), saved.tolist(), strict=False):
            if value != before:
                raise ValueError(
                    f"the id map '{key.rstrip('.')}' was saved with {name} "
                    f"{before}, and has {value} here. Its ids would not be found: use {before}."
                )

    def _extras(self) -> dict[str, Tensor]:
        """The entries of the state_dict that are no buffers."""
        layout = torch.tensor(list(self._layout().values()), device="cpu")
        return {"_layout": layout, "_tally": torch.from_numpy(self._tally)}

    def _load_extras(self, found: Mapping[str, Tensor]) -> None:
        self._tally[:], self._evicted = found["_tally"].tolist(), []

    def _convert(self, entries: dict[str, Tensor]) -> None:
        """Turn the state of TorchRec's module of this name into ours."""

    def _save_own_state(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_own_state(destination, prefix, keep_vars)
        with self._lock.reading():
            destination.update({prefix + name: tensor for name, tensor in self._extras().items()})

    def _load_own_state(self, state_dict: Any, prefix: str, *arguments: Any) -> None:
        with self._lock.writing():
            self._load_entries(state_dict, prefix, *arguments)

    def _load_entries(self, state_dict: Any, prefix: str, *arguments: Any) -> None:
        metadata, _, missing, _, errors = arguments
        errors_before = len(errors)
        entries = {k.removeprefix(prefix): v for k, v in state_dict.items() if k.startswith(prefix)}
        if self._STATE and self._STATE[0] in entries and "_tally" not in entries:
            self._convert(entries)
        extras = {name: entries.pop(name, None) for name in self._extras()}
        if extras["_layout"] is not None:
            self._check_layout(extras["_layout"], prefix)
        if self.device.type == "meta" and entries and not metadata.get("assign_to_params_buffers"):
            self._allocate(next(iter(entries.values())).device)
        super()._load_own_state({prefix + k: v for k, v in entries.items()}, prefix, *arguments)
        missing += (absent := [prefix + name for name, value in extras.items() if value is None])
        if not absent and len(errors) == errors_before:
            self._load_extras(extras)


def _united(parts: list[np.ndarray]) -> np.ndarray:
    rows = np.sort(np.concatenate(parts))  # np.unique takes 20 times as long.
    return rows[np.diff(rows, prepend=-1) > 0] if parts[1:] else rows


def whole(name: str, value: Any, least: int = 1, most: int = 2**63 - 1) -> int:
    if not hasattr(value, "__index__") or isinstance(value, bool) or not least <= value <= most:
        limit = "up" if most > 2**32 else f"to {most}"
        raise ValueError(f"{name} is {value!r}. Give a whole number from {least} {limit}.")
    return operator.index(value)


def refuse(kind: str, **is_given: bool) -> None:
    """For arguments that are there so that TorchRec's positions and defaults hold."""
    for name, given in is_given.items():
        if given:
            raise ValueError(f"{kind} does not support {name}. Leave it out.")


def refuse_recording(features: Any) -> None:
    """A graph would keep the rows of its example."""
    if is_recorded() or isinstance(features, torch.fx.Proxy):
        raise TypeError(
            "id maps cannot be traced or exported. Load the tables into a plain collection, and "
            "give that the rows that id_maps(features) returns. For a run of the command line, "
            "use 'jagrec export'."
        )


def rows_held(tensor: Tensor, first: int, count: int) -> Tensor:
    """Of a whole tensor, or of one that is sharded as the map is."""
    if isinstance(tensor, Sharded):
        held = {origin[0]: piece for piece, origin in pieces_of(tensor)}
        return held[first][:count]
    return tensor[first : first + count]
