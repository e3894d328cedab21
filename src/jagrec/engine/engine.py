"""The three stages of a fused collection's forward call."""

import contextlib
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

import torch
from torch import Tensor

from jagrec.comm.communicator import Communicator
from jagrec.engine.autograd import look_up, look_up_sequences
from jagrec.engine.layouts import Layouts, id_counts, row_by_row, split_vectors
from jagrec.engine.tickets import tickets_of
from jagrec.jagged import JaggedTensor, KeyedJaggedTensor
from jagrec.jagged.validation import sample_bags
from jagrec.kernels.interface import BAGS, TABLE, Route
from jagrec.support.errors import InputError, RankError
from jagrec.tables.configs import EmbeddingConfig
from jagrec.tables.store import Binding, TableStore


class Routed(NamedTuple):
    """A checked batch, as rows of whole tables."""

    route: Route  # What is looked up. In sequences each id is a bag of its own.
    bags: Route
    samples: list[Tensor]  # Which bag each sample uses, if there are inverse indices.
    skipped: Sequence[int]
    binding: Binding


class Engine:
    """Routes a batch, looks it up, and combines the results.

    Routing checks the whole batch before anything else happens. With one shard a table, a route's
    rows are the ids themselves, and combining only has to give each sample its bags.
    ShardedEngine puts exchanges between the stages.
    """

    def __init__(self, store: TableStore, weighted: bool, skip: bool) -> None:
        self.store = store
        self._weighted = weighted
        self._skip = skip
        self._is_sequence = isinstance(store.configs[0], EmbeddingConfig)
        self._layouts = Layouts(store.configs)

    def pool(self, features: KeyedJaggedTensor) -> tuple[Tensor, Sequence[int]]:
        """[batch, sum of dims], and how many ids each feed skipped."""
        (route, _, samples, skipped, _), vectors = self._vectors(features)
        if samples:
            blocks = split_vectors(vectors, route.lookups[:, BAGS].tolist(), self._layouts.dims)
            chosen = [b.index_select(0, bags) for b, bags in zip(blocks, samples, strict=True)]
            vectors = torch.cat(chosen, dim=1)
        return vectors, skipped

    def gather(self, features: KeyedJaggedTensor) -> tuple[list[JaggedTensor], Sequence[int]]:
        """Each feed's vectors, with their ids as weights, and how many ids each feed skipped."""
        (route, bags, _, skipped, _), blocks = self._vectors(features)
        # Copied, since the kernels trust the route's rows until the backward pass.
        ids = route.rows.clone().split(route.lookups[:, BAGS].tolist())
        lengths = bags.offsets.diff().split(bags.lookups[:, BAGS].tolist())
        return list(map(JaggedTensor, blocks, ids, lengths)), skipped

    def route_locally(self, features: KeyedJaggedTensor) -> Route:
        return self._check(features).route

    def gains_from_routing_ahead(self) -> bool:
        """Rows can then be fetched, and a GPU's verdict awaited, while another step runs."""
        return self.store.bind().offloads or not self.store.weights()[0].is_cpu

    def route_ahead(self, features: KeyedJaggedTensor, ranks: Communicator) -> None:
        """Leave the route with features that have tickets, for the forward call to find."""
        tickets, ahead = tickets_of(features), Future[Any]()
        assert tickets is not None
        try:
            ahead.set_result(self._route(features, ranks))
        except RankError:
            raise
        except Exception as error:  # It counts only if the model makes that call.
            ahead.set_exception(error)
        tickets.routes[self] = ahead
        binding = self.store.bind()
        if binding.offloads and ahead.exception() is None:
            with contextlib.suppress(InputError):  # A full disk, which that call will meet too.
                binding.shards.backend.prefetch(self._at_shards(ahead.result()))  # type: ignore[attr-defined]

    def prefetch_route(self, features: KeyedJaggedTensor) -> None:
        self.route_ahead(features, getattr(self.store, "ranks", None))  # type: ignore[arg-type]

    def _routed(self, features: KeyedJaggedTensor, ranks: Any = None) -> Any:
        tickets = tickets_of(features)
        ahead = tickets.redeem(self, features) if tickets else None
        return ahead.result() if ahead else self._route(features, ranks)

    def _route(self, features: KeyedJaggedTensor, ranks: Communicator) -> Any:
        return self._check(features)

    def _at_shards(self, routed: Any) -> Route:
        return routed.route

    def _vectors(self, features: KeyedJaggedTensor) -> tuple[Routed, Any]:
        routed = self._routed(features)
        stage = look_up_sequences if self._is_sequence else look_up
        binding = self.store.bind() if tickets_of(features) else routed.binding
        return routed, stage(self.store, binding, routed.route)

    def _check(self, features: KeyedJaggedTensor) -> Routed:
        may_differ = self._is_sequence and features.inverse_indices_or_none() is None
        samples = [] if may_differ else sample_bags(features, self._layouts.table_features)
        binding = self.store.bind()
        layout = self._layouts.of(features, side_by_side=not samples and not self._is_sequence)
        bags, skipped = binding.shards.checker.route(features, layout, self._weighted, self._skip)
        route = bags
        if self._is_sequence:
            tables = bags.lookups[:, TABLE].tolist()
            route = row_by_row(tables, id_counts(bags).tolist(), self._layouts.dims, bags.rows)
        return Routed(route, bags, samples, skipped, binding)
