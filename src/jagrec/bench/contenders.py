"""One training step of each collection that is compared: forward, backward and update."""

import functools
import logging
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

import jagrec
from jagrec.bench.bare import BareLoop
from jagrec.bench.harness import version_of
from jagrec.bench.timing import Step
from jagrec.bench.workloads import LEARNING_RATE, Workload

Library = Any  # The module jagrec or torchrec.
Batches = Sequence[tuple[Tensor, Tensor]]


@functools.cache
def load_torchrec() -> Library | None:
    """Return the module torchrec, or None if it is not installed."""
    if version_of("torchrec") is None:
        return None
    try:
        import torchrec.modules.fused_embedding_modules
        import torchrec.modules.mc_modules
        import torchrec.optim
    except (ImportError, OSError) as error:
        warnings.warn(f"TorchRec is left out, since it does not import: {error}", stacklevel=1)
        return None
    logging.getLogger("torch.fx._symbolic_trace").setLevel(logging.ERROR)
    return torchrec


def build_steps(
    workload: Workload, batches: Batches, plain: bool, device: torch.device
) -> dict[str, Step]:
    """Return the steps fused and look_up, and perhaps the bare loop's, plain and the peers'."""
    libraries: dict[str, Library] = {"": jagrec}
    if device.type == "cpu" and load_torchrec():
        libraries["torchrec_"] = load_torchrec()
    steps, plain_weights = {}, None
    for prefix, library in libraries.items():
        inputs = [batch.to(device) for batch in features(workload, batches, library)]
        fused = fused_collection(workload, device, library)
        steps[f"{prefix}fused"] = _step(fused, inputs)
        if library is jagrec:
            steps["look_up"] = torch.no_grad()(lambda i, m=fused, all=inputs: m(all[i]))
        if plain:
            # The two plain collections train one copy of the weights, to halve the memory.
            place = device if plain_weights is None else torch.device("meta")
            module = library.EmbeddingBagCollection(tables(workload, library), device=place)
            if plain_weights is not None:
                module.load_state_dict(plain_weights, assign=True)
            plain_weights = module.state_dict()
            optimizer = _optimizer_type(workload, library)(module.parameters(), lr=LEARNING_RATE)
            steps[f"{prefix}plain"] = _step(module, inputs, optimizer)
    if device.type == "cpu":
        bare = BareLoop(workload, batches)
        steps["bare_loop"], steps["bare_in_autograd"] = bare.step(), bare.step_in_autograd()
    if device.type != "cpu" and has_fbgemm(device):
        steps["fbgemm"] = fbgemm_step(workload, batches, device)
    return steps


def has_fbgemm(device: torch.device) -> bool:
    return version_of("fbgemm-gpu-cpu" if device.type == "cpu" else "fbgemm-gpu") is not None


def fbgemm_step(workload: Workload, batches: Batches, device: torch.device) -> Step:
    """FBGEMM's table-batched operator by itself, which is what TorchRec runs on a GPU."""
    from fbgemm_gpu import split_table_batched_embeddings_ops_training as tbe

    place = (tbe.EmbeddingLocation.DEVICE, tbe.ComputeDevice.CUDA)
    if device.type == "cpu":
        place = (tbe.EmbeddingLocation.HOST, tbe.ComputeDevice.CPU)
    kind = "EXACT_SGD" if workload.optimizer == "sgd" else "EXACT_ROWWISE_ADAGRAD"
    module = tbe.SplitTableBatchedEmbeddingBagsCodegen(
        [(rows, dim + -dim % 4, *place) for _, rows, dim in workload.tables],
        optimizer=tbe.OptimType[kind],
        learning_rate=LEARNING_RATE,
        device=device,
    )
    moved = [batch.to(device) for batch in features(workload, batches)]
    inputs = [(batch.values().long(), batch.offsets().long()) for batch in moved]
    gradient = torch.randn_like(module(*inputs[0])) / 1000
    return lambda batch: module(*inputs[batch]).backward(gradient)


def fused_collection(
    workload: Workload, device: torch.device | str = "meta", library: Library = jagrec, **where: Any
) -> Any:
    home = jagrec if library is jagrec else library.modules.fused_embedding_modules
    configs, optimizer = tables(workload, library, fused=True), _optimizer_type(workload, library)
    return home.FusedEmbeddingBagCollection(
        configs, optimizer, {"lr": LEARNING_RATE}, device=device, **where
    )


def sharded_step(
    workload: Workload, batches: Batches, plan: jagrec.ShardingPlan, shared_memory: bool = True
) -> Step:
    collection = fused_collection(workload)
    model = jagrec.DistributedModelParallel(collection, plan=plan, shared_memory=shared_memory)
    return _step(model, features(workload, batches))


def torchrec_sharded_step(workload: Workload, batches: Batches, plan: jagrec.ShardingPlan) -> Step:
    """The same table-, row- or column-wise plan, on TorchRec's fused kernels."""
    import torchrec
    from torchrec.distributed import DistributedModelParallel, sharding_plan
    from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
    from torchrec.distributed.types import ShardingPlan
    from torchrec.optim.apply_optimizer_in_backward import apply_optimizer_in_backward

    size, configs = torch.distributed.get_world_size(), tables(workload, torchrec, fused=True)
    module = torchrec.EmbeddingBagCollection(configs, device=torch.device("meta"))
    optimizer = _optimizer_type(workload, torchrec)
    apply_optimizer_in_backward(optimizer, module.parameters(), {"lr": LEARNING_RATE})
    makers = {
        "table_wise": lambda ranks: sharding_plan.table_wise(ranks[0], compute_kernel="fused"),
        "row_wise": lambda _: sharding_plan.row_wise(compute_kernel="fused"),
        "column_wise": lambda ranks: sharding_plan.column_wise(ranks, compute_kernel="fused"),
    }
    places = {name: makers[p.sharding_type](p.ranks) for name, p in plan.plan[""].items()}
    sharder = EmbeddingBagCollectionSharder()
    its_plan = sharding_plan.construct_module_sharding_plan(
        module, places, sharder, local_size=size, world_size=size, device_type="cpu"
    )
    model = DistributedModelParallel(
        module, device=torch.device("cpu"), plan=ShardingPlan({"": its_plan}), sharders=[sharder]
    )
    return _step(model, features(workload, batches, torchrec))


def tables(workload: Workload, library: Library = jagrec, fused: bool = False) -> list[Any]:
    # FBGEMM takes only multiples of 4, so TorchRec's users have to round up.
    multiple = 4 if fused and library is not jagrec else 1
    return [
        library.EmbeddingBagConfig(rows, dim + -dim % multiple, name, feature_names=[name])
        for name, rows, dim in workload.tables
    ]


def features(workload: Workload, batches: Batches, library: Library = jagrec) -> list[Any]:
    # Batches are reused, so whatever TorchRec caches in them is computed outside of the timing.
    build = library.KeyedJaggedTensor.from_lengths_sync
    return [build(workload.keys, ids, lengths) for ids, lengths in batches]


def dense_parameters(model: nn.Module) -> list[Any]:
    return [p for _, p in jagrec.in_backward_optimizer_filter(model.named_parameters())]


def _optimizer_type(workload: Workload, library: Library) -> Any:
    if workload.optimizer == "sgd":
        return torch.optim.SGD
    return jagrec.RowWiseAdagrad if library is jagrec else library.optim.RowWiseAdagrad


def _step(
    module: nn.Module, inputs: Sequence[Any], optimizer: torch.optim.Optimizer | None = None
) -> Step:
    with torch.no_grad():
        gradient = torch.randn_like(module(inputs[0]).values()) / 1000

    def step(batch: int) -> None:
        module(inputs[batch]).values().backward(gradient)
        if optimizer is not None:
            optimizer.step()
            optimizer.zero_grad()

    return step
