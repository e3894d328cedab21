"""The steps that are timed. Each takes the number of a batch, and returns its global samples."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import jagrec
from jagrec.bench.bare import BareLoop
from jagrec.bench.contenders import dense_parameters, load_torchrec
from jagrec.bench.workloads import BATCHES, Workload
from jagrec.comm.communicator import Communicator
from jagrec.data import order
from jagrec.data.batching import MLPERF_BAGS, Batcher
from jagrec.data.preparing.prepared import is_prepared
from jagrec.kernels import dense
from jagrec.models.factories import import_factory
from jagrec.modules.precision import set_precision
from jagrec.planning.declared import DLRM_ROWS
from jagrec.support.errors import InputError
from jagrec.tasks.ranking.dataset import Dataset, load_dataset
from jagrec.tasks.ranking.task import RankingTask
from jagrec.training import compiling, optimizers
from jagrec.training.config import TrainConfig
from jagrec.training.loss_scaling import LossScaler

Step = Callable[[int], int]
_DENSE_FEATURES = 13


@dataclass(frozen=True)
class Case:
    """What every contender is given."""

    config: TrainConfig
    comm: Communicator
    features: jagrec.FeatureSpec
    batches: list[jagrec.Batch]  # This rank's shares.
    dataset: Dataset | None

    @property
    def samples(self) -> int:
        return self.config.batch_size or 0

    def network(self) -> Any:
        """Return the preset's DLRM, with its tables still on the meta device."""
        network = import_factory(str(self.config.model))(self.features)
        optimizers.apply_table_optimizer(network, self.config)
        return network


def case_on_files(config: TrainConfig, comm: Communicator) -> Case:
    # Prepared data keeps the limit on table rows that it was prepared with.
    limited = config if is_prepared(Path(config.data[0])) else config.with_table_limit()
    dataset = load_dataset(limited, lambda *_: None)
    data, size, count = dataset.prepared, config.batch_size or 1, dataset.prepared.rows("train")
    config = replace(config, **asdict(data.settings)).resolved(count)
    if count < size:
        raise InputError(f"the data has {count:,} rows. Lower --batch-size.")
    if data.features.keeps_ids or config.task == "regression":
        raise InputError("this benchmark takes binary labels, and a vocabulary or hashed ids.")
    epochs = (order.batches_of(count, size, 0, epoch) for epoch in itertools.count())
    whole = (rows for rows in itertools.chain.from_iterable(epochs) if len(rows) == size)
    batcher = Batcher(data.features, config.multi_hot)
    batches = [
        batcher.batch(data.parts["train"], order.share_of(rows, comm.rank, comm.size))
        for rows in itertools.islice(whole, BATCHES)
    ]
    rows = dict(zip(batcher.keys, batcher.table_rows, strict=True))
    features = jagrec.FeatureSpec(batcher.num_dense, rows, batcher.keys[batcher.singles :], config)
    return Case(config, comm, features, batches, dataset)


def random_case(config: TrainConfig, comm: Communicator) -> Case:
    """MLPerf's tables, cut to `table_rows`, and uniform ids."""
    config = config.resolved(size := config.batch_size or 1)
    mine = size * (comm.rank + 1) // comm.size - size * comm.rank // comm.size
    rows = [min(count, config.table_rows or count) for count in DLRM_ROWS]
    workload = Workload("", rows, [config.dim], mine, MLPERF_BAGS if config.multi_hot else [1])
    torch.manual_seed(comm.rank)
    batches = [
        jagrec.Batch(torch.randn(mine, _DENSE_FEATURES), sparse, torch.randint(2, (mine,)).float())
        for sparse in workload.features(comm.rank)
    ]
    sizes = dict(zip(workload.keys, rows, strict=True))
    return Case(config, comm, jagrec.FeatureSpec(_DENSE_FEATURES, sizes, (), config), batches, None)


def build(case: Case, kinds: Sequence[str]) -> dict[str, Step]:
    """Return the steps of these kinds, without "torch.mm" where that is the same as "products"."""
    if "torchrec" in kinds and load_torchrec() is None:
        raise InputError("TorchRec is installed, but does not import. Pass --no-compare.")
    builders: dict[str, Callable[[Case], Step]] = {
        "library": library_step,
        "trainer": trainer_step,
        "products": partial(products_step, multiply=dense.product),
        "limit": limit_step,
        "torchrec": torchrec_step,
    }
    if dense.beats_the_library():
        builders["torch.mm"] = partial(products_step, multiply=torch.mm)
    return {kind: builders[kind](case) for kind in kinds if kind in builders}


def library_step(case: Case) -> Step:
    """The plain loop of a program that uses jagrec's modules."""
    config, device, network = case.config, torch.device("cpu"), case.network()
    model = jagrec.DistributedModelParallel(jagrec.DLRMTrain(network), device=device)
    optimizer: Any = optimizers.dense_optimizer(config, dense_parameters(model))
    precision = set_precision(network, config.precision, device)
    if config.precision == "fp16":
        optimizer = LossScaler(optimizer, network, case.comm)
    if config.compile:
        compiling.compile_model(network, config, case.comm.size)

    def step(number: int) -> int:
        optimizer.zero_grad()
        with precision.in_force(), compiling.explaining_compiler(config):
            loss, _ = model(case.batches[number])
            (loss * optimizer.scale if config.precision == "fp16" else loss).backward()
        optimizer.step()
        return case.samples

    return step


def trainer_step(case: Case) -> Step:
    """The step of `jagrec train`, which also loads its batches, and averages its MLPs."""
    assert case.dataset is not None
    trainer = jagrec.Trainer(
        RankingTask(case.dataset), replace(case.config, epochs=2**31), case.comm
    )

    def step(_: int) -> int:
        before = trainer.progress.timed_samples
        trainer.train_step()
        return trainer.progress.timed_samples - before

    return step


def products_step(case: Case, multiply: Callable[[Tensor, Tensor], Tensor]) -> Step:
    """Only the matrix products of a step: each layer's output, and its two gradients."""
    rows, pairs = len(case.batches[0].labels), []
    for layer, shape in enumerate(
        p.shape for p in dense_parameters(case.network()) if p.dim() == 2
    ):
        weight, input, gradient = map(torch.randn, (shape, (rows, shape[1]), (rows, shape[0])))
        is_copied = multiply is dense.product and dense.beats_the_library()
        pairs += [
            (input, weight.t()),
            (gradient.t().contiguous() if is_copied else gradient.t(), input),
        ]
        if layer > 0:  # The dense features need no gradient.
            pairs.append((gradient, weight))

    def step(_: int) -> int:
        for pair in pairs:
            multiply(*pair)
        return case.samples

    return step


def limit_step(case: Case) -> Step:
    """The matrix products, and the bare loop over the batch's rows."""
    rows, config = list(case.features.num_embeddings.values()), case.config
    optimizer = "sgd" if config.table_optimizer == "sgd" else "rowwise_adagrad"
    workload = Workload("", rows, [config.dim], len(case.batches[0].labels), [], optimizer)
    sparse = [batch.sparse_features for batch in case.batches]
    look_ups = BareLoop(workload, [(one.values().long(), one.lengths()) for one in sparse]).step()
    products = products_step(case, dense.product)

    def step(number: int) -> int:
        look_ups(number)
        return products(number)

    return step


def torchrec_step(case: Case) -> Step:
    """TorchRec's DLRM on its fused tables, with the same fused dense optimizer."""
    import torchrec
    from torchrec.datasets.utils import Batch
    from torchrec.models import dlrm
    from torchrec.modules.fused_embedding_modules import FusedEmbeddingBagCollection
    from torchrec.optim.apply_optimizer_in_backward import apply_optimizer_in_backward
    from torchrec.optim.optimizers import in_backward_optimizer_filter

    config, device = case.config, torch.device("cpu")
    tables = [
        torchrec.EmbeddingBagConfig(
            *(t.num_embeddings, t.embedding_dim, t.name, torchrec.DataType[t.data_type.name]),
            feature_names=[t.name],
            pooling=torchrec.PoolingType[t.pooling.name],
        )
        for t in case.features.tables()
    ]
    kind, options = optimizers.table_optimizer(config)
    if case.comm.size == 1:
        collection = FusedEmbeddingBagCollection(tables, kind, options, device=device)
    else:
        collection = torchrec.EmbeddingBagCollection(tables, device=torch.device("meta"))
        apply_optimizer_in_backward(kind, collection.parameters(), options)
    sizes = (
        case.features.num_dense,
        [*config.layers_at_bottom, config.dim],
        [*config.layers_on_top, 1],
    )
    if config.cross_layers:
        network = dlrm.DLRM_DCN(collection, *sizes, config.cross_layers, config.cross_rank, device)
    else:
        network = dlrm.DLRM(collection, *sizes, device)
    model: nn.Module = dlrm.DLRMTrain(network)
    if case.comm.size > 1:
        model = torchrec.distributed.DistributedModelParallel(model, device=device)
    named = in_backward_optimizer_filter(model.named_parameters())
    optimizer = optimizers.dense_optimizer(config, [p for n, p in named if "sparse_arch" not in n])
    # Batches are reused, so whatever TorchRec caches in them is computed outside of the timing.
    build = torchrec.KeyedJaggedTensor.from_lengths_sync
    batches = [
        Batch(b.dense_features, build(f.keys(), f.values().long(), f.lengths()), b.labels)
        for b in case.batches
        for f in [b.sparse_features]
    ]

    def step(number: int) -> int:
        optimizer.zero_grad()
        model(batches[number])[0].backward()
        optimizer.step()
        return case.samples

    return step
