"""The end of a backward pass, at which the ranks exchange all their gradients.

Nodes of the graph only file what they are given. So the collectives come in one order, whichever
nodes ran on a rank, and a rank whose loss left a collection out still serves the others.
"""

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.hooks import unserializable_hook

from jagrec.comm.communicator import Communicator, digest
from jagrec.engine.passes import current_pass, is_inner_pass, pass_is_scaled, run_in_outer_pass
from jagrec.engine.sharded.averaging import Averaging
from jagrec.engine.sharded.copies import unequal_copies
from jagrec.engine.sharded.dispatch import Dispatch
from jagrec.engine.sharded.idleness import Idleness
from jagrec.kernels.interface import Route
from jagrec.support import torch_compat

if TYPE_CHECKING:
    from jagrec.engine.sharded.engine import ShardedEngine


class Filed(NamedTuple):
    """The gradient of one forward call."""

    call: int  # Equal on all ranks, since every forward call is collective.
    dispatch: Dispatch
    layout: Route  # The dispatch's route, as it indexes `gradient`.
    gradient: Tensor
    table_features: list[int] | None  # Those that have a gradient, unless all do.


class Backward:
    """Shared by one model's engines.

    `after_averaging` gets the dense parameters with a gradient, and the first rank with samples.
    """

    versions: list[int] | None = None  # Of the replicated tables, at the end of the last pass.

    def __init__(self, ranks: Communicator) -> None:
        self.ranks = ranks
        self.name = f"model {ranks.count('models')}"  # In the order of making, on every rank.
        self.engines: list[ShardedEngine] = []
        self.parameters: list[Tensor] = []
        self.after_averaging: Callable[[list[Tensor], int], None] | None = None
        self.idleness = Idleness()
        self._copies = 0

    def __getstate__(self) -> dict[str, Any]:
        self._copies += 1
        return {**vars(self), "name": f"copy {self._copies} of {self.name}", "_copies": 0}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, idleness=Idleness())
        self._hook(self.parameters)  # Hooks are not copied.

    def average(self, parameters: Sequence[Tensor]) -> None:
        """From now on, average the gradients of these."""
        known = set(map(id, self.parameters))
        self._hook([parameter for parameter in parameters if id(parameter) not in known])
        self.parameters, self.versions = list(parameters), None
        if any(parameter.requires_grad for parameter in parameters):
            self.ranks.notes["starts early"] = self.name

    def file(self, engine: "ShardedEngine", filed: Filed) -> None:
        self._my_part().filed[self.engines.index(engine)].append(filed)

    def replicas(self) -> list[Tensor]:
        """The tables of which every rank has a copy."""
        stores = [engine.store for engine in self.engines]
        pairs = (pair for s in stores for pair in zip(s.weights(), s.grids, strict=True))
        return [weight for weight, grid in pairs if grid.replicated]

    def check_copies(self) -> None:
        """Collective. Optimizers change dense parameters in every step, so those count once."""
        dense = self.parameters if self.versions is None else []
        if unequal := unequal_copies(self.ranks, [*dense, *self.replicas()]):
            raise ValueError(
                f"the ranks' copies of a parameter of shape {list(unequal[0].shape)} differ, as "
                "after nn.init with unequal seeds. Call the model's init_data_parallel() after "
                "such a change, which copies those of rank 0."
            )

    def _hook(self, parameters: Sequence[Tensor]) -> None:
        reference = weakref.ref(self)  # A parameter whose hook refers to it is never collected.

        @unserializable_hook
        def drop_undefined(gradient: Tensor | None) -> Tensor | None:
            """The mean loss of no samples is NaN, and must not reach the other ranks."""
            is_idle = (backward := reference()) is not None and backward.idleness.is_idle()
            return gradient.nan_to_num(0, 0, 0) if is_idle and gradient is not None else None

        @unserializable_hook
        def note(parameter: Tensor) -> None:
            if (backward := reference()) is not None:
                backward._my_part().dense.add(parameter)

        for parameter in parameters:
            trains = parameter.requires_grad  # A frozen one takes no hook, but may be thawed.
            parameter.requires_grad_().register_hook(drop_undefined)
            parameter.register_post_accumulate_grad_hook(note)
            parameter.requires_grad_(trains)

    def _my_part(self) -> "_Part":
        key = (torch_compat.backward_pass_id(), id(self.ranks.notes))
        current = _passes.get(key)
        if current is None:
            current = _passes[key] = _Pass(self.ranks)
            torch_compat.after_backward(current)
        if self not in current.parts:
            current.parts[self] = _Part(self)
        return current.parts[self]


class _Pass:
    """For all models on one group. Only autograd holds it, so if it fails no weight changes."""

    def __init__(self, ranks: Communicator) -> None:
        self.parts: dict[Backward, _Part] = {}
        self._ranks, self._number = ranks, ranks.count("backward passes")

    @torch.no_grad()
    def __call__(self) -> None:
        # Reentrant checkpointing runs passes within this one, which change the dense gradients.
        had_inner_pass = self._ranks.notes["backward passes"] != self._number
        parts = sorted(self.parts.values(), key=lambda p: (not p.starts_early, p.backward.name))
        activity = f"a backward pass of {' and '.join(part.backward.name for part in parts)}"
        for part in parts:
            part.finish(activity, had_inner_pass)


_passes: weakref.WeakValueDictionary[tuple[int, int], _Pass] = weakref.WeakValueDictionary()


class _Part:
    """One model's gradients in one pass."""

    def __init__(self, backward: Backward) -> None:
        self.backward = backward
        self.filed: list[list[Filed]] = [[] for _ in backward.engines]
        # Buckets of two models could come in either order, so only one may start them in the pass.
        self.starts_early = backward.ranks.notes.get("starts early") == backward.name
        trained = [parameter for parameter in backward.parameters if parameter.requires_grad]
        self.dense = Averaging(backward.ranks, trained, self.starts_early)

    def finish(self, activity: str, had_inner_pass: bool) -> None:
        backward, ranks = self.backward, self.backward.ranks
        if is_inner_pass():
            self._hand_over_tables()
        for filed in self.filed:
            filed.sort(key=lambda one: one.call)
        calls = digest([[one.call for one in filed] for filed in self.filed])
        is_partial = any(one.table_features is not None for filed in self.filed for one in filed)
        frozen = [parameter.requires_grad for parameter in backward.parameters]
        settings = [engine.store.settings() for engine in backward.engines], frozen
        flags = (
            pass_is_scaled(),
            backward.versions
            != [torch_compat.edit_count(replica) for replica in backward.replicas()],
            is_partial,
            bool(self.dense.ready),
            had_inner_pass,
            not backward.idleness.is_idle(),
        )
        all_calls, all_settings, *all_flags = ranks.meet(
            activity, [calls, digest(settings), *flags]
        ).T
        any_scaled, any_edited, any_partial, any_dense, any_inner_pass, _ = map(any, all_flags)
        if (all_settings != all_settings[0]).any():
            raise ValueError(_describe_disagreement(ranks.gather(settings)))

        if any_dense:
            self.dense.start_the_rest(again=any_inner_pass)
        if any_scaled:
            current_pass().is_scaled = True
        if any_edited:
            backward.check_copies()
        as_routed = (all_calls == calls).all() and not any_partial
        for engine, filed in zip(backward.engines, self.filed, strict=True):
            engine.train_on(filed if as_routed else engine.route_again(filed))
        backward.versions = [torch_compat.edit_count(replica) for replica in backward.replicas()]
        if any_dense and backward.after_averaging:
            backward.after_averaging(self.dense.finish(), int(all_flags[-1].argmax()))

    def _hand_over_tables(self) -> None:
        """Tables are updated once, by the outermost pass."""
        for engine, filed in zip(self.backward.engines, self.filed, strict=True):
            while filed:
                run_in_outer_pass(functools.partial(self.backward.file, engine, filed.pop()))


def _describe_disagreement(found: list[tuple[Any, Any]]) -> str:
    rank = next(r for r, theirs in enumerate(found) if theirs != found[0])
    if found[rank][1] != found[0][1]:
        return f"ranks 0 and {rank} have frozen different dense parameters."
    first, other = next(p for p in zip(found[0][0], found[rank][0], strict=True) if p[0] != p[1])
    name = next(name for name in first if first[name] != other[name])
    return (
        f"the ranks disagree on how to update their tables. For {name}, rank 0 has {first[name]}, "
        f"and rank {rank} has {other[name]}. Make such changes on every rank, from global metrics."
    )
