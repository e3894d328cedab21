"""A fused pooled look-up as a pair of operators, so that torch.compile needs no graph break.

The tables are no inputs of the graph. An operator finds its engine by a number in a tensor,
so one compiled graph serves any collection of the same shape.
"""

import contextlib
import itertools
import json
import weakref
from typing import Any

import torch
from torch import Tensor

from jagrec.engine.backward_pass import current_pass
from jagrec.engine.engine import Engine, ForwardCall
from jagrec.jagged import KeyedJaggedTensor
from jagrec.kernels.interface import KEY, TABLE, Route
from jagrec.support import torch_compat

_engines: weakref.WeakValueDictionary[int, Engine] = weakref.WeakValueDictionary()
_numbers, _calls = itertools.count(), itertools.count()
_sources_before: list[str] = []
_BATCH_TENSORS = r".*\._values,.*\._weights"

# Its gradient is the reason for a graph to run the backward operator.
with torch.inference_mode(False):
    _ANCHOR = torch.zeros(1, device="cpu", requires_grad=True)
    _ANCHOR_NODE = torch.autograd.graph.get_gradient_edge(_ANCHOR).node


def new_handle(engine: Engine, tables: int) -> Tensor:
    """Return the tensor by which the operators find `engine`: its number, 1 + `tables` times."""
    number = next(_numbers)
    _engines[number] = engine
    with torch.inference_mode(False):
        return torch.full((1 + tables,), number, device="cpu")


def pool_in_graph(
    handle: Tensor, features: KeyedJaggedTensor, width: int, dtype: torch.dtype, is_read_only: bool
) -> Tensor:
    """Return the [batch, width] pooled vectors, in a way that torch.compile can trace."""
    features.check_redundant_arguments()  # The operator gets only the tensors.
    _treat_sizes_as_dynamic(True)
    values, weights, lengths, offsets = features.raw_tensors()
    values.dim() + (0 if weights is None else weights.dim())  # The compiler meets them here.
    _treat_sizes_as_dynamic(False)
    is_constant = is_read_only and (weights is None or not weights.requires_grad)
    anchor = _ANCHOR.detach() if is_constant else _ANCHOR
    batch = _as_text(*features.keys()), values, weights, lengths, offsets, features.stride()
    return _pool(anchor, handle, _number_of_call(), *batch, width, dtype)[0]


@torch_compat.run_when_traced
def _as_text(*keys: str) -> str:
    """Encode the keys as JSON, since a custom operator takes no list of strings."""
    return json.dumps(keys)


@torch_compat.run_when_traced
def _number_of_call() -> int:
    """Return a unique number, so that the compiler does not merge two equal look-ups."""
    return next(_calls)


@torch_compat.run_when_traced
def _treat_sizes_as_dynamic(is_on: bool) -> None:
    """Keep the first batch's number of ids out of the graph, or the second would compile again."""
    config: Any = torch.compiler.config
    if is_on:
        _sources_before.append(config.dynamic_sources)
        config.dynamic_sources = ",".join(filter(None, [config.dynamic_sources, _BATCH_TENSORS]))
    else:
        config.dynamic_sources = _sources_before.pop()


@torch.library.custom_op("jagrec::pool", mutates_args=(), tags=[torch.Tag.cudagraph_unsafe])
def _pool(
    anchor: Tensor,
    handle: Tensor,
    call: int,
    keys: str,
    values: Tensor,
    weights: Tensor | None,
    lengths: Tensor | None,
    offsets: Tensor | None,
    stride: int,
    width: int,
    dtype: torch.dtype,
) -> tuple[Tensor, Tensor]:
    """Return the vectors; and the number of updates so far, followed by which tables train."""
    engine = _engines[int(handle[0])]
    features = KeyedJaggedTensor(json.loads(keys), values, weights, lengths, offsets, stride)
    with torch.no_grad():
        pooled, store = engine.pool(features), engine.store
    return pooled, torch.cat([handle.new_tensor([store.updates]), store.bind().trainable])


@torch.library.custom_op(
    "jagrec::pool_backward", mutates_args=(), tags=[torch.Tag.cudagraph_unsafe]
)
def _pool_backward(
    gradient: Tensor,
    metadata: Tensor,
    handle: Tensor,
    keys: str,
    values: Tensor,
    weights: Tensor | None,
    lengths: Tensor | None,
    offsets: Tensor | None,
    reaches_weights: bool,
) -> tuple[Tensor, Tensor]:
    """Return the anchor's gradient, and that of the per-id weights."""
    if (engine := _engines.get(int(handle[0]))) is None:
        raise RuntimeError("a compiled fused collection was deleted before its backward pass.")
    updates, *trained = metadata.tolist()
    features = KeyedJaggedTensor(json.loads(keys), values, weights, lengths, offsets)
    route, to_weights = engine.check(features).route, gradient.new_zeros(0)
    if reaches_weights:
        per_id = engine.weight_gradients(route, updates, gradient)
        places = _places_in_batch(engine, features, route)
        to_weights = per_id.new_zeros(len(values)).index_add_(0, places, per_id)
    if any(trained) and _is_asked_to_train():
        # The graph reuses the gradient's memory before the pass ends, and the tables are updated.
        kept = engine.backend().empty(tuple(gradient.shape)).copy_(gradient)
        frozen = frozenset(table for table, is_trained in enumerate(trained) if not is_trained)
        current_pass().follow_stream(kept.device)
        engine.queue_gradients(ForwardCall(route, frozen), [kept])
    return handle.new_zeros(1, dtype=torch.float32), to_weights


def _places_in_batch(engine: Engine, features: KeyedJaggedTensor, route: Route) -> Tensor:
    """Return where each id of the route came from. Keys may be read twice, and ids be skipped."""
    bounds, values, places = features.offset_per_key(), features.values(), []
    for table, key in route.lookups[:, [TABLE, KEY]].tolist():
        ids = values[bounds[key] : bounds[key + 1]].long()
        is_kept = (ids >= 0) & (ids < engine.store.configs[table].num_embeddings)
        places.append(is_kept.nonzero()[:, 0] + bounds[key])
    return torch.cat(places)


def _is_asked_to_train() -> bool:
    """Whether this pass wants the tables' gradient. A graph computes it even if not."""
    with contextlib.suppress(RuntimeError):
        return torch_compat.backward_will_reach(_ANCHOR_NODE)
    return True


@_pool.register_fake
def _(anchor: Tensor, handle: Tensor, *arguments: Any) -> tuple[Tensor, Tensor]:
    _, _, values, *_, stride, width, dtype = arguments
    return values.new_empty(stride, width, dtype=dtype), torch.empty_like(handle)


@_pool_backward.register_fake
def _(gradient: Tensor, metadata: Tensor, *arguments: Any) -> tuple[Tensor, Tensor]:
    _, _, values, *_, reaches_weights = arguments
    to_weights = gradient.new_empty(values.size(0) if reaches_weights else 0)
    return metadata.new_empty(1, dtype=torch.float32), to_weights


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    _, handle, _, ctx.keys, *batch, _, _, _ = inputs
    ctx.save_for_backward(output[1], handle, *batch)


def _differentiate(ctx: Any, gradient: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    metadata, handle, values, weights, *bags = ctx.saved_tensors
    is_learned = weights is not None and weights.requires_grad
    to_anchor, to_weights = _pool_backward(
        gradient.detach(), metadata, handle, ctx.keys, values, weights, *bags, is_learned
    )
    to_weights = to_weights.view_as(weights).to(weights.dtype) if is_learned else None
    return to_anchor, None, None, None, None, to_weights, *[None] * 5


_pool.register_autograd(_differentiate, setup_context=_save)
