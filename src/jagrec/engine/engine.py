"""The three stages of a fused collection's forward call."""

from collections.abc import Sequence

import torch
from torch import Tensor

from jagrec.engine.autograd import look_up, look_up_sequences
from jagrec.engine.layouts import Layouts, count_ids, row_by_row, split_vectors
from jagrec.jagged import JaggedTensor, KeyedJaggedTensor
from jagrec.jagged.validation import sample_bags
from jagrec.kernels.interface import BAGS, TABLE, Route
from jagrec.planning import Plan, unsharded
from jagrec.tables.store import Binding, TableStore


class Engine:
    """Runs a plan over the cells that `store` holds.

    Routing checks the whole batch before anything else happens. With one cell a table, a route's
    rows are the ids themselves, and combining only has to give each sample its bags.
    """

    def __init__(self, store: TableStore, plan: Plan, weighted: bool, skip: bool) -> None:
        if plan != unsharded(store.configs):
            raise NotImplementedError("the engine runs only plans with one cell for each table.")
        self.store = store
        self.plan = plan
        self._weighted = weighted
        self._skip = skip
        self._layouts = Layouts(store.configs)

    def pool(self, features: KeyedJaggedTensor) -> tuple[Tensor, Sequence[int]]:
        """[batch, sum of dims], and how many ids each feed skipped."""
        samples = sample_bags(features, self._layouts.feeds)
        binding, route, skipped = self._route(features, side_by_side=not samples)
        vectors = look_up(self.store, binding, route)
        if samples:
            blocks = split_vectors(vectors, route.lookups[:, BAGS].tolist(), self._layouts.dims)
            chosen = [b.index_select(0, bags) for b, bags in zip(blocks, samples, strict=True)]
            vectors = torch.cat(chosen, dim=1)
        return vectors, skipped

    def gather(self, features: KeyedJaggedTensor) -> tuple[list[JaggedTensor], Sequence[int]]:
        """Each feed's vectors, with their ids as weights, and how many ids each feed skipped."""
        binding, route, skipped = self._route(features, side_by_side=False)
        counts = count_ids(route)
        tables = route.lookups[:, TABLE].tolist()
        by_id = row_by_row(tables, counts, self._layouts.dims, route.rows)
        blocks = look_up_sequences(self.store, binding, by_id)
        # Copied, since the kernels trust the route's rows until the backward pass.
        ids = route.rows.clone().split(counts)
        lengths = route.offsets.diff().split(route.lookups[:, BAGS].tolist())
        return list(map(JaggedTensor, blocks, ids, lengths)), skipped

    def _route(
        self, features: KeyedJaggedTensor, side_by_side: bool
    ) -> tuple[Binding, Route, Sequence[int]]:
        binding, layout = self.store.bind(), self._layouts.of(features, side_by_side)
        return binding, *binding.backend.route(features, layout, self._weighted, self._skip)
