"""The engine of a fused collection: route, look up, combine, and after backward, update."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from jagrec.comm.communicator import Communicator
from jagrec.engine import layouts
from jagrec.engine.autograd import track_tables, track_weights
from jagrec.engine.backward_pass import current_pass
from jagrec.engine.deferred import keep_gradients
from jagrec.engine.dense_gradients import add_dense_gradients
from jagrec.engine.prefetch import prefetched_routes_of
from jagrec.jagged import JaggedTensor, KeyedJaggedTensor
from jagrec.jagged.validation import sample_bags
from jagrec.kernels.interface import BAGS, Backend, Route
from jagrec.support.devices import is_capturing
from jagrec.support.errors import InputError, RankError
from jagrec.tables.configs import EmbeddingConfig
from jagrec.tables.store import Binding, TableStore


class RoutedBatch(NamedTuple):
    """A checked batch, as rows of whole tables."""

    route: Route  # What is looked up. In sequences each id is a bag of its own.
    bags: Route
    samples: list[Tensor]  # Which bag each sample uses, if there are inverse indices.
    skipped: Sequence[int]
    binding: Binding
    exchange: Any = None  # Sharded, its BatchExchange.


class ForwardCall(NamedTuple):
    """What the backward pass needs to know of a forward call."""

    route: Route
    frozen: frozenset[int] = frozenset()  # These tables get no gradient from it, as in PyTorch.
    number: int = 0  # Equal on all ranks, since a sharded call is collective.
    exchange: Any = None


class PendingGradient(NamedTuple):
    """The gradient of a forward call, which waits for the end of the backward pass."""

    call: ForwardCall
    route: Route  # The call's route, as it indexes `gradient`.
    gradient: Tensor
    features: list[int] | None  # Those that have a gradient, unless all do.


class Engine:
    """Runs the stages of a collection whose tables are whole. ShardedEngine adds the exchanges.

    Routing checks the whole batch before anything else happens. An id that is no row raises, unless
    there is a list `skipped`, which then counts such ids for each feature.
    """

    def __init__(self, store: TableStore, weighted: bool, skipped: list[int] | None) -> None:
        self.store, self.comm = store, Communicator.single_process()
        self._weighted, self._skipped = weighted, skipped
        self._is_sequence = isinstance(store.configs[0], EmbeddingConfig)
        self._layouts = layouts.Layouts(store.configs)
        self._calls = 0

    def pool(self, features: KeyedJaggedTensor) -> Tensor:
        """Return the pooled vectors, as [batch, sum of dims]."""
        routed, (vectors,) = self._forward(features)
        if not routed.samples:
            return vectors
        counts = routed.route.lookups[:, BAGS].tolist()
        blocks = layouts.split_vectors(vectors, counts, self._layouts.dims)
        chosen = [b.index_select(0, bags) for b, bags in zip(blocks, routed.samples, strict=True)]
        return torch.cat(chosen, dim=1)

    def gather(self, features: KeyedJaggedTensor) -> list[JaggedTensor]:
        """Return each feature's sequences of vectors, with their ids as weights."""
        (route, bags, *_), blocks = self._forward(features)
        # Copied, since the kernels trust the route's rows until the backward pass.
        ids = route.rows.clone().split(route.lookups[:, BAGS].tolist())
        lengths = layouts.lengths_of(bags).split(bags.lookups[:, BAGS].tolist())
        return list(map(JaggedTensor, blocks, ids, lengths))

    def check(self, features: KeyedJaggedTensor, may_defer: bool = False) -> RoutedBatch:
        """Check a batch, and turn it into rows of whole tables. This is local to the rank.

        With `may_defer`, a GPU may check it by itself, and a later call raise its error.
        """
        may_differ = self._is_sequence and features.inverse_indices_or_none() is None
        samples = [] if may_differ else sample_bags(features, self._layouts.table_features)
        binding, skips = self.store.bind(), self._skipped is not None
        layout = self._layouts.of(features, side_by_side=not samples and not self._is_sequence)
        checker, verdicts, bags = binding.shards.checker, binding.verdicts, None
        skipped: Sequence[int] = ()
        if verdicts is not None and may_defer and self._need_not_wait(features, binding):
            verdicts.batch = self._calls + 1
            bags = checker.route_without_waiting(
                features, layout, self._weighted, verdicts, self._is_sequence
            )
            verdicts.raise_if_bad()
        if bags is None:
            bags, skipped = checker.route(features, layout, self._weighted, skips)
        route = bags
        if self._is_sequence:
            counts = layouts.id_counts(bags).tolist()
            route = layouts.row_by_row(self._layouts.tables, counts, self._layouts.dims, bags.rows)
            route = layouts.unless_bad(route, bags.is_good)
        return RoutedBatch(route, bags, samples, skipped, binding)

    def follow_resizing(self) -> None:
        """Forget what depends on the tables' numbers of rows."""
        self._layouts = layouts.Layouts(self.store.configs)

    def backend(self) -> Backend:
        """Return the kernels, bound to this rank's shards."""
        return self.store.bind().shards.backend

    def gains_from_prefetching(self) -> bool:
        """Return whether routing waits, for a disk or a GPU, and so can overlap with a step."""
        return self.store.bind().offloads or not self.store.weights()[0].is_cpu

    def prefetch_route(self, features: KeyedJaggedTensor, comm: Communicator | None = None) -> None:
        """Route features from `with_prefetched_routes` now, for a later forward call to take."""
        prefetched, routed = prefetched_routes_of(features), Future[RoutedBatch]()
        assert prefetched is not None
        try:
            routed.set_result(self._route(features, comm or self.comm))
        except RankError:
            raise
        except Exception as error:  # It counts only if the model makes that call.
            routed.set_exception(error)
        prefetched.routes[self] = routed
        binding = self.store.bind()
        if binding.offloads and routed.exception() is None:
            with contextlib.suppress(InputError):  # A full disk, which that call will meet too.
                binding.shards.backend.prefetch(self._route_at_shards(routed.result()))  # type: ignore[attr-defined]

    def queue_gradients(self, call: ForwardCall, gradients: Sequence[Tensor | None]) -> None:
        """Keep the gradients of a call's outputs for `update`, at the end of the backward pass."""
        # They require a gradient themselves under create_graph=True.
        found = [g.detach() if g.requires_grad else g for g in gradients if g is not None]
        if not found:
            return
        backward = current_pass()
        backward.depend_on(call.route.is_good)
        route, features, gradient = call.route, None, found[0]
        if len(found) < len(gradients):  # Sequences that are frozen, or that the loss left out.
            features = [f for f, g in enumerate(gradients) if g is not None]
            route = layouts.close_gaps(route, features)
        elif call.frozen and not call.frozen <= self.store.bind().frozen:
            features = [f for f, t in enumerate(self._layouts.tables) if t not in call.frozen]
        if self._is_sequence:
            gradient = torch.cat([g.to_dense().reshape(-1) for g in found])
        pending = PendingGradient(call, *layouts.dense_gradients(route, gradient), features)
        backward.queue(self.update).append(pending)

    def update(self, pending: list[PendingGradient]) -> None:
        """Update the tables once, by the sum of these gradients; or keep that sum for step()."""
        tables, backward = None, current_pass()
        if None not in [one.features for one in pending]:
            used = {f for one in pending for f in one.features or ()}
            tables = sorted({self._layouts.tables[f] for f in used})
        route, gradients = self._whole_gradient(pending)
        is_good = backward.is_good
        if is_good is not None and self.store.bind().verdicts is None:  # It cannot read a verdict.
            if not is_good:
                return
            is_good = None
        route = layouts.unless_bad(route, is_good)
        if route.is_good is not None:
            # If the verdict has arrived by now, no dense optimizer steps either.
            self.store.raise_if_bad({one.call.number for one in pending})
        if self.store.dense:
            trained = set(self._layouts.tables if tables is None else tables)
            trained -= self.store.bind().frozen
            if dense := sorted(trained & self.store.dense):
                add_dense_gradients(self.store, route, gradients, dense)
            if not (tables := sorted(trained - self.store.dense)):
                return
        if self.store.deferred:
            keep_gradients(self.store, route, gradients, tables)
        elif backward.is_scaled:
            raise ValueError(
                f"table '{self.store.configs[0].name}' is updated within backward(), where its "
                "gradient cannot be unscaled, and a GradScaler or float16 autocast is in use. Call "
                "jagrec.defer_updates(model) before training, and let the scaler step its "
                "fused_optimizer() too. Or use bfloat16, with no scaler."
            )
        else:
            self.store.update(route, gradients, tables)

    def weight_gradients(self, route: Route, updates: int, gradient: Tensor) -> Tensor:
        """Return the gradient of each id's weight. `updates` is the store's at the forward call."""
        if self.store.updates != updates:
            raise ValueError(
                "the tables were updated after this forward call, so the gradient of its per-id "
                "weights is lost. Add the losses up for one backward pass, or use defer_updates()."
            )
        return self.backend().weight_gradients(*layouts.dense_gradients(route, gradient))

    def _forward(self, features: KeyedJaggedTensor) -> tuple[RoutedBatch, list[Tensor]]:
        """Return the batch's routes, and its pooled vectors or those of each sequence."""
        self.store.raise_if_bad()
        prefetched = prefetched_routes_of(features)
        if ahead := prefetched and prefetched.take(self, features):
            routed, binding = ahead.result(), self.store.bind()
        else:
            routed = self._route(features, self.comm, may_defer=True)
            binding = routed.binding
        route, weights = layouts.detached(routed.route), routed.route.weights
        self._calls += 1
        call = ForwardCall(route, binding.frozen, self._calls, routed.exchange)
        vectors, weight_gradients = self._look_up(call, binding)
        if route.is_good is not None and not self._is_training():  # A graph's replay cannot raise.
            vectors.masked_fill_(route.is_good == 0, torch.nan)
        outputs = layouts.split_sequences(route, vectors) if self._is_sequence else [vectors]
        if torch.is_grad_enabled() and binding.trains:
            pairs = zip(outputs, self._layouts.tables, strict=True) if self._is_sequence else ()
            frozen = [output for output, table in pairs if table in binding.frozen]
            outputs = track_tables(outputs, frozen, functools.partial(self.queue_gradients, call))
        if torch.is_grad_enabled() and weights is not None and weights.requires_grad:
            outputs = [track_weights(outputs[0], weights, weight_gradients)]
        if self._skipped is not None:
            for feature, count in enumerate(routed.skipped):
                self._skipped[feature] += count
        return routed, outputs

    def _is_training(self) -> bool:
        return torch.is_grad_enabled() and self.store.is_training()

    def _need_not_wait(self, features: KeyedJaggedTensor, binding: Binding) -> bool:
        """Return whether the host needs nothing of a batch's check, and may learn its result later.

        Outside of training, and in a first call, an error is worth more than a wait costs.
        """
        if binding.offloads or self._skipped is not None:
            return False
        if self._is_sequence and features.offset_per_key_or_none() is None:
            return False  # The outputs' shapes depend on the lengths.
        is_steady = self._calls > 0 and binding.trains and self._is_training()
        return is_steady or is_capturing(features.device())

    # ShardedEngine puts an exchange into each of the stages below.

    def _route(
        self, features: KeyedJaggedTensor, comm: Communicator, may_defer: bool = False
    ) -> RoutedBatch:
        return self.check(features, may_defer)

    def _route_at_shards(self, routed: RoutedBatch) -> Route:
        return routed.route

    def _look_up(self, call: ForwardCall, binding: Binding) -> tuple[Tensor, Callable[..., Tensor]]:
        """Return the vectors, and the function from their gradient to that of per-id weights."""
        vectors = binding.shards.backend.look_up(call.route)
        return vectors, functools.partial(self.weight_gradients, call.route, self.store.updates)

    def _whole_gradient(self, pending: list[PendingGradient]) -> tuple[Route, Tensor]:
        return layouts.merge([self._gradient_at_shards(one) for one in pending])

    def _gradient_at_shards(self, pending: PendingGradient) -> tuple[Route, Tensor]:
        if pending.features is None:
            return pending.route, pending.gradient
        return layouts.select(pending.route, np.array(pending.features)), pending.gradient
