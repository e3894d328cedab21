"""A model whose tables are looked up with PyTorch's plain operators, so that it can be exported.

The forward pass stays the model's own. Only its collections are replaced.
"""

import copy
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn

from jagrec.distributed.planner import collections_of
from jagrec.jagged import JaggedTensor, KeyedJaggedTensor, KeyedTensor
from jagrec.jagged.graphs import run_of_each
from jagrec.kernels import packed
from jagrec.modules.collection import Collection, PooledCollection, SequenceCollection
from jagrec.support.errors import InputError
from jagrec.tables.configs import BITS, TableConfig, pools_by_mean
from jagrec.tasks.ranking.model import RankingModel

INPUTS, OUTPUT = ("dense", "ids", "lengths"), "prediction"
Table = tuple[TableConfig, Tensor]


class PortableModel(nn.Module):
    def __init__(self, model: RankingModel) -> None:
        super().__init__()
        self.model = _with_collections(model, _portable)
        self.network = self.model.network  # So that its weights are this module's.
        self.eval()

    def forward(self, dense: Tensor, ids: Tensor, lengths: Tensor) -> Tensor:
        """[batch, dense inputs], [ids] and [features, batch] -> [batch]. The ids are table rows."""
        flat = lengths.flatten()
        # A graph cannot raise. So a bad batch is made to read past the end, which does.
        faults = (flat < 0).long().sum() + (flat.sum() != torch.ones_like(ids).sum()).long()
        zero = flat.new_zeros([1]).index_select(0, faults.unsqueeze(0))
        sparse = KeyedJaggedTensor(self.model.batcher.keys, ids, lengths=flat + zero)
        predictions = self.model.score(dense, sparse)
        return predictions.reshape(dense.size(0)) if self.model.objective.is_single else predictions


def without_id_maps(model: RankingModel) -> RankingModel:
    """Return the model as one that takes table rows, as an exported graph does."""
    return _with_collections(model, _Unmapped) if model.features.keeps_ids else model


def check_only_calls_collections(model: RankingModel) -> None:
    """Refuse a forward pass that reads a table itself. It would get packed bytes, or nothing."""
    opaque = _with_collections(model, _Unmapped)
    try:
        opaque.score_tensors(*model.random_inputs(2, 1))
    except AttributeError as error:
        raise InputError(
            f"the model's forward pass reads '{error.name}' of a collection. This export replaces "
            "the collections, so it may only call them."
        ) from error


class _Unmapped(nn.Module):
    def __init__(self, collection: Collection) -> None:
        super().__init__()
        self.collection = collection

    def forward(self, features: KeyedJaggedTensor) -> object:
        return self.collection.look_up_rows(features)


class _Rows(nn.Module):
    """Tables of one dimension, end to end, as they are stored."""

    table: Tensor
    factors: Tensor
    places: Tensor

    def __init__(self, tables: Sequence[Table]) -> None:
        super().__init__()
        self.bits, self.dim = BITS.get(tables[0][0].data_type, 0), tables[0][0].embedding_dim
        parts = [packed.split(t) if self.bits else (t, t.new_zeros(1, 2)) for _, t in tables]
        self.register_buffer("table", torch.cat([codes for codes, _ in parts]))
        self.register_buffer("factors", torch.cat([factors for _, factors in parts]))
        self.register_buffer("places", 0.5 ** torch.arange(0, 8, self.bits or 8))
        self.past_the_end = len(self.table)

    def forward(self, ids: Tensor, first: Tensor | int, size: Tensor | int) -> Tensor:
        """Return the float32 vectors of ids, in tables of `size` rows that start at `first`."""
        rows = torch.where((ids >= 0) & (ids < size), ids + first, self.past_the_end)
        values = self.table.index_select(0, rows).float()
        if self.bits in (2, 4):
            shifted = (values.unsqueeze(2) * self.places).floor().flatten(1)[:, : self.dim]
            values = shifted - (shifted / 2**self.bits).floor() * 2**self.bits
        if self.bits:
            factors = self.factors.index_select(0, rows).float()
            values = values * factors[:, :1] + factors[:, 1:]
        return values


class _Bags(nn.Module):
    """Pools tables that share no key, with one gather and one scatter, and no loop."""

    def __init__(self, tables: Sequence[Table], is_weighted: bool) -> None:
        super().__init__()
        self.rows, self.is_weighted, first = _Rows(tables), is_weighted, 0
        self.by_key = {}  # The table's first row, its size, whether it takes a mean, and 1.
        for config, weight in tables:
            for key in config.feature_names:
                self.by_key[key] = [first, len(weight), int(pools_by_mean(config)), 1]
            first += len(weight)

    def forward(self, features: KeyedJaggedTensor) -> Tensor:
        keys, ids, flat, dim = features.keys(), features.values(), features.lengths(), self.rows.dim
        lengths, total = flat.view(len(keys), -1), ids.size(0)
        by_key = torch.tensor([self.by_key.get(key, [0, 1, 0, 0]) for key in keys])
        first, size, _, is_mine = by_key.index_select(0, run_of_each(lengths.sum(1), total)).unbind(
            1
        )
        values = self.rows(ids * is_mine, first, size)
        if self.is_weighted:
            values = values * features.weights().unsqueeze(1)
        # Not index_add, for which ONNX Runtime's threads race on a repeated index.
        bags = run_of_each(flat, total).unsqueeze(1).expand(total, dim)
        sums = values.new_zeros(flat.size(0), dim).scatter_add(0, bags, values)
        divisors = (lengths * by_key[:, 2:3]).clamp(min=1).float().unsqueeze(2)
        pooled = sums.view(len(keys), lengths.size(1), dim) / divisors
        wanted = torch.tensor([keys.index(key) for key in self.by_key])
        return pooled.index_select(0, wanted).transpose(0, 1).flatten(1)


class _PortableBags(nn.Module):
    def __init__(self, collection: PooledCollection, tables: Sequence[Table]) -> None:
        super().__init__()
        groups: list[list[Table]] = []
        for table in tables:
            if not groups or not all(_go_together(table[0], other) for other, _ in groups[-1]):
                groups.append([])
            groups[-1].append(table)
        self.groups = nn.ModuleList(_Bags(group, collection.is_weighted()) for group in groups)
        self.names, self.dims = list(collection.output_keys), list(collection.output_dims)

    def forward(self, features: KeyedJaggedTensor) -> KeyedTensor:
        pooled = torch.cat([group(features) for group in self.groups], 1)
        return KeyedTensor(self.names, self.dims, pooled)


class _PortableSequences(nn.Module):
    def __init__(self, collection: SequenceCollection, tables: Sequence[Table]) -> None:
        super().__init__()
        self.tables = nn.ModuleList(_Rows([table]) for table in tables)
        self.reads = [(t, key) for t, (c, _) in enumerate(tables) for key in c.feature_names]
        self.names, self.needs_ids = list(collection.output_keys), collection.need_indices()

    def forward(self, features: KeyedJaggedTensor) -> dict[str, JaggedTensor]:
        found = {}
        for name, (t, key) in zip(self.names, self.reads, strict=True):
            ids, lengths = features[key].values(), features[key].lengths()
            vectors = self.tables[t](ids, 0, self.tables[t].past_the_end)
            found[name] = JaggedTensor(vectors, ids if self.needs_ids else None, lengths)
        return found


def _portable(collection: Collection) -> nn.Module:
    weights = [weight.detach() for weight in collection.table_weights()]
    tables = list(zip(collection.configs, weights, strict=True))
    if isinstance(collection, PooledCollection):
        return _PortableBags(collection, tables)
    assert isinstance(collection, SequenceCollection)
    return _PortableSequences(collection, tables)


def _with_collections(
    model: RankingModel, convert: Callable[[Collection], nn.Module]
) -> RankingModel:
    converted = {id(part): convert(part) for part in collections_of(model.network).values()}
    return replace(model, network=copy.deepcopy(model.network, converted))


def _go_together(one: TableConfig, other: TableConfig) -> bool:
    share_a_key = set(one.feature_names) & set(other.feature_names)
    return one.embedding_dim == other.embedding_dim and not share_a_key
