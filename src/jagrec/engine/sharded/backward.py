"""The end of a backward pass, at which the ranks of one model exchange all their gradients.

Nodes of the graph only file what they are given. So the collectives come in one order, whichever
nodes ran on a rank, and a rank whose loss left a collection out still serves the others.
"""

import weakref
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.hooks import unserializable_hook

from jagrec.engine.ranks import Ranks, digest
from jagrec.engine.sharded.averaging import Averaging
from jagrec.engine.sharded.dispatch import Dispatch
from jagrec.kernels.interface import Route

if TYPE_CHECKING:
    from jagrec.engine.sharded.engine import ShardedEngine


class Filed(NamedTuple):
    """The gradient of one forward call."""

    call: int  # Equal on all ranks, since every forward call is collective.
    dispatch: Dispatch
    layout: Route  # The dispatch's route, as it indexes `gradient`.
    gradient: Tensor
    feeds: list[int] | None  # Those that have a gradient, unless all do.


class Backward:
    """Shared by a model's engines. `after_averaging` gets the dense parameters with a gradient."""

    def __init__(self, ranks: Ranks) -> None:
        self.ranks = ranks
        self.engines: list[ShardedEngine] = []
        self.parameters: list[Tensor] = []
        self.after_averaging: Callable[[list[Tensor]], None] | None = None
        self._passes: weakref.WeakValueDictionary[int, _Pass] = weakref.WeakValueDictionary()

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_passes"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _passes=weakref.WeakValueDictionary())
        self.average(self.parameters)  # Hooks are not copied.

    def average(self, parameters: Sequence[Tensor]) -> None:
        """From now on, average the gradients of these."""
        self.parameters = list(parameters)
        reference = weakref.ref(self)  # A parameter whose hook refers to it is never collected.

        @unserializable_hook
        def note(parameter: Tensor) -> None:
            if (backward := reference()) is not None:
                backward._current().dense.add(parameter)

        for parameter in self.parameters:
            trains = parameter.requires_grad  # A frozen one takes no hook, but may be thawed.
            parameter.requires_grad_().register_post_accumulate_grad_hook(note)
            parameter.requires_grad_(trains)

    def file(self, engine: "ShardedEngine", filed: Filed) -> None:
        self._current().filed[self.engines.index(engine)].append(filed)

    def _current(self) -> "_Pass":
        key = torch._C._current_graph_task_id()
        current = self._passes.get(key)
        if current is None:
            current = self._passes[key] = _Pass(self)
            torch.autograd.Variable._execution_engine.queue_callback(current)
        return current


class _Pass:
    """Only autograd holds it, so if the pass fails it is dropped, and no weight changes."""

    def __init__(self, backward: Backward) -> None:
        self._backward = backward
        self.filed: list[list[Filed]] = [[] for _ in backward.engines]
        self.dense = Averaging(backward.ranks, [p for p in backward.parameters if p.requires_grad])

    @torch.no_grad()
    def __call__(self) -> None:
        backward, ranks = self._backward, self._backward.ranks
        for filed in self.filed:
            filed.sort(key=lambda one: one.call)
        calls = digest([[one.call for one in filed] for filed in self.filed])
        is_partial = any(one.feeds is not None for filed in self.filed for one in filed)
        settings = [engine.store.settings() for engine in backward.engines]
        frozen = [p.requires_grad for p in backward.parameters]
        mine = [calls, is_partial, bool(self.dense.ready), digest((settings, frozen))]
        all_calls, any_partial, any_dense, all_settings = ranks.meet("a backward pass", mine).T
        if (all_settings != all_settings[0]).any():
            raise ValueError(_describe_disagreement(ranks.gather((settings, frozen))))

        if any_dense.any():
            self.dense.start_the_rest()
        as_routed = (all_calls == calls).all() and not any_partial.any()
        for engine, filed in zip(backward.engines, self.filed, strict=True):
            engine.train_on(filed if as_routed else engine.route_again(filed))
        if any_dense.any() and backward.after_averaging:
            backward.after_averaging(self.dense.finish())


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
