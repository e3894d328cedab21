"""The base class of id maps: buckets, counters, and the requests that they answer."""

import secrets
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor

from jagrec.jagged import JaggedTensor, KeyedJaggedTensor
from jagrec.jagged.graphs import is_recorded
from jagrec.jagged.validation import check_tensors, drop_ids
from jagrec.kernels import BackendName
from jagrec.kernels.cpu.sorting import ascending
from jagrec.kernels.slots import DROPPED, INSERTED, OUTCOMES
from jagrec.machine.locks import ReadWriteLock
from jagrec.support import torch_compat
from jagrec.support.errors import whole_number
from jagrec.support.sets import are_in
from jagrec.tables.sharded import Sharded, phantom, pieces_of
from jagrec.tables.weights import allocate

# A map's `_tally` has a counter for each of OUTCOMES, followed by these three entries.
QUERIES, STEPS, SEED = range(len(OUTCOMES), len(OUTCOMES) + 3)
Runs = list[tuple[str, int, int]]  # A feature, and where its ids start and end.
Features = dict[str, JaggedTensor]


class Request(NamedTuple):
    """What one call asks of one map."""

    map: "IdMap"
    runs: Runs
    writes: bool
    now: int
    pinned: Tensor  # The rows that must keep their owners, ascending.


class Answer(NamedTuple):
    counts: np.ndarray  # of each outcome
    changed: np.ndarray  # the rows that have a new owner, and need fresh values
    backlog: int = 0  # the most ids that a bucket has waiting for a row
    top: int = 0  # the most rows that a bucket of a growing map needs


class IdMap(torch_compat.Module):
    """Maps raw 64-bit ids to the rows of a table. TorchRec calls it a managed collision module.

    Id x belongs to bucket x mod `buckets`, and each bucket has a range of rows. Sharded, a rank
    holds a range of buckets, and the counters of all. Calls that may write hold `lock` alone, and
    others run side by side.
    """

    # The tensors with an entry for each row. Without the first, a state_dict is not of this map.
    _STATE: ClassVar[tuple[str, ...]] = ()
    # torch.jit.trace would stumble over their annotations before a call can refuse it.
    __jit_ignored_attributes__: ClassVar[list[str]] = ["_backend", "_input_hash", "_STATE"]
    __jit_unused_properties__: ClassVar[list[str]] = ["device"]
    evicts = grows = _is_inference = False
    _learns_in_remap = True
    _backend: BackendName = "auto"

    def __init__(self, size: int, buckets: int) -> None:
        super().__init__()
        self._size = whole_number("zch_size", size)
        self._buckets = whole_number("the bucket count", buckets)
        if self._size % self._buckets:
            raise ValueError(f"{size} rows do not make {buckets} equal buckets. Choose a divisor.")
        self._bucket_size = self._size // self._buckets
        self._tally = np.zeros(SEED + 1, np.int64)
        self._held = range(self._buckets)
        self.holders: Tensor | None = None  # The rank of each bucket, if it is sharded.
        self._evicted: list[np.ndarray] = []
        self.lock = ReadWriteLock()

    def forward(self, features: Features, mutate_miss_lengths: bool = True) -> Features:
        """Return the features with rows in the place of their ids, which training mode learns."""
        self.check_lengths_may_change(mutate_miss_lengths)
        return self._called(features, learns=True, hashes=True)

    # TorchRec's three steps of a call. Only a sorted map has work for the first two.

    def preprocess(self, features: Features) -> Features:
        """Return the features with the user's hash function, if any, applied to their ids."""
        return features

    def profile(self, features: Features) -> Features:
        """In training mode, count the ids. Return the features as they are."""
        return features

    def remap(
        self, features: Features, mutate_miss_lengths: bool = True, write_weights: None = None
    ) -> Features:
        """Return the features with rows in the place of their ids."""
        refuse(type(self).__name__, write_weights=write_weights is not None)
        self.check_lengths_may_change(mutate_miss_lengths)
        return self._called(features, learns=self._learns_in_remap, hashes=False)

    def _called(self, features: Features, learns: bool, hashes: bool) -> Features:
        if self.holders is not None:
            raise ValueError("this id map is sharded. Call it through its collection.")
        refuse_recording(features)
        may_write = self.may_write()
        with self.lock.held(may_write):
            return self._map_features(features, learns and may_write and self.training, hashes)

    def _map_features(self, features: Features, trains: bool, hashes: bool) -> Features:
        runs, start = [], 0
        for name, bags in features.items():
            content = bags.values(), bags.weights_or_none(), bags.lengths(), bags.offsets_or_none()
            batch = KeyedJaggedTensor([name], *content)
            check_tensors(batch, False, self.device_for(bags.values()))
            batch.check()
            runs.append((name, start, start := start + len(bags.values())))
        if not runs:
            return {}
        self.check_features(list(features))
        ids = torch.cat([bags.values().long() for bags in features.values()])
        ids = self.hash_inputs(ids, runs) if hashes else ids
        request, rows = self.request(runs, trains, ids[:0]), torch.empty_like(ids)
        (answer,) = self._answer([request], ids, rows)
        if request.writes:
            self.record(answer, len(ids))
            self.keep_evicted(answer.changed)
        mapped = {}
        for (name, start, end), bags in zip(runs, features.values(), strict=True):
            bags = JaggedTensor(rows[start:end], bags.weights_or_none(), bags.lengths())
            mapped[name] = drop_ids(bags, bags.values() == DROPPED) if self.drops_ids() else bags
        return mapped

    def evict(self) -> Tensor | None:
        """Return the rows that have changed owner since the last call, for you to reset."""
        with self.lock.reading():
            parts, self._evicted = self._evicted, []
        return torch.from_numpy(_united(parts)).to(self.device) if parts else None

    def counters(self) -> dict[str, float]:
        """Return the queries of all ranks' training calls, their outcomes, and the occupancy."""
        with self.lock.reading():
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
        """Make the map read-only from now on, in either mode."""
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
        return ", ".join(f"{name}={value!r}" for name, value in self.settings().items())

    # For ManagedCollisionCollection, the engine and checkpoints.

    def settings(self) -> dict[str, Any]:
        """Return what ranks have to agree on."""
        return {"zch_size": self._size, "buckets": self._buckets}

    def bucket_bytes(self) -> int:
        """Return the size of one bucket's state. It is 0 if the map keeps no ids."""
        return self._bucket_size * 8 * len(self._STATE)

    def is_empty(self) -> bool:
        return self.device.type == "meta" or not self._tally.any()

    def may_write(self) -> bool:
        """Return whether a call may change the map. On the meta device, any call allocates it."""
        return (self.training and not self._is_inference) or self.device.type == "meta"

    def drops_ids(self) -> bool:
        """Return whether an id may get DROPPED for its row, and so leave its bag."""
        return False

    def check_lengths_may_change(self, mutate_miss_lengths: bool) -> None:
        if not mutate_miss_lengths and self.drops_ids():
            raise ValueError(
                "with disable_fallback ids leave their bags, so the lengths have to change. Leave "
                "out mutate_miss_lengths=False."
            )

    def dropped_in(self, answer: Answer) -> int:
        """Return how many ids got DROPPED in a call that wrote."""
        return 0

    def reset_seed(self) -> int:
        """Return the seed of the values that a row gets when it changes owner."""
        return int(self._tally[SEED])

    def check_features(self, names: Sequence[str]) -> None:
        """Raise if the map cannot serve these features."""

    def device_for(self, ids: Tensor) -> torch.device:
        """Return where the map answers. On the meta device, it first moves to where `ids` are."""
        if self.device.type == "meta":
            self._allocate(ids.device)
        return self.device if self._STATE else ids.device

    def hash_inputs(self, ids: Tensor, runs: Runs) -> Tensor:
        """Return `ids` with the user's hash function, if any, applied to these runs."""
        return ids

    def request(self, runs: Runs, trains: bool, pinned: Tensor, seed: int | None = None) -> Request:
        """Return the request for these runs. The first that writes stores the table's `seed`."""
        writes, steps = trains and not self._is_inference, int(self._tally[STEPS])
        if writes and not steps and seed is not None:
            self._tally[SEED] = seed
        return Request(self, runs, writes, steps + 1, pinned)

    def record(self, answer: Answer, queries: int) -> None:
        """Count a call that wrote, with the figures of all ranks."""
        self._tally[: len(OUTCOMES)] += answer.counts
        self._tally[QUERIES] += queries
        self._tally[STEPS] += 1

    def keep_evicted(self, rows: np.ndarray) -> None:
        """Keep rows that have changed owner for `evict`."""
        if len(rows):
            self._evicted.append(rows)
        if len(self._evicted) > 64:  # Nobody may ever ask for them.
            self._evicted = [_united(self._evicted)]

    def reallocate(
        self, device: torch.device, holders: np.ndarray | None = None, rank: int = 0
    ) -> None:
        """Allocate an empty map: all buckets, or those that the ascending `holders` give `rank`."""
        self.holders = None if holders is None else torch.from_numpy(holders)
        self._held = range(self._buckets)
        if holders is not None and self.bucket_bytes():
            self._held = range(*holders.searchsorted([rank, rank + 1]).tolist())
        self._allocate(device)

    def check_layout(self, saved: Tensor, key: str) -> None:
        """Raise if the ids of a state with this `_layout` entry would not be found here."""
        for (name, value), before in zip(self._layout().items(), saved.tolist(), strict=False):
            if value != before:
                raise ValueError(
                    f"the id map '{key.rstrip('.')}' was saved with {name} "
                    f"{before}, and has {value} here. Its ids would not be found: use {before}."
                )

    def resize(self, size: int) -> None:
        """Follow a table that has grown elsewhere."""
        raise NotImplementedError

    def owners_of(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the id of each of these ascending rows or 0, and whether it has one here."""
        ids, own = (tensor.cpu().numpy() for tensor in self.resident_ids())
        owners, is_owned = np.zeros(len(rows), np.int64), np.zeros(len(rows), bool)
        is_asked = are_in(own, rows)
        places = rows.searchsorted(own[is_asked])
        owners[places], is_owned[places] = ids[is_asked], True
        return owners, is_owned

    def assign(self, rows: np.ndarray, ids: np.ndarray, is_owned: np.ndarray) -> None:
        """Give rows the owners that they have in another map with the same settings."""

    def count_assigned(self, added: int, removed: int) -> None:
        """Keep the occupancy right after `assign`."""
        self._tally[INSERTED] += added - removed

    def resized_entries(self, shapes: Mapping[str, Sequence[int]]) -> dict[str, Tensor]:
        """Return tensors to load into, for the entries of the state_dict whose shapes vary."""
        return {}

    # What each kind defines.

    @classmethod
    def _answer(cls, requests: Sequence[Request], ids: Tensor, rows: Tensor) -> list[Answer]:
        """Fill in the rows of ids whose buckets are held here."""
        raise NotImplementedError

    def _blank(self, name: str, rows: range) -> Tensor:
        """Return these rows of a state tensor in an empty map, or one row that stands for all."""
        raise NotImplementedError

    def _capacity(self) -> int:
        return self._size

    # Its memory.

    def _allocate(self, device: torch.device | str | None) -> None:
        """Allocate empty state for the buckets that are held here."""
        place = torch.get_default_device() if device is None else torch.device(device)
        rows = range(self._held.start * self._bucket_size, self._held.stop * self._bucket_size)
        for name in self._STATE:
            blank = self._blank(name, rows if place.type != "meta" else range(0))
            with torch.inference_mode(False):
                shape = (len(rows), *blank.shape[1:])
                pieces = allocate([(shape, torch.int64)], place) if rows else []
                if pieces and place.type != "meta":
                    pieces[0].copy_(blank)
                self.register_buffer(
                    name, self._from_pieces(pieces, (self._size, *shape[1:]), place)
                )

    def _from_pieces(
        self, pieces: list[Tensor], shape: Sequence[int], device: torch.device
    ) -> Tensor:
        """Return the tensor that this rank's `pieces` are part of. Its rows follow the buckets."""
        if self.holders is None:
            return pieces[0]
        origin = (self._held.start * shape[0] // self._buckets, *[0] * (len(shape) - 1))
        return Sharded(phantom(shape, torch.int64, device), pieces, [origin] * len(pieces))

    def _local(self, name: str) -> Tensor:
        """Return the held buckets' part of a state tensor, flat. Kernels get its address."""
        tensor = torch_compat.buffers_of(self)[name]
        piece = tensor.pieces[0] if isinstance(tensor, Sharded) else tensor
        if piece.dtype != torch.int64 or piece.numel() != len(self._held) * self._bucket_size:
            raise ValueError(f"'{name}' of an id map was replaced. Set it with load_state_dict.")
        return piece.view(-1)

    def _convert_tensors(self, convert: Callable[[Tensor], Tensor], recurse: bool) -> None:
        """Move the state. After to_empty(), which leaves garbage, make the map an empty one."""
        mark = torch.tensor([secrets.randbits(62) + 1], device="cpu")
        moved, was_meta = convert(mark.clone()), self.device.type == "meta"
        super()._convert_tensors(convert, recurse)
        if not moved.is_meta and moved.dtype == mark.dtype and not moved.cpu().equal(mark):
            self._tally[:], was_meta = 0, True
        if was_meta and self.device.type != "meta":
            self._allocate(self.device)

    # Its state_dict.

    def _layout(self) -> dict[str, int]:
        """Return the settings that decide where ids are placed."""
        return {"buckets": self._buckets}

    def _extras(self) -> dict[str, Tensor]:
        """Return the entries of the state_dict that are no buffers."""
        layout = torch.tensor(list(self._layout().values()), device="cpu")
        return {"_layout": layout, "_tally": torch.from_numpy(self._tally)}

    def _load_extras(self, found: Mapping[str, Tensor]) -> None:
        self._tally[:], self._evicted = found["_tally"].tolist(), []

    def _gathered(self, saved: Tensor) -> Tensor:
        """Return the whole of a ShardedTensor, since TorchRec deals ids out in another way."""
        if not torch_compat.is_sharded_tensor(saved):
            return saved
        shards: Any = saved
        held = [(s.metadata.shard_offsets, s.tensor.cpu()) for s in shards.local_shards()]
        if ranks := getattr(next(self.buffers()), "ranks", None):
            held = [shard for theirs in ranks.all_gather_object(held) for shard in theirs]
        if sum(len(tensor) for _, tensor in held) != saved.size(0):
            raise ValueError("the ranks together have not loaded all shards of an id map.")
        return torch.cat([tensor for _, tensor in sorted(held, key=lambda shard: shard[0])])

    def _convert_from_torchrec(self, entries: dict[str, Tensor]) -> None:
        """Turn the state of TorchRec's module of this name into ours."""

    def _save_own_state(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_own_state(destination, prefix, keep_vars)
        with self.lock.reading():
            destination.update({prefix + name: tensor for name, tensor in self._extras().items()})

    def _load_own_state(self, state_dict: Any, prefix: str, *arguments: Any) -> None:
        with self.lock.writing():
            self._load_entries(state_dict, prefix, *arguments)

    def _load_entries(self, state_dict: Any, prefix: str, *arguments: Any) -> None:
        metadata, _, missing, _, errors = arguments
        errors_before = len(errors)
        entries = {k.removeprefix(prefix): v for k, v in state_dict.items() if k.startswith(prefix)}
        if self._STATE and self._STATE[0] in entries and "_tally" not in entries:
            entries = {name: self._gathered(value) for name, value in entries.items()}
            self._convert_from_torchrec(entries)
        extras = {name: entries.pop(name, None) for name in self._extras()}
        if extras["_layout"] is not None:
            self.check_layout(extras["_layout"], prefix)
        if self.device.type == "meta" and entries and not metadata.get("assign_to_params_buffers"):
            self._allocate(next(iter(entries.values())).device)
        super()._load_own_state({prefix + k: v for k, v in entries.items()}, prefix, *arguments)
        missing += (absent := [prefix + name for name, value in extras.items() if value is None])
        if not absent and len(errors) == errors_before:
            self._load_extras(extras)


def answer_requests(requests: Sequence[Request], ids: Tensor, rows: Tensor) -> list[Answer]:
    """Write the rows of the requests' ids, for the buckets that this rank holds."""
    kinds: dict[object, list[int]] = {}  # Maps of one kind share their kernel launches.
    for i, request in enumerate(requests):
        if request.map._held:
            kinds.setdefault((type(request.map), request.map._backend), []).append(i)
    answers = [Answer(np.zeros(len(OUTCOMES), np.int64), np.empty(0, np.int64))] * len(requests)
    for members in kinds.values():
        found = requests[members[0]].map._answer([requests[i] for i in members], ids, rows)
        for i, answer in zip(members, found, strict=True):
            answers[i] = answer
    return answers


def _united(parts: list[np.ndarray]) -> np.ndarray:
    rows = ascending(np.concatenate(parts))  # np.unique takes 20 times as long.
    return rows[np.diff(rows, prepend=-1) > 0] if parts[1:] else rows


def refuse(kind: str, **is_given: bool) -> None:
    """Raise for arguments that exist only so that TorchRec's positions and defaults hold."""
    for name, given in is_given.items():
        if given:
            raise ValueError(f"{kind} does not support {name}. Leave it out.")


def refuse_recording(features: Any) -> None:
    """Raise within a trace or an export, whose graph would keep the rows of its example."""
    if is_recorded() or isinstance(features, torch.fx.Proxy):
        raise TypeError(
            "id maps cannot be traced or exported. Load the tables into a plain collection, and "
            "give that the rows that id_maps(features) returns. For a run of the command line, "
            "use 'jagrec export'."
        )


def rows_held(tensor: Tensor, first: int, count: int) -> Tensor:
    """Return these rows of a whole tensor, or of one that is sharded as the map is."""
    if isinstance(tensor, Sharded):
        held = {origin[0]: piece for piece, origin in pieces_of(tensor)}
        return held[first][:count]
    return tensor[first : first + count]
