"""In TorchRec's idiom: plain and fused collections, and quantized inference. Prints its numbers."""

import copy
import json

import torch
import torchrec
from fbgemm_gpu.split_table_batched_embeddings_ops_training import EmbeddingLocation
from torch.ao.quantization import PlaceholderObserver, QConfig, quantize_dynamic
from torchrec.fx import symbolic_trace
from torchrec.inference.modules import quantize_embeddings, quantize_inference_model
from torchrec.modules.embedding_configs import EmbeddingBagConfig, PoolingType
from torchrec.modules.embedding_modules import EmbeddingBagCollection
from torchrec.modules.fused_embedding_modules import (
    FusedEmbeddingBagCollection,
    fuse_embedding_optimizer,
)
from torchrec.optim.rowwise_adagrad import RowWiseAdagrad
from torchrec.quant.embedding_modules import EmbeddingBagCollection as QuantEmbeddingBagCollection
from torchrec.sparse.jagged_tensor import KeyedJaggedTensor, kjt_is_equal

CPU = torch.device("cpu")


def tables():
    return [
        EmbeddingBagConfig(name="t_user", num_embeddings=30, embedding_dim=16, feature_names=["u"]),
        EmbeddingBagConfig(
            name="t_item",
            num_embeddings=30,
            embedding_dim=16,
            feature_names=["i"],
            pooling=PoolingType.MEAN,
            need_pos=False,
        ),
    ]


def batch(seed):
    draw = torch.Generator().manual_seed(seed)
    lengths = torch.randint(4, (10,), generator=draw)
    ids = torch.randint(30, (int(lengths.sum()),), generator=draw)
    return KeyedJaggedTensor.from_lengths_sync(keys=["u", "i"], values=ids, lengths=lengths)


def train(collection, optimizer=None):
    losses = []
    for step in range(4):
        pooled = collection(batch(step)).to_dict()
        loss = (pooled["u"] * pooled["i"] - 1).square().sum()
        loss.backward()
        if optimizer:
            optimizer.step()
            optimizer.zero_grad()
        losses.append(loss.item())
    return losses


found = {}
plain = torchrec.EmbeddingBagCollection(tables=tables(), device=CPU)
torch.manual_seed(0)
state = {key: torch.randn(30, 16) for key in sorted(plain.state_dict())}
plain.load_state_dict(state)
found["plain"] = train(plain, torch.optim.SGD(plain.parameters(), lr=0.02))
found["traced"] = symbolic_trace(torch.nn.Sequential(plain))(batch(9))["u"].flatten().tolist()
found["equal"] = [float(kjt_is_equal(batch(0), batch(seed))) for seed in (0, 1)]

fused = FusedEmbeddingBagCollection(
    tables(), RowWiseAdagrad, {"lr": 0.1}, device=CPU, location=EmbeddingLocation.HOST
)
fused.load_state_dict(state)
found["fused"] = train(fused)
holder = torch.nn.Sequential(EmbeddingBagCollection(tables=tables(), device=torch.device("meta")))
(fused,) = fuse_embedding_optimizer(holder, torch.optim.SGD, {}, CPU)
assert isinstance(fused, FusedEmbeddingBagCollection)
fused.load_state_dict(state)
found["fused at the default rate"] = train(fused)

model = torch.nn.Sequential(plain)
qconfig = QConfig(*(PlaceholderObserver.with_args(dtype=t) for t in (torch.float, torch.qint8)))
for name, small in {
    "quantize_inference_model": quantize_inference_model(copy.deepcopy(model)),
    "quantize_embeddings": quantize_embeddings(model, dtype=torch.quint4x2, inplace=False),
    "quantize_dynamic": quantize_dynamic(
        model,
        {EmbeddingBagCollection: qconfig},
        mapping={EmbeddingBagCollection: QuantEmbeddingBagCollection},
    ),
}.items():
    assert isinstance(small[0], QuantEmbeddingBagCollection)
    found[name] = small(batch(9)).values().flatten().tolist()
assert model[0] is plain
print(json.dumps({"library": KeyedJaggedTensor.__module__.split(".")[0], **found}))
