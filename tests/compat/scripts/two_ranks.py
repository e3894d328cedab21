"""In TorchRec's idiom: a planned, pipelined DLRM, and a plan by hand. Prints its numbers."""

import json
import sys

import torch
import torch.distributed as dist
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from torch.distributed.optim import _apply_optimizer_in_backward as apply_optimizer_in_backward
from torchrec.datasets.criteo import DEFAULT_CAT_NAMES, INT_FEATURE_COUNT
from torchrec.datasets.utils import Batch
from torchrec.distributed import TrainPipelineSparseDist
from torchrec.distributed.comm import get_local_size
from torchrec.distributed.embedding_types import EmbeddingComputeKernel
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.model_parallel import DistributedModelParallel, get_default_sharders
from torchrec.distributed.planner import EmbeddingShardingPlanner, ParameterConstraints, Topology
from torchrec.distributed.planner.storage_reservations import HeuristicalStorageReservation
from torchrec.distributed.sharding_plan import (
    column_wise,
    construct_module_sharding_plan,
    row_wise,
    table_wise,
)
from torchrec.distributed.types import ShardingEnv, ShardingPlan, ShardingType
from torchrec.models.dlrm import DLRM, DLRMTrain
from torchrec.modules.embedding_configs import EmbeddingBagConfig
from torchrec.modules.embedding_modules import EmbeddingBagCollection
from torchrec.optim.keyed import CombinedOptimizer, KeyedOptimizerWrapper
from torchrec.optim.optimizers import in_backward_optimizer_filter
from torchrec.sparse.jagged_tensor import KeyedJaggedTensor

KEYS, ROWS, DIM, STEPS = DEFAULT_CAT_NAMES[:3], 40, 16, int(sys.argv[1])
CPU, META = torch.device("cpu"), torch.device("meta")


def tables(kind):
    return [
        kind(name=f"t_{key}", num_embeddings=ROWS, embedding_dim=DIM, feature_names=[key])
        for key in KEYS
    ]


def batches():
    draw = torch.Generator().manual_seed(dist.get_rank())
    for _ in range(STEPS):
        lengths = torch.randint(3, (8 * len(KEYS),), generator=draw)
        ids = torch.randint(ROWS, (int(lengths.sum()),), generator=draw)
        yield Batch(
            dense_features=torch.randn(8, INT_FEATURE_COUNT, generator=draw),
            sparse_features=KeyedJaggedTensor.from_lengths_sync(KEYS, ids, lengths),
            labels=torch.randint(2, (8,), generator=draw),
        )


def random_state(model):
    torch.manual_seed(0)
    return {
        key: 0.3 * torch.randn(value.shape) for key, value in sorted(model.state_dict().items())
    }


def pipelined_dlrm():
    collection = EmbeddingBagCollection(tables=tables(EmbeddingBagConfig), device=META)
    dlrm = DLRMTrain(DLRM(collection, INT_FEATURE_COUNT, [8, DIM], [8, 1], dense_device=CPU))
    state = random_state(dlrm)
    apply_optimizer_in_backward(
        torch.optim.Adagrad, dlrm.model.sparse_arch.parameters(), {"lr": 0.1}
    )
    kinds = ShardingType.TABLE_WISE, ShardingType.COLUMN_WISE, ShardingType.TABLE_WISE
    planner = EmbeddingShardingPlanner(
        topology=Topology(
            local_world_size=get_local_size(),
            world_size=dist.get_world_size(),
            compute_device="cpu",
        ),
        batch_size=8,
        storage_reservation=HeuristicalStorageReservation(percentage=0.05),
        constraints={
            f"t_{key}": ParameterConstraints(
                sharding_types=[kind.value], compute_kernels=[EmbeddingComputeKernel.FUSED.value]
            )
            for key, kind in zip(KEYS, kinds, strict=True)
        },
    )
    plan = planner.collective_plan(dlrm, get_default_sharders(), dist.GroupMember.WORLD)
    model = DistributedModelParallel(module=dlrm, device=CPU, plan=plan)
    model.load_state_dict(state)
    dense = KeyedOptimizerWrapper(
        dict(in_backward_optimizer_filter(model.named_parameters())),
        lambda parameters: torch.optim.SGD(parameters, lr=0.1),
    )
    pipeline = TrainPipelineSparseDist(
        model, CombinedOptimizer([model.fused_optimizer, dense]), CPU, execute_all_batches=True
    )
    losses, data = [], batches()
    while True:
        try:
            losses.append(pipeline.progress(data)[0].item())
        except StopIteration:
            return losses


def by_hand(collection, sharder, places):
    state = random_state(collection)
    places = {f"t_{key}": place for key, place in zip(KEYS, places, strict=True)}
    plan = construct_module_sharding_plan(collection, places, sharder, device_type="cpu")
    env = ShardingEnv.from_process_group(dist.group.WORLD)
    model = DistributedModelParallel(collection, env, CPU, ShardingPlan({"": plan}), [sharder])
    model.load_state_dict(state)
    losses = []
    for batch in batches():
        found = model(batch.sparse_features).wait()
        loss = (torch.cat([found[key] for key in KEYS]) - 1).square().sum()
        loss.backward()
        losses.append(loss.item())
    return losses


dist.init_process_group("gloo")
adagrad = {"optimizer": EmbOptimType.EXACT_ADAGRAD, "learning_rate": 0.2}
fused = {"compute_kernel": EmbeddingComputeKernel.FUSED.value}
found = {
    "library": KeyedJaggedTensor.__module__.split(".")[0],
    "dlrm": pipelined_dlrm(),
    "pooled": by_hand(
        EmbeddingBagCollection(tables=tables(EmbeddingBagConfig), device=META),
        EmbeddingBagCollectionSharder(fused_params=adagrad),
        [table_wise(rank=1, **fused), row_wise(**fused), column_wise(ranks=[1, 0], **fused)],
    ),
}
if dist.get_rank() == 0:
    print(json.dumps(found))
dist.barrier()
dist.destroy_process_group()
