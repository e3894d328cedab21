"""Multi-probe zero-collision hashing, and plain hashing, which is that with no slots."""

import enum
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from jagrec.idmaps.base import (
    QUERIES,
    SEED,
    STEPS,
    Answer,
    IdMap,
    Request,
    Runs,
    refuse,
)
from jagrec.kernels import BackendName, check_backend_name, choose_probe
from jagrec.kernels.rng import make_key
from jagrec.kernels.slots import (
    CERTAIN,
    COLLIDED,
    EMPTY,
    INSERTED,
    NOT_ADMITTED,
    Probing,
    Run,
    Slots,
)
from jagrec.support.errors import whole_number

Clock = Literal["hours", "steps"] | Callable[[], int]
_CLOCKS = (None, "hours", "steps", "data")  # A state_dict stores the clock's position here.
_LATEST = 2**62 - 1  # So that a time and a ttl add up within int64.


class HashZchEvictionPolicyName(enum.Enum):
    """Which row a new id takes: under TTL the first expired one, under LRU the oldest."""

    SINGLE_TTL_EVICTION = "SINGLE_TTL_EVICTION"
    PER_FEATURE_TTL_EVICTION = "PER_FEATURE_TTL_EVICTION"
    LRU_EVICTION = "LRU_EVICTION"


@dataclass
class HashZchEvictionConfig:
    """For how long after its last use an id keeps its row, in units of the map's clock."""

    features: list[str]
    single_ttl: int | None = None
    per_feature_ttl: list[int] | None = None
    """One for each of `features`."""


class _Probed(IdMap):
    """An id map that a back end's probe function serves."""

    @classmethod
    def _answer(cls, requests: Sequence[Request], ids: Tensor, rows: Tensor) -> list[Answer]:
        maps, runs = [], []
        for m, request in enumerate(requests):
            assert isinstance(request.map, _Probed)
            maps.append(request.map._slots(request, ids))
            stamp = request.map._stamp
            runs += [Run(m, start, end, stamp(f, request.now)) for f, start, end in request.runs]
        probe = choose_probe(requests[0].map._backend, ids.device)
        return [Answer(*probed) for probed in probe(maps, runs, ids, rows)]

    def _slots(self, request: Request, ids: Tensor) -> Slots:
        raise NotImplementedError

    def _stamp(self, feature: str, now: int) -> int:
        return 0


class Hashing(_Probed):
    """An id's row is its hash modulo the size. It keeps no ids, so it can count only queries."""

    def __init__(self, size: int, *, backend: BackendName = "auto") -> None:
        super().__init__(size, 1)
        self._backend = check_backend_name(backend)

    def rows_of(self, ids: Tensor) -> Tensor:
        ids = ids.long().contiguous()
        rows = torch.empty_like(ids)
        self._answer([self.request([("", 0, len(ids))], False, ids[:0])], ids, rows)
        return rows

    def counters(self) -> dict[str, float]:
        return {"queries": int(self._tally[QUERIES])}

    def _slots(self, request: Request, ids: Tensor) -> Slots:
        return Slots(Probing(1, self._size), ids[:0], ids[:0], ids[:0])


class HashZchManagedCollisionModule(_Probed):
    """Multi-probe zero-collision hashing (MPZCH): an id takes a free row near its hash.

    Args:
        zch_size: The number of rows.
        total_num_buckets: The equal parts that the rows form. Ranks hold whole buckets.
        max_probe: How many rows an id tries, from its hash on.
        is_inference: Whether the map is read-only.
        eviction_policy_name: Which expired row a new id takes. By default none expires.
        eviction_config: When rows expire.
        opt_in_prob: The chance, in percent, that a call admits a new id. -1 admits all.
        percent_reserved_slots: The share of rows that are kept for ids with none of their own.
        disable_fallback: Whether such an id leaves its bag, in place of sharing a row.
        clock: The time for eviction: "hours", "steps" (its training calls), or a function that
            returns the data's own time as an integer.
    """

    _STATE = ("_hash_zch_identities", "_hash_zch_metadata")  # Owners and stamps.

    def __init__(
        self,
        zch_size: int,
        device: torch.device | str | None = None,
        total_num_buckets: int = 1,
        max_probe: int = 128,
        input_hash_size: int = 0,
        output_segments: None = None,
        is_inference: bool = False,
        name: str | None = None,
        tb_logging_frequency: int = 0,
        eviction_policy_name: HashZchEvictionPolicyName | None = None,
        eviction_config: HashZchEvictionConfig | None = None,
        inference_dispatch_div_train_world_size: bool = False,
        start_bucket: int = 0,
        end_bucket: None = None,
        opt_in_prob: int = -1,
        percent_reserved_slots: float = 0,
        disable_fallback: bool = False,
        track_id_freq: bool = False,
        read_only_suffix: str = "_readonly",
        enable_per_feature_lookups: bool = False,
        no_bag: bool = False,
        write_runtime_meta_dim: int = 0,
        persist_hash_zch_bucket: bool = True,
        *,
        clock: Clock = "hours",
        backend: BackendName = "auto",
    ) -> None:
        super().__init__(zch_size, total_num_buckets)
        refuse(
            type(self).__name__,
            output_segments=output_segments is not None,
            tb_logging_frequency=tb_logging_frequency != 0,
            inference_dispatch_div_train_world_size=inference_dispatch_div_train_world_size,
            start_bucket=start_bucket != 0,
            end_bucket=end_bucket not in (None, total_num_buckets),
            track_id_freq=track_id_freq,
            read_only_suffix=read_only_suffix != "_readonly",
            enable_per_feature_lookups=enable_per_feature_lookups,
            no_bag=no_bag,
            write_runtime_meta_dim=write_runtime_meta_dim != 0,
        )
        if not 0 <= percent_reserved_slots < 100:
            raise ValueError(f"percent_reserved_slots is {percent_reserved_slots}, not 0 to 99.")
        if clock not in ("hours", "steps") and not callable(clock):
            raise ValueError(f"clock is {clock!r}. Use 'hours', 'steps', or a function.")
        reserved = int(self._bucket_size * percent_reserved_slots // 100)
        opts_in = whole_number("opt_in_prob, a percentage,", opt_in_prob, -1, 100) >= 0
        if not reserved and (percent_reserved_slots or (opts_in and not disable_fallback)):
            raise ValueError(
                f"{percent_reserved_slots}% of a bucket's {self._bucket_size} rows is no reserved "
                "row, for ids that are not admitted. Raise percent_reserved_slots."
            )
        self._ttls = _checked_ttls(eviction_policy_name, eviction_config)
        self.evicts = eviction_policy_name is not None
        self._probing = Probing(
            self._buckets,
            self._bucket_size,
            reserved,
            probes=min(whole_number("max_probe", max_probe), self._bucket_size - reserved),
            falls_back=not disable_fallback,
            evicts=self.evicts,
            takes_oldest=eviction_policy_name is HashZchEvictionPolicyName.LRU_EVICTION,
            chance=CERTAIN * opt_in_prob // 100 if opts_in else CERTAIN,
        )
        self._input_size = whole_number("input_hash_size", input_hash_size, 0, 2**64)
        self._is_inference, self._clock = bool(is_inference), clock
        self._backend = check_backend_name(backend)
        self._allocate(device)

    def input_size(self) -> int:
        return self._input_size

    def get_reserved_slots_per_bucket(self) -> int:
        return self._probing.reserved

    def resident_ids(self) -> tuple[Tensor, Tensor]:
        if not self._held:
            return super().resident_ids()
        owners, stamps = map(self._local, self._STATE)
        slots = (stamps != EMPTY).nonzero()[:, 0]
        return owners[slots], slots + self._held.start * self._bucket_size

    def owners_of(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        ids, is_owned = np.zeros(len(rows), np.int64), np.zeros(len(rows), bool)
        if self._held:
            mine, slots = self._slots_of(rows)
            owners, stamps = (self._local(name)[slots].cpu().numpy() for name in self._STATE)
            ids[mine], is_owned[mine] = owners * (stamps != EMPTY), stamps != EMPTY
        return ids, is_owned

    def assign(self, rows: np.ndarray, ids: np.ndarray, is_owned: np.ndarray) -> None:
        if self._held:
            mine, slots = self._slots_of(rows)
            for name, values in zip(self._STATE, [ids, 0 * ids], strict=True):
                own = torch.from_numpy(np.where(is_owned, values, EMPTY)[mine])
                self._local(name)[slots] = own.to(self.device)

    def _slots_of(self, rows: np.ndarray) -> tuple[np.ndarray, Tensor]:
        """Return which rows are held here, and their slots."""
        slots = rows - self._held.start * self._bucket_size
        mine = (slots >= 0) & (slots < len(self._held) * self._bucket_size)
        return mine, torch.from_numpy(slots[mine]).to(self.device)

    def shared_rows(self, bucket: int = 0) -> range:
        rows = super().shared_rows(bucket)
        return rows[-self._probing.reserved :] if self._probing.reserved else rows

    def settings(self) -> dict[str, Any]:
        shown = ("reserved", "probes", "falls_back", "takes_oldest", "chance")
        return super().settings() | {
            **{name: getattr(self._probing, name) for name in shown},
            "ttl": self._ttls if self.evicts else None,
            "clock": self._clock_name(),
        }

    def _layout(self) -> dict[str, int]:
        own = {"reserved rows": self._probing.reserved, "max_probe": self._probing.probes}
        return super()._layout() | own | {"clock": _CLOCKS.index(self._clock_name())}

    def check_layout(self, saved: Tensor, key: str) -> None:
        super().check_layout(saved[:-1], key)
        before, clock = _CLOCKS[int(saved[-1])], self._clock_name()
        if before and clock and before != clock:
            raise ValueError(
                f"the id map '{key.rstrip('.')}' has stamps of the clock '{before}', which mean "
                f"nothing to the clock '{clock}'. Keep the clock, or load it with no eviction."
            )

    def _clock_name(self) -> str | None:
        return None if not self.evicts else "data" if callable(self._clock) else self._clock

    def _blank(self, name: str, rows: range) -> Tensor:
        return torch.full((1, 1), EMPTY, device="cpu")

    def _capacity(self) -> int:
        return self._size - self._buckets * self._probing.reserved

    def drops_ids(self) -> bool:
        return not self._probing.falls_back

    def dropped_in(self, answer: Answer) -> int:
        refused = 0 if self._probing.reserved else answer.counts[NOT_ADMITTED]
        return int(answer.counts[COLLIDED] + refused) if self.drops_ids() else 0

    def check_features(self, names: Sequence[str]) -> None:
        for name in names:
            if isinstance(self._ttls, dict) and name not in self._ttls:
                raise ValueError(f"feature '{name}' has no ttl. Add it to the eviction_config.")

    def request(self, runs: Runs, trains: bool, pinned: Tensor, seed: int | None = None) -> Request:
        request = super().request(runs, trains, pinned, seed)
        if not (request.writes and self.evicts) or self._clock == "steps":
            return request
        now = self._clock() if callable(self._clock) else int(time.time() // 3600)
        return request._replace(now=whole_number("the clock's time", now, 0, _LATEST))

    def _slots(self, request: Request, ids: Tensor) -> Slots:
        # Who is admitted follows from the id and the step, so no plan and no seed changes it.
        opts_in = self._probing.chance < CERTAIN
        probing = self._probing._replace(
            writes=request.writes,
            now=request.now,
            key=make_key("opt-in", int(self._tally[STEPS])) if opts_in else 0,
            is_crowded=bool(self._tally[INSERTED] > 0.9 * self._capacity()),
            first_row=self._held.start * self._bucket_size,
        )
        return Slots(probing, *map(self._local, self._STATE), request.pinned)  # type: ignore[call-arg]

    def _stamp(self, feature: str, now: int) -> int:
        ttl = self._ttls[feature] if isinstance(self._ttls, dict) else self._ttls
        return now + ttl if self.evicts else 0

    def _check_findable(self, owners: Tensor, stamps: Tensor) -> None:
        owners, stamps = owners.long().cpu(), stamps.cpu()
        slots = (stamps != EMPTY).nonzero()[:, 0]
        rows, runs = torch.empty_like(slots), [Run(0, 0, len(slots), 0)]
        whole_map = Slots(self._probing._replace(falls_back=False), owners, stamps, slots[:0])
        choose_probe(self._backend, owners.device)([whole_map], runs, owners[slots], rows)
        if lost := int((rows != slots).sum()):
            raise ValueError(
                f"{lost} ids of this state would not be found. It was made with other settings, or "
                "with an input_hash_size, by which TorchRec chooses buckets in another way."
            )

    def _convert_from_torchrec(self, entries: dict[str, Tensor]) -> None:
        owners, stamps = self._STATE
        is_owned = entries[owners] != EMPTY
        clock = _CLOCKS.index("hours" if stamps in entries else None)
        saved = entries.get(stamps, is_owned).long().clamp(min=0)
        entries[stamps] = torch.where(is_owned, saved, EMPTY)
        buckets = int(entries.pop("_hash_zch_bucket", self._buckets))
        entries["_layout"] = torch.tensor([buckets, clock], device="cpu")
        if buckets == self._buckets and is_owned.numel() == self._size:
            self._check_findable(entries[owners].flatten().contiguous(), entries[stamps].flatten())
        entries["_tally"] = torch.from_numpy(np.zeros(SEED + 1, np.int64))
        entries["_tally"][[INSERTED, QUERIES]] = is_owned.sum().cpu()


def _checked_ttls(policy: Any, config: Any) -> int | dict[str, int]:
    names = HashZchEvictionPolicyName
    if policy is None and config is None:
        return 0
    if not isinstance(policy, names) or not isinstance(config, HashZchEvictionConfig):
        raise TypeError(
            "eviction needs a HashZchEvictionPolicyName and a HashZchEvictionConfig from jagrec, "
            f"and got {policy!r} and {config!r}."
        )
    allowed = {
        names.SINGLE_TTL_EVICTION: ["single_ttl"],
        names.PER_FEATURE_TTL_EVICTION: ["per_feature_ttl"],
        names.LRU_EVICTION: ["single_ttl", "per_feature_ttl"],
    }[policy]
    given = [ttl for ttl in ("single_ttl", "per_feature_ttl") if getattr(config, ttl) is not None]
    if len(given) != 1 or given[0] not in allowed:
        raise ValueError(f"{policy.name} takes {' or '.join(allowed)} alone, and got {given}.")
    if config.per_feature_ttl is None:
        return whole_number("single_ttl", config.single_ttl, 0, _LATEST)
    if len(config.per_feature_ttl) != len(config.features):
        raise ValueError(f"{config.features} need a ttl each, and have {config.per_feature_ttl}.")
    pairs = zip(config.features, config.per_feature_ttl, strict=True)
    return {name: whole_number(f"the ttl of '{name}'", ttl, 0, _LATEST) for name, ttl in pairs}
