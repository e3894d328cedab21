"""A model in PyTorch's plain operators alone, which scripts and exports for any batch."""

import torch
from torch import Tensor, nn

from jagrec.jagged import KeyedJaggedTensor
from jagrec.kernels import packed
from jagrec.serving.tabular_model import TabularModel
from jagrec.tables.configs import BITS, pools_by_mean

INPUTS, OUTPUT = ("dense", "ids", "lengths"), "prediction"


class PortableModel(nn.Module):
    """All tables are one, so a batch takes one gather and one scatter, and no loop."""

    table: Tensor
    factors: Tensor
    sizes: Tensor
    starts: Tensor
    is_mean: Tensor
    places: Tensor

    def __init__(self, model: TabularModel) -> None:
        super().__init__()
        network, features = model.network, model.features
        collection = network.sparse_arch.embedding_bag_collection
        configs, tables = collection.configs, [w.detach() for w in collection.table_weights()]
        self.bits, self.dim = BITS.get(configs[0].data_type, 0), configs[0].embedding_dim
        self.count = len(configs)
        parts = [packed.split(t) if self.bits else (t, t.new_zeros(1, 2)) for t in tables]
        sizes = torch.tensor([len(table) for table in tables])
        buffers = {
            "table": torch.cat([codes for codes, _ in parts]),
            "factors": torch.cat([factors for _, factors in parts]),
            "sizes": sizes,
            "starts": sizes.cumsum(0) - sizes,
            "is_mean": torch.tensor([[int(pools_by_mean(config))] for config in configs]),
            "places": 0.5 ** torch.arange(0, 8, self.bits or 8),
        }
        for name, tensor in buffers.items():
            self.register_buffer(name, tensor)
        self.dense_arch, self.inter_arch = network.dense_arch, network.inter_arch
        self.over_arch = network.over_arch
        self.is_binary = features.schema.task == "binary"
        self.label_scale, self.label_mean = features.label_scale, features.label_mean
        self.eval()

    def forward(self, dense: Tensor, ids: Tensor, lengths: Tensor) -> Tensor:
        """[batch, dense inputs], [ids] and [features, batch] -> [batch]."""
        vectors = self._pooled(ids, lengths).transpose(0, 1)
        outputs = self.over_arch(self.inter_arch(self.dense_arch(dense), vectors)).squeeze(1)
        return outputs.sigmoid() if self.is_binary else outputs * self.label_scale + self.label_mean

    def _pooled(self, ids: Tensor, lengths: Tensor) -> Tensor:
        """A graph cannot raise. So a bad batch is made to read past the end, which does."""
        flat, total = lengths.flatten(), ids.size(0)
        faults = (flat < 0).long().sum() + (flat.sum() != torch.ones_like(ids).sum()).long()
        nothing = self.starts[:1].index_select(0, faults.unsqueeze(0))
        bags, features = _run_of_each(flat, total), _run_of_each(lengths.sum(1), total)
        is_inside = (ids >= 0) & (ids < self.sizes.index_select(0, features))
        rows = torch.where(is_inside, ids + self.starts.index_select(0, features), self.sizes.sum())
        values = self.table.index_select(0, rows).float()
        if self.bits == 4 or self.bits == 2:
            shifted = (values.unsqueeze(2) * self.places).floor().flatten(1)[:, : self.dim]
            values = shifted - (shifted / 2**self.bits).floor() * 2**self.bits
        if self.bits > 0:
            factors = self.factors.index_select(0, rows).float()
            values = values * factors[:, :1] + factors[:, 1:]
        # Not index_add, for which ONNX Runtime's threads race on a repeated index.
        sums = values.new_zeros(flat.size(0), self.dim)
        sums = sums.scatter_add(0, bags.unsqueeze(1).expand(total, self.dim), values)
        divisors = (lengths * self.is_mean + nothing).clamp(min=1).float().unsqueeze(2)
        return sums.view(self.count, lengths.size(1), self.dim) / divisors


def _run_of_each(lengths: Tensor, total: int) -> Tensor:
    """For runs of these lengths end to end, the run that each position is in."""
    ends = lengths.cumsum(0)
    marks = lengths.new_zeros(total + 1).scatter_add(0, ends, torch.ones_like(ends))
    return marks.cumsum(0)[:total]


def random_inputs(model: TabularModel, samples: int, longest: int) -> tuple[Tensor, Tensor, Tensor]:
    """With bags of 0 to `longest` rows."""
    random = torch.Generator().manual_seed(samples)
    sizes = torch.tensor(model.batcher.table_rows)
    lengths = torch.randint(longest + 1, (len(sizes), samples), generator=random)
    limits = sizes.repeat_interleave(lengths.sum(1))
    ids = torch.randint(2**62, limits.shape, generator=random) % limits
    return torch.randn(samples, model.features.dense.width, generator=random), ids, lengths


@torch.no_grad()
def expected_of(model: TabularModel, dense: Tensor, ids: Tensor, lengths: Tensor) -> Tensor:
    """What the model's own modules make of those inputs. The ids are rows, so no map sees them."""
    network = model.network
    features = KeyedJaggedTensor(model.batcher.keys, ids, lengths=lengths.flatten())
    pooled = network.sparse_arch.embedding_bag_collection._look_up(features).values()  # type: ignore[operator]
    vectors = pooled.unflatten(1, (len(lengths), -1))
    outputs = network.over_arch(network.inter_arch(network.dense_arch(dense), vectors))
    return model.task.predictions(outputs.flatten())
