"""One training step of each collection that is compared: forward, backward and update."""

import functools
import importlib.metadata
import logging
import warnings
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

import jagrec
from jagrec.bench.workloads import LEARNING_RATE, Workload

Step = Callable[[int], None]  # Takes the number of a batch.


@functools.cache
def load_torchrec() -> Any:
    """TorchRec's names under jagrec's, or None if it is not installed."""
    try:
        version = importlib.metadata.version("torchrec")
    except importlib.metadata.PackageNotFoundError:
        return None
    try:
        import torchrec
        from torchrec.modules import mc_modules
        from torchrec.modules.fused_embedding_modules import FusedEmbeddingBagCollection
        from torchrec.optim.rowwise_adagrad import RowWiseAdagrad
    except (ImportError, OSError) as error:
        warnings.warn(f"TorchRec is left out, since it does not import: {error}", stacklevel=1)
        return None
    logging.getLogger("torch.fx._symbolic_trace").setLevel(logging.ERROR)
    return SimpleNamespace(
        __version__=version,
        EmbeddingBagCollection=torchrec.EmbeddingBagCollection,
        EmbeddingBagConfig=torchrec.EmbeddingBagConfig,
        FusedEmbeddingBagCollection=FusedEmbeddingBagCollection,
        JaggedTensor=torchrec.JaggedTensor,
        LFU_EvictionPolicy=mc_modules.LFU_EvictionPolicy,
        MCHManagedCollisionModule=mc_modules.MCHManagedCollisionModule,
        KeyedJaggedTensor=torchrec.KeyedJaggedTensor,
        RowWiseAdagrad=RowWiseAdagrad,
    )


def build_steps(
    workload: Workload, batches: Sequence[tuple[Tensor, Tensor]], plain: bool, device: torch.device
) -> dict[str, Step]:
    """By name: fused, its look_up alone, and perhaps plain, torchrec_fused and torchrec_plain."""
    peer = load_torchrec() if device.type == "cpu" else None
    libraries = {"": jagrec} | ({"torchrec_": peer} if peer else {})
    steps, plain_weights = {}, None
    for prefix, library in libraries.items():
        # FBGEMM takes only multiples of 4, so TorchRec's users have to round up.
        tables = _tables(library, workload, multiple=1 if library is jagrec else 4)
        optimizer = torch.optim.SGD if workload.optimizer == "sgd" else library.RowWiseAdagrad
        inputs = [batch.to(device) for batch in _inputs(library, workload, batches)]
        fused = library.FusedEmbeddingBagCollection(
            tables, optimizer, {"lr": LEARNING_RATE}, device=device
        )
        steps[f"{prefix}fused"] = _step(fused, None, inputs)
        if library is jagrec:
            steps["look_up"] = torch.no_grad()(lambda i, m=fused, all=inputs: m(all[i]))
        if plain:
            # The two plain collections train one copy of the weights, to halve the memory.
            place = device if plain_weights is None else torch.device("meta")
            module = library.EmbeddingBagCollection(_tables(library, workload, 1), device=place)
            if plain_weights is not None:
                module.load_state_dict(plain_weights, assign=True)
            plain_weights = module.state_dict()
            dense_optimizer = optimizer(module.parameters(), lr=LEARNING_RATE)
            steps[f"{prefix}plain"] = _step(module, dense_optimizer, inputs)
    return steps


def declare(
    workload: Workload, device: torch.device | str = "meta", **where: Any
) -> jagrec.FusedEmbeddingBagCollection:
    optimizer = torch.optim.SGD if workload.optimizer == "sgd" else jagrec.RowWiseAdagrad
    return jagrec.FusedEmbeddingBagCollection(
        _tables(jagrec, workload, 1), optimizer, {"lr": LEARNING_RATE}, device=device, **where
    )


def sharded_step(
    workload: Workload,
    batches: Sequence[tuple[Tensor, Tensor]],
    plan: jagrec.ShardingPlan,
    shared_memory: bool = True,
) -> Step:
    model = jagrec.DistributedModelParallel(
        declare(workload), plan=plan, shared_memory=shared_memory
    )
    return _step(model, None, _inputs(jagrec, workload, batches))


def versions() -> dict[str, str | None]:
    peer = load_torchrec()
    ours = {"jagrec": jagrec.__version__, "torch": str(torch.__version__)}
    return {**ours, "torchrec": peer and peer.__version__}


def torchrec_sharded_step(
    workload: Workload, batches: Sequence[tuple[Tensor, Tensor]], plan: jagrec.ShardingPlan
) -> Step:
    """The same table-, row- or column-wise plan, on TorchRec's fused kernels."""
    from torchrec.distributed import DistributedModelParallel, sharding_plan
    from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
    from torchrec.distributed.types import ShardingPlan
    from torchrec.optim.apply_optimizer_in_backward import apply_optimizer_in_backward

    peer, size = load_torchrec(), torch.distributed.get_world_size()
    tables = peer.EmbeddingBagCollection(_tables(peer, workload, 4), device=torch.device("meta"))
    optimizer = torch.optim.SGD if workload.optimizer == "sgd" else peer.RowWiseAdagrad
    apply_optimizer_in_backward(optimizer, tables.parameters(), {"lr": LEARNING_RATE})
    makers = {
        "table_wise": lambda ranks: sharding_plan.table_wise(ranks[0], compute_kernel="fused"),
        "row_wise": lambda _: sharding_plan.row_wise(compute_kernel="fused"),
        "column_wise": lambda ranks: sharding_plan.column_wise(ranks, compute_kernel="fused"),
    }
    places = {name: makers[p.sharding_type](p.ranks) for name, p in plan.plan[""].items()}
    sharder = EmbeddingBagCollectionSharder()
    its_plan = sharding_plan.construct_module_sharding_plan(
        tables, places, sharder, local_size=size, world_size=size, device_type="cpu"
    )
    model = DistributedModelParallel(
        tables, device=torch.device("cpu"), plan=ShardingPlan({"": its_plan}), sharders=[sharder]
    )
    return _step(model, None, _inputs(peer, workload, batches))


def _tables(library: Any, workload: Workload, multiple: int) -> list[Any]:
    return [
        library.EmbeddingBagConfig(rows, dim + -dim % multiple, name, feature_names=[name])
        for name, rows, dim in workload.tables
    ]


def _inputs(
    library: Any, workload: Workload, batches: Sequence[tuple[Tensor, Tensor]]
) -> list[Any]:
    # Batches are reused, so whatever TorchRec caches in them is computed outside of the timing.
    build = library.KeyedJaggedTensor.from_lengths_sync
    return [build(workload.keys, ids, lengths) for ids, lengths in batches]


def _step(module: Any, optimizer: torch.optim.Optimizer | None, inputs: Sequence[Any]) -> Step:
    with torch.no_grad():
        gradient = torch.randn_like(module(inputs[0]).values()) / 1000

    def step(batch: int) -> None:
        module(inputs[batch]).values().backward(gradient)
        if optimizer is not None:
            optimizer.step()
            optimizer.zero_grad()

    return step
